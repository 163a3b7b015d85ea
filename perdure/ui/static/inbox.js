// The inbox: what waits for a person, run by run.

import { get, link, refresh } from "./api.js";
import { cancelButton } from "./dialogs.js";
import { el, sync } from "./dom.js";
import { showNeeds } from "./needs.js";
import { empty, pill } from "./parts.js";

const STEP_RUNS = 25;

const group = ({ id, graph, state }) =>
  el(
    "section.group",
    el(
      "header.row",
      el("h2.id", el("a", { href: link({ run: id }) }, id)),
      el("span.muted.id.grow", graph),
      el("span.state", pill(state)),
      cancelButton(id),
    ),
    el(".needs"),
  );

export function inboxView() {
  const [groups, foot] = [el(".groups"), el("")];
  let wanted = STEP_RUNS;
  function more() {
    wanted += STEP_RUNS;
    refresh();
  }

  // A question can be open while the run's other branches go on, so RUNNING runs are searched too.
  async function gather() {
    const found = new Map();
    for (const state of ["WAITING", "RUNNING"]) {
      for (let before; before !== null;) {
        if (found.size >= wanted) return [found, true];
        const page = await get("inbox", { state, before });
        for (const run of page.runs) found.set(run.id, run);
        before = page.next;
      }
    }
    return [found, false];
  }

  return {
    seconds: 1.5,
    element: el(".page.narrow", el("h1", "Inbox"), groups, foot),
    async update() {
      const [found, cut] = await gather();
      // Runs keep their places, so that nothing moves under the pointer as new ones come in.
      const shown = [...groups.children].map((element) => element.run).filter((id) => found.has(id));
      const runs = [...new Set([...shown, ...found.keys()])].map((id) => found.get(id));
      sync(
        groups,
        runs,
        (run) => Object.assign(group(run), { run: run.id }),
        (run) => run.id,
      );
      runs.forEach((run, index) => {
        sync(groups.children[index].querySelector(".state"), [run.state], pill);
        showNeeds(groups.children[index].lastChild, run.id, run.needs);
      });
      sync(foot, cut || !runs.length ? [cut] : [], () =>
        cut
          ? el(".buttons", el("button", { onclick: more }, "Look for more"))
          : empty("Nothing waits for you", "Questions, choices and recoveries appear here."),
      );
    },
  };
}
