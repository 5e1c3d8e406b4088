// Draws a reading of a prompt. All text goes through textContent, so none of it can act as HTML.

const MAX_ENTRIES = 50;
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
  },
};

/** `reading` is the route's answer, `hint` a key of WORDS, and `status` the last run's summary. */
export function draw(panel, { reading, hint, status }, locale) {
  const words = WORDS[locale] ?? WORDS.en;
  const rows = [];
  if (reading?.error) {
    rows.push(element("error", reading.error));
  } else if (reading) {
    rows.push(letteringRow(reading, words), element("counts", counts(reading, words)));
    rows.push(...reading.notices.map((notice) => element("notice", notice)));
  }
  if (hint) rows.push(element("hint", words[hint]));
  if (status) rows.push(element("status", `${words.lastEncode} · ${status.replaceAll("\n", " · ")}`));
  panel.replaceChildren(...rows);
}

function letteringRow({ lettering, reads_lettering, byt5_tokens }, words) {
  if (!reads_lettering) return element("none", words.noByt5Input);
  if (!lettering.length) return element("none", words.none);
  const row = element("lettering", "");
  row.append(element("label", byt5_tokens ? words.lettering : words.notSent));
  row.append(...lettering.slice(0, MAX_ENTRIES).map((entry) => element("entry", entry)));
  if (lettering.length > MAX_ENTRIES) {
    row.append(element("label", words.more(lettering.length - MAX_ENTRIES)));
  }
  return row;
}

function counts(reading, words) {
  const parts = [`Qwen ${reading.qwen_tokens}/${reading.qwen_limit}`];
  if (reading.byt5_tokens) parts.push(`ByT5 ${reading.byt5_tokens}/${reading.byt5_limit}`);
  return `${parts.join(", ")} ${words.tokens} · ${reading.target} · ${reading.rules}`;
}

function element(role, text) {
  const made = document.createElement("div");
  made.className = `glyph-${role}`;
  made.dir = "auto";
  made.textContent = text;
  return made;
}
