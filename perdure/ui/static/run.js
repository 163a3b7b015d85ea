// One run: its heading, three tabs, and a side panel for what waits and for the selected node.

import { get, link, place } from "./api.js";
import { cancelButton } from "./dialogs.js";
import { count, el, fill, number, sync, words } from "./dom.js";
import { graphView } from "./graph.js";
import { showNeeds } from "./needs.js";
import { nodeList, nodePanel } from "./node.js";
import { bar, empty, pill, section, tally } from "./parts.js";
import { revisionsView } from "./revisions.js";
import { timelineView } from "./timeline.js";

/** Turns the server's rows into linked nodes. A map's items are named `map[index]`. */
function linked(overview) {
  const nodes = overview.nodes.map(([id, state, action, reason, parents]) => ({
    id,
    state,
    action,
    reason,
    parents,
    items: [],
  }));
  const byId = new Map(nodes.map((node) => [node.id, node]));
  for (const node of nodes) {
    node.parents = node.parents.map((index) => nodes[index]);
    if (node.id.includes("[")) (node.map = byId.get(node.id.split("[")[0])).items.push(node);
  }
  return { ...overview, nodes, byId };
}

export function runView(run) {
  const tabs = new Map([
    ["graph", graphView(run)],
    ["timeline", timelineView(run)],
    ["revisions", revisionsView(run)],
  ]);
  const [head, tabBar, legend, stage, aside] = [
    el(""),
    el("nav.tabs"),
    el(".row.wrap.legend"),
    el(".stage"),
    el("aside"),
  ];
  const [back, needs, children, list] = [el("a.back", "← Whole run"), el(".needs"), el(""), nodeList()];
  const element = el(".run");
  let now, panel;
  const tabOf = (where) => tabs.get(where.tab) ?? tabs.get("graph");

  const heading = ([state, graph, revision, size, budget, spent]) =>
    el(
      ".row.wrap",
      el("h1.id", { title: run }, run),
      pill(state),
      el(
        "span.muted.grow.id",
        `${graph} · revision ${revision} · ${count(size, "node")}`,
        Object.keys({ ...spent, ...budget }).map(
          (name) =>
            ` · ${name} ${number(spent[name] ?? 0)}${Object.hasOwn(budget, name) ? ` of ${number(budget[name])}` : ""}`,
        ),
      ),
      ["RUNNING", "WAITING"].includes(state) && cancelButton(run),
    );

  function showSide(where) {
    const id = now.byId.has(where.node) ? where.node : undefined;
    if (id !== panel?.id || !aside.firstChild) {
      panel = id && nodePanel(run, id, needs);
      fill(aside, back, panel ? panel.element : [needs, list.element, children]).scrollTop = 0;
    }
    const members = now.picture?.boxes.find((box) => box.members[0].id === where.fold)?.members;
    const narrowed = members || where.state;
    back.hidden = !panel && !narrowed;
    back.textContent = panel && narrowed ? "← List" : "← Whole run";
    back.href = link(panel ? { ...where, node: null } : { run, tab: where.tab });
    const listed = members ?? now.nodes.filter((node) => !where.state || node.state === where.state);
    const ids = new Set((panel ? [now.byId.get(id), ...now.byId.get(id).items] : listed).map((node) => node.id));
    showNeeds(
      needs,
      run,
      now.needs.filter((need) => (!panel && !narrowed) || ids.has(need.node)),
    );
    if (panel) return panel.show(now);
    list.show(members ? "In this fold" : where.state ? words(where.state) : "Nodes", listed);
    sync(children, now.children.length ? [now.children] : [], (all) =>
      section(
        "Child runs",
        all.map((child) => el("a.id", { href: link({ run: child }) }, child)),
      ),
    );
  }

  function show() {
    if (!now) return;
    const where = place(),
      tab = tabOf(where),
      counts = tally(now.nodes);
    if (!head.isConnected) fill(element, el("header", head, el(".row.wrap.spread", tabBar, legend)), stage, aside);
    sync(head, [[now.state, now.graph, now.revision, now.nodes.length, now.budget, now.spent]], heading);
    sync(
      tabBar,
      [...tabs].map(([name, each]) => [name, each === tab, where.node]),
      ([name, current, node]) =>
        el("a", { href: link({ run, tab: name, node }), ariaCurrent: current ? "page" : null }, name),
    );
    sync(legend, [...counts.map((pair) => [...pair, where.tab]), { counts }], (item) =>
      item.counts
        ? bar(counts)
        : el(
            "a.key",
            { className: item[0], href: link({ run, tab: where.tab, state: item[0] }) },
            `${number(item[1])} ${words(item[0])}`,
          ),
    );
    if (stage.firstChild !== tab.element) fill(stage, tab.element);
    tab.show?.(now, where);
    showSide(where);
  }

  return {
    element,
    seconds: 0.5,
    moved: show,
    async update() {
      try {
        const news = await get("run", { run, after: now?.seq });
        if (news) {
          now = linked(news);
          show();
        }
      } catch (error) {
        if (error.status !== 404) throw error;
        now = undefined;
        return sync(element, [run], () => empty("No such run", error.message));
      }
      await Promise.all([tabOf(place()).load?.(now, place()), panel?.load(now)]);
    },
  };
}
