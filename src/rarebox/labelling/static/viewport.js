/** Zooming and panning. A point of the image is at `offset + scale * point` on the stage. */

import { byId } from "./dom.js";
import { changed, openImage } from "./state.js";

const MARGIN = 16;
const MAX_SCALE = 32;
const stage = byId("stage");

export const viewport = { scale: 1, offset: /** @type {Point} */ ([0, 0]), isFitted: true };

/** @returns {Point} */
const stageSize = () => [stage.clientWidth, stage.clientHeight];

/** @param {Point} size */
const fittingScale = (size) => Math.min(...stageSize().map((side, i) => Math.max(side - 2 * MARGIN, 1) / size[i]));

/**
 * Fit the image to the stage unless the person has zoomed, and keep a good part of it in view.
 * @param {Point} size
 */
export function settle(size) {
  if (viewport.isFitted) viewport.scale = fittingScale(size);
  viewport.offset = /** @type {Point} */ (stageSize().map((side, i) => {
    const length = size[i] * viewport.scale;
    return viewport.isFitted ? (side - length) / 2 : Math.min(Math.max(viewport.offset[i], side / 3 - length), side * (2 / 3));
  }));
}

export function fit() {
  viewport.isFitted = true;
  changed();
}

/**
 * @param {number} factor
 * @param {number[]} [at] The point of the stage that stays where it is.
 */
export function zoom(factor, at = stageSize().map((side) => side / 2)) {
  const size = openImage()?.size;
  if (!size) return;
  const [before, smallest] = [viewport.scale, fittingScale(size)];
  viewport.scale = Math.max(Math.min(before * factor, MAX_SCALE), smallest);
  viewport.offset = /** @type {Point} */ (viewport.offset.map((value, i) => at[i] - ((at[i] - value) * viewport.scale) / before));
  viewport.isFitted = viewport.scale === smallest;
  changed();
}

/** @param {number[]} by */
export function pan(by) {
  viewport.offset = [viewport.offset[0] + by[0], viewport.offset[1] + by[1]];
  viewport.isFitted = false;
  changed();
}

/**
 * Pan to a box that is out of view.
 * @param {Xyxy} xyxy
 */
export function reveal(xyxy) {
  const [box, sides] = [toStage(xyxy), stageSize()];
  if (box.some((value, i) => value < 0 || value > sides[i % 2])) pan(sides.map((side, i) => (side - box[i] - box[i + 2]) / 2));
}

/** @param {Xyxy} xyxy */
export const toStage = (xyxy) => xyxy.map((value, i) => viewport.offset[i % 2] + viewport.scale * value);

/** @param {Xyxy} xyxy */
export function toPage(xyxy) {
  const { left, top } = stage.getBoundingClientRect();
  return toStage(xyxy).map((value, i) => value + (i % 2 ? top : left));
}

/**
 * @param {MouseEvent} event
 * @returns {Point}
 */
export function stagePoint(event) {
  const { left, top } = stage.getBoundingClientRect();
  return [event.clientX - left, event.clientY - top];
}

/** @param {number[]} point On the stage. */
export const toImage = (point) => /** @type {Point} */ (point.map((value, i) => (value - viewport.offset[i]) / viewport.scale));

/** Return a small box in the middle of the view, in the image's pixels. */
export function centralBox() {
  const [x, y] = stageSize().map((side) => side / 2);
  return [...toImage([x - 40, y - 40]), ...toImage([x + 40, y + 40])];
}
