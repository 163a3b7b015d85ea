// The list of runs, newest first, a page at a time.

import { get, link } from "./api.js";
import { duration, el, moment, sync, words } from "./dom.js";
import { empty, form, pill } from "./parts.js";

const ENDED = ["SUCCEEDED", "FAILED", "CANCELLED"];

const row = (run) =>
  el(
    "tr",
    el("td.id", el("a", { href: link({ run: run.id }) }, run.id)),
    el("td.id", run.graph),
    el("td", pill(run.state)),
    el("td.muted", moment(run.created_at)),
    el("td.muted", ENDED.includes(run.state) && duration(run.updated_at - run.created_at)),
  );

export function runsView(state, before) {
  const [rows, foot] = [el("tbody"), el("")];
  const id = el("input", { type: "search", required: true, placeholder: "Open a run by id", ariaLabel: "Run id" });
  async function open() {
    await get("attempts", { run: id.value, after: Number.MAX_SAFE_INTEGER }); // refuses an unknown id here
    location.hash = link({ run: id.value });
  }
  const filters = [undefined, "RUNNING", "WAITING", ...ENDED].map((each) =>
    el("a", { href: link({ state: each }), ariaCurrent: each === state ? "page" : null }, words(each ?? "all")),
  );
  const head = el(
    "thead",
    el(
      "tr",
      ["Run", "Graph", "State", "Started", "Took"].map((name) => el("th", name)),
    ),
  );

  const pager = ([any, next]) =>
    any || before
      ? el(
          ".buttons",
          before && el("a.button", { href: link({ state }) }, "Newest"),
          next && el("a.button", { href: link({ state, before: next }) }, "Older"),
        )
      : empty("No runs", state ? `None is ${state}.` : "Start one, and it will appear here.");

  return {
    seconds: 2,
    element: el(
      ".page",
      el("h1", "Runs"),
      el(".row.spread", el("nav.segments", filters), form(open, id)),
      el(".sheet", el("table", head, rows)),
      foot,
    ),
    async update() {
      const { runs, next } = await get("runs", { state, before });
      sync(rows, runs, row);
      sync(foot, [[runs.length > 0, next]], pager);
    },
  };
}
