// The page's own phrases, and the server's notices, in the language that ComfyUI is set to.

import { app } from "../../scripts/app.js";

const load = async (name) => (await fetch(new URL(`words/${name}.json`, import.meta.url))).json();
const [en, zh] = await Promise.all(["en", "zh"].map(load));

export function words() {
  return app.extensionManager.setting.get("Comfy.Locale") === "zh" ? zh : en;
}

export function say(key, values = {}) {
  return fill(words().phrases[key], values);
}

/** A notice comes in English, with its code and values if it has any. */
export function worded(notice) {
  if (typeof notice === "number") return notice.toLocaleString("en");
  if (!notice?.code) return String(notice);
  const template = words().notices[notice.code];
  return template ? fill(template, notice.values) : notice.text;
}

function fill(template, values) {
  return template.replace(/\{(\w+)\}/g, (_, name) => worded(values[name]));
}
