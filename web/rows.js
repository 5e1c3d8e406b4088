// Draws what a panel shows. All text goes through textContent, so none of it can act as HTML.

import { say, worded } from "./words.js";

const MAX_ENTRIES = 50; // of those that are sent, and again of those left out

/** One block of `contents.js` as elements. */
export function rowsOf(block) {
  const { title, name, error, notice, action, reading, toggle, inCharge, choices } = block;
  const { list, text, copyable, hint, encode } = block;
  return [
    title && element("title", title),
    name && element("name", name),
    error && element("error", worded(error)),
    notice && element("notice", worded(notice)),
    action && Object.assign(element("action", action.label, "button"), { onclick: action.act }),
    reading && letteringRow(reading, toggle),
    inCharge && element("in-charge", say(`${inCharge}_in_charge`)),
    reading && [element("counts", counts(reading)), notices(reading)],
    choices?.list?.length && choicesRow(choices),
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
  const unlisted = count - rows.filter(Boolean).length;
  return [
    count !== 1 && element("total", say("prompts", { count })),
    rows,
    count > 1 && unlisted > 0 && element("hint", say("unlisted_prompts", { count: unlisted })),
    unshown_notices && element("notice", say("more_notices", { count: unshown_notices })),
  ];
}

/** All of them, since one for a text that is gone would act again if that text came back. */
function choicesRow({ list, areOverruled, clear }) {
  const choices = list.map(({ sign, name, number, isGone }) => {
    if (!sign) return name;
    const entry = say(number ? "numbered_entry" : "entry", { name, number });
    const choice = say(sign === "+" ? "chosen" : "not_chosen", { entry });
    return isGone ? say("gone", { choice }) : choice;
  });
  const phrase = areOverruled ? "overruled_choices" : "choices";
  const row = element("choices", say(phrase, { choices: choices.join(" · ") }));
  row.append(Object.assign(element("action", say("clear"), "button"), { onclick: clear }));
  return row;
}

function resultRows(text, copyable) {
  const result = element("result", text);
  if (!copyable) return result;
  const button = element("action", say("copy"), "button");
  button.onclick = ({ currentTarget: shown }) => {
    // navigator.clipboard is missing when the page comes from another computer over plain HTTP.
    getSelection().selectAllChildren(shown.nextSibling);
    if (!document.execCommand("copy")) return; // It stays selected, for Ctrl+C.
    shown.textContent = say("copied");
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
  const sent = lettering.length && !byt5_tokens ? "not_sent" : "lettering";
  const none = reads_lettering ? "no_lettering" : "no_byt5_input";
  const row = element("lettering", "");
  row.append(element("label", label ?? say(quotes.some(({ left_out }) => !left_out) ? sent : none)));
  const room = { true: MAX_ENTRIES, false: MAX_ENTRIES };
  const shown = quotes.filter(({ left_out, as_read = left_out }) => room[!as_read]-- > 0);
  row.append(...shown.map((quote) => entry(quote, toggle && (() => toggle(quotes.indexOf(quote))))));
  const count = quotes.length - shown.length;
  if (count) row.append(element("label", say("more", { count })));
  return row;
}

/** Its size goes by how it was read, so that a click moves no entry. */
function entry({ text, left_out, as_read = left_out }, toggle) {
  const made = element(left_out ? "left-out" : "entry", "", toggle ? "button" : "span");
  made.append(element("text", text, left_out ? "s" : "span"));
  if (as_read) made.dataset.reason = say(`left_out_${as_read}`);
  if (toggle) {
    made.title = say(left_out ? "include" : "exclude");
    made.ariaPressed = !left_out;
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
