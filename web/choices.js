// The `choices` input, which holds the user's clicks. text_encoders/prompt/choices.py reads it too.
// `asRead` has the name of each entry, and why the quote reader left it out, if it did.

const CHOICE = /^([1-9]\d{0,5})?([+-])(.*)$/s;

export function linesOf(choices) {
  return choices.normalize().split(/[\r\n]/).map((line) => line.trim()).filter(Boolean);
}

function parsed(line) {
  const [, number, sign, name] = CHOICE.exec(line) ?? [];
  return { number: Number(number), sign, name: name?.trim() };
}

/** For each entry, why it is left out under these choices, or null. */
export function reasonsOf(asRead, choices) {
  const [all, seen] = [linesOf(choices).map(parsed), new Map()];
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
  const equals = [...asRead.keys()].filter((each) => asRead[each].name === name);
  const lines = equals.flatMap((each, place) => {
    if (isSent[each] === !asRead[each].left_out) return [];
    return `${equals.length > 1 ? place + 1 : ""}${isSent[each] ? "+" : "-"}${name}`;
  });
  return [...linesOf(choices).filter((line) => parsed(line).name !== name), ...lines].join("\n");
}
