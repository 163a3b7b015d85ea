// One card for each thing that waits for a person, with the means to settle it.

import { command, link } from "./api.js";
import { resolveDialog, reviseDialog } from "./dialogs.js";
import { count, el, moment, sync, words } from "./dom.js";
import { code, folded, form } from "./parts.js";

const SHOWN_NEEDS = 50;

const opens = (label, onclick) => el(".row", el("button.primary", { onclick }, label));
const rollBack = (run, node) => el("button", { onclick: () => reviseDialog(run, node) }, "Roll back…");

function question(run, { id, prompt, schema, deadline }) {
  const send = (json) => command("answer", { run, question: id, json });
  const listed = schema.type === "boolean" ? [true, false] : schema.enum;
  const label = (value) => (value === true ? "Yes" : value === false ? "No" : String(value));
  const exact = (value) => typeof value !== "number" || Number.isSafeInteger(value);
  const asked = [el("p.prompt", prompt), deadline && el("p.muted", `Answer by ${moment(deadline)}`)];
  if (listed?.every(exact)) {
    const choices = listed.map((value) =>
      el(value === true ? "button.primary" : "button", { value: JSON.stringify(value) }, label(value)),
    );
    return [asked, form(send, el(".row.wrap", choices))];
  }
  const text = schema.type === "string";
  const numeric = ["integer", "number"].includes(schema.type);
  const placeholder = text ? "Your answer" : numeric ? "A number" : 'JSON, such as "text", 3 or {"a": true}';
  const field = el(numeric ? "input" : "textarea", { placeholder, ariaLabel: "Answer", required: !text });
  const shape = !text && !numeric && Object.keys(schema).length > 0;
  return [
    asked,
    shape && folded("Expected shape", code(JSON.stringify(schema, null, 2))),
    form(
      () => send(text ? JSON.stringify(field.value) : field.value),
      field,
      el(".row", el("button.primary", "Answer")),
    ),
  ];
}

const choice = (run, { node, among }) => [
  el("p", "Several parents succeeded. Choose the one to go on with."),
  form(
    (parent) => command("choose", { run, node, parent }),
    among.map((parent) =>
      el(
        ".row.candidate",
        el("a.id.grow", { href: link({ run, node: parent }), title: "See its result" }, parent),
        el("button", { value: parent, ariaLabel: `Choose ${parent}` }, "Choose"),
      ),
    ),
  ),
];

function budget(run, { message, budget: limits }) {
  const names = Object.keys(limits);
  const rows = (names.length ? names : [""]).map((name) => [
    el("input", { value: name, required: true, readOnly: Boolean(name), placeholder: "Name", ariaLabel: "Amount" }),
    el("input", {
      type: "number",
      min: 0,
      step: "any",
      required: true,
      value: limits[name] ?? "",
      ariaLabel: `Limit of ${name}`,
    }),
  ]);
  const raised = () => Object.fromEntries(rows.map(([name, limit]) => [name.value, limit.valueAsNumber]));
  return [
    el("p", `It would overrun the budget: ${message.split("; to go on: ")[0].split("the budget: ").pop()}.`),
    form(
      () => command("resume", { run, budget: raised() }),
      rows.map((row) => el(".row", row)),
      el(".row", el("button.primary", "Set limits and resume")),
    ),
  ];
}

const recovery = (run, { node, reason }) => [
  el(
    "p",
    reason === "crash_loop"
      ? "It was interrupted again and again, without progress."
      : "It stopped part-way and may have changed something, so it will not run again until you decide.",
  ),
  opens("Review and resolve…", () => resolveDialog(run, node)),
];

const openEffect = (run, { node }) => [
  el("p", "It has ended, and nobody knows whether one of its effects happened."),
  opens("Review and resolve…", () => resolveDialog(run, node)),
];

const resumable = (run, { message }) => [
  el("p.prompt", message),
  form(() => command("resume", { run }), el(".row", el("button.primary", "Resume"))),
];

const other = (run, { message, remedy }) => [el("p.prompt", message), el("p.muted", "To go on:"), code(remedy)];

const CARDS = {
  question,
  choice,
  budget,
  needs_recovery: recovery,
  open_effect: openEffect,
  restart_budget: resumable,
  merge_conflict: resumable,
  branch_failed: resumable,
  proposal: (run, { message }) => [
    el("p.prompt", message),
    opens("Review the proposal…", () => reviseDialog(run, null)),
  ],
  repair: (run, need) => [other(run, need), el(".row", rollBack(run, need.node))],
  child: (_, { run, message }) => [
    el("p", message),
    el(".row", el("a.button", { href: link({ run }) }, "Open the child run")),
  ],
};

function card(run, need) {
  if (need.more) return el("p.muted", `and ${count(need.more, "other")}, shown as these are settled`);
  const colour = ["needs_recovery", "open_effect"].includes(need.kind) ? "NEEDS_RECOVERY" : "WAITING";
  return el(
    "article.need",
    { className: colour },
    el(
      "header.row",
      el("b", words(need.kind)),
      need.node && el("a.id", { href: link({ run, node: need.node }) }, need.node),
    ),
    (CARDS[need.kind] ?? other)(run, need),
  );
}

export function showNeeds(parent, run, needs) {
  const more = needs.length > SHOWN_NEEDS ? [{ more: needs.length - SHOWN_NEEDS }] : [];
  sync(parent, [...needs.slice(0, SHOWN_NEEDS), ...more], (need) => card(run, need));
}
