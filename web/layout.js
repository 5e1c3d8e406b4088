// Makes room for a taller node in the saved form of a graph, and takes that back later.

const GAP = 50; // below a node: room for the title and the badge of the next
const RECORD = "glyph_encoder_layout"; // in a graph's `extra`

/** Enlarges a node. If it would cover another or leave its group, moves down all that lies below. */
export function grow(graph, node, [width, height]) {
  const before = structuredClone(boxesOf(graph));
  if (!node.flags?.collapsed) makeRoom(graph, node, height);
  node.size = [Math.max(node.size[0], width), Math.max(node.size[1], height)];
  const record = { ...graph.extra?.[RECORD] };
  for (const [key, now] of Object.entries(boxesOf(graph))) {
    if (isSame(before[key], now)) continue;
    const was = isSame(record[key]?.now, before[key]) ? record[key].was : before[key];
    record[key] = { was, now: [...now] };
  }
  if (Object.keys(record).length) graph.extra = { ...graph.extra, [RECORD]: record };
}

/** Puts back what `grow` changed, except what the user has moved or resized since. */
export function restore(graph) {
  const boxes = boxesOf(graph);
  for (const [key, { was, now }] of Object.entries(graph.extra?.[RECORD] ?? {})) {
    // The page itself fits a node's height to its widgets, so for a size only the width tells.
    const compared = key.startsWith("size") ? 1 : now.length;
    if (isSame(boxes[key]?.slice(0, compared), now)) Object.assign(boxes[key], was);
  }
  delete graph.extra?.[RECORD];
}

const reroutesOf = (graph) => graph.reroutes ?? graph.extra?.reroutes ?? [];
const isSame = (one, other) => Boolean(one?.every((value, axis) => Math.abs(value - other[axis]) < 1));

function boxesOf(graph) {
  return Object.fromEntries([
    ...graph.nodes.flatMap(({ id, pos, size }) => [[`node ${id}`, pos], [`size ${id}`, size]]),
    ...(graph.groups ?? []).map(({ id, bounding }) => [`group ${id}`, bounding]),
    ...reroutesOf(graph).map(({ id, pos }) => [`reroute ${id}`, pos]),
  ]);
}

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
  const movable = [...graph.nodes, ...reroutesOf(graph)];
  for (const corner of [...movable.map(({ pos }) => pos), ...groups]) {
    if (corner[1] >= line) corner[1] += shift;
  }
}
