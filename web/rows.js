// Draws what a panel shows. All text goes through textContent, so none of it can act as HTML.

import { say, worded } from "./words.js";

const MAX_ENTRIES = 50; // of those that are sent, and again of those left out

/** One block of `contents.js` as elements. */
export function rowsOf(block) {
  const { title, name, error, notice, reading, toggle, choices, list, text, copyable, hint, encode } = block;
  return [
    title && element("title", title),
    name && element("name", name),
    error && element("error", worded(error)),
    notice && element("notice", worded(notice)),
    reading && [letteringRow(reading, toggle), element("counts", counts(reading)), notices(reading)],
    choices?.lines.length && choicesRow(choices),
    list && listRows(list),
    text && resultRows(text, copyable),
    hint && element("hint", say(hint)),
    encode && statusRow(encode),
  ]
    .flat(Infinity)
    .filter(Boolean);
}

/** Many prompts, or those of a stock node: only what there is to say of each. */
function listRows({ count, readings, unshown_notices }) {
  const rows = readings.map((reading) => {
    const label = count > 1 ? say("prompt", reading) : undefined;
    const told = reading.quotes.length || reading.notices.length;
    return told && [letteringRow(reading, null, label), notices(reading)];
  });
  return [
    count !== 1 && element("total", say("prompts", { count })),
    rows,
    unshown_notices && element("notice", say("more_notices", { count: unshown_notices })),
  ];
}

/** All of them, since one for a text that is gone would act again if that text came back. */
function choicesRow({ lines, clear }) {
  const row = element("choices", say("choices", { choices: lines.join(" · ") }));
  row.append(Object.assign(element("action", say("clear"), "button"), { onclick: clear }));
  return row;
}

function resultRows(text, copyable) {
  const result = element("result", text);
  if (!copyable) return result;
  const button = element("action", say("copy"), "button");
  button.onclick = () => {
    // navigator.clipboard is missing when the page comes from another computer over plain HTTP.
    getSelection().selectAllChildren(result);
    if (!document.execCommand("copy")) return; // It stays selected, for Ctrl+C.
    button.textContent = say("copied");
    getSelection().empty();
  };
  return [button, result];
}

function notices({ coded_notices }) {
  return coded_notices.map((notice) => element("notice", worded(notice)));
}

function statusRow({ earlier, status }) {
  const parts = [say(earlier ? "earlier_encode" : "last_encode"), ...status.map(worded)];
  return element("status", parts.join(" · "));
}

function letteringRow({ quotes, lettering, reads_lettering, byt5_tokens }, toggle, label) {
  const sent = byt5_tokens ? "lettering" : "not_sent";
  const none = reads_lettering ? "no_lettering" : "no_byt5_input";
  const row = element("lettering", "");
  row.append(element("label", label ?? say(lettering.length ? sent : none)));
  const room = { true: MAX_ENTRIES, false: MAX_ENTRIES };
  const shown = quotes.filter(({ left_out }) => room[!left_out]-- > 0);
  row.append(...shown.map((quote) => entry(quote, toggle && (() => toggle(quotes.indexOf(quote))))));
  const count = quotes.length - shown.length;
  if (count) row.append(element("label", say("more", { count })));
  return row;
}

function entry(quote, toggle) {
  const { text, left_out } = quote;
  const tag = toggle ? "button" : "span";
  const made = left_out ? element("left-out", "", tag) : element("entry", text, tag);
  if (left_out) {
    made.append(element("text", text, "s"), element("reason", say(`left_out_${left_out}`), "span"));
  }
  if (toggle) {
    made.title = say(left_out ? "include" : "exclude");
    made.onclick = toggle;
  }
  return made;
}

function counts(reading) {
  const parts = [`Qwen ${reading.qwen_tokens}${reading.qwen_limit ? `/${reading.qwen_limit}` : ""}`];
  if (reading.byt5_tokens) parts.push(`ByT5 ${reading.byt5_tokens}/${reading.byt5_limit}`);
  return `${parts.join(", ")} ${say("tokens")} · ${reading.target} · ${reading.rules}`;
}

function element(role, text, tag = "div") {
  const made = document.createElement(tag);
  made.className = `glyph-${role}`;
  made.dir = "auto";
  made.textContent = text;
  return made;
}
