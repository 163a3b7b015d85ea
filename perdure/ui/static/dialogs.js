// The commands that deserve a second look: each shows what it would do before it does it.

import { command, get, post } from "./api.js";
import { count, el, fill, number, sync } from "./dom.js";
import { buttons, code, dialog, diff, effect, form, option, section } from "./parts.js";

const SHOWN_NAMES = 40;

const names = (all) =>
  el(
    ".row.wrap",
    all.slice(0, SHOWN_NAMES).map((name) => el("code.id", name)),
    all.length > SHOWN_NAMES && el("span.muted", `and ${number(all.length - SHOWN_NAMES)} more`),
  );

const picked = (parent) => parent.querySelector("input:checked")?.value ?? null;

const confirm = (title, text, label, path, body) =>
  dialog(title, (close) =>
    form(() => command(path, body).then(close), el("p", text), buttons(close, el("button.danger", label))),
  );

export const cancelButton = (run) =>
  el(
    "button",
    {
      onclick: () =>
        confirm(
          `Cancel ${run}`,
          "Its running nodes and its child runs are stopped. Effects that have happened are not undone.",
          "Cancel the run",
          "cancel",
          { run },
        ),
    },
    "Cancel run…",
  );

export const skipDialog = (run, node) =>
  confirm(
    `Skip ${node}`,
    "Nodes that need its success are skipped too, and the run fails unless it can do without them.",
    "Skip the node",
    "skip",
    { run, node },
  );

/** Asks whether an effect without a receipt happened. Nothing is preselected: a guess could repeat it. */
function doubt(record, index) {
  const result = el("input", {
    placeholder: "What it returned, as JSON (null if empty)",
    ariaLabel: "Result of the effect",
    hidden: true,
  });
  const choices = el(
    ".row.wrap",
    { onchange: () => (result.hidden = picked(choices) !== "yes") },
    option(`effect ${index}`, "yes", "It happened", null, { required: false }),
    option(`effect ${index}`, "no", "It did not happen", null, { required: false }),
  );
  const said = () =>
    picked(choices) ? [[record.key, picked(choices) === "yes" ? result.value.trim() || "null" : null]] : [];
  return { element: effect(record, choices, result), said };
}

export const resolveDialog = (run, node) =>
  dialog(`Resolve ${node}`, async (close) => {
    const audit = await get("audit", { run, node });
    const doubts = audit.open.map(doubt);
    const restorable = audit.checkpoints.some(({ label, tree }) => label === "before" && tree);
    const again = audit.performed_again.length ? ` Performed again: ${audit.performed_again.join(", ")}.` : "";
    const result = el("textarea", {
      placeholder: "The node's result, as JSON (null if empty)",
      ariaLabel: "Result to keep",
      hidden: true,
    });
    const ways = el(
      ".options",
      { onchange: () => (result.hidden = !audit.halted || picked(ways) !== "keep") },
      audit.halted
        ? [
            option("how", "resume", "Resume", "Run it again as things stand. Effects with a receipt are not repeated."),
            restorable &&
              option(
                "how",
                "restore",
                "Restore",
                `Put the files back as they were before it, then run it again.${again}`,
              ),
            option("how", "keep", "Keep", "Accept what is there, and give the node a result."),
            option("how", "cancel", "Cancel the node", "Leave things as they are. The node ends CANCELLED."),
          ]
        : [
            option("how", "resume", "Record", "Save what you said above."),
            option("how", "keep", "Leave unknown", "Stop waiting. The effect counts as one that may have happened."),
          ],
    );
    const send = () =>
      command("resolve", {
        run,
        node,
        how: picked(ways),
        result: (!result.hidden && result.value.trim()) || "null",
        performed: doubts.flatMap(({ said }) => said()),
      }).then(close);
    const faults = audit.checkpoints.filter(({ error }) => error);
    return form(
      send,
      audit.halted && el("p", audit.why.split(" (see perdure audit ")[0].replace(/^.*? needs recovery: /s, "Why: ")),
      audit.checkpoints.length > 0 &&
        section(
          "Changes in the workspace",
          faults.map(({ label, error }) => el("p.problem", `The checkpoint “${label}” failed: ${error}`)),
          audit.changes.length
            ? names(audit.changes.map((change) => change.join(" ")))
            : !faults.length && el("p.muted", "None."),
          diff(audit.diff),
        ),
      audit.receipts.length > 0 &&
        section(
          "Receipts",
          audit.receipts.map((record) => effect(record)),
        ),
      doubts.length > 0 &&
        section(
          "Did these happen?",
          doubts.map(({ element }) => element),
        ),
      section("How to go on", ways, result),
      buttons(close, el("button.primary", "Resolve")),
    );
  });

/** Rolls back `node` or, without one, applies the repairer's proposal. */
export const reviseDialog = (run, node) =>
  dialog(node ? `Roll back ${node}` : "The repairer's proposal", async (close) => {
    const [plan, outcome] = [el(".stack"), el(".stack")];
    const go = el("button.danger", node ? "Roll back" : "Apply");
    const ways = el(
      ".options",
      { onchange: () => look().catch((error) => fill(outcome, el("p.problem", error.message))) },
      option("effects", "reuse", "Reuse", "The receipts stand, and answer the same calls."),
      option("effects", "compensate", "Compensate", "Undo each one, newest first, and then run again."),
      option("effects", "repeat", "Repeat", "Perform them again, without undoing them."),
    );
    const pairs = (effects) => names(effects.map(([owner, key]) => `${owner}: ${key}`));
    let seen;

    async function look() {
      const effects = picked(ways);
      go.disabled = true;
      const change = await post("preview", { run, node, effects });
      if (effects !== picked(ways)) return;
      seen = change.seen;
      const lists = {
        "Run again": change.rerun,
        "Stopped now": change.cancelled,
        Added: change.added,
        Removed: change.removed,
        "Changes to files taken back, once the rerun is merged": change.taken_back,
      };
      sync(plan, [[seen, lists]], () =>
        el(
          ".stack",
          el(
            "p",
            `Dry run: this would make revision ${seen.revision} and keep ${count(change.kept, "node")} untouched.`,
          ),
          !node && section("Patch", code(seen.patch)),
          Object.entries(lists).map(([title, ids]) => ids.length > 0 && section(title, names(ids))),
          seen.effects.length > 0 && section("Effects that were or may have been performed", pairs(seen.effects), ways),
        ),
      );
      fill(
        outcome,
        change.refusal
          ? el("p.problem", change.refusal)
          : effects &&
              section(
                "Performed again",
                change.performed_again.length ? pairs(change.performed_again) : el("p.muted", "None."),
              ),
      );
      go.disabled = Boolean(change.refusal);
    }

    async function send() {
      try {
        await command("revise", { run, node, effects: picked(ways), seen });
        close();
      } catch (error) {
        if (error.status === 409) await look();
        throw error;
      }
    }

    await look();
    return form(send, plan, outcome, buttons(close, go));
  });
