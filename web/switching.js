// The commands that switch a workflow to the pack and back. The server says what each node becomes.

import { app } from "../../scripts/app.js";
import { edit } from "./replace.js";
import { post } from "./server.js";
import { isStockLoader } from "./setting.js";
import { belongsToPack, linkOf, Place } from "./upstream.js";
import { say, worded } from "./words.js";

const TOAST_MS = 10_000;

const isStock = ({ node }) => isStockLoader(node);
const isOurs = ({ node }) => belongsToPack(node);

async function switchNodes(nodes, nothingFound) {
  const steps = await Promise.all([...new Set(nodes)].map(stepFor)).catch(() => null);
  if (!steps?.length) return tell("warn", say(steps ? nothingFound : "no_answer"));
  // The user may have left the tab, or undone something, while the server read the files.
  const present = new Set(Place.all().map(({ node }) => node));
  if (!nodes.every((node) => present.has(node))) return;

  const taken = steps.filter(({ reason }) => !reason);
  const lines = steps.map(lineOf);
  if (taken.length) {
    const changeLive = () => withoutDeadInputs(() => taken.forEach((step) => step.prepare()));
    const swaps = taken.filter(({ type }) => type);
    const fault = await edit(changeLive, swaps, () => swaps.flatMap(faultsOf).join("\n"));
    if (fault) return tell("error", say("undone"), [fault]);
  }
  const clean = steps.every(({ reason, losses }) => !reason && !losses.length);
  tell(clean ? "success" : "warn", say("switched", { done: taken.length, all: steps.length }), lines);
}

/** What becomes of a node, which is the same for every use of its subgraph. */
async function stepFor(node) {
  const places = Place.all().filter((place) => place.node === node);
  const names = (node.widgets ?? []).filter((w) => w.serialize !== false).map(({ name }) => name);
  const plans = await Promise.all(
    places.map((place) => {
      const values = Object.fromEntries(names.map((name) => [name, place.value(name) ?? null]));
      return post("switch", { type: node.type, values });
    }),
  );
  const refusal = plans.find(({ reason, error }) => reason || error);
  if (refusal) return { node, reason: refusal.reason ?? refusal.error };

  const [{ type, carried, values, losses }] = plans;
  const outside = new Map(); // new values for the promoted widgets that stand for this node's
  for (const [use, plan] of plans.entries()) {
    if (JSON.stringify([plan.type, plan.carried]) !== JSON.stringify([type, carried])) {
      return { node, reason: say("uses_differ") };
    }
    for (const [name, value] of Object.entries(plan.values)) {
      const { widget, passed, shared } = places[use].source(carried[name]);
      if (!isLinked(node, carried[name])) {
        if (value !== values[name]) return { node, reason: say("uses_differ") };
      } else if (widget && passed.length && !shared && (outside.get(widget) ?? value) === value) {
        outside.set(widget, value);
      } else {
        return { node, reason: say("shared_input", { input: carried[name] }) };
      }
    }
  }

  // The first output is kept or passed on. A node that only shows another one goes with it.
  const passesOn = type || node.inputs[0]?.type === node.outputs[0].type;
  const readers = node.outputs.slice(passesOn ? 1 : 0).flatMap(({ links }) => links ?? []);
  const viewers = readers.map((id) => node.graph.getNodeById(node.graph.getLink(id).target_id));
  if (viewers.some((viewer) => viewer?.type !== "PreviewAny" || viewer.isOutputConnected(0))) {
    return { node, reason: say("output_in_use") };
  }
  losses.push(...viewers.map(({ title }) => say("viewer_removed", { title })));

  const uses = places.map((place, use) => {
    const kept = Object.entries(carried).map(([name, old]) => [name, place.value(old)]);
    return { id: place.id, values: { ...Object.fromEntries(kept), ...plans[use].values } };
  });
  // Behind a link that only a run can follow, the widget keeps its own value for the day it is unlinked.
  const ownValue = (name) => node.widgets?.find((each) => each.name === carried[name])?.value;
  const widgets = Object.entries(uses[0].values).map(([name, value]) => [name, value ?? ownValue(name)]);
  const prepare = () => {
    for (const [widget, value] of outside) widget.value = value;
    for (const viewer of viewers) viewer.graph?.remove(viewer);
    if (!type && passesOn) node.connectInputToOutput();
    if (!type) return node.graph.remove(node);
    node.inputs.forEach(({ name }, slot) => {
      if (isLinked(node, name) && !Object.values(carried).includes(name)) node.disconnectInput(slot);
    });
  };
  return { node, type, carried, values: Object.fromEntries(widgets), uses, losses, prepare };
}

/** Makes a change, and removes each input of a subgraph that it leaves with nothing to feed. */
function withoutDeadInputs(change) {
  const subgraphs = [...app.rootGraph.subgraphs.values()];
  const used = subgraphs.flatMap((graph) =>
    graph.inputs.filter(({ linkIds }) => linkIds.length).map((input) => ({ graph, input })),
  );
  change();
  // Removing one may leave the subgraph around it with another.
  const isDead = ({ graph, input }) => graph.inputs.includes(input) && !input.linkIds.length;
  for (let dead; (dead = used.find(isDead)); ) dead.graph.removeInput(dead.input);
}

/** Reads a new node back. The page decides how a workflow is loaded, and each release may differ. */
function faultsOf({ type, uses }) {
  return uses.flatMap(({ id, values }) => {
    const place = Place.find(id);
    if (place?.node.type !== type) return say("wrong_node", { id, type });
    return Object.entries(values)
      .filter(([input, wanted]) => place.value(input) !== wanted) // A computed one must stay undefined.
      .map(([input, wanted]) => say("wrong_value", { id, input, wanted, found: place.value(input) }));
  });
}

function isLinked(node, name) {
  return node.inputs.some((input) => input.name === name && linkOf(node, input));
}

function lineOf({ node, reason, type, carried, values, losses }) {
  const name = [node.graph.name, `${node.title} #${node.id}`].filter(Boolean).join(" › ");
  if (reason) return say("left_alone", { name, reason });
  const model = values.target ?? (carried.type === "target" && values.type);
  const became = [LiteGraph.getNodeType(type)?.title, model].filter(Boolean);
  const outcome = say(type ? "became" : "removed", { name, became: became.join(", ") });
  return [outcome, ...losses.map(worded)].join(" ");
}

function tell(severity, summary, lines = []) {
  const life = severity === "success" || !lines.length ? TOAST_MS : undefined; // until it is closed
  app.extensionManager.toast.add({ severity, summary, detail: lines.join("\n\n"), life });
}

const nodesOf = (places, wanted) => places.filter(wanted).map(({ node }) => node);

const COMMANDS = [
  {
    id: "GlyphEncoder.SwitchToGlyph",
    label: () => say("switch_to_glyph"),
    function: () => switchNodes(nodesOf(Place.all(), isStock), "no_stock_loader"),
  },
  {
    id: "GlyphEncoder.SwitchToStock",
    label: () => say("switch_to_stock"),
    function: () => switchNodes(nodesOf(Place.all(), isOurs), "no_glyph_node"),
  },
];

app.registerExtension({
  name: "GlyphEncoder.Switching",
  commands: COMMANDS,
  menuCommands: [{ path: ["Edit"], commands: COMMANDS.map(({ id }) => id) }],

  getCanvasMenuItems() {
    const offered = [isStock, isOurs].map((wanted) => Place.all().some(wanted));
    const commands = COMMANDS.filter((_, index) => offered[index]);
    return commands.map((command) => ({ content: command.label(), callback: command.function }));
  },

  /** Also on a subgraph's node, for the loaders inside it. */
  getNodeMenuItems(node) {
    const place = new Place(node);
    const loaders = nodesOf([place, ...place.inside()], isStock);
    return loaders.length ? [{ content: say("replace_loader"), callback: () => switchNodes(loaders) }] : [];
  },
});
