// Puts one node in the place of another. It edits the saved form of the workflow, in which links,
// reroutes and promoted widgets refer to a node by its id, and so stay as they are.

import { app } from "../../scripts/app.js";

const GAP = 50; // below a node: room for the title and the badge of the next

/** `changeLive` edits the graph as it is, and then `swaps` are made. One undo reverts it all. */
export async function edit(changeLive, swaps) {
  const tracker = app.extensionManager.workflow.activeWorkflow.changeTracker;
  app.canvas.emitBeforeChange();
  app.canvas.emitAfterChange(); // What the user did last is a step of its own.
  const before = tracker.activeState;
  app.canvas.emitBeforeChange();
  try {
    changeLive();
    const workflow = JSON.parse(JSON.stringify(app.rootGraph.serialize()));
    const graphs = [workflow, ...(workflow.definitions?.subgraphs ?? [])];
    for (const swap of swaps) {
      const graph = swap.node.graph === app.rootGraph ? workflow : graphs.find(sameId(swap.node.graph));
      replace(graph, swap);
      renamePromoted(graphs, graph, swap);
    }
    await tracker.updateState([workflow], []); // Loads it as undo does: same tab, same view.
    // Some stock nodes settle their types in the next frame, which would make a second step.
    await nextFrame();
    await nextFrame();
  } finally {
    tracker.activeState = before;
    app.canvas.emitAfterChange();
  }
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
  const [width, height] = made.computeSize();
  if (!old.flags?.collapsed) makeRoom(graph, old, height);
  Object.assign(old, {
    type,
    inputs,
    outputs,
    properties,
    size: [Math.max(old.size[0], width), Math.max(old.size[1], height)],
    widgets_values: widgets.map(({ name, value }) => values[name] ?? value),
  });
}

/** Older pages promote a widget by its name, with no link. */
function renamePromoted(graphs, graph, { node, carried }) {
  const hosts = graphs.flatMap(({ nodes }) => nodes).filter(({ type }) => type === graph.id);
  for (const promoted of hosts.flatMap(({ properties }) => properties?.proxyWidgets ?? [])) {
    const renamed = Object.keys(carried).find((name) => carried[name] === promoted[1]);
    if (promoted[0] === String(node.id) && renamed) promoted[1] = renamed;
  }
}

/** If the taller node would cover another or leave its group, moves down all that lies below. */
function makeRoom(graph, { pos: [left, top], size: [width, oldHeight] }, height) {
  const line = top + oldHeight;
  const groups = (graph.groups ?? []).map(({ bounding }) => bounding);
  const boxes = [...graph.nodes.map(({ pos, size }) => [...pos, ...size]), ...groups];
  const inColumn = ([x, , w]) => x < left + width && left < x + w;
  const edges = [
    ...boxes.filter(inColumn).map(([, y]) => y),
    ...groups.filter(inColumn).map(([, y, , h]) => y + h),
  ].filter((y) => y >= line);
  const shift = Math.min(height - oldHeight, top + height + GAP - Math.min(...edges));
  if (shift <= 0) return;
  for (const box of groups) if (box[1] < line && box[1] + box[3] >= line) box[3] += shift;
  const movable = [...graph.nodes, ...(graph.reroutes ?? graph.extra?.reroutes ?? [])];
  for (const corner of [...movable.map(({ pos }) => pos), ...groups]) {
    if (corner[1] >= line) corner[1] += shift;
  }
}
