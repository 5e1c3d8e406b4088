// Works out from the graph what a node would be given if it ran now.

import { app } from "../../scripts/app.js";

const MUTED = 2;
const BYPASSED = 4;
const PRIMITIVES = ["PrimitiveNode", "PrimitiveString", "PrimitiveStringMultiline", "PrimitiveBoolean"];
const MAX_HOPS = 200; // A graph may hold a loop while it is being edited.
const PROMPT_INPUTS = {
  GlyphTextEncode: ["text", "choices", "lettering", "no_lettering"],
  GlyphTextEncodeBatch: ["text", "split_lines"],
  GlyphInspectPrompt: ["text", "choices", "target", "rules"],
};

export function belongsToPack(node) {
  return Boolean(node?.constructor.nodeData?.category.endsWith("/glyph encoder"));
}

/** A node, with the place of the subgraph node that it is in. Several may share one subgraph. */
export class Place {
  constructor(node, host = onlyHostOf(node.graph)) {
    Object.assign(this, { node, host });
  }

  /** Every node of the workflow, once for each use of its subgraph. */
  static all(graph = app.rootGraph, host = null) {
    return graph.nodes.flatMap((node) => {
      const place = new Place(node, host);
      return [place, ...place.inside()];
    });
  }

  static find(id) {
    let place = null;
    for (const part of id.split(":")) {
      const node = (place ? place.node.subgraph : app.rootGraph)?.getNodeById(part);
      if (!node) return null;
      place = new Place(node, place);
    }
    return place;
  }

  /** The server's name for it, or null if it is not known which use of a subgraph is meant. */
  get id() {
    if (this.node.graph === app.rootGraph) return String(this.node.id);
    return this.host?.id ? `${this.host.id}:${this.node.id}` : null;
  }

  /** Whether it is muted or bypassed, by itself or with a subgraph that it is in. */
  get isOff() {
    return [MUTED, BYPASSED].includes(this.node.mode) || Boolean(this.host?.isOff);
  }

  inside() {
    return this.node.subgraph ? Place.all(this.node.subgraph, this) : [];
  }

  /** The preview route's request, or null if only a run can tell. */
  question() {
    const kind = this.node.comfyClass;
    const request = Object.fromEntries(PROMPT_INPUTS[kind].map((name) => [name, this.value(name)]));
    if (kind === "GlyphTextEncodeBatch") {
      if (this.source("lettering").origin) return null;
      request.batch = true;
    }
    const loader = this.loader();
    if (loader) {
      request.target = loader.value("target");
      request.rules = loader.value("rules");
      request.byt5 = loader.value("byt5_name") !== "none";
    }
    return Object.values(request).includes(undefined) ? null : { request, assumed: !request.target };
  }

  /** Whether ComfyUI's own tokenizer reads the prompt, as behind any loader but Glyph CLIP Loader. */
  isReadByComfyUI() {
    return ![undefined, "GlyphCLIPLoader"].includes(this.loader()?.node.type);
  }

  /** Follows the CLIP back through LoRA loaders and the like. */
  loader() {
    let place = this;
    for (let hop = 0; place && hop < MAX_HOPS; hop++) {
      const { type, inputs } = place.node;
      const sockets = inputs.filter((input) => input.type === "CLIP");
      // Other nodes with no such input may fetch a CLIP from anywhere, by a name or from a bundle.
      if (!sockets.length) return /Load/.test(type) ? place : null;
      const clips = sockets.filter((input) => linkOf(place.node, input));
      // Of several, as on a switch, there is no telling which one is passed on.
      place = clips.length === 1 ? place.source(clips[0].name).origin : null;
    }
    return null;
  }

  value(name) {
    return this.widget(name)?.value;
  }

  /** The widget that holds an input's value, or undefined if another node computes it. */
  widget(name) {
    const { origin, widget } = this.source(name);
    return PRIMITIVES.includes(origin?.node.type) ? origin.widget(origin.node.widgets[0]?.name) : widget;
  }

  /** Whether an input is one of the subgraph node `host`. */
  takesFrom(name, host) {
    const { passed, origin } = this.source(name);
    if (passed.includes(host.node)) return true;
    return PRIMITIVES.includes(origin?.node.type) && origin.takesFrom("value", host);
  }

  /**
   * The `widget` or the `origin` that feeds an input, and the subgraph nodes `passed` on the way.
   * A widget is `shared` if one of those hands it to other inputs too. A node that is off is
   * traced as if all were on, since what feeds it was most likely turned off with it.
   */
  source(name) {
    let { node, host } = this;
    let input = node.inputs.find((each) => each.name === name) ?? { name };
    let [graph, link] = [node.graph, linkOf(node, input)];
    const passed = [];
    let shared = false;
    const modeOf = this.isOff ? () => undefined : (origin) => origin.mode;
    for (let hop = 0; hop < MAX_HOPS; hop++) {
      if (!link) return { passed, shared, widget: node.widgets?.find((each) => each.name === input?.name) };
      const origin = link.originIsIoNode ? host?.node : graph.getNodeById(link.origin_id);
      if (!origin || modeOf(origin) === MUTED) break;
      if (link.originIsIoNode) {
        [node, input, host] = [origin, origin.inputs[link.origin_slot], host.host];
        passed.push(origin);
        shared ||= graph.inputs[link.origin_slot].linkIds.length > 1;
      } else if (origin.type === "Reroute") {
        [node, input] = [origin, origin.inputs[0]];
      } else if (modeOf(origin) === BYPASSED) {
        [node, input] = [origin, origin.inputs.find(({ type }) => type === link.type)];
      } else if (origin.subgraph) {
        [graph, host] = [origin.subgraph, new Place(origin, host)];
        link = origin.resolveSubgraphOutputLink(link.origin_slot)?.link;
        if (link) continue;
        break;
      } else {
        return { passed, origin: new Place(origin, host) };
      }
      [graph, link] = [node.graph, linkOf(node, input)];
    }
    return { passed };
  }
}

export function linkOf(node, input) {
  const slot = node.inputs.indexOf(input);
  // A subgraph's node has a method of this name that means something else.
  return slot < 0 ? null : LiteGraph.LGraphNode.prototype.getInputLink.call(node, slot);
}

function onlyHostOf(graph) {
  const graphs = graph === app.rootGraph ? [] : [app.rootGraph, ...app.rootGraph.subgraphs.values()];
  const hosts = graphs.flatMap(({ nodes }) => nodes).filter((node) => node.subgraph === graph);
  return hosts.length === 1 ? new Place(hosts[0]) : null;
}
