// A row for each node and a bar for each entry of its body. Only the rows in sight exist in the page.

import { get, link } from "./api.js";
import { duration, el, fill, styled, sync, words } from "./dom.js";
import { empty, pill } from "./parts.js";

const ROW_PIXELS = 26;

export function timelineView(run) {
  const rows = new Map(), outcomes = new Set(); // node: its spans, in the order of first claims
  const [axis, body, legend] = [el(".track"), el(".rows"), el(".row.wrap.legend")];
  const scroller = el(".scroller", { onscroll: draw }, body);
  const nothing = empty("No attempts yet", "Bars appear as nodes start.");
  let seq = 0, start, end = 0, open = 0, selected;

  function take([node, outcome, at, attempt]) {
    const last = rows.get(node)?.at(-1);
    if (outcome === "RUNNING") {
      start ??= at;
      rows.set(node, [...(rows.get(node) ?? []), { attempt, outcome, from: at }]);
      open++;
    } else if (last?.outcome === "RUNNING") {
      Object.assign(last, { outcome, to: at });
      outcomes.add(outcome);
      end = Math.max(end, at);
      open--;
    }
  }

  const percent = (seconds) => `${(100 * seconds) / Math.max(end - start, 0.001)}%`;

  function draw() {
    const first = Math.max(0, Math.floor(scroller.scrollTop / ROW_PIXELS) - 10);
    const inSight = [...rows].slice(first, first + 20 + Math.ceil(innerHeight / ROW_PIXELS));
    body.style.height = `${rows.size * ROW_PIXELS}px`;
    // The links stay put while their bars move, or a click could fall between two of them.
    sync(body, inSight, ([node]) =>
      el("a.line", { href: link({ run, tab: "timeline", node }) }, el("span.id", { title: node }, node), el("span.muted"), el(".track")),
    ([node]) => node);
    inSight.forEach(([node, spans], index) => {
      const line = styled(body.children[index], { top: `${(first + index) * ROW_PIXELS}px` });
      line.classList.toggle("selected", node === selected);
      sync(line.children[1], [duration(spans.reduce((sum, { from, to = end }) => sum + to - from, 0))], (text) => el("span", text));
      sync(line.children[2], [...spans.keys()], () => el("i"));
      spans.forEach(({ attempt, outcome, from, to = end }, each) => {
        const title = `attempt ${attempt}: ${words(outcome)}, ${duration(to - from)}`;
        styled(Object.assign(line.children[2].children[each], { className: outcome, title }), { left: percent(from - start), width: percent(to - from) });
      });
    });
    fill(axis, rows.size > 0 && [0, 0.25, 0.5, 0.75, 1].map((part) =>
      styled(el("span", part ? duration(part * (end - start)) : "0"), { left: `${part * 100}%` })));
    sync(legend, [...(open ? ["RUNNING"] : []), ...outcomes], pill);
    nothing.hidden = rows.size > 0;
  }

  return {
    element: el(".timeline", legend, el(".line.axis", el("span", "Node"), el("span", "Ran for"), axis), nothing, scroller),
    show(_, { node }) {
      selected = node;
      draw();
    },
    async load(now) {
      if (now.seq <= seq && !open) return;
      const news = await get("attempts", { run, after: seq });
      seq = news.seq;
      news.marks.forEach(take);
      if (open) end = Math.max(end, news.now);
      draw();
    },
  };
}
