// Translates a message by its English wording, since ComfyUI gives the page only an error's text.
// devtools/messages.py lists the sentences of the source, and describes the catalogue.

const SENTENCE_END = /(?<=\.) +/;
const LONGEST = 600; // A longer sentence is mostly someone's text, and slow to match.
const QUOTED = /(?<!\w)'[^'\n]*\p{L}[^'\n]*'(?!\w)/gu; // the user's own text
const MASK = /\uE000(\d+)\uE000/g;
const WORDS = /(?:^|\s)[a-z]+ [a-z]+\b/;

export class Catalogue {
  constructor({ sentences, pieces }) {
    const pairs = Object.entries({ ...sentences, ...pieces }).filter(([, translation]) => translation);
    this.entries = pairs.map(([english, translation]) => {
      const parts = english.split("{}");
      // A sentence may follow the place that it is about, and a clause may follow its subject.
      const lead = /^[a-z]/.test(english) && english.includes(" ") ? "(?:(.+) ())?" : "(?:(.+)(: ))?";
      const pattern = RegExp(`^${parts[0] ? lead : "()()"}${parts.map(escaped).join("(.*?)")}$`);
      const known = parts.join("");
      return { pattern, translation, parts, weight: known.length, isVague: /^[a-z ]{0,7}$/.test(known) };
    });
  }

  translate(message) {
    const translateLine = (line) =>
      line.split(SENTENCE_END).map((sentence) => {
        const { text, weight } = this.best(sentence.replace(/\.$/, ""), new Map());
        return weight ? text + (sentence.endsWith(".") ? "。" : "") : `${sentence} `;
      });
    const quoted = [];
    const masked = message.replace(QUOTED, (text) => `\uE000${quoted.push(text) - 1}\uE000`);
    const lines = masked.split("\n").map((line) => translateLine(line).join("").trimEnd());
    return lines.join("\n").replace(MASK, (mask, at) => quoted[at] ?? mask);
  }

  /** The reading in which most of the text is known. Its `weight` is that number of characters. */
  best(text, seen) {
    if (seen.has(text)) return seen.get(text);
    seen.set(text, { text, weight: 0 });
    if (text.length > LONGEST) return seen.get(text);
    for (const { pattern, translation, parts, weight, isVague } of this.entries) {
      if (!parts.every((part) => text.includes(part))) continue;
      const [whole, lead = "", colon, ...found] = pattern.exec(text) ?? [];
      if (!whole) continue;
      const [subject, ...values] = [lead, ...found].map((each) => this.best(each, seen));
      // "{} is {}" would fit any sentence.
      if (isVague && values.some((each) => !each.weight && WORDS.test(each.text))) continue;
      const total = [subject, ...values].reduce((sum, each) => sum + each.weight, weight);
      if (total + (lead && !colon ? 1 : 0) <= seen.get(text).weight) continue; // A subject wins a tie.
      let next = 0;
      const filled = translation.replace(/\{(\d?)\}/g, (_, at) => values[at ? at - 1 : next++].text);
      seen.set(text, { text: subject.text + (colon ? "：" : lead && " ") + filled, weight: total });
    }
    return seen.get(text);
  }
}

function escaped(text) {
  return text.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&");
}
