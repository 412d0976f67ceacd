/** The mouse on the stage: a drag draws, a click selects, and a selected box moves and resizes. */

import { accept, changeBox, discard, drawBox } from "./actions.js";
import { byId } from "./dom.js";
import { area, contains, dragged, fitted } from "./geometry.js";
import { app, changed, editableImage, selectedBox, shownProposals } from "./state.js";
import { pan, stagePoint, toImage, viewport, zoom } from "./viewport.js";

const DRAG_PIXELS = 4; // of the screen, from which a press is a drag and a box is meant
const stage = byId("stage");

export const gesture = {
  /** @type {Point | null} On the stage. */ pointer: null,
  /** @type {Xyxy | null} The box being drawn, or where the selected one is being dragged. */ draft: null,
  movesSelection: false,
  isPanning: false,
  isSpaceDown: false,
};

/** @type {{start: Point, handle: string | null, hasMoved: boolean} | null} */
let press = null;

/**
 * Return the smallest box at a point of the stage.
 * @param {Point} point
 */
export function boxAt(point) {
  const image = editableImage();
  const boxes = image && !app.hidesBoxes ? [...shownProposals(image), ...image.boxes] : [];
  const under = boxes.filter(({ xyxy }) => contains(xyxy, toImage(point), 3 / viewport.scale));
  return under.sort((a, b) => area(a.xyxy) - area(b.xyxy)).at(0) ?? null;
}

/** @param {Event} event */
const isOnControl = (event) => !!(/** @type {Element} */ (event.target).closest(".box-tools, .empty"));

stage.addEventListener("pointerdown", (event) => {
  if (isOnControl(event) || !editableImage() || event.button === 2) return;
  event.preventDefault();
  /** @type {HTMLElement | null} */ (document.activeElement)?.blur();
  stage.setPointerCapture(event.pointerId);
  gesture.pointer = stagePoint(event);
  gesture.isPanning = event.button === 1 || gesture.isSpaceDown;
  const handle = event.shiftKey ? null : (/** @type {HTMLElement} */ (event.target).dataset.handle ?? null);
  press = { start: toImage(gesture.pointer), handle, hasMoved: false };
  changed();
});

stage.addEventListener("pointermove", (event) => {
  const [last, point, image, box] = [gesture.pointer, stagePoint(event), editableImage(), selectedBox()];
  gesture.pointer = isOnControl(event) ? null : point;
  if (press && gesture.isPanning && last) pan([point[0] - last[0], point[1] - last[1]]);
  else if (press && image) {
    const [x, y] = toImage(point);
    const by = /** @type {Point} */ ([x - press.start[0], y - press.start[1]]);
    press.hasMoved ||= Math.hypot(...by) * viewport.scale >= DRAG_PIXELS;
    gesture.movesSelection = press.hasMoved && press.handle !== null && !!box;
    if (box && gesture.movesSelection) gesture.draft = dragged(box.xyxy, press.handle ?? "", by, image.size);
    else if (press.hasMoved) gesture.draft = fitted([...press.start, x, y], image.size);
  }
  changed();
});

stage.addEventListener("pointerup", async (event) => {
  const [ended, { draft, movesSelection, isPanning }, box] = [press, gesture, selectedBox()];
  press = null;
  if (!ended) return;
  if (!ended.hasMoved && !isPanning) changed({ selected: boxAt(stagePoint(event)) });
  else if (draft && box && movesSelection) changeBox(ended.handle ? "Resize a box" : "Move a box", box, { xyxy: draft });
  else if (draft && Math.min(draft[2] - draft[0], draft[3] - draft[1]) * viewport.scale >= DRAG_PIXELS) {
    await drawBox(draft, event.shiftKey); // the draft stays on show while its name is asked for
  }
  cancelGesture();
});

export function cancelGesture() {
  press = null;
  Object.assign(gesture, { draft: null, movesSelection: false, isPanning: false });
  changed();
}

stage.addEventListener("pointercancel", cancelGesture);
stage.addEventListener("pointerleave", () => ((gesture.pointer = null), changed()));
stage.addEventListener("dblclick", (event) => isOnControl(event) || accept(selectedBox()));
stage.addEventListener("contextmenu", (event) => {
  event.preventDefault();
  discard(boxAt(stagePoint(event)));
});
stage.addEventListener("wheel", (event) => {
  event.preventDefault();
  const pixels = event.deltaY * (event.deltaMode ? 30 : 1);
  zoom(Math.exp(-pixels * (event.ctrlKey ? 0.008 : 0.002)), stagePoint(event)); // a pinch comes with ctrlKey
}, { passive: false });
new ResizeObserver(() => changed()).observe(stage);
