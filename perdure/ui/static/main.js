// Picks the view from the address. A view is {element, seconds, update(place)}, and is updated until it is left.

import { get, keepToken, place, poll, refresh, takeToken } from "./api.js";
import { el, fill } from "./dom.js";
import { inboxView } from "./inbox.js";
import { empty, form } from "./parts.js";
import { runView } from "./run.js";
import { runsView } from "./runs.js";

const main = document.querySelector("main");
const byId = (id) => document.getElementById(id);
let shown = null;

function route() {
  const fresh = takeToken();
  const { view: name, run, state, before } = place();
  const key = JSON.stringify(run ? [run] : [name, state, before]);
  if (key === shown?.key && !fresh) {
    shown.view.moved?.();
    return refresh();
  }
  leave();
  const view = run ? runView(run) : name === "inbox" ? inboxView() : runsView(state, before);
  shown = { key, view, stop: new AbortController() };
  const { signal } = shown.stop;
  document.title = `${run ?? (name === "inbox" ? "Inbox" : "Runs")} · Perdure`;
  byId("to-inbox").ariaCurrent = name === "inbox" ? "page" : null;
  byId("to-runs").ariaCurrent = name === "inbox" ? null : "page";
  fill(main, view.element);
  poll(view.update, view.seconds, signal, (error) => signal.aborted || report(error));
  poll(countWaiting, 3, signal, () => {});
}

function leave() {
  shown?.stop.abort();
  shown = null;
  report(null);
  for (const modal of document.querySelectorAll("dialog")) modal.close();
}

function report(error) {
  fill(byId("trouble"), error?.message).hidden = !error;
}

async function countWaiting() {
  const { runs, next } = await get("runs", { state: "WAITING" });
  fill(byId("waiting"), runs.length, next && "+").hidden = !runs.length;
}

function lock() {
  if (!shown) return;
  leave();
  byId("waiting").hidden = true;
  const token = el("input.grow", {
    type: "password",
    required: true,
    autocomplete: "off",
    ariaLabel: "Token",
    placeholder: "Token",
  });
  async function unlock() {
    keepToken(token.value.split("token=").pop().trim());
    await get("runs", {});
    route();
  }
  fill(
    main,
    el(
      ".page.narrow",
      empty(
        "This page needs its token",
        "Open the whole address that “perdure ui” printed, or paste it here. Each start makes a new token.",
      ),
      form(unlock, el(".row", token, el("button.primary", "Open"))),
    ),
  );
}

addEventListener("hashchange", route);
addEventListener("locked", lock);
route();
