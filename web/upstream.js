// Works out from the graph what a node would be given if it ran now.

const MUTED = 2;
const BYPASSED = 4;
const PRIMITIVES = ["PrimitiveNode", "PrimitiveString", "PrimitiveStringMultiline", "PrimitiveBoolean"];
const MAX_HOPS = 200; // A graph may hold a loop while it is being edited.

/** The preview route's request for `node`, or null if only a run can tell. */
export function questionOf(node) {
  const inspects = node.comfyClass === "GlyphInspectPrompt";
  const loader = inspects ? node : loaderOf(node);
  const request = { text: valueOf(node, "text"), choices: valueOf(node, "choices") };
  if (!inspects) {
    request.lettering = valueOf(node, "lettering");
    request.no_lettering = valueOf(node, "no_lettering");
  }
  if (loader) {
    request.target = valueOf(loader, "target");
    request.rules = valueOf(loader, "rules");
    request.byt5 = inspects || valueOf(loader, "byt5_name") !== "none";
  }
  return Object.values(request).includes(undefined) ? null : { request, assumed: !loader };
}

/** Follows the CLIP back through LoRA loaders and the like. */
function loaderOf(start) {
  let node = start;
  for (let hop = 0; node && hop < MAX_HOPS; hop++) {
    if (node.comfyClass === "GlyphCLIPLoader") return node;
    const clips = node.inputs.filter((input) => input.type === "CLIP" && input.link != null);
    // Of several, as on a switch, there is no telling which one is passed on.
    node = clips.length === 1 ? sourceOf(node, clips[0]).node : null;
  }
  return null;
}

function valueOf(node, name) {
  return widgetOf(node, name)?.value;
}

/** The widget that holds an input's value, or undefined if another node computes it. */
export function widgetOf(node, name) {
  const source = sourceOf(node, node.inputs.find((input) => input.name === name) ?? { name });
  return PRIMITIVES.includes(source.node?.type) ? source.node.widgets?.[0] : source.widget;
}

/** The widget or the node that feeds an input, looking through reroutes and subgraphs. */
function sourceOf(node, input) {
  let link = linkOf(node, input);
  let graph = node.graph;
  for (let hop = 0; hop < MAX_HOPS; hop++) {
    if (!link) return { widget: node.widgets?.find((widget) => widget.name === input?.name) };
    const origin = link.originIsIoNode ? hostOf(graph) : graph.getNodeById(link.origin_id);
    if (!origin || origin.mode === MUTED) return {};
    if (link.originIsIoNode) {
      [node, input] = [origin, origin.inputs[link.origin_slot]];
    } else if (origin.type === "Reroute") {
      [node, input] = [origin, origin.inputs[0]];
    } else if (origin.mode === BYPASSED) {
      [node, input] = [origin, origin.inputs.find(({ type }) => type === link.type)];
    } else if (origin.subgraph) {
      [graph, link] = [origin.subgraph, origin.resolveSubgraphOutputLink(link.origin_slot)?.link];
      if (!link) return {};
      continue;
    } else {
      return { node: origin };
    }
    [graph, link] = [node.graph, linkOf(node, input)];
  }
  return {};
}

function linkOf(node, input) {
  return input?.link == null ? null : node.graph.getLink(input.link);
}

/** The node that stands for a subgraph, if there is only one. */
function hostOf(subgraph) {
  const graphs = [subgraph.rootGraph, ...subgraph.rootGraph.subgraphs.values()];
  const hosts = graphs.flatMap(({ nodes }) => nodes).filter((node) => node.subgraph === subgraph);
  return hosts.length === 1 ? hosts[0] : null;
}
