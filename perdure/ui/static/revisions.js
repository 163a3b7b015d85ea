// Two revisions side by side: what was added, removed, changed and run again, with the old and new outcomes.

import { get, link, place } from "./api.js";
import { count, el, moment, number, sync } from "./dom.js";
import { code, diff, empty, pill, section } from "./parts.js";

const COLOURS = { added: "SUCCEEDED", removed: "FAILED", changed: "WAITING", rerun: "RUNNING" };

export function revisionsView(run) {
  const [head, list] = [el(""), el(".stack")];
  let loaded;

  function picker(name, pair, last) {
    const onchange = (event) => (location.hash = link({ ...place(), ...pair, [name]: event.target.value }));
    return el(
      "select",
      { onchange, ariaLabel: `The ${name} revision` },
      Array.from({ length: last }, (_, index) =>
        el("option", { value: index + 1, selected: index + 1 === pair[name] }, `revision ${index + 1}`),
      ),
    );
  }

  const summary = ([pair, last, { patches, kept, touched, nodes, output }]) =>
    el(
      ".stack",
      el(
        ".row.wrap",
        picker("old", pair, last),
        "→",
        picker("new", pair, last),
        el(
          "span.muted",
          `${count(touched, "node")} touched, ${number(kept)} kept`,
          touched > nodes.length && `; the first ${nodes.length} are shown`,
        ),
      ),
      patches
        .filter(({ revision }) => revision > pair.old && revision <= pair.new)
        .map(({ revision, reason, effects, at }) =>
          el(
            "p",
            el("b", `Revision ${revision}: `),
            reason || "no reason given",
            el("span.muted", effects && ` · effects: ${effects}`, ` · ${moment(at)}`),
          ),
        ),
      output && section("The graph's output", diff(output)),
    );

  const side = (revision, outcome) =>
    el(
      ".stack",
      outcome && [el(".row", el("span.muted", `Revision ${revision}`), pill(outcome.state)), code(outcome.value)],
    );

  const change = ([pair, { id, change: kind, definition, before, after }]) =>
    el(
      "article.change.stack",
      el(
        ".row",
        el("span.pill", { className: COLOURS[kind] }, kind),
        after ? el("a.id", { href: link({ run, tab: "revisions", ...pair, node: id }) }, el("b", id)) : el("b.id", id),
      ),
      diff(definition),
      el(".sides", side(pair.old, before), side(pair.new, after)),
    );

  return {
    element: el(".revisions.stack", head, list),
    async load(now, where) {
      if (now.revision === 1) {
        return sync(head, [1], () => empty("One revision so far", "A patch, a repair or a rollback makes a new one."));
      }
      const asked = [Number(where.old ?? now.revision - 1), Number(where.new ?? now.revision)];
      const pair = { old: Math.min(...asked), new: Math.max(...asked) };
      const key = JSON.stringify([pair, now.seq]);
      if (key === loaded) return;
      const found = await get("revisions", { run, ...pair });
      loaded = key;
      sync(head, [[pair, now.revision, { ...found, nodes: { length: found.nodes.length } }]], summary);
      sync(
        list,
        found.nodes.map((node) => [pair, node]),
        change,
      );
    },
  };
}
