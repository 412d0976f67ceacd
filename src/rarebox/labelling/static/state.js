/** All that the page knows. Views draw from it, and whoever changes it calls `changed`. */

import { iou, isProposal, isSame } from "./geometry.js";

const SAME_OBJECT_IOU = 0.5;

export const app = {
  /** @type {ServerState | null} */ server: null,
  /** @type {ImageRow[]} */ rows: [],
  /** @type {{title: string, edits: Edit[]}[]} Edits that are not on disk yet, oldest first. */ unsaved: [],
  /** @type {string | null} */ saveError: null,
  /** @type {string | null} */ connectionError: null,
  /** @type {ViewName} */ view: "label",
  /** @type {string | null} */ imageId: null,
  /** @type {string | null} The image whose pixels are on the stage. */ loadedId: null,
  /** @type {string | null} The class of the next box, and of the review grid. */ activeClass: null,
  /** @type {Box | null} */ selected: null,
  search: "",
  filter: "all",
  minScore: 0.5,
  snapsNewBoxes: false,
  hidesBoxes: false,
};

/** @type {(() => void)[]} */
const views = [];
let isScheduled = false;

/** @param {() => void} render */
export const watch = (render) => void views.push(render);

/** @param {Partial<typeof app>} [changes] */
export function changed(changes) {
  Object.assign(app, changes);
  if (isScheduled) return;
  isScheduled = true;
  queueMicrotask(() => {
    isScheduled = false;
    if (app.server) views.forEach((render) => render());
  });
}

/** The server's state, for views, which are drawn only once there is one. */
export const server = () => /** @type {ServerState} */ (app.server);

const MIN_LUMA = 135; // a darker colour cannot be read on the dark page, and is mixed with white

/** @param {string} name */
export function colourOf(name) {
  const colour = app.server?.classes.find((own) => own.name === name)?.colour;
  if (!colour) return "#e8eaee";
  const luma = 0.2126 * colour[0] + 0.7152 * colour[1] + 0.0722 * colour[2];
  const white = Math.max(0, (MIN_LUMA - luma) / (255 - luma));
  return `rgb(${colour.map((part) => Math.round(part + white * (255 - part))).join(" ")})`;
}

/** The class of the next box: the one chosen, or else the first. */
export function activeClass() {
  const names = (app.server?.classes ?? []).map(({ name }) => name);
  const pending = app.unsaved.flatMap(({ edits }) => edits.flatMap(({ add = [] }) => add.map(({ label }) => label)));
  return [...names, ...pending].find((name) => name === app.activeClass) ?? names.at(0) ?? null;
}

/**
 * Return the open image with the unsaved edits applied, or null while it is loading.
 * @returns {ImageState | null}
 */
export function openImage() {
  let image = app.server?.image;
  if (!image || image.id !== app.imageId) return null;
  for (const { image: id, add = [], remove = [], reject = [], complete } of app.unsaved.flatMap(({ edits }) => edits)) {
    if (id !== image.id) continue;
    /** @type {Box[]} */
    const kept = image.boxes.filter((box) => ![...remove, ...add].some((other) => isSame(box, other)));
    /** @param {Box} box */
    const isOpen = (box) => ![...add, ...reject].some((other) => iou(box.xyxy, other.xyxy) >= SAME_OBJECT_IOU);
    /** @type {Box[] | null} */
    const proposals = complete ? [] : (image.proposals?.filter(isOpen) ?? null);
    image = { ...image, boxes: [...kept, ...add], proposals, complete: complete ?? image.complete };
  }
  return image;
}

/** Return the open image if it is on the stage and can be edited. */
export function editableImage() {
  const image = openImage();
  return image && !image.problem && app.loadedId === image.id && app.view === "label" ? image : null;
}

/**
 * Return the proposals on show. A selected one stays as it is while the model changes its mind.
 * @param {ImageState} image
 */
export function shownProposals(image) {
  const shown = (image.proposals ?? []).filter(({ score = 0 }) => score >= app.minScore);
  const held = app.selected;
  if (!held || !isProposal(held)) return shown;
  return [held, ...shown.filter((box) => iou(box.xyxy, held.xyxy) < SAME_OBJECT_IOU)];
}

/** Return the selected box, unless it has gone since. */
export function selectedBox() {
  const [box, image] = [app.selected, editableImage()];
  return box && image && (isProposal(box) || image.boxes.some((own) => isSame(own, box))) ? box : null;
}

/** Return the rows of the image list that the search and the filter leave. */
export function filteredRows() {
  const [search, filter] = [app.search.trim().toLowerCase(), app.filter];
  /** @param {ImageRow} row */
  const passes = (row) => filter === "all" || filter === row.status || row.classes.some((name) => filter === `class ${name}`);
  return app.rows.filter((row) => passes(row) && row.name.toLowerCase().includes(search));
}

/**
 * Return the image before or after the open one among those that are listed.
 * @param {-1 | 1} step
 */
export function neighbour(step) {
  const [listed, place] = [new Set(filteredRows()), app.rows.findIndex(({ id }) => id === app.imageId)];
  const rows = step > 0 ? app.rows.slice(place + 1) : app.rows.slice(0, Math.max(place, 0)).reverse();
  return rows.find((row) => listed.has(row))?.id ?? null;
}
