// What each node's panel shows now, as blocks for `rows.js`.

import { app } from "../../scripts/app.js";
import { flipped, linesOf, reasonsOf } from "./choices.js";
import { lastRun } from "./runs.js";
import { Question } from "./server.js";
import { Place } from "./upstream.js";
import { say } from "./words.js";

const FILE_INPUT = /^(qwen_name|byt5_name|target|clip_name\d?|text_encoder)$/; // for the route `files`
const LOADER = { height: 120, blocks: loaderBlocks };

/** For each node that has a panel: the height to keep free for it, and its blocks. */
export const KINDS = {
  GlyphTextEncode: { height: 140, blocks: promptBlocks },
  GlyphInspectPrompt: { height: 140, blocks: promptBlocks },
  GlyphTextEncodeBatch: { height: 140, blocks: promptBlocks },
  GlyphCLIPLoader: LOADER,
  GlyphLoadCLIP: LOADER,
  GlyphDualLoadCLIP: LOADER,
  GlyphLTXTextEncoderLoader: LOADER,
  GlyphSelfCheck: { height: 140, blocks: (place) => resultBlocks(place, true) },
  GlyphSaveConditioning: { height: 50, blocks: resultBlocks },
};

const questions = new WeakMap(); // by node, and then by its id in a run

export function blocksOf(node) {
  const place = new Place(node);
  return node.subgraph ? innerBlocks(place) : KINDS[node.comfyClass].blocks(place);
}

/** A subgraph's node shows the prompts that are given from outside, and what its loaders say. */
function innerBlocks(host) {
  const places = host.inside().filter(({ node }) => node.comfyClass in KINDS);
  const isPrompt = ({ node }) => KINDS[node.comfyClass].blocks === promptBlocks;
  const previewed = places.filter((place) => isPrompt(place) && place.takesFrom("text", host));
  const shown = [...previewed, ...places.filter((place) => !isPrompt(place))];
  return shown.flatMap((place) => {
    const all = KINDS[place.node.comfyClass].blocks(place);
    const isNew = ({ about }) => !previewed.some(({ id }) => id === about);
    const blocks = all.filter((block) => !block.idle && (!block.about || isNew(block)));
    const model = place.value("target") ?? place.value("type");
    const title = [place.node.title, model].filter(Boolean).join(" · ");
    return blocks.length ? [{ title }, ...blocks] : [];
  });
}

function promptBlocks(place) {
  const run = lastRun();
  const batch = place.node.comfyClass === "GlyphTextEncodeBatch";
  const encode = run.encodes.find(({ node }) => node === place.id);
  if (place.isReadByComfyUI()) {
    const isGiven = place.value("lettering")?.trim() || place.value("choices");
    const notice = isGiven && say("lettering_unused");
    const error = errorOf(place);
    return [{ ...clickable(null, place), notice, hint: "read_by_comfyui", encode, error }];
  }
  const question = place.question();
  if (!question) {
    const reading = run.outputs[place.id]?.glyph_reading?.at(-1) ?? encode?.readings.at(-1);
    const shown = batch ? { list: encode } : clickable(reading, place);
    return [{ ...shown, hint: "linked", encode, error: errorOf(place) }];
  }
  const { coded_error: error, unreachable, ...answer } = ask(place, "preview", question.request);
  return [
    {
      list: answer.readings && answer,
      ...clickable(answer.quotes && answer, place),
      error,
      hint: unreachable ? "unreachable" : question.assumed && "assumed",
      encode,
    },
  ];
}

function loaderBlocks(place) {
  const run = lastRun();
  const names = place.node.widgets.map(({ name }) => name).filter((name) => FILE_INPUT.test(name));
  const request = Object.fromEntries(names.map((name) => [name, place.value(name)]));
  const known = Object.values(request).every((value) => typeof value === "string");
  const answer = known ? ask(place, "files", request, run.id) : {};
  const error = answer.error || errorOf(place);
  if (error) return [{ error }];
  const notice = run.outputs[place.id]?.glyph_notices?.[0] ?? answer.notice;
  if (notice) return [{ notice }];
  const encodes = run.encodes.filter(({ loader }) => loader === place.id);
  const isTwin = !("target" in request);
  if (!encodes.length) return [{ hint: isTwin ? "twin_not_run" : "not_run", idle: true }];
  // A twin stands where a smaller node stood, so it shows only the encode with the most to tell.
  const [most] = encodes.toSorted((a, b) => a.earlier - b.earlier || b.status.length - a.status.length);
  return (isTwin ? [most] : encodes).map((encode) => {
    const node = Place.find(encode.node)?.node;
    const showsItself = node?.comfyClass in KINDS && node.graph === app.canvas.graph;
    return { about: encode.node, name: node?.title, list: !showsItself && encode.count && encode, encode };
  });
}

function resultBlocks(place, copyable = false) {
  const [text, error] = [lastRun().outputs[place.id]?.text?.join("\n"), errorOf(place)];
  return [text || error ? { text, error, copyable } : { hint: "no_result", idle: true }];
}

/** Why the last run stopped at this node, until one of its inputs is changed. */
function errorOf(place) {
  const { node_id, current_inputs, exception_message } = lastRun().error ?? {};
  if (!node_id || node_id !== place.id) return undefined;
  const same = ([name, [then]]) => [undefined, then].includes(place.value(name));
  return Object.entries(current_inputs).every(same) ? exception_message.trim() : undefined;
}

function ask(place, ...question) {
  if (!questions.has(place.node)) questions.set(place.node, {});
  return (questions.get(place.node)[place.id] ??= new Question()).ask(...question);
}

/** A reading with the choices as they are now: the server's may be older, or those of a run. */
function clickable(reading, place) {
  const widget = place.widget("choices");
  if (typeof widget?.value !== "string") return { reading };
  const set = (value) => {
    app.canvas.emitBeforeChange(); // For undo, and to mark the workflow as unsaved.
    widget.value = value;
    app.canvas.emitAfterChange();
  };
  const choices = { lines: linesOf(widget.value), clear: () => set("") };
  if (!reading?.as_read.length) return { reading, choices };
  const reasons = reasonsOf(reading.as_read, widget.value);
  const quotes = reading.quotes.map(({ text }, index) => ({ text, left_out: reasons[index] }));
  const toggle = (index) => set(flipped(reading.as_read, widget.value, index));
  return { reading: { ...reading, quotes }, choices, toggle };
}
