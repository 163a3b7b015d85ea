// A row for each node and a bar for each entry of its body. Only the rows in sight exist in the page.

import { get, link } from "./api.js";
import { duration, el, fill, styled, sync, words } from "./dom.js";
import { empty, pill, tail } from "./parts.js";

const ROW_PIXELS = 26;
const IDLE_SECONDS = 2; // a longer pause, such as a night's wait for an answer, is cut out

export function timelineView(run) {
  const rows = new Map(),
    outcomes = new Set(); // node: its spans, in the order of first claims
  const [axis, body, legend] = [el(".track"), el(".rows"), el(".row.wrap.legend")];
  const scroller = el(".scroller", { onscroll: draw }, body);
  const nothing = empty("No attempts yet", "Bars appear as nodes start.");
  const cuts = []; // [where on the axis, seconds left out]
  let seq = 0,
    zero,
    end = 0,
    open = 0,
    selected; // `zero` moves on by each cut

  function take([node, outcome, at, attempt]) {
    const last = rows.get(node)?.at(-1);
    if (outcome === "RUNNING") {
      zero ??= at;
      const idle = at - zero - end;
      if (!open && idle > IDLE_SECONDS) {
        cuts.push([end, idle]);
        zero += idle;
      }
      rows.set(node, [...(rows.get(node) ?? []), { attempt, outcome, from: at - zero }]);
      open++;
    } else if (last?.outcome === "RUNNING") {
      Object.assign(last, { outcome, to: at - zero });
      outcomes.add(outcome);
      end = Math.max(end, at - zero);
      open--;
    }
  }

  const percent = (seconds) => `${(100 * seconds) / Math.max(end, 0.001)}%`;

  function draw() {
    const first = Math.max(0, Math.floor(scroller.scrollTop / ROW_PIXELS) - 10);
    const inSight = [...rows].slice(first, first + 20 + Math.ceil(innerHeight / ROW_PIXELS));
    body.style.height = `${rows.size * ROW_PIXELS}px`;
    // The links stay put while their bars move, or a click could fall between two of them.
    sync(
      body,
      inSight,
      ([node]) =>
        el("a.line", { href: link({ run, tab: "timeline", node }) }, tail(node), el("span.muted"), el(".track")),
      ([node]) => node,
    );
    inSight.forEach(([node, spans], index) => {
      const line = styled(body.children[index], { top: `${(first + index) * ROW_PIXELS}px` });
      line.classList.toggle("selected", node === selected);
      sync(line.children[1], [duration(spans.reduce((sum, { from, to = end }) => sum + to - from, 0))], (text) =>
        el("span", text),
      );
      sync(line.children[2], [...spans.keys()], () => el("i"));
      spans.forEach(({ attempt, outcome, from, to = end }, each) => {
        const title = `attempt ${attempt}: ${words(outcome)}, ${duration(to - from)}`;
        styled(Object.assign(line.children[2].children[each], { className: outcome, title }), {
          left: percent(from),
          width: percent(to - from),
        });
      });
    });
    fill(
      axis,
      rows.size > 0 &&
        [0, 0.25, 0.5, 0.75, 1].map((part) =>
          styled(el("span", part ? duration(part * end) : "0"), { left: `${part * 100}%` }),
        ),
      cuts.map(([at, idle]) => styled(el(".cut", { title: `${duration(idle)} idle` }), { left: percent(at) })),
    );
    const idle = cuts.reduce((sum, [, seconds]) => sum + seconds, 0);
    fill(
      legend,
      el("span.muted.grow", idle > 0 && `${duration(idle)} in which nothing ran is left out, at the dashed lines`),
      [...(open ? ["RUNNING"] : []), ...outcomes].map(pill),
    );
    nothing.hidden = rows.size > 0;
  }

  return {
    element: el(
      ".timeline",
      legend,
      el(".line.axis", el("span", "Node"), el("span", "Ran for"), axis),
      nothing,
      scroller,
    ),
    show(_, { node }) {
      selected = node;
      draw();
    },
    async load(now) {
      if (now.seq <= seq && !open) return;
      const news = await get("attempts", { run, after: seq });
      seq = news.seq;
      news.marks.forEach(take);
      if (open) end = Math.max(end, news.now - zero);
      draw();
    },
  };
}
