/** Building elements. Text only ever becomes text nodes, so no name can become markup. */

/**
 * @template {keyof HTMLElementTagNameMap} K
 * @param {K} tag
 * @param {Record<string, any>} [attributes] `on...` are listeners, and `style` maps CSS properties to values.
 * @param {Child[]} children
 */
export function h(tag, attributes = {}, ...children) {
  const element = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (value === false || value === null || value === undefined) continue;
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else if (name === "style") Object.entries(value).forEach(([key, text]) => element.style.setProperty(key, text));
    else element.setAttribute(name, value === true ? "" : value);
  }
  element.append(...nodes(children));
  return element;
}

/** @param {Child[]} children */
const nodes = (children) => children.flatMap((c) => (c || c === 0 ? [c instanceof Node ? c : String(c)] : []));

/** @param {string} id */
export const byId = (id) => /** @type {HTMLElement} */ (document.getElementById(id));

// Fetched once, so that icons still show when the server has stopped.
const icons = new DOMParser().parseFromString(await (await fetch("icons.svg")).text(), "image/svg+xml");

/** @param {string} name A symbol of icons.svg. */
export function icon(name) {
  const symbol = /** @type {Element} */ (icons.getElementById(name));
  const svg = document.createElementNS("http://www.w3.org/2000/svg", "svg");
  svg.setAttribute("class", "icon");
  svg.setAttribute("aria-hidden", "true");
  svg.setAttribute("viewBox", symbol.getAttribute("viewBox") ?? "");
  svg.append(...symbol.cloneNode(true).childNodes);
  return svg;
}

/** @param {string} key */
export const kbd = (key) => h("kbd", { "aria-hidden": "true" }, key);

export const spinner = () => h("span", { class: "spinner" });

/**
 * @param {string} name
 * @param {string} title
 * @param {(event: MouseEvent) => unknown} onclick
 * @param {Record<string, any>} [more]
 */
export const iconButton = (name, title, onclick, more = {}) =>
  h("button", { class: "quiet square", title, "aria-label": title, onclick, ...more }, icon(name));

/**
 * @param {Child} symbol
 * @param {string} title
 * @param {Child[]} rest
 */
export const emptyState = (symbol, title, ...rest) => h("div", { class: "empty" }, symbol, h("h2", {}, title), ...rest);

/** @type {WeakMap<HTMLElement, string>} */
const shown = new WeakMap();
let isPressed = false;
addEventListener("pointerdown", (event) => (isPressed = !!(/** @type {Element} */ (event.target).closest("button, a"))), true);
for (const type of ["pointerup", "pointercancel"]) addEventListener(type, () => setTimeout(() => (isPressed = false)), true);

/**
 * Rebuild an element's children only if `inputs` changed, so that hovering, focus and clicks outlast polling.
 * @param {HTMLElement} element
 * @param {unknown} inputs
 * @param {() => Child[]} build
 */
export function update(element, inputs, build) {
  const key = JSON.stringify(inputs);
  if (shown.get(element) === key || (isPressed && element.matches(":hover"))) return;
  shown.set(element, key);
  element.replaceChildren(...nodes(build()));
}

/**
 * @param {number} count
 * @param {string} noun
 */
export const counted = (count, noun) => `${count.toLocaleString("en")} ${plural(count, noun)}`;

/** @type {(count: number, noun: string) => string} */
export const plural = (count, noun) => noun + (count === 1 ? "" : /[sx]$/.test(noun) ? "es" : "s");

/** @param {number} share From 0 to 1. */
export const meter = (share) => h("span", { class: "meter", style: { "--share": `${100 * share}%` } });
