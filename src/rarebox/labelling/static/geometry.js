/** Boxes as values. */

/** @param {Xyxy} box */
export const area = ([x0, y0, x1, y1]) => Math.max(0, x1 - x0) * Math.max(0, y1 - y0);

/**
 * @param {Xyxy} a
 * @param {Xyxy} b
 */
export function iou(a, b) {
  const shared = area([Math.max(a[0], b[0]), Math.max(a[1], b[1]), Math.min(a[2], b[2]), Math.min(a[3], b[3])]);
  return shared / (area(a) + area(b) - shared);
}

/**
 * @param {Box} a
 * @param {Box | null} b
 */
export const isSame = (a, b) =>
  !!b && a.label === b.label && isProposal(a) === isProposal(b) && a.xyxy.every((value, i) => value === b.xyxy[i]);

/** @param {Box} box */
export const isProposal = (box) => box.score !== undefined;

/**
 * @param {Box} box
 * @returns {Box}
 */
export const asLabel = ({ score, ...label }) => label;

/**
 * Return a box with ordered corners, inside the image, and rounded as the server stores it.
 * @param {number[]} box
 * @param {Point} size
 */
export function fitted([x0, y0, x1, y1], size) {
  const ordered = [Math.min(x0, x1), Math.min(y0, y1), Math.max(x0, x1), Math.max(y0, y1)];
  return /** @type {Xyxy} */ (ordered.map((v, i) => Math.round(100 * Math.min(Math.max(v, 0), size[i % 2])) / 100));
}

/**
 * Move the sides that `handle` names, from "n", "e", "s" and "w". With none, move the box, but not off the image.
 * @param {Xyxy} box
 * @param {string} handle
 * @param {Point} by
 * @param {Point} size
 */
export function dragged(box, handle, by, size) {
  if (handle) return fitted(box.map((value, i) => (handle.includes("wnes"[i]) ? value + by[i % 2] : value)), size);
  const step = [0, 1].map((i) => Math.min(Math.max(by[i], -box[i]), size[i] - box[i + 2]));
  return fitted(box.map((value, i) => value + step[i % 2]), size);
}

/**
 * @param {Xyxy} box
 * @param {Point} point
 * @param {number} margin
 */
export const contains = ([x0, y0, x1, y1], [x, y], margin) =>
  x >= x0 - margin && x <= x1 + margin && y >= y0 - margin && y <= y1 + margin;
