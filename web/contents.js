// What each node's panel shows now, as blocks for `rows.js`.

import { app } from "../../scripts/app.js";
import { lastRun } from "./runs.js";
import { Question } from "./server.js";
import { Place } from "./upstream.js";

const LOADER_INPUTS = ["qwen_name", "byt5_name", "target"];

/** For each node that has a panel: the height to keep free for it, and its blocks. */
export const KINDS = {
  GlyphTextEncode: { height: 140, blocks: promptBlocks },
  GlyphInspectPrompt: { height: 140, blocks: promptBlocks },
  GlyphTextEncodeBatch: { height: 140, blocks: promptBlocks },
  GlyphCLIPLoader: { height: 120, blocks: loaderBlocks },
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
    const title = [place.node.title, place.value("target")].filter(Boolean).join(" · ");
    return blocks.length ? [{ title }, ...blocks] : [];
  });
}

function promptBlocks(place) {
  const run = lastRun();
  const batch = place.node.comfyClass === "GlyphTextEncodeBatch";
  const encode = run.encodes.find(({ node }) => node === place.id);
  const question = place.question();
  if (!question) {
    const reading = run.outputs[place.id]?.glyph_reading?.at(-1) ?? encode?.readings.at(-1);
    const shown = batch ? { list: encode } : { reading: reading && withChoices(reading, place) };
    const toggle = (quote) => choose(place, quote, false);
    return [{ ...shown, toggle, hint: "linked", encode, error: errorOf(place) }];
  }
  const { coded_error: error, unreachable, ...answer } = ask(place, "preview", question.request);
  return [
    {
      list: answer.readings && answer,
      reading: answer.quotes && answer,
      toggle: (quote) => choose(place, quote, true),
      error,
      hint: unreachable ? "unreachable" : question.assumed && "assumed",
      encode,
    },
  ];
}

function loaderBlocks(place) {
  const run = lastRun();
  const request = Object.fromEntries(LOADER_INPUTS.map((name) => [name, place.value(name)]));
  const known = Object.values(request).every((value) => typeof value === "string");
  const error = (known && ask(place, "files", request, run.id).error) || errorOf(place);
  if (error) return [{ error }];
  const encodes = run.encodes.filter(({ loader }) => loader === place.id);
  if (!encodes.length) return [{ hint: "not_run", idle: true }];
  return encodes.map((encode) => {
    const node = Place.find(encode.node)?.node;
    const showsItself = node?.comfyClass in KINDS && node.graph === app.canvas.graph;
    return { about: encode.node, name: node?.title, list: !showsItself && encode, encode };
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

function choicesOf(place) {
  return (place.value("choices") ?? "").split("\n").filter(Boolean);
}

const isAbout = (text) => (line) => line.slice(1).trim() === text.trim();

/** The server cannot be asked about a computed prompt, so clicks since the run are applied here. */
function withChoices(reading, place) {
  const quotes = reading.quotes.map(({ text, left_out }) => {
    const sign = choicesOf(place).findLast(isAbout(text))?.[0];
    const chosen = sign ? sign === "-" && "choice" : left_out !== "choice" && left_out;
    return { text, left_out: chosen };
  });
  return { ...reading, quotes };
}

/** Turns a quote on or off. In a `live` preview, a second click takes the choice back. */
function choose(place, { text, left_out }, live) {
  const widget = place.widget("choices");
  if (!widget) return;
  const lines = choicesOf(place);
  const others = lines.filter((line) => !isAbout(text)(line));
  if (!live || others.length === lines.length) others.push((left_out ? "+" : "-") + text);
  app.canvas.emitBeforeChange(); // For undo, and to mark the workflow as unsaved.
  widget.value = others.join("\n");
  app.canvas.emitAfterChange();
}
