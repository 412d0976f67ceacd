/** The keyboard, and the two places that show it: the short list beside the image, and the full one. */

import * as actions from "./actions.js";
import { byId, h, iconButton, update } from "./dom.js";
import { fitted, isProposal } from "./geometry.js";
import { cancelGesture, gesture } from "./gestures.js";
import { dialog } from "./popups.js";
import { markAll, submit } from "./review.js";
import { app, changed, editableImage, selectedBox, watch } from "./state.js";
import { centralBox, fit, zoom } from "./viewport.js";

/** @type {Record<string, Point>} */
const ARROWS = { arrowleft: [-1, 0], arrowright: [1, 0], arrowup: [0, -1], arrowdown: [0, 1] };
const REPEATING = [...Object.keys(ARROWS), "+", "=", "-", "[", "]", "j", "k"];

/**
 * Answer the selected proposal, and select the next, so that a run of them needs no mouse.
 * @param {(box: Box | null) => void} answer
 */
function answerSelected(answer) {
  const box = selectedBox();
  answer(box);
  if (!box || !isProposal(box)) return;
  actions.selectNext(1);
  if (app.selected && !isProposal(app.selected)) changed({ selected: null });
}

/** @type {Record<ViewName, Record<string, (event: KeyboardEvent) => unknown>>} */
const KEYS = {
  label: {
    enter: actions.finishImage,
    a: () => (app.selected && isProposal(app.selected) ? answerSelected(actions.accept) : actions.acceptAll()),
    ...Object.fromEntries(["x", "delete", "backspace"].map((key) => [key, () => answerSelected(actions.discard)])),
    ...Object.fromEntries(Object.entries(ARROWS).map(([key, direction]) => [key, (/** @type {KeyboardEvent} */ event) =>
      selectedBox() ? actions.nudge(direction, event.shiftKey) : actions.openNeighbour(direction[0] + direction[1] > 0 ? 1 : -1)])),
    b: (event) => {
      const image = editableImage();
      if (image) actions.drawBox(fitted(centralBox(), image.size), event.shiftKey);
    },
    c: actions.toggleComplete,
    n: actions.openSuggested,
    p: actions.goBack,
    j: () => actions.selectNext(1),
    k: () => actions.selectNext(-1),
    l: actions.relabel,
    s: () => actions.snap(selectedBox()),
    h: () => changed({ hidesBoxes: !app.hidesBoxes, selected: null }),
    f: fit,
    "+": () => zoom(1.4),
    "=": () => zoom(1.4),
    "-": () => zoom(1 / 1.4),
    "[": () => actions.setMinScore(app.minScore - 0.05),
    "]": () => actions.setMinScore(app.minScore + 0.05),
    "/": () => byId("search").focus(),
    " ": () => ((gesture.isSpaceDown = true), changed()),
    escape: () => (cancelGesture(), changed({ selected: null })),
    r: () => actions.showView("review"),
  },
  review: { enter: () => submit(), a: () => markAll("yes"), x: () => markAll("no"), r: () => actions.showView("label") },
  train: {},
};

/** @type {Record<string, [string, string][]>} Keys are divided by spaces. */
const HELP = {
  Draw: [
    ["Drag", "Draw a box"], ["Shift Drag", "Draw a box and name it"], ["B", "New box in the middle"], ["1–9", "Choose the class"],
    ["Wheel", "Zoom (also + and −)"], ["Space Drag", "Pan"], ["F", "Fit the image"], ["H", "Hide the boxes"],
  ],
  "Correct a box": [
    ["Click", "Select (also J and K)"], ["A", "Accept (also double-click)"], ["X", "Reject or delete (also right-click)"],
    ["L", "Change its class (also 1–9)"], ["S", "Snap it to the object"], ["Arrows", "Move it"], ["Shift Arrows", "Resize it"], ["Esc", "Deselect"],
  ],
  Images: [
    ["Enter", "Accept all, complete, next"], ["A", "Accept all proposals"], ["C", "Mark complete"], ["N", "Skip to the next suggestion"],
    ["P", "Back to the last image"], ["← →", "Browse the list"], ["[ ]", "Change the score"], ["/", "Search by name"], ["Ctrl Z", "Undo (with Shift, redo)"],
  ],
  Review: [
    ["Click", "Flip right and wrong"], ["Drag", "Flip a run of crops"], ["Shift Click", "Wrong from here on"],
    ["Right-click", "Leave undecided"], ["Enter", "Save and go on"], ["1–9", "Choose the class"], ["R", "Switch to or from Review"],
  ],
};
/** @type {Record<ViewName, [string, string][]>} */
const SHORT_HELP = {
  label: [
    ["Drag", "Draw a box"], ["Shift Drag", "Draw and name it"], ["Right-click", "Reject or delete"],
    ["1–9", "Choose the class"], ["Wheel", "Zoom"], ["Space Drag", "Pan"],
  ],
  review: HELP.Review.slice(0, 6),
  train: [],
};

/** @param {[string, string][]} rows */
const keyList = (rows) => h("dl", { class: "keys" }, ...rows.flatMap(([keys, text]) =>
  [h("dt", {}, text), h("dd", {}, ...keys.split(" ").map((key) => h("kbd", {}, key)))]));

export const showShortcuts = () => dialog("shortcuts", (close) => [
  h("div", { class: "row" }, h("h2", { class: "grow" }, "Shortcuts"), iconButton("cross", "Close", () => close(null))),
  h("div", { class: "groups" }, ...Object.entries(HELP).map(([title, rows]) => h("section", {}, h("h3", {}, title), keyList(rows)))),
]);

/** @param {KeyboardEvent} event */
function handlerOf(event) {
  const key = event.key.toLowerCase();
  const name = /^[1-9]$/.test(key) ? app.server?.classes[Number(key) - 1]?.name : undefined;
  // AltGr, which types [ and ] on many keyboards, comes as Ctrl and Alt together.
  if ((event.ctrlKey || event.metaKey) && !event.altKey) {
    return key === "z" || key === "y" ? () => actions.travel(key === "y" || event.shiftKey ? "redo" : "undo") : undefined;
  }
  if (event.altKey && /^[a-z]/.test(key)) return undefined;
  return key === "?" ? showShortcuts : name ? () => actions.chooseClass(name) : KEYS[app.view][key];
}

addEventListener("keydown", (event) => {
  const target = /** @type {Element} */ (event.target);
  const pressesButton = target.closest("button, a") && ["Enter", " "].includes(event.key);
  if (!app.server || pressesButton || target.closest("input, select") || document.querySelector("dialog")) return;
  const handler = handlerOf(event);
  if (!handler) return;
  event.preventDefault();
  // A held Enter must not complete image after image.
  if (!event.repeat || REPEATING.includes(event.key.toLowerCase())) handler(event);
});
addEventListener("keyup", ({ key }) => key === " " && ((gesture.isSpaceDown = false), changed()));
addEventListener("blur", () => (gesture.isSpaceDown = false));
// A button that the mouse pressed gives up the focus, or else Enter would press it again.
addEventListener("click", ({ detail, target }) => detail && /** @type {Element} */ (target).closest("button")?.blur(), true);

watch(() => update(byId("cheatsheet"), app.view, () => (SHORT_HELP[app.view].length ? [
  h("div", { class: "row heading" }, h("h3", { class: "grow" }, "Shortcuts"), h("button", { class: "link", onclick: showShortcuts }, "Show all")),
  keyList(SHORT_HELP[app.view]),
] : [])));
