// The box on a node, in the classic canvas and in Nodes 2.0. It grows with what it shows.

import { app } from "../../scripts/app.js";
import { rowsOf } from "./rows.js";
import { words } from "./words.js";

const MARGIN = 10; // which the classic canvas leaves on each side of a widget
const ROW_GAP = 4; // which Nodes 2.0 of frontend 1.47 adds to a node for one more widget
const TALLEST = 300; // Beyond this it scrolls, until the node is made taller.
export const NARROWEST = 300; // for a node that has a panel

export class Panel {
  needed = 0; // the height that shows everything, margins included

  /** `least` is the height that is kept free, so that the node seldom changes size. */
  constructor(node, least) {
    Object.assign(this, { node, least });
    this.content = document.createElement("div");
    this.box = Object.assign(document.createElement("div"), { className: "glyph-preview" });
    this.box.append(this.content);
    this.widget = node.addDOMWidget("glyph_preview", "glyph_preview", this.box, {
      serialize: false, // Keeps it out of the queued prompt,
      getMinHeight: () => this.heights()[0],
      getMaxHeight: () => this.heights()[1],
      hideInPanel: true,
    });
    this.widget.serialize = false; // and this out of the saved workflow.
    // Some lists of inputs heed only this flag, which would hide the box itself in Nodes 2.0.
    Object.defineProperty(this.widget.options, "canvasOnly", { get: () => !LiteGraph.vueNodesMode });
    // Those lists also write their own width into a widget, where it would stay.
    Object.defineProperty(this.widget, "width", { get: () => undefined, set() {} });
    // Growing to fit is no edit. If it were saved, each undo would be followed by a new step.
    const onSerialize = node.onSerialize;
    node.onSerialize = (saved) => {
      onSerialize?.call(node, saved);
      saved.size = this.ownSize(saved.size);
    };
  }

  ownSize([width, height]) {
    return [width, this.fitting || height === this.fittedHeight ? this.ownHeight : height];
  }

  get height() {
    return Math.max(this.least, Math.min(this.needed, TALLEST));
  }

  /** The least and the most that it takes of the node. */
  heights() {
    return [this.height, Math.max(this.least, this.needed)];
  }

  get hasGrown() {
    return this.needed > this.least;
  }

  show(blocks) {
    const state = JSON.stringify(blocks);
    if (state !== this.state || words() !== this.words) {
      Object.assign(this, { state, words: words() });
      update(this.content, blocks.flatMap(rowsOf));
      app.canvas.setDirty(true, true); // Only a new frame shows a box that was hidden.
    }
    this.place();
    if (this.fitting) Object.assign(this, { fitting: false, fittedHeight: this.node.size[1] });
    const measured = this.content.offsetHeight; // 0 while it is out of sight
    // A change of size would move the entries from under the pointer.
    const isPointedAt = this.content.querySelector(".glyph-lettering:hover > button");
    if (measured && !isPointedAt && measured + 2 * MARGIN !== this.needed) {
      this.needed = measured + 2 * MARGIN;
      this.fit();
      app.canvas.setDirty(true, true);
    }
    this.box.style.minHeight = LiteGraph.vueNodesMode ? `${this.height - 2 * MARGIN}px` : "";
  }

  /** Makes the node as tall as the box needs, and no shorter than the user made it. */
  fit() {
    const { node } = this;
    if (node.size[1] !== this.fittedHeight) this.ownHeight = node.size[1];
    this.fitting = true; // Nodes 2.0 measures the node itself, by the next tick.
    if (LiteGraph.vueNodesMode) return;
    node.setSize([node.size[0], Math.max(this.ownHeight, node.computeSize()[1])]);
  }

  place() {
    // Undo makes new nodes, but Nodes 2.0 goes on showing the box of the old one with this id.
    if (!this.box.isConnected) this.shownNode()?.querySelector(".glyph-preview")?.replaceWith(this.box);
  }

  shownNode() {
    return document.querySelector(`.lg-node[data-node-id="${CSS.escape(this.node.id)}"]`);
  }
}

/** Keeps the elements that are there, so that a click in progress and the keyboard's focus last. */
function update(parent, children) {
  const old = [...parent.childNodes];
  children.forEach((child, index) => {
    const kept = old[index];
    if (!kept) return parent.append(child);
    if (kept.nodeName !== child.nodeName) return kept.replaceWith(child);
    if (kept.nodeType === Node.TEXT_NODE) return kept.isEqualNode(child) || (kept.data = child.data);
    for (const name of kept.getAttributeNames()) if (!child.hasAttribute(name)) kept.removeAttribute(name);
    for (const { name, value } of child.attributes) kept.setAttribute(name, value);
    kept.onclick = child.onclick;
    update(kept, [...child.childNodes]);
  });
  for (const surplus of old.slice(children.length)) surplus.remove();
}

/** A subgraph's node, or a loader of ComfyUI's, was sized without a panel. It grows to hold this one. */
export class AddedPanel extends Panel {
  added = [0, 0]; // to the node's width and height

  constructor(node) {
    const size = [...node.size];
    super(node, 0);
    node.setSize(size);
    this.firstHeight = size[1];
    this.box.classList.add(node.subgraph ? "glyph-of-subgraph" : "glyph-of-stock");
    // Frontend 1.47 lays out only the widgets that a subgraph promotes, so there it hangs below.
    this.hangs = !node.getLayoutWidgets().includes(this.widget);
    this.box.classList.toggle("glyph-hanging", this.hangs);
  }

  heights() {
    const height = this.added?.[1] ?? 0; // The page may ask while `super` is still running.
    return [height, height];
  }

  ownSize(size) {
    const [width, height] = this.added.map((added, axis) => size[axis] - added);
    return [width, height === this.firstHeight + ROW_GAP ? this.firstHeight : height];
  }

  fit() {
    const [width, height] = this.ownSize(this.node.size);
    const wider = Math.max(this.added[0], NARROWEST - width);
    const added = this.box.hidden ? [0, 0] : [wider, this.hangs ? 0 : this.height];
    if (String(added) === String(this.added)) return;
    this.added = added;
    this.node.setSize([width + added[0], height + added[1]]);
  }

  place() {
    const { box, node, widget } = this;
    box.hidden = widget.hidden = !this.content.hasChildNodes() || Boolean(node.collapsed);
    this.fit();
    if (!this.hangs) return super.place();
    Object.assign(widget, { y: node.size[1] - MARGIN / 2, computedHeight: this.height });
    const shown = this.shownNode();
    if (shown && box.parentNode !== shown) shown.append(box);
  }

  /** Nodes 2.0 would go on showing it on the next node with this id. */
  remove() {
    if (LiteGraph.vueNodesMode && this.hangs) this.box.remove();
  }
}
