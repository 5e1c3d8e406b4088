// What a loader's panel shows: one of ours, or one of ComfyUI's under the setting.

import { errorOf, lastRun } from "./runs.js";
import { ask } from "./server.js";
import { isStockLoader } from "./setting.js";
import { Place } from "./upstream.js";

const CHECKED = /^(qwen_name|byt5_name|target|clip_name\d?|text_encoder|ckpt_name|type|device)$/;

/** `showsItself` says whether a node that encodes has a panel of its own in sight. */
export function loaderBlocks(place, showsItself) {
  const run = lastRun();
  const hasRun = hasRunAsChosen(place, run);
  const checked = check(place, run);
  const error = checked.error || (hasRun && errorOf(place));
  if (error) return [{ error }];
  const fallback = hasRun && !run.isBeforeRefresh && run.outputs[place.id]?.glyph_notices?.[0];
  if (fallback) return [{ notice: fallback }];
  const encodes = hasRun ? run.encodes.filter(({ loader }) => loader === place.id) : [];
  const readsLettering = place.node.comfyClass === "GlyphCLIPLoader";
  if (!encodes.length) {
    if (checked.notice) return [{ notice: checked.notice }];
    const hint = readsLettering ? "not_run" : "twin_not_run";
    return isStockLoader(place.node) ? [] : [{ hint, idle: true }];
  }
  // The others stand where a smaller node stood, so they show only the encode with the most to tell.
  const [most] = encodes.toSorted((a, b) => a.earlier - b.earlier || b.status.length - a.status.length);
  return (readsLettering ? encodes : [most]).map((encode) => {
    const node = Place.find(encode.node)?.node;
    const name = isStockLoader(place.node) ? "Glyph Encoder" : node?.title;
    return { about: encode.node, name, list: !showsItself(node) && encode.count && encode, encode };
  });
}

/** What the server says of the files as they are chosen now. Each run looks at them again. */
function check(place, run) {
  const names = place.node.widgets.map(({ name }) => name).filter((name) => CHECKED.test(name));
  const values = Object.fromEntries(names.map((name) => [name, place.value(name)]));
  if (values.device === undefined) delete values.device;
  if (!Object.values(values).every((value) => typeof value === "string")) return {};
  const answer = ask(place, "files", { loader: place.node.comfyClass, values }, run.id);
  return answer.isOutdated ? {} : answer;
}

function hasRunAsChosen(place, run) {
  const then = run.loaders?.[place.id];
  const isSame = ([name, value]) => [undefined, value].includes(place.value(name));
  return Boolean(then) && Object.entries(then).every(isSame);
}
