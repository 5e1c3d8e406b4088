// What each node's panel shows now, as blocks for `rows.js`.

import { app } from "../../scripts/app.js";
import { choicesIn, flipped, reasonsOf } from "./choices.js";
import { loaderBlocks } from "./loader_panel.js";
import { errorOf, lastRun } from "./runs.js";
import { ask } from "./server.js";
import { runsThroughOurs } from "./setting.js";
import { tableBlocks } from "./table_panel.js";
import { Place } from "./upstream.js";
import { say, worded } from "./words.js";

const showsItself = (node) => node?.comfyClass in KINDS && node.graph === app.canvas.graph;
const LOADER = { height: 120, blocks: (place) => loaderBlocks(place, showsItself) };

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
  GlyphPromptsFromTable: { height: 140, blocks: tableBlocks },
  GlyphLoadConditioning: { height: 70, blocks: resultBlocks },
  GlyphSaveConditioning: { height: 50, blocks: resultBlocks },
};

const kindOf = (node) => KINDS[node.comfyClass] ?? (runsThroughOurs(node) ? LOADER : undefined);

export function blocksOf(node) {
  return node.subgraph ? innerBlocks(new Place(node)) : (kindOf(node)?.blocks(new Place(node)) ?? []);
}

/** A subgraph's node shows the prompts that are given from outside, and what its loaders say. */
function innerBlocks(host) {
  const places = host.inside().filter(({ node }) => kindOf(node));
  const isPrompt = ({ node }) => kindOf(node).blocks === promptBlocks;
  const previewed = places.filter((place) => isPrompt(place) && place.takesFrom("text", host));
  const shown = [...previewed, ...places.filter((place) => !isPrompt(place))];
  return shown.flatMap((place) => {
    const all = kindOf(place.node).blocks(place);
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
    const choices = { ...clickable(null, place).choices, areOverruled: true };
    return [{ choices, notice, hint: "read_by_comfyui", encode, error: errorOf(place) }];
  }
  const question = place.question();
  if (!question) {
    const reading = run.outputs[place.id]?.glyph_reading?.at(-1) ?? encode?.readings.at(-1);
    const shown = batch ? { list: encode } : clickable(reading, place);
    return [{ ...shown, hint: "linked", encode, error: errorOf(place) }];
  }
  const answer = ask(place, "preview", question.request);
  return [
    {
      list: answer.readings && answer,
      ...clickable(answer.quotes && answer, place),
      error: answer.error,
      hint: answer.unreachable ? "unreachable" : question.assumed && "assumed",
      encode,
    },
  ];
}

function resultBlocks(place, copyable = false) {
  const [text, error] = [lastRun().outputs[place.id]?.text?.join("\n"), errorOf(place)];
  if (!text && !error) return [{ hint: "no_result", idle: true }];
  if (!text || !copyable) return [{ text: text && worded(text), error }];
  // A report to copy is for the developers, and stays in English. Its verdict is for the user.
  const [verdict] = text.split("\n");
  return [{ name: worded(verdict) !== verdict && worded(verdict), text, error, copyable }];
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
  const inCharge = inputInCharge(reading, place);
  const list = choicesIn(widget.value, inCharge ? undefined : reading?.as_read);
  const choices = { list, areOverruled: Boolean(inCharge), clear: () => set("") };
  if (inCharge || !reading?.as_read.length) return { reading, choices, inCharge };
  const reasons = reasonsOf(reading.as_read, widget.value);
  const quotes = reading.quotes.map(({ text }, index) => {
    return { text, left_out: reasons[index], as_read: reading.as_read[index].left_out };
  });
  const toggle = (index) => set(flipped(reading.as_read, widget.value, index));
  return { reading: { ...reading, quotes }, choices, toggle };
}

/** The input that overrules the prompt's quotes and the user's choices, if one does. */
function inputInCharge(reading, place) {
  if (!reading?.reads_lettering) return undefined;
  if (place.value("no_lettering")) return "no_lettering";
  const wasGiven = reading.quotes.length > reading.as_read.length;
  return (place.value("lettering")?.trim() ?? wasGiven) ? "lettering" : undefined;
}
