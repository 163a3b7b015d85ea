// Folds a graph of any size into few enough boxes to lay out and to read. A box never spans a cycle:
// it holds nodes of one layer, or all the nodes of a band of neighbouring layers.

const WIDEST = 10; // boxes in a layer
const MOST_BOXES = 250;
const MOST_BENDS = 1200; // layout time grows with the layers that edges cross

const stem = (id) => id.replace(/\d+/g, "#");

function layersOf(nodes) {
  const children = new Map(nodes.map((node) => [node, []]));
  const missing = new Map(nodes.map((node) => [node, node.parents.length]));
  for (const node of nodes) for (const parent of node.parents) children.get(parent).push(node);
  const layers = [];
  for (let layer = nodes.filter((node) => !node.parents.length); layer.length;) {
    layers.push(layer);
    const next = [];
    for (const child of layer.flatMap((node) => children.get(node))) {
      missing.set(child, missing.get(child) - 1);
      if (!missing.get(child)) next.push(child);
    }
    layer = next;
  }
  return layers;
}

/** A wide layer is split by the finest likeness that makes it narrow. */
function split(layer, widest) {
  for (const likeness of [(node) => node.id, (node) => `${node.action} ${stem(node.id)}`, (node) => node.action]) {
    const groups = Map.groupBy(layer, likeness);
    if (groups.size <= widest) return [...groups.values()];
  }
  return [layer];
}

function title(members) {
  const first = members[0];
  if (members.length === 1) return first.id;
  let length = first.id.length;
  for (const { id } of members) while (!id.startsWith(first.id.slice(0, length))) length--;
  const shared = first.id.slice(0, length).replace(/\d+$/, "");
  if (shared.length > 2) return `${shared}…`;
  return members.every((node) => node.action === first.action) ? first.action : `${first.id}, …`;
}

function attempt(layers, widest, band) {
  const boxes = [],
    boxOf = new Map(),
    edges = new Map();
  for (let rank = 0; rank * band < layers.length; rank++) {
    for (const members of split(layers.slice(rank * band, (rank + 1) * band).flat(), widest)) {
      const box = { index: boxes.length, rank, members, title: title(members) };
      boxes.push(box);
      for (const node of members) boxOf.set(node, box);
    }
  }
  let bends = 0;
  for (const [node, to] of boxOf) {
    for (const from of node.parents.map((parent) => boxOf.get(parent))) {
      const key = `${from.index} ${to.index}`;
      if (from !== to && !edges.has(key)) {
        edges.set(key, [from.index, to.index]);
        bends += to.rank - from.rank;
      }
    }
  }
  return boxes.length <= MOST_BOXES && bends <= MOST_BENDS ? { boxes, edges: [...edges.values()] } : null;
}

/** Nodes are {id, action, parents: [node]}. Gives boxes with their members, and edges as pairs of box indexes. */
export function fold(nodes) {
  const layers = layersOf(nodes);
  let picture = attempt(layers, WIDEST, 1) ?? attempt(layers, 3, 1) ?? attempt(layers, 1, 1);
  for (let band = Math.ceil(layers.length / 40); !picture; band *= 2) picture = attempt(layers, 1, band);
  return picture;
}
