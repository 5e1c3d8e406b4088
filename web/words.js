// The page's own phrases, and the server's messages, in the language that ComfyUI is set to.

import { app } from "../../scripts/app.js";
import { Catalogue } from "./messages.js";

const load = async (name) => (await fetch(new URL(`words/${name}.json`, import.meta.url))).json();
const [en, zh, zhMessages] = await Promise.all(["en", "zh", "zh-messages"].map(load));
zh.catalogue = new Catalogue(zhMessages);

const MESSAGES = ["reason", "cause", "error", "kernels", "step"]; // Other values may be the user's own text.

export function words() {
  return app.extensionManager.setting.get("Comfy.Locale") === "zh" ? zh : en;
}

export function say(key, values = {}) {
  return fill(words().phrases[key], values);
}

/** A message comes in English: as plain text, or as a notice with its code and values. */
export function worded(message) {
  const { catalogue, notices } = words();
  if (!message?.code) return catalogue?.translate(String(message)) ?? String(message);
  const template = notices[message.code];
  return template ? fill(template, message.values) : message.text;
}

function fill(template, values) {
  return template.replace(/\{(\w+)\}/g, (_, name) => {
    const value = values[name];
    if (typeof value === "number") return value.toLocaleString("en");
    return value?.code || MESSAGES.includes(name) ? worded(value) : String(value);
  });
}
