// Puts one node in the place of another. It edits the saved form of the workflow, in which links,
// reroutes and promoted widgets refer to a node by its id, and so stay as they are.

import { app } from "../../scripts/app.js";
import { grow, restore } from "./layout.js";
import { belongsToPack } from "./upstream.js";

/**
 * `changeLive` edits the graph as it is, and then `swaps` are made. One undo reverts it all. If
 * `faultOf` then finds something wrong, the workflow is put back as it was, and that is returned.
 */
export async function edit(changeLive, swaps, faultOf) {
  const tracker = app.extensionManager.workflow.activeWorkflow.changeTracker;
  const saved = () => JSON.parse(JSON.stringify(app.rootGraph.serialize()));
  const load = async (workflow) => {
    await tracker.updateState([workflow], []); // as undo does: same tab, same view
    // Some stock nodes settle their types in the next frame, which would make a second step.
    await nextFrame();
    await nextFrame();
  };
  app.canvas.emitBeforeChange();
  app.canvas.emitAfterChange(); // What the user did last is a step of its own.
  const [before, original] = [tracker.activeState, saved()];
  app.canvas.emitBeforeChange();
  let fault;
  try {
    changeLive();
    const workflow = saved();
    const graphs = [workflow, ...(workflow.definitions?.subgraphs ?? [])];
    const graphOf = ({ node }) => (node.graph === app.rootGraph ? workflow : graphs.find(sameId(node.graph)));
    for (const swap of swaps) if (belongsToPack(swap.node)) restore(graphOf(swap));
    for (const swap of swaps) {
      replace(graphOf(swap), swap);
      renameAppInputs(workflow, swap);
    }
    await load(workflow);
    fault = faultOf();
  } catch (error) {
    fault = String(error);
  }
  try {
    if (fault) await load(original);
  } finally {
    tracker.activeState = before;
    app.canvas.emitAfterChange();
  }
  return fault;
}

const nextFrame = () => new Promise(requestAnimationFrame);
const sameId = (wanted) => (each) => String(each.id) === String(wanted.id);

/** `carried` names the old input of each new one, and `values` are those of the new widgets. */
function replace(graph, { node, type, carried, values }) {
  const old = graph.nodes.find(sameId(node));
  const made = LiteGraph.createNode(type);
  const { inputs, outputs, properties } = JSON.parse(JSON.stringify(made.serialize()));
  inputs.forEach((input, slot) => {
    input.link = old.inputs?.find(({ name }) => name === carried[input.name])?.link ?? null;
    // A workflow writes its links as arrays, and a subgraph as objects.
    const link = graph.links.find((each) => (each.id ?? each[0]) === input.link);
    if (link) link[Array.isArray(link) ? 4 : "target_slot"] = slot;
  });
  outputs[0].links = old.outputs[0].links;
  if (old.properties?.models) properties.models = old.properties.models; // the download links
  const widgets = made.widgets?.filter((widget) => widget.serialize !== false) ?? [];
  const named = Object.fromEntries(widgets.map(({ name, value }) => [name, values[name] ?? value]));
  if (belongsToPack(made)) grow(graph, old, made.computeSize());
  Object.assign(old, {
    type,
    inputs,
    outputs,
    properties,
    widgets_values: Object.values(named),
    widgets_values_named: named, // which newer pages read instead
  });
}

/** App mode's inputs go by a widget's name, with no link. One that the new node lacks is dropped. */
function renameAppInputs(workflow, { node, carried }) {
  const { linearData } = workflow.extra ?? {};
  if (!linearData?.inputs) return;
  linearData.inputs = linearData.inputs.flatMap((input) => {
    // The node is named as "graph:node:widget", or in older workflows as "graph:node" or "node".
    const parts = String(input[0]).split(":");
    if (parts[Math.min(1, parts.length - 1)] !== String(node.id)) return [input];
    const name = Object.keys(carried).find((each) => carried[each] === input[1]);
    if (!name) return [];
    return [[parts.length === 3 ? parts.with(2, name).join(":") : input[0], name, ...input.slice(2)]];
  });
}
