// The `choices` input, which holds the user's clicks. text_encoders/prompt/choices.py reads it in the
// same way, and has its format. `asRead` has each entry's name, the words `before` and `after` it, and
// why the quote reader left it out, if it did.

const CHOICE = /^(?:([1-9]\d{0,5})(?:\/([1-9]\d{0,5})\[([^|\]]*)\|([^|\]]*)\])?)?([+-])(.*)$/s;
const MOST_EQUALS = 100;

function linesOf(choices) {
  return choices.normalize().split(/[\r\n]/).map((line) => line.trim()).filter(Boolean);
}

function parsed(line) {
  const [, number = 0, count = 0, before, after, sign, name = line] = CHOICE.exec(line) ?? [];
  return { number: Number(number), count: Number(count), before, after, sign, name: name.trim() };
}

/** Each choice, with the `number` that its entry has now (0 for all), and whether that `isGone`. */
export function choicesIn(choices, asRead) {
  return linesOf(choices).map(parsed).map((choice) => {
    const { sign, name } = choice;
    if (!asRead) return { sign, name, number: choice.number };
    const equals = asRead.filter((each) => each.name === name);
    const number = choice.count ? numberNow(equals, choice) : choice.number;
    const isGone = choice.number ? !equals[number - 1] : !equals.length;
    return { sign, name, number: equals.length > 1 && !isGone ? number : 0, isGone };
  });
}

const endsIn = (words, end) => Boolean(end) && ` ${words}`.endsWith(` ${end}`);
const startsWith = (words, start) => Boolean(start) && `${words} `.startsWith(`${start} `);

function numberNow(equals, { number, count, before, after }) {
  const ranks = equals.slice(0, MOST_EQUALS).map((each, index) => {
    const [sides, place] = [endsIn(each.before, before) + startsWith(each.after, after), index + 1];
    return sides && 4 * sides + 2 * (place === number) + (place === number + equals.length - count);
  });
  const best = Math.max(0, ...ranks);
  if (best) return ranks.lastIndexOf(best) + 1;
  return equals.length === count || !(before || after) ? number : 0;
}

/** For each entry, why it is left out under these choices, or null. */
export function reasonsOf(asRead, choices) {
  const all = choicesIn(choices, asRead).filter(({ sign, isGone }) => sign && !isGone);
  const seen = new Map();
  return asRead.map(({ name, left_out }) => {
    const number = (seen.get(name) ?? 0) + 1;
    seen.set(name, number);
    const choice = all.findLast((each) => each.name === name && (each.number || number) === number);
    return choice ? (choice.sign === "+" ? null : "choice") : left_out;
  });
}

/** The choices with one entry flipped. For its text, only what differs from the reading is kept. */
export function flipped(asRead, choices, index) {
  const { name } = asRead[index];
  const isSent = reasonsOf(asRead, choices).map((reason) => !reason);
  isSent[index] = !isSent[index];
  const equals = asRead.filter((each) => each.name === name);
  const lines = asRead.flatMap((entry, at) => {
    if (entry.name !== name || isSent[at] === !entry.left_out) return [];
    return `${equals.length > 1 ? markOf(entry, equals) : ""}${isSent[at] ? "+" : "-"}${name}`;
  });
  return [...linesOf(choices).filter((line) => parsed(line).name !== name), ...lines].join("\n");
}

/** An entry's number, and the fewest words on each side that none of its equals has there. */
function markOf(entry, equals) {
  const number = equals.indexOf(entry) + 1;
  if (equals.length > MOST_EQUALS) return number;
  const fewest = (side, take, matches) => {
    const words = entry[side].split(" ");
    const isOwn = (part) => !equals.some((each) => each !== entry && matches(each[side], part));
    return words.map((_, at) => take(words, at + 1).join(" ")).find(isOwn) ?? "";
  };
  const before = fewest("before", (words, count) => words.slice(-count), endsIn);
  const after = fewest("after", (words, count) => words.slice(0, count), startsWith);
  return `${number}/${equals.length}[${before}|${after}]`;
}
