// The setting that runs ComfyUI's loaders through ours. nodes/stock_loaders.py reads it at each run.

import { app } from "../../scripts/app.js";
import { post } from "./server.js";
import { say } from "./words.js";

const ID = "GlyphEncoder.StockLoaders";

let told = { forced: null, loaders: [] }; // by the server. An environment variable may force it.

/** Also those of ComfyUI-GGUF, if that pack is installed. */
export function isStockLoader(node) {
  return told.loaders.includes(node.comfyClass);
}

export function runsThroughOurs(node) {
  return isStockLoader(node) && (told.forced ?? app.extensionManager.setting.get(ID));
}

async function askServer() {
  told = await post("setting", {});
}

app.registerExtension({
  name: "GlyphEncoder.Setting",
  settings: [
    {
      id: ID,
      category: ["Glyph Encoder", "Glyph Encoder", "StockLoaders"],
      name: "Use Glyph Encoder for ComfyUI's loaders",
      tooltip:
        "Load CLIP, DualCLIPLoader, LTX's loader and the GGUF CLIP loaders then use Glyph Encoder, from " +
        "the next run. Your workflows do not change.",
      type: "boolean",
      defaultValue: false,
      onChange(value, old) {
        if (old === undefined || (told.forced ?? value) === value) return;
        const detail = say("setting_forced", { value: Number(told.forced) });
        app.extensionManager.toast.add({ severity: "warn", summary: "Glyph Encoder", detail });
      },
    },
  ],

  async setup() {
    app.api.addEventListener("reconnected", askServer); // It may have started with other variables.
    await askServer();
  },
});
