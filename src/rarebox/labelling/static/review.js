/** The grid of one class's crops from all images, to confirm or reject many at once. */

import { open } from "./actions.js";
import { call, cropUrl } from "./api.js";
import { byId, counted, emptyState, h, icon, iconButton, kbd, meter, spinner, update } from "./dom.js";
import { asLabel, iou } from "./geometry.js";
import { below, pickClass } from "./popups.js";
import { activeClass, app, changed, colourOf, server, watch } from "./state.js";
import { save } from "./sync.js";

const TILE_PITCH = 104; // the smallest, with its gap
const GAP = 8;
const SEARCHED_BEFORE_WEAK = 50; // images. Any sooner, and weak crops would take the places of better ones.
const CROP_CONTEXT = 1.4; // as in pictures.py
const REFILL_MS = 1500;
const [area, grid] = [byId("review-area"), byId("review-grid")];

/** @typedef {"yes" | "no" | "open"} Verdict */
/** @typedef {Crop & {verdict: Verdict, element?: HTMLElement}} Tile */

const review = {
  /** @type {"proposals" | "labels"} */ kind: "proposals",
  /** @type {Tile[]} Never reordered, since the person is looking at them. */ tiles: [],
  /** @type {Crop[]} Proposals that were left undecided, and are not shown again. */ passed: [],
  start: 0, // of the labels
  subject: "",
  version: -1,
  filledAt: 0,
  searched: 0, // images, when the first of the tiles came
  isLoaded: false,
  isBusy: false,
};
/** @type {Verdict | null} What a drag across tiles paints. */
let brush = null;
addEventListener("pointerup", () => (brush = null));

/** Return the columns and rows that fit, and a tile's side. Nothing scrolls, so nothing is confirmed unseen. */
function layout() {
  const [width, height] = [area.clientWidth - 16, area.clientHeight - 16];
  const [columns, rows] = [width, height].map((room) => Math.max(1, Math.floor(room / TILE_PITCH)));
  return [columns, rows, Math.min(width / columns, height / rows) - GAP];
}

async function fill() {
  const [subject, name, [columns, rows]] = [review.subject, activeClass(), layout()];
  Object.assign(review, { isBusy: true, filledAt: Date.now() });
  /** @type {Crop[]} */
  const crops = name ? await call("crops", { name, kind: review.kind, start: review.start }).catch(() => []) : [];
  review.isBusy = false;
  if (subject !== review.subject) return changed();
  const isProposals = review.kind === "proposals";
  const seen = isProposals ? [...review.tiles, ...review.passed] : [];
  const { model: { searched, activity }, images, complete } = server();
  const isEarly = isProposals && searched < Math.min(SEARCHED_BEFORE_WEAK, images - complete) && activity !== "idle" && activity !== "failed";
  const fresh = crops.filter(({ image, box }) =>
    !(isEarly && (box.score ?? 0) < app.minScore) && !seen.some((old) => old.image === image && iou(old.box.xyxy, box.xyxy) > 0.5));
  if (!review.tiles.length) review.searched = searched;
  const tiles = fresh.map((crop) => /** @type {Tile} */ ({ ...crop, verdict: (crop.box.score ?? 0) >= app.minScore ? "yes" : "open" }));
  Object.assign(review, { tiles: [...review.tiles, ...tiles].slice(0, columns * rows), isLoaded: true });
  changed();
}

/** @param {Partial<typeof review>} [changes] */
function restart(changes) {
  Object.assign(review, { tiles: [], filledAt: 0, isLoaded: false }, changes);
  changed();
}

/** @param {Verdict} verdict */
const having = (verdict) => review.tiles.filter((tile) => tile.verdict === verdict);

/** @param {Verdict} verdict */
export function markAll(verdict) {
  review.tiles.forEach((tile) => (tile.verdict = review.kind === "labels" && verdict === "yes" ? "open" : verdict));
  changed();
}

/**
 * Save the grid's verdicts, and show the next crops.
 * @param {string} [label] The class for the marked labels, which are deleted otherwise.
 */
export async function submit(label) {
  const [yes, no, undecided] = [having("yes"), having("no"), having("open")];
  if (!review.tiles.length || review.isBusy) return;
  /** @type {Edit[]} */
  const edits = review.kind === "labels"
    ? no.map(({ image, box }) => ({ image, remove: [box], add: label ? [{ ...box, label }] : [] }))
    : [...yes.map(({ image, box }) => ({ image, add: [asLabel(box)] })), ...no.map(({ image, box }) => ({ image, reject: [asLabel(box)] }))];
  const title = review.kind === "labels" ? `${label ? "Relabel" : "Delete"} ${counted(no.length, "box")}` : `Confirm ${yes.length} and reject ${no.length}`;
  review.isBusy = true;
  if (edits.length) await save(title, ...edits);
  restart({ isBusy: false, passed: [...review.passed, ...undecided], start: review.start + undecided.length, version: server().version });
}

async function relabelMarked() {
  const label = await pickClass("Change their class", below(byId("review-actions")), { except: activeClass() ?? "" });
  if (label) submit(label);
}

/**
 * @param {Tile} tile
 * @param {PointerEvent} event
 */
function press(tile, event) {
  if (/** @type {Element} */ (event.target).closest("button")) return;
  const unmarked = review.kind === "labels" ? "open" : "yes";
  const flipped = tile.verdict === unmarked ? "no" : unmarked;
  const verdict = event.button === 2 ? "open" : event.shiftKey ? "no" : flipped;
  const tiles = event.shiftKey ? review.tiles.slice(review.tiles.indexOf(tile)) : [tile];
  tiles.forEach((own) => (own.verdict = verdict));
  brush = verdict;
  changed();
}

/** @param {Tile} tile */
function tileElement(tile) {
  const { xyxy: [x0, y0, x1, y1], score, label } = tile.box;
  const [width, height] = [x1 - x0, y1 - y0].map((side) => `${(100 * side) / CROP_CONTEXT / Math.max(x1 - x0, y1 - y0)}%`);
  return h("div", {
    class: "tile", title: tile.name,
    onpointerdown: (/** @type {PointerEvent} */ event) => press(tile, event),
    onpointerenter: () => brush && ((tile.verdict = brush), changed()),
    oncontextmenu: (/** @type {Event} */ event) => event.preventDefault(),
  },
  h("img", { src: cropUrl(tile), alt: "", draggable: "false" }),
  h("i", { class: score === undefined ? "outline" : "outline dashed", style: { width, height, "--colour": colourOf(label) } }),
  score !== undefined && h("span", { class: "score" }, score.toFixed(2)),
  h("span", { class: "verdict yes" }, icon("check")),
  h("span", { class: "verdict no" }, icon("cross")),
  iconButton("open", `Open ${tile.name}`, () => open(tile.image), { tabindex: -1 }));
}

function message() {
  const [{ model, images, complete }, name] = [server(), activeClass()];
  if (!name) return emptyState(icon("grid"), "Nothing to review yet", h("p", {}, "Draw a box in the Label view. Its look-alikes from all the images then gather here."));
  if (!review.isLoaded) return h("div", { class: "empty late" }, spinner());
  const again = h("button", { onclick: () => restart({ passed: [], start: 0 }) }, "Start over");
  if (review.kind === "labels") return emptyState(icon("check"), review.start ? `That was every “${name}”` : `No “${name}” is labelled yet`, review.start > 0 && again);
  if (model.activity !== "idle" && model.activity !== "failed") {
    return emptyState(spinner(), `Searching for “${name}”`, h("p", {}, `Crops appear as they are found. ${counted(images - complete, "image")} can still hold one.`));
  }
  return emptyState(icon("check"), `No more proposals of “${name}”`, h("p", {}, "More boxes of it in the Label view may bring up others."), review.passed.length > 0 && again);
}

function renderBars() {
  const [{ model, images }, name, { kind, tiles }] = [server(), activeClass(), review];
  /** @type {(own: typeof kind, text: string) => HTMLElement} */
  const tab = (own, text) => h("button", { "aria-pressed": String(own === kind), onclick: () => restart({ kind: own }) }, text);
  const hasNewer = kind === "proposals" && tiles.length > 0 && model.searched > review.searched;
  update(byId("review-toolbar"), [name, kind, model.searched, images, hasNewer], () => [
    name && h("i", { class: "swatch", style: { "--colour": colourOf(name) } }),
    h("h1", { class: "name" }, name ?? "Review"),
    h("span", { class: "segments" }, tab("proposals", "Proposals"), tab("labels", "Labels")),
    h("span", { class: "grow" }),
    hasNewer && h("button", { title: "More images have been searched since these crops came", onclick: () => restart() }, "Show the best so far"),
    ...(kind === "proposals" && model.canPropose ? [h("small", {}, `Searched ${model.searched.toLocaleString("en")} of ${counted(images, "image")}`), meter(model.searched / images)] : []),
  ]);

  const [yes, no] = [having("yes").length, having("no").length];
  const disabled = !tiles.length;
  /** @type {(text: string) => HTMLElement} */
  const next = (text) => h("button", { class: "primary", disabled, onclick: () => submit() }, text, kbd("Enter"));
  update(byId("review-actions"), [kind, yes, no, disabled], () => (kind === "labels" ? [
    h("small", { class: "grow name" }, "Click the labels that are wrong."),
    h("button", { disabled: !no, onclick: relabelMarked }, "Change their class…"),
    next(no ? `Delete ${no} and go on` : "Next crops"),
  ] : [
    h("small", { class: "grow name" }, "Click to flip a crop. Unmarked crops stay undecided."),
    h("button", { disabled, onclick: () => markAll("yes") }, "Tick all", kbd("A")),
    h("button", { disabled, onclick: () => markAll("no") }, "Cross all", kbd("X")),
    next(yes || no ? `Confirm ${yes}, reject ${no}` : "Next crops"),
  ]));
}

watch(() => {
  const [{ version, model }, subject] = [server(), JSON.stringify([app.view, activeClass(), review.kind])];
  // A version that this grid did not make comes from an undo or from another tab.
  if (subject !== review.subject || (version !== review.version && !review.isBusy)) {
    Object.assign(review, { subject, version, tiles: [], passed: [], start: 0, filledAt: 0, isLoaded: false });
  }
  if (app.view !== "review") return;
  const [columns, rows, side] = layout();
  review.tiles = review.tiles.slice(0, columns * rows);
  const mayGrow = review.kind === "proposals" && review.tiles.length < columns * rows && Date.now() - review.filledAt > REFILL_MS;
  if (!review.isBusy && !app.unsaved.length && (!review.isLoaded || mayGrow)) fill();

  grid.style.gridTemplateColumns = `repeat(${columns}, ${side}px)`;
  const elements = review.tiles.map((tile) => (tile.element ??= tileElement(tile)));
  if (elements.length !== grid.children.length || elements[0] !== (grid.firstChild ?? undefined)) grid.replaceChildren(...elements);
  review.tiles.forEach(({ verdict }, i) => (elements[i].dataset.verdict = verdict));
  const isIdle = model.activity === "idle";
  update(byId("review-message"), [subject, !elements.length, review.isLoaded, isIdle, review.start], () => [!elements.length && message()]);
  renderBars();
});
