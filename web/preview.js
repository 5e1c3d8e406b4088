// The live preview on Glyph Text Encode and Glyph Inspect Prompt. The server reads the prompt.

import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";
import { draw } from "./panel.js";
import { questionOf, widgetOf } from "./upstream.js";

const NODES = ["GlyphTextEncode", "GlyphInspectPrompt"];
const TICK_MS = 150;
const RETRY_MS = 3000;
const HEIGHT = 140;
const LETTERING_HEIGHT = 60;

const previews = new WeakMap();

class Preview {
  seen; // The question at the last tick, as JSON.
  asked; // The question that the panel shows or awaits.
  lastRun = {};

  constructor(node) {
    this.node = node;
    this.panel = document.createElement("div");
    this.panel.className = "glyph-preview";
    const widget = node.addDOMWidget("glyph_preview", "glyph_preview", this.panel, {
      serialize: false, // Keeps it out of the queued prompt,
      getMinHeight: () => HEIGHT,
      getMaxHeight: () => HEIGHT,
    });
    widget.serialize = false; // and this out of the saved workflow.
  }

  /** Asks once the question has stood still for a tick. */
  tick() {
    // Undo makes new nodes, but Nodes 2.0 goes on showing the panel of the old one with this id.
    if (!this.panel.isConnected) {
      const shown = `[data-node-id="${CSS.escape(this.node.id)}"] .glyph-preview`;
      document.querySelector(shown)?.replaceWith(this.panel);
    }
    const question = questionOf(this.node);
    const key = JSON.stringify(question);
    if (key === this.seen && key !== this.asked) this.ask(question, key);
    this.seen = key;
  }

  async ask(question, key) {
    this.asked = key;
    this.pending?.abort();
    const { signal } = (this.pending = new AbortController());
    if (!question) return this.show(null, "linked");
    try {
      const response = await api.fetchApi("/glyph_encoder/preview", {
        method: "POST",
        headers: { "Content-Type": "application/json" },
        body: JSON.stringify(question.request),
        signal,
      });
      const reading = await response.json();
      if (!signal.aborted) this.show(reading, question.assumed ? "assumed" : null);
    } catch {
      if (signal.aborted) return;
      this.show(null, "unreachable");
      setTimeout(() => {
        if (!signal.aborted) this.asked = undefined;
      }, RETRY_MS);
    }
  }

  ran(output) {
    this.lastRun = { reading: output?.glyph_reading?.at(-1), status: output?.glyph_status?.at(-1) };
    this.show(this.reading, this.hint);
  }

  /** Turns a quote on or off. A second click takes the choice back. */
  toggle({ text, left_out }) {
    const widget = widgetOf(this.node, "choices");
    if (!widget) return;
    const lines = widget.value.split("\n").filter(Boolean);
    const others = lines.filter((line) => line.slice(1).trim() !== text.trim());
    if (others.length === lines.length) others.push((left_out ? "+" : "-") + text);
    app.canvas.emitBeforeChange(); // For undo, and to mark the workflow as unsaved.
    widget.value = others.join("\n");
    app.canvas.emitAfterChange();
    // The server cannot be asked about a computed prompt, so its last reading is corrected here.
    for (const quote of this.hint === "linked" ? this.lastRun.reading.quotes : []) {
      if (quote.text === text) quote.left_out = left_out ? null : "choice";
    }
    this.show(this.reading, this.hint);
  }

  show(reading, hint) {
    Object.assign(this, { reading, hint });
    const shown = hint === "linked" ? this.lastRun.reading : reading;
    const locale = app.extensionManager.setting.get("Comfy.Locale");
    const state = { reading: shown, hint, status: this.lastRun.status };
    draw(this.panel, state, locale, (quote) => this.toggle(quote));
  }
}

app.registerExtension({
  name: "GlyphEncoder.Preview",

  setup() {
    const href = new URL("preview.css", import.meta.url);
    document.head.append(Object.assign(document.createElement("link"), { rel: "stylesheet", href }));
    // Looking is cheap, and no one event covers typing, rewiring, undo and edits further upstream.
    setInterval(() => {
      for (const node of app.canvas.graph?.nodes ?? []) previews.get(node)?.tick();
    }, TICK_MS);
  },

  nodeCreated(node) {
    if (!NODES.includes(node.comfyClass)) return;
    const preview = new Preview(node);
    previews.set(node, preview);
    // The classic canvas shows advanced inputs, and would give this one half the prompt's room.
    const lettering = node.widgets.find(({ name }) => name === "lettering");
    if (lettering) lettering.options.getMaxHeight = () => LETTERING_HEIGHT;
    // The panel is how this one is edited. The two canvases each have their own flag.
    const choices = node.widgets.find(({ name }) => name === "choices");
    choices.hidden = choices.options.hidden = true;
    node.setSize([node.size[0], node.size[1] + HEIGHT]);
    const onExecuted = node.onExecuted;
    node.onExecuted = function (output) {
      onExecuted?.call(this, output);
      preview.ran(output);
    };
  },
});
