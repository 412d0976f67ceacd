/** Toasts, menus, questions and the class picker. */

import { byId, h, icon, kbd } from "./dom.js";
import { app, colourOf } from "./state.js";

/**
 * @param {string} text
 * @param {{isError?: boolean, action?: [string, () => unknown]}} [options]
 */
export function toast(text, { isError = false, action } = {}) {
  const button = action && h("button", { class: "link", onclick: () => (element.remove(), action[1]()) }, action[0]);
  const element = h("div", { class: isError ? "toast error" : "toast" }, isError && icon("warning"), text, button);
  byId("toasts").replaceChildren(element);
  setTimeout(() => element.remove(), isError || action ? 9000 : 2500);
}

/**
 * Show a modal dialog, in the middle or at a point, and resolve to what `close` is given, or null if it is dismissed.
 * @template T
 * @param {string} kind Its CSS class.
 * @param {(close: (value: T | null) => void) => Child[]} build
 * @param {Point} [at]
 * @returns {Promise<T | null>}
 */
export function dialog(kind, build, at) {
  return new Promise((resolve) => {
    /** @param {T | null} value */
    const close = (value) => {
      element.remove();
      resolve(value);
    };
    const element = h("dialog", { class: at ? `${kind} anchored` : kind }, h("div", {}, ...build(close)));
    element.addEventListener("close", () => close(null));
    element.addEventListener("pointerdown", (event) => event.target === element && close(null));
    document.body.append(element);
    element.showModal();
    if (!at) return;
    element.style.left = `${Math.max(8, Math.min(at[0], innerWidth - element.offsetWidth - 8))}px`;
    element.style.top = `${Math.max(8, Math.min(at[1], innerHeight - element.offsetHeight - 48))}px`;
  });
}

/**
 * @param {Element} element
 * @returns {Point}
 */
export function below(element) {
  const { left, bottom } = element.getBoundingClientRect();
  return [left, bottom + 6];
}

/**
 * @param {Point} at
 * @param {[string, () => unknown][]} items
 */
export async function menu(at, items) {
  /** @type {(() => unknown) | null} */
  const chosen = await dialog("menu", (close) => items.map(([text, run]) => h("button", { onclick: () => close(run) }, text)), at);
  chosen?.();
}

/**
 * @param {string} title
 * @param {string} text
 * @param {string} yes
 * @returns {Promise<boolean | null>}
 */
export const confirm = (title, text, yes) =>
  dialog("question", (close) => [
    h("h2", {}, title),
    h("p", {}, text),
    h("div", { class: "row end" },
      h("button", { onclick: () => close(false) }, "Cancel"),
      h("button", { class: "danger", onclick: () => close(true) }, yes)),
  ]);

/**
 * Ask for a class: one of the project's, or a new name.
 * @param {string} title
 * @param {Point} at
 * @param {{text?: string, newVerb?: string, oldVerb?: string, except?: string}} [options]
 * @returns {Promise<string | null>}
 */
export function pickClass(title, at, { text = "", newVerb = "Create", oldVerb = "", except } = {}) {
  const names = (app.server?.classes ?? []).map(({ name }) => name).filter((name) => name !== except);
  return dialog("picker", (close) => {
    const input = h("input", { "aria-label": title, placeholder: "Class name", maxlength: 200, spellcheck: "false" });
    const list = h("div", { class: "options" });
    let [choices, current] = [names, 0];

    function show() {
      const typed = input.value.trim();
      const matches = names.filter((name) => name.toLowerCase().includes(typed.toLowerCase()));
      const same = matches.filter((name) => name === typed || (typed.length > 1 && name.length === typed.length));
      // What was typed comes first, or else "car" could never be created beside "cart".
      choices = [...new Set([...(same.length ? same : typed ? [typed] : []), ...matches])];
      current = Math.max(0, Math.min(current, choices.length - 1));
      list.replaceChildren(...choices.map((name, index) => {
        const isOld = names.includes(name);
        return h("button", { class: index === current && "current", tabindex: -1, onclick: () => close(name) },
          isOld ? h("i", { class: "swatch", style: { "--colour": colourOf(name) } }) : icon("plus"),
          h("span", { class: "name" }, isOld ? `${oldVerb} ${name}` : `${newVerb} “${name}”`),
          index === current && kbd("Enter"));
      }));
      list.children[current]?.scrollIntoView({ block: "nearest" });
    }

    input.value = text;
    input.addEventListener("focus", () => input.select());
    input.addEventListener("input", () => ((current = 0), show()));
    input.addEventListener("keydown", (event) => {
      if (event.isComposing || !["Enter", "ArrowDown", "ArrowUp"].includes(event.key)) return;
      event.preventDefault();
      event.stopPropagation();
      if (event.key === "Enter") return choices.length && close(choices[current]);
      current += event.key === "ArrowDown" ? 1 : -1;
      show();
    });
    show();
    return [h("h3", {}, title), input, list];
  }, at);
}
