// The live picture. It is laid out once for each shape; after that only the colours change.

import { link } from "./api.js";
import { count, el, fill, styled, sync, words } from "./dom.js";
import { fold } from "./fold.js";
import { bar, tally } from "./parts.js";
import { Graph, layout } from "./vendor/dagre.esm.js";

const BOX = { width: 184, height: 54 };
const CONTROLS_PIXELS = 40;

function svg(tag, attributes, ...children) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children);
  return element;
}

/** Runs across or down, whichever leaves the boxes larger. */
function arrange({ boxes, edges }, room) {
  const [wide, tall] = [true, false].map((across) => {
    const graph = new Graph().setGraph({
      rankdir: across ? "LR" : "TB",
      nodesep: 22,
      edgesep: 8,
      ranksep: across ? 48 : 42,
      marginx: 24,
      marginy: 24,
    });
    for (const box of boxes) graph.setNode(`${box.index}`, { ...BOX });
    for (const [from, to] of edges) graph.setEdge(`${from}`, `${to}`, {});
    layout(graph);
    const { width, height } = graph.graph();
    return { graph, across, scale: Math.min(1, room.width / width, room.height / height) };
  });
  return wide.scale >= tall.scale ? wide : tall;
}

/** From the side of one box, through the layout's bends, to the side of the next. */
function curve(graph, edge, across) {
  const side = ({ x, y }, sign) =>
    across ? { x: x + (sign * BOX.width) / 2, y } : { x, y: y + (sign * BOX.height) / 2 };
  const bends = graph
    .edge(edge)
    .points.slice(1, -1)
    .filter((_, index) => index % 2);
  const points = [
    side(graph.node(edge.v), 1),
    ...bends.flatMap((bend) => [side(bend, -1), side(bend, 1)]),
    side(graph.node(edge.w), -1.12),
  ];
  return points
    .map(({ x, y }, index) => {
      if (!index) return `M${x} ${y}`;
      const last = points[index - 1],
        [midX, midY] = [(last.x + x) / 2, (last.y + y) / 2];
      return across ? `C${midX} ${last.y} ${midX} ${y} ${x} ${y}` : `C${last.x} ${midY} ${x} ${midY} ${x} ${y}`;
    })
    .join("");
}

// A long dotted or slashed name is known by its last part.
const shorten = (text) => (text.length > 22 ? (text.match(/[^./]{4,}$/)?.[0] ?? text) : text);

export function graphView(run) {
  const canvas = el(".canvas");
  const scroller = el(".scroller", { onpointermove: drag, onwheel: pinch }, canvas);
  let shape,
    size,
    focus,
    lines = [],
    zoom = 1;

  function drag(event) {
    if (event.buttons === 1 && event.pointerType === "mouse") scroller.scrollBy(-event.movementX, -event.movementY);
  }
  function pinch(event) {
    if (!event.ctrlKey) return;
    event.preventDefault();
    setZoom(zoom * Math.exp(-Math.max(-30, Math.min(30, event.deltaY)) / 150));
  }
  function setZoom(wanted) {
    const middle = [scroller.scrollLeft + scroller.clientWidth / 2, scroller.scrollTop + scroller.clientHeight / 2];
    const factor = Math.min(2, Math.max(0.05, wanted)) / zoom;
    canvas.style.zoom = zoom *= factor;
    scroller.scrollTo(middle[0] * factor - scroller.clientWidth / 2, middle[1] * factor - scroller.clientHeight / 2);
  }
  const fitting = () =>
    Math.min(1.1, (scroller.clientWidth - 2) / size.width, (scroller.clientHeight - CONTROLS_PIXELS) / size.height);

  function draw(picture) {
    const { graph, across } = arrange(picture, scroller.getBoundingClientRect());
    size = graph.graph();
    lines = graph
      .edges()
      .map((edge) => ({ edge, path: svg("path", { d: curve(graph, edge, across), "marker-end": "url(#arrow)" }) }));
    const arrow = svg(
      "marker",
      {
        id: "arrow",
        viewBox: "0 0 8 8",
        refX: 4,
        refY: 4,
        markerWidth: 7,
        markerHeight: 7,
        markerUnits: "userSpaceOnUse",
        orient: "auto",
      },
      svg("polygon", { points: "0 0 8 4 0 8" }),
    );
    const elements = picture.boxes.map(({ index }) => {
      const { x, y } = graph.node(`${index}`);
      return styled(el("a.box", { draggable: false }), {
        left: `${x - BOX.width / 2}px`,
        top: `${y - BOX.height / 2}px`,
        width: `${BOX.width}px`,
        height: `${BOX.height}px`,
      });
    });
    fill(
      styled(canvas, { width: `${size.width}px`, height: `${size.height}px` }),
      svg("svg", { width: size.width, height: size.height }, arrow, ...lines.map(({ path }) => path)),
      elements,
    );
    // A picture that would be too small to read as a whole is fitted one way, and scrolls the other.
    const oneWay = 0.97 * Math.max(scroller.clientWidth / size.width, scroller.clientHeight / size.height);
    setZoom(fitting() >= 0.45 ? fitting() : Math.min(0.8, oneWay));
    canvas.children[1].scrollIntoView({ block: "nearest", inline: "center" });
  }

  function paint(box, element, selected) {
    const [node] = box.members,
      many = box.members.length > 1;
    const parts = many ? box.members : node.items;
    const counts = tally(parts),
      state = many ? counts[0][0] : node.state;
    element.className = `box ${state}${parts.length ? " many" : ""}${selected ? " selected" : ""}`;
    element.href = link(many ? { run, fold: node.id } : { run, node: node.id });
    element.title = many
      ? counts.map(([each, number]) => `${number} ${words(each)}`).join(", ")
      : `${node.id} (${node.action})`;
    const note = parts.length ? count(parts.length, many ? "node" : "item") : words(state);
    const reason = !parts.length && state === "WAITING" && node.reason;
    sync(element, [[box.title, note, reason, counts]], () =>
      el(
        "",
        el("b.tail", el("bdi", shorten(box.title))),
        el(".row", el("small", note, reason && ` · ${words(reason)}`), counts.length > 0 && bar(counts)),
      ),
    );
  }

  const control = (label, ariaLabel, onclick) => el("button", { ariaLabel, onclick }, label);
  return {
    element: el(
      ".graph",
      scroller,
      el(
        ".zoom",
        control("−", "Zoom out", () => setZoom(zoom / 1.25)),
        control("+", "Zoom in", () => setZoom(zoom * 1.25)),
        control("Fit", "Fit", () => setZoom(fitting())),
      ),
    ),
    show(now, { node, fold: opened }) {
      now.picture ??= fold(now.nodes.filter((each) => !each.map));
      const { boxes } = now.picture;
      const key = JSON.stringify([boxes.length, now.picture.edges]);
      if (key !== shape) draw(now.picture);
      shape = key;
      const chosen = now.byId.get(node ?? opened);
      const selected = boxes.find((box) => box.members.includes(chosen?.map ?? chosen));
      for (const box of boxes) paint(box, canvas.children[box.index + 1], box === selected);
      if (selected && chosen.id !== focus) {
        if (zoom < 0.55) setZoom(0.8);
        canvas.children[selected.index + 1].scrollIntoView({ block: "center", inline: "center" });
      }
      focus = chosen?.id;
      for (const { edge, path } of lines) path.classList.toggle("lit", [edge.v, edge.w].includes(`${selected?.index}`));
    },
  };
}
