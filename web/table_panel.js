// What the panel of Glyph Prompts From Table shows, as blocks for `rows.js`.

import { app } from "../../scripts/app.js";
import { errorOf, lastRun } from "./runs.js";
import { ask } from "./server.js";
import { say } from "./words.js";

const PASTED = "(pasted text)";
const INPUTS = [
  ...["file", "text", "template", "column", "lettering_column", "name_column"],
  ...["quoting", "sheet", "encoding", "region"],
];

let visits = 0; // Someone who comes back from Excel may have changed the file.
addEventListener("focus", () => visits++);

export function tableBlocks(place) {
  const request = Object.fromEntries(INPUTS.map((name) => [name, place.value(name)]));
  if (Object.values(request).includes(undefined)) {
    const table = lastRun().outputs[place.id]?.glyph_table?.at(-1);
    return [...rowsAndNotices(table), { error: errorOf(place), hint: "linked" }];
  }
  if ([PASTED, ""].includes(request.file) && !request.text?.trim()) return [{ hint: "no_table", idle: true }];
  const answer = ask(place, "table", request, [lastRun().id, visits]);
  if (answer.unreachable) return [{ hint: "unreachable" }];
  if (answer.error) return [{ error: answer.error, action: answer.needs_region && regionOffer(place) }];
  return rowsAndNotices(answer);
}

function rowsAndNotices({ count, prompts, notices } = {}) {
  if (!count) return [];
  return [
    { title: say("prompts", { count }) },
    ...prompts.map((prompt, index) => ({ name: `${index + 1}. ${prompt}` })),
    ...notices.map((notice) => ({ notice })),
  ];
}

/** The browser's region goes into the workflow, which then gives the same prompts everywhere. */
function regionOffer(place) {
  const { language, region: country } = new Intl.Locale(navigator.language).maximize();
  if (!country) return undefined;
  const isMainLanguage = new Intl.Locale("und", { region: country }).maximize().language === language;
  const region = isMainLanguage && /^\D/.test(country) ? country : `${language}-${country}`;
  const act = () => {
    app.canvas.emitBeforeChange();
    place.widget("region").value = region;
    app.canvas.emitAfterChange();
  };
  return { label: say("use_region", { region }), act };
}
