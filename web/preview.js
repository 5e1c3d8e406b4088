// Gives the pack's nodes their panels, and keeps those up to date.

import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";
import { blocksOf, KINDS } from "./contents.js";
import { AddedPanel, NARROWEST, Panel } from "./panel.js";
import { forgetFaults, watchRuns } from "./runs.js";
import { askAllAgain } from "./server.js";
import { belongsToPack, Place } from "./upstream.js";
import { worded, words } from "./words.js";

const TICK_MS = 150;
const LETTERING_HEIGHT = 60;
const PROMPT_HEIGHT = 100;
const TOAST_MS = 20_000;

const panels = new WeakMap();
let ofSubgraphs = []; // the panels of the subgraph nodes at the last tick
let refusals = []; // whose cause has been told

// Looking is cheap, and no one event covers typing, rewiring, undo and edits further upstream.
function tick() {
  lookForRefusal();
  const nodes = app.canvas.graph?.nodes ?? [];
  for (const node of nodes) {
    const blocks = blocksOf(node);
    if (blocks.length && !panels.has(node)) panels.set(node, new AddedPanel(node));
    panels.get(node)?.show(blocks);
  }
  for (const panel of ofSubgraphs) if (!nodes.includes(panel.node)) panel.remove();
  ofSubgraphs = nodes.filter((node) => node.subgraph && panels.has(node)).map((node) => panels.get(node));
}

/** ComfyUI's own message says only that the run failed, and keeps the cause in its details. */
function tellCause(cause) {
  const detail = worded(cause);
  app.extensionManager.toast.add({ severity: "error", summary: "Glyph Encoder", detail, life: TOAST_MS });
}

function onFailure({ detail: { node_type, exception_type, exception_message } }) {
  const ours = belongsToPack(LiteGraph.getNodeType(node_type)?.prototype);
  if (ours || exception_type.includes(".text_encoders.errors.")) tellCause(exception_message.trim());
}

/** No event tells of a workflow that was refused before it ran. */
function lookForRefusal() {
  const found = app.extensionManager.lastNodeErrors;
  const causes = Object.entries(found ?? {})
    .filter(([id]) => belongsToPack(Place.find(id)?.node))
    .flatMap(([, { errors }]) => errors.filter(({ type }) => type === "custom_validation_failed"))
    .map(({ details }) => details.replace(/^\w+ - /, ""));
  for (const cause of new Set(causes)) if (!refusals.includes(cause)) tellCause(cause);
  refusals = causes;
}

function arrange(widget) {
  // The classic canvas shows advanced inputs, and would give this one half the prompt's room.
  if (widget.name === "lettering") widget.options.getMaxHeight = () => LETTERING_HEIGHT;
  // A panel that grows takes the prompt's room first, but not all of it.
  const hasGrown = () => panels.get(widget.node)?.hasGrown;
  if (widget.name === "text") widget.options.getMinHeight = () => hasGrown() ? PROMPT_HEIGHT : undefined;
  // The panel is how this one is edited. The two canvases each have their own flag.
  if (widget.name === "choices") widget.hidden = widget.options.hidden = true;
  // The classic canvas labels a text box by its placeholder, which it leaves in English.
  if (widget.element?.placeholder && widget.label !== widget.name) {
    widget.element.placeholder = words().placeholders[widget.name] ?? widget.label;
  }
}

app.registerExtension({
  name: "GlyphEncoder.Preview",

  setup() {
    const href = new URL("preview.css", import.meta.url);
    document.head.append(Object.assign(document.createElement("link"), { rel: "stylesheet", href }));
    watchRuns();
    api.addEventListener("execution_error", onFailure);
    setInterval(tick, TICK_MS);
  },

  refreshComboInNodes() {
    forgetFaults();
    askAllAgain();
  },

  nodeCreated(node) {
    if (belongsToPack(node)) node.widgets?.forEach(arrange);
    const height = KINDS[node.comfyClass]?.height;
    if (!height) return;
    panels.set(node, new Panel(node, height));
    node.setSize([Math.max(node.size[0], NARROWEST), node.size[1] + height]);
  },
});
