// Building the page. Strings only ever become text nodes; the page's policy forbids anything else.

// Control characters, and those that reorder the text around them, are spelled out.
const INVISIBLE = /[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]/g;
const visible = (text) => text.replace(INVISIBLE, (c) => `\\u${c.charCodeAt(0).toString(16).padStart(4, "0")}`);

/** el("a.big", {href}, "text", [more]). Children that are null, undefined, false or "" are left out. */
export function el(name, ...children) {
  const [tag, ...classes] = name.split(".");
  const element = document.createElement(tag || "div");
  if (children[0]?.constructor === Object) Object.assign(element, children.shift());
  element.classList.add(...classes);
  return fill(element, children);
}

export function fill(element, ...children) {
  element.replaceChildren();
  for (const child of children.flat(Infinity)) {
    if (child instanceof Node) element.append(child);
    else if (child || child === 0) element.append(visible(String(child)));
  }
  return element;
}

export function styled(element, style) {
  Object.assign(element.style, style);
  return element;
}

const keys = new WeakMap();

/** Rebuilds only the children whose item changed, so that typed text, focus and selection survive a refresh. */
export function sync(parent, items, build, keyOf = JSON.stringify) {
  const wanted = new Map(items.map((item) => [keyOf(item), item]));
  for (const child of [...parent.children]) if (!wanted.has(keys.get(child))) child.remove();
  const present = new Map([...parent.children].map((child) => [keys.get(child), child]));
  let next = parent.firstElementChild;
  for (const [key, item] of wanted) {
    const child = present.get(key) ?? build(item);
    keys.set(child, key);
    if (child === next) next = next.nextElementSibling;
    else parent.insertBefore(child, next);
  }
}

export const number = (value) => value.toLocaleString("en");
export const count = (value, noun) => `${number(value)} ${noun}${value === 1 ? "" : "s"}`;
export const words = (code) => code.toLowerCase().replaceAll("_", " ");
export const moment = (seconds) =>
  new Date(seconds * 1000).toLocaleString(undefined, { dateStyle: "medium", timeStyle: "medium" });

export function duration(seconds) {
  if (seconds < 1) return `${Math.max(0, Math.round(seconds * 1000))} ms`;
  const [size, unit] = [
    [86400, "d"],
    [3600, "h"],
    [60, "min"],
  ].find(([size]) => seconds >= 2 * size) ?? [1, "s"];
  return `${Number((seconds / size).toFixed(1))} ${unit}`;
}
