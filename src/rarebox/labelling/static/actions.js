/** What the person can do to the open image and the project. Buttons, the mouse and keys all end here. */

import { call } from "./api.js";
import { counted } from "./dom.js";
import { area, asLabel, dragged, isProposal, isSame } from "./geometry.js";
import { pickClass, toast } from "./popups.js";
import { activeClass, app, changed, editableImage, neighbour, selectedBox, server, shownProposals } from "./state.js";
import { flush, refresh, request, save } from "./sync.js";
import { reveal, toPage, viewport } from "./viewport.js";

/** @type {Set<string>} Images that were left incomplete, which are suggested last. */
const skipped = new Set();
/** @type {string[]} */
const visited = [];

/**
 * @param {string | null} id
 * @param {{isReturn?: boolean}} [options]
 */
export function open(id, { isReturn = false } = {}) {
  if (!id) return;
  if (app.imageId && app.imageId !== id && !isReturn) visited.push(app.imageId);
  changed({ imageId: id, selected: null, hidesBoxes: false, view: "label" });
  history.replaceState(null, "", `#${id}`);
  return refresh();
}

/** @param {-1 | 1} step */
export const openNeighbour = (step) => open(neighbour(step));

export const goBack = () => open(visited.pop() ?? null, { isReturn: true });

export async function openSuggested() {
  if (app.imageId) skipped.add(app.imageId);
  if (!(await flush())) return;
  let id = await call("next", { skipped: [...skipped] });
  if (skipped.has(id)) {
    skipped.clear();
    id = await call("next", { skipped: [app.imageId] });
  }
  if (id && id !== app.imageId) return open(id);
  if (id) return toast("This is the last image that is not complete.");
  if (!app.imageId) return open(app.rows.at(0)?.id ?? null);
  toast("Every image is complete.", { action: ["Train the model", () => showView("train")] });
}

/** @param {ViewName} view */
export function showView(view) {
  changed({ view, selected: null });
  refresh();
}

/** @param {string} name */
function useClass(name) {
  const { classes, complete } = server();
  changed({ activeClass: name });
  if (!complete || classes.some((own) => own.name.toLowerCase() === name.toLowerCase())) return;
  toast(`${counted(complete, "complete image")} will count as having no “${name}”.`, {
    action: ["Reopen them for it", () => request("classes", { action: "reopen", name })],
  });
}

/** @param {Point} at */
export async function addClass(at) {
  const name = await pickClass("New class", at);
  if (!name) return;
  useClass(name);
  const added = await request("classes", { action: "add", name });
  if (added) changed({ activeClass: added.name, selected: null });
}

/**
 * @param {Xyxy} xyxy
 * @returns {Point}
 */
function beside(xyxy) {
  const [left, , , bottom] = toPage(xyxy);
  return [left, bottom + 8];
}

/**
 * @param {Xyxy} xyxy
 * @param {boolean} asksName
 */
export async function drawBox(xyxy, asksName) {
  const image = editableImage();
  const label = (!asksName && activeClass()) || (await pickClass("What is it?", beside(xyxy)));
  if (!image || !label) return;
  const box = { label, xyxy };
  useClass(label);
  changed({ selected: box, hidesBoxes: false });
  save("Draw a box", { image: image.id, add: [box] });
  if (app.snapsNewBoxes) snap(box, { isQuiet: true });
}

/**
 * Replace a label by a changed one, or accept a proposal in a changed form.
 * @param {string} title
 * @param {Box} box
 * @param {Partial<Box>} change
 */
export function changeBox(title, box, change) {
  const [image, next] = [editableImage(), { ...asLabel(box), ...change }];
  if (!image || isSame(box, next) || !area(next.xyxy)) return;
  if (isSame(box, app.selected)) changed({ selected: next });
  save(title, { image: image.id, add: [next], remove: isProposal(box) ? [] : [box] });
}

/**
 * @param {Box | null} box
 * @param {{isQuiet?: boolean}} [options]
 */
export async function snap(box, { isQuiet = false } = {}) {
  const id = editableImage()?.id;
  if (!box || !id) return;
  const xyxy = await call("snap", { image: id, xyxy: box.xyxy }).catch(() => box.xyxy);
  const image = editableImage();
  if (isSame(box, { ...box, xyxy })) return isQuiet || toast("The model has no better fit for this box yet.");
  if (image?.id === id && [...image.boxes, app.selected].some((own) => isSame(box, own))) changeBox("Snap a box", box, { xyxy });
}

/** @param {string} label */
export function chooseClass(label) {
  const box = selectedBox();
  useClass(label);
  if (box) changeBox(`Relabel as ${label}`, box, { label });
}

export async function relabel() {
  const box = selectedBox();
  const label = box && (await pickClass("Change the class", beside(box.xyxy)));
  if (label) chooseClass(label);
}

/**
 * @param {Point} direction
 * @param {boolean} resizes
 */
export function nudge([x, y], resizes) {
  const [box, image, step] = [selectedBox(), editableImage(), Math.max(1, Math.round(2 / viewport.scale))];
  if (!box || !image) return;
  const xyxy = dragged(box.xyxy, resizes ? "se" : "", [x * step, y * step], image.size);
  changeBox(resizes ? "Resize a box" : "Move a box", box, { xyxy });
}

/**
 * Select the next or the previous box: proposals first, then labels, each from the top down.
 * @param {-1 | 1} step
 */
export function selectNext(step) {
  const image = editableImage();
  if (!image) return;
  const boxes = [shownProposals(image), image.boxes].flatMap((own) => own.toSorted((a, b) => a.xyxy[1] - b.xyxy[1]));
  const place = boxes.findIndex((box) => isSame(box, app.selected));
  const selected = boxes.at(place < 0 ? Math.min(step, 0) : (place + step) % boxes.length) ?? null;
  if (selected) reveal(selected.xyxy);
  changed({ selected, hidesBoxes: false });
}

/** @param {Box | null} box */
export function accept(box) {
  const image = editableImage();
  if (!image || !box || !isProposal(box)) return;
  changed({ selected: null });
  save("Accept a proposal", { image: image.id, add: [asLabel(box)] });
}

/**
 * Delete a label, or reject a proposal.
 * @param {Box | null} box
 */
export function discard(box) {
  const image = editableImage();
  if (!image || !box) return;
  changed({ selected: null });
  if (isProposal(box)) save("Reject a proposal", { image: image.id, reject: [asLabel(box)] });
  else save("Delete a box", { image: image.id, remove: [box] });
}

export function acceptAll() {
  const image = editableImage();
  const add = image && !app.hidesBoxes ? shownProposals(image).map(asLabel) : [];
  if (!image || !add.length) return;
  changed({ selected: null });
  save(`Accept ${counted(add.length, "proposal")}`, { image: image.id, add });
}

export function toggleComplete() {
  const image = editableImage();
  if (!image) return;
  changed({ selected: null });
  save(image.complete ? "Mark incomplete" : "Mark complete", { image: image.id, complete: !image.complete });
}

/**
 * Say whether one key may complete the image. It may not while there is nothing on show to have been checked.
 * @param {ImageState | null} image
 */
export const canFinish = (image) => !!image && !app.hidesBoxes && (image.boxes.length > 0 || shownProposals(image).length > 0 || (!!image.proposals && image.isCurrent));

export function finishImage() {
  const image = editableImage();
  if (!image || !canFinish(image)) return;
  const add = shownProposals(image).map(asLabel);
  changed({ selected: null });
  if (!image.complete) save("Accept and complete an image", { image: image.id, add, complete: true });
  openSuggested();
}

/** @param {"undo" | "redo"} direction */
export async function travel(direction) {
  changed({ selected: null });
  const step = await request(direction);
  if (!step) return;
  toast(`${direction === "undo" ? "Undone" : "Redone"}: ${step.title}`);
  if (app.view === "label" && step.image !== app.imageId) open(step.image);
}

/** @param {number} score */
export const setMinScore = (score) => changed({ minScore: Math.round(100 * Math.min(Math.max(score, 0.05), 0.95)) / 100 });
