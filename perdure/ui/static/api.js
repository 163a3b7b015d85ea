// Talking to the server, and the page's address. All URLs are relative, so any prefix works.

const TOKEN = `perdure token ${location.pathname}`;
const query = (parameters) => new URLSearchParams(Object.entries(parameters).filter(([, value]) => value != null));

export const link = (parameters) => `#${query(parameters)}`;
export const place = () => Object.fromEntries(new URLSearchParams(location.hash.slice(1)));
export const keepToken = (token) => localStorage.setItem(TOKEN, token);

/** The token arrives in the fragment, which reaches no log, and leaves the address bar at once. */
export function takeToken() {
  const { token, ...rest } = place();
  if (token === undefined) return false;
  keepToken(token.replaceAll(" ", "+"));
  history.replaceState(null, "", link(rest));
  return true;
}

async function request(path, options) {
  const headers = { "X-Perdure-Token": (localStorage.getItem(TOKEN) ?? "").replace(/[^!-~]/g, "") };
  const response = await fetch(`api/${path}`, { ...options, headers }).catch(() => {
    throw new Error("The server cannot be reached.");
  });
  if (response.status === 401) dispatchEvent(new Event("locked"));
  if (response.ok) return response.json();
  const { error } = await response.json().catch(() => ({ error: `The server answered ${response.status}.` }));
  throw Object.assign(new Error(error), { status: response.status });
}

export const get = (path, parameters) => request(`${path}?${query(parameters)}`);
export const post = (path, body) => request(path, { method: "POST", body: JSON.stringify(body) });
export const refresh = () => dispatchEvent(new Event("refresh"));

export async function command(path, body) {
  await post(path, body);
  refresh();
}

/** Calls `step` until `signal` aborts, and rests longer after a slow call, so that watching never hogs a runtime. */
export async function poll(step, seconds, signal, report) {
  let wake, due;
  const hurry = () => {
    due = true;
    wake?.();
  };
  addEventListener("refresh", hurry, { signal });
  document.addEventListener("visibilitychange", hurry, { signal });
  for (due = true; !signal.aborted;) {
    const started = performance.now();
    if (due || !document.hidden) {
      due = false;
      await step().then(() => report(null), report);
    }
    const rest = Math.max(seconds * 1000, 3 * (performance.now() - started));
    if (!due) await new Promise((resolve) => setTimeout((wake = resolve), rest));
  }
}
