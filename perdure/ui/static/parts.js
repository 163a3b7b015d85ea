// Small pieces that several views share.

import { el, fill, number, styled, words } from "./dom.js";

// Most pressing first.
export const STATES = [
  "NEEDS_RECOVERY",
  "FAILED",
  "MIGRATION_REQUIRED",
  "TAINTED",
  "WAITING",
  "RUNNING",
  "PENDING",
  "SUCCEEDED",
  "SKIPPED",
  "CANCELLED",
];

export const pill = (state) => el("span.pill", { className: state }, words(state));
export const section = (title, ...children) => el("section", el("h3", title), children);
export const folded = (title, ...children) => el("details", el("summary", title), children);
// Long ids tend to differ at their ends, so it is the start that gives way.
export const tail = (id) => el("span.id.tail", { title: id }, el("bdi", id));
export const code = (text) => text && el("pre", text);
export const empty = (title, hint) => el(".empty", el("h2", title), el("p.muted", hint));

/** [state, how many] of these nodes, most pressing first. */
export function tally(nodes) {
  const counts = new Map(STATES.map((state) => [state, 0]));
  for (const { state } of nodes) counts.set(state, counts.get(state) + 1);
  return [...counts].filter(([, many]) => many);
}

export const bar = (counts) =>
  el(
    ".bar",
    counts
      .toReversed()
      .map(([state, many]) =>
        styled(el("i", { className: state, title: `${number(many)} ${words(state)}` }), { flexGrow: many }),
      ),
  );

export function diff(text) {
  let heading = false;
  return (
    text &&
    el(
      "pre.diff",
      text
        .replace(/\n$/, "")
        .split("\n")
        .map((line) => {
          heading = line.startsWith("diff ") || (heading && !line.startsWith("@@"));
          const className = heading ? "muted" : ({ "+": "plus", "-": "minus", "@": "muted" }[line[0]] ?? "");
          return el("span", { className }, `${line}\n`);
        }),
    )
  );
}

export const failure = (error) =>
  error && [
    el("pre.error", `${error.type}: ${error.message}`),
    error.traceback && folded("Traceback", code(error.traceback)),
  ];

const EFFECT = {
  done: ["SUCCEEDED", "done"],
  open: ["NEEDS_RECOVERY", "no receipt"],
  raised: ["FAILED", "may have happened"],
  void: ["SKIPPED", "not done, or undone"],
};

export function effect({ key, tool, status, arguments: given, result, error }, ...more) {
  const [colour, label] = EFFECT[status];
  return el(
    ".record",
    el(".row", el("b", key), el("span.muted.grow", tool), el("span.pill", { className: colour }, label)),
    given && el("details", { open: status === "open" }, el("summary", "Arguments"), code(given)),
    code(result),
    error && el("pre.error", error),
    more,
  );
}

/** A form that is locked while `send` runs, and shows a refusal in place, with what was typed left as it was. */
export function form(send, ...children) {
  const problem = el("p.problem", { role: "alert" });
  const fields = el("fieldset", children, problem);
  async function onsubmit(event) {
    event.preventDefault();
    fields.disabled = true;
    fill(problem);
    try {
      await send(event.submitter?.value);
    } catch (error) {
      fill(problem, error.message);
    }
    fields.disabled = false;
  }
  // The second half of a double click could land on the next card, which has slid into place.
  function onclick(event) {
    if (event.detail > 1 && event.target.matches("button")) event.preventDefault();
  }
  return el("form", { onsubmit, onclick }, fields);
}

export const option = (name, value, title, hint, properties = {}) =>
  el(
    "label.option",
    el("input", { type: "radio", name, value, required: true, ...properties }),
    el("span", el("b", title), hint && el("span.muted", hint)),
  );

/** Opens a modal at once, and fills it with what `load(close)` gives. */
export async function dialog(title, load) {
  const body = el(".body", el("p.muted", "Loading…"));
  const close = () => modal.close();
  const shut = el("button.quiet", { onclick: close, ariaLabel: "Close" }, "✕");
  const modal = el("dialog", { onclose: () => modal.remove() }, el("header.row", el("h2.grow", title), shut), body);
  document.body.append(modal);
  modal.showModal();
  try {
    fill(body, await load(close));
  } catch (error) {
    fill(body, el("p.problem", { role: "alert" }, error.message));
  }
}

export const buttons = (close, ...others) =>
  el(".buttons", el("button", { type: "button", onclick: close }, "Go back"), others);
