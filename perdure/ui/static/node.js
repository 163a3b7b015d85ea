// The side panel's two faces: a list of nodes to search, and one node in full.

import { get, link, place } from "./api.js";
import { reviseDialog, skipDialog } from "./dialogs.js";
import { duration, el, number, sync, words } from "./dom.js";
import { STATES, code, effect, failure, folded, pill, section, tail } from "./parts.js";

const STEP_NODES = 100;
const SKIPPABLE = ["PENDING", "WAITING", "TAINTED", "NEEDS_RECOVERY", "MIGRATION_REQUIRED"];

/** Those that need attention come first. */
export function nodeList() {
  const [title, rows] = [el("h3"), el(".nodes")];
  const search = el("input", { type: "search", placeholder: "Find a node", ariaLabel: "Find a node", oninput: draw });
  const more = el("button", { onclick: () => ((limit += STEP_NODES), draw()) });
  const element = el("section", title, search, rows, more);
  let nodes = [],
    limit = STEP_NODES;

  function draw() {
    const text = search.value.toLowerCase(),
      where = place();
    const byState = Map.groupBy(
      nodes.filter(({ id }) => id.toLowerCase().includes(text)),
      (node) => node.state,
    );
    const found = STATES.flatMap((state) => byState.get(state) ?? []);
    sync(
      rows,
      found.slice(0, limit).map(({ id, state }) => [id, state, link({ ...where, node: id })]),
      ([id, state, href]) => el("a.row.spread", { href }, tail(id), pill(state)),
    );
    search.hidden = nodes.length <= 8 && !text;
    more.hidden = found.length <= limit;
    more.textContent = `Show more (${number(found.length - limit)} left)`;
  }

  return {
    element,
    show(name, listed) {
      title.textContent = `${name} (${number(listed.length)})`;
      element.hidden = !listed.length;
      nodes = listed;
      draw();
    },
  };
}

const entry = ({ attempt, revision, outcome, start, end, error, result }) => {
  const line = [
    el(
      "span.grow",
      `Attempt ${attempt}`,
      el("span.muted", ` · revision ${revision}`, end && ` · ${duration(end - start)}`),
    ),
    pill(outcome),
  ];
  return error || result
    ? el("details", el("summary.row", line), failure(error), code(result))
    : el(".row.plain", line);
};

const SECTIONS = {
  why: (why) => el("p.why", why),
  error: (error) => section("Error", failure(error)),
  result: (result) => section("Result", code(result)),
  streamed: (text) => section("Streamed", code(text)),
  inputs: (inputs) =>
    section(
      "Inputs",
      inputs.map(({ name, origin, value }) =>
        el(
          ".record",
          el(".row", el("b", name), el("span.muted.id", { title: origin }, `← ${origin}`)),
          code(value) || el("p.muted", "Not bound yet."),
        ),
      ),
    ),
  effects: (effects) =>
    section(
      "Receipts",
      effects.map((record) => effect(record)),
    ),
  steps: (steps) =>
    section(
      "Steps",
      steps.map(([key, result]) => folded(key, code(result))),
    ),
  entries: (entries) => section("Attempts", entries.map(entry)),
  definition: (text) => folded("Definition", code(text)),
};

export function nodePanel(run, id, needs) {
  const [head, body, items, parents] = [el(""), el(".stack.loose"), nodeList(), nodeList()];
  let loaded;

  const heading = ([state, action, reason, begun, skippable]) =>
    el(
      ".stack",
      el(
        ".row.wrap",
        el("h2.wrapped", id),
        skippable && el("button", { onclick: () => skipDialog(run, id) }, "Skip…"),
        begun && el("button", { onclick: () => reviseDialog(run, id) }, "Roll back…"),
      ),
      el(".row", pill(state), el("span.muted.id", `action ${action}`, reason && ` · ${words(reason)}`)),
    );

  return {
    id,
    element: el(".stack.loose", head, needs, body, items.element, parents.element),
    show(now) {
      const { state, action, reason, items: own, parents: above } = now.byId.get(id);
      sync(head, [[state, action, reason, state !== "PENDING", SKIPPABLE.includes(state) && !own.length]], heading);
      items.show("Items", own);
      parents.show("Parents", above);
    },
    async load(now) {
      if (loaded === now.seq) return;
      const details = await get("node", { run, node: id });
      loaded = now.seq;
      const present = Object.keys(SECTIONS).filter((name) => details[name] && details[name].length !== 0);
      sync(
        body,
        present.map((name) => [name, details[name]]),
        ([name, value]) => SECTIONS[name](value),
      );
    },
  };
}
