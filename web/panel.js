// Draws a reading of a prompt. All text goes through textContent, so none of it can act as HTML.

const MAX_ENTRIES = 50; // of those that are sent, and again of those left out
const WORDS = {
  en: {
    lettering: "Lettering",
    notSent: "Lettering, not sent to ByT5",
    none: "No lettering",
    noByt5Input: "This target has no ByT5 input. Qwen reads the quotes.",
    more: (count) => `and ${count} more`,
    tokens: "tokens",
    assumed: "No Glyph CLIP Loader was found, so the target and rules are assumed.",
    linked: "An input comes from another node, so this shows the last run.",
    unreachable: "The server did not answer. The preview will try again.",
    lastEncode: "Last encode",
    include: "Click to send it to ByT5",
    exclude: "Click to leave it out",
    reasons: {
      json: "a JSON value",
      html: "an HTML attribute",
      pasted: "the whole prompt",
      emphasis: "single quotes beside other quotes",
      negated: "negated",
      reference: "a style or an artwork",
      speech: "spoken",
      choice: "your choice",
    },
  },
  zh: {
    lettering: "画面文字",
    notSent: "画面文字（未送入 ByT5）",
    none: "没有画面文字",
    noByt5Input: "该目标模型没有 ByT5 输入，引号内的文字由 Qwen 读取。",
    more: (count) => `另有 ${count} 条`,
    tokens: "词元",
    assumed: "未找到 Glyph CLIP 加载器，暂按默认的目标模型和规则显示。",
    linked: "有输入来自其他节点，这里显示上一次运行的结果。",
    unreachable: "服务器没有响应，预览稍后会重试。",
    lastEncode: "上次编码",
    include: "点击以送入 ByT5",
    exclude: "点击以排除",
    reasons: {
      json: "JSON 的值",
      html: "HTML 属性",
      pasted: "整条提示词",
      emphasis: "与其他引号并用的单引号",
      negated: "被否定",
      reference: "风格或作品名",
      speech: "台词",
      choice: "手动排除",
    },
  },
};

/** `reading` is the route's answer, `hint` a key of WORDS, and `status` the last run's summary. */
export function draw(panel, { reading, hint, status }, locale, onToggle) {
  const words = WORDS[locale] ?? WORDS.en;
  const rows = [];
  if (reading?.error) {
    rows.push(element("error", reading.error));
  } else if (reading) {
    rows.push(letteringRow(reading, words, onToggle), element("counts", counts(reading, words)));
    rows.push(...reading.notices.map((notice) => element("notice", notice)));
  }
  if (hint) rows.push(element("hint", words[hint]));
  if (status) rows.push(element("status", `${words.lastEncode} · ${status.replaceAll("\n", " · ")}`));
  panel.replaceChildren(...rows);
}

function letteringRow({ quotes, lettering, reads_lettering, byt5_tokens }, words, onToggle) {
  if (!reads_lettering) return element("none", words.noByt5Input);
  if (!quotes.length) return element("none", words.none);
  const row = element("lettering", "");
  const label = lettering.length && !byt5_tokens ? words.notSent : words.lettering;
  row.append(element("label", quotes.every(({ left_out }) => left_out) ? words.none : label));
  const room = { true: MAX_ENTRIES, false: MAX_ENTRIES };
  const shown = quotes.filter(({ left_out }) => room[!left_out]-- > 0);
  row.append(...shown.map((quote) => quoteButton(quote, words, onToggle)));
  const rest = quotes.length - shown.length;
  if (rest) row.append(element("label", words.more(rest)));
  return row;
}

function quoteButton(quote, words, onToggle) {
  const { text, left_out } = quote;
  const button = element(left_out ? "left-out" : "entry", left_out ? "" : text, "button");
  if (left_out) {
    button.append(element("text", text, "s"), element("reason", words.reasons[left_out], "span"));
  }
  button.title = left_out ? words.include : words.exclude;
  button.onclick = () => onToggle(quote);
  return button;
}

function counts(reading, words) {
  const parts = [`Qwen ${reading.qwen_tokens}/${reading.qwen_limit}`];
  if (reading.byt5_tokens) parts.push(`ByT5 ${reading.byt5_tokens}/${reading.byt5_limit}`);
  return `${parts.join(", ")} ${words.tokens} · ${reading.target} · ${reading.rules}`;
}

function element(role, text, tag = "div") {
  const made = document.createElement(tag);
  made.className = `glyph-${role}`;
  made.dir = "auto";
  made.textContent = text;
  return made;
}
