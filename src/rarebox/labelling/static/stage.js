/** The open image with its labels, which are solid, and its proposals, which are dashed. */

import { accept, discard, openSuggested, relabel, snap } from "./actions.js";
import { pictureUrl } from "./api.js";
import { byId, emptyState, h, icon, iconButton, kbd, spinner, update } from "./dom.js";
import { isProposal, isSame } from "./geometry.js";
import { boxAt, gesture } from "./gestures.js";
import { activeClass, app, changed, colourOf, editableImage, openImage, selectedBox, server, shownProposals, watch } from "./state.js";
import { request } from "./sync.js";
import { settle, toStage, viewport } from "./viewport.js";

const HANDLES = ["n", "e", "s", "w", "nw", "ne", "se", "sw"];
const MIN_CAPTIONED_WIDTH = 44;
const MAX_CAPTIONED_BOXES = 40;
const stage = byId("stage");
const picture = /** @type {HTMLImageElement} */ (byId("picture"));

/** @type {string | null} */
let requestedId = null;
picture.addEventListener("load", () => changed({ loadedId: requestedId }));
picture.addEventListener("error", () => setTimeout(() => (requestedId = null), 1000));

/** @param {Xyxy} xyxy */
function place(xyxy) {
  const [x0, y0, x1, y1] = toStage(xyxy);
  return { left: `${x0}px`, top: `${y0}px`, width: `${x1 - x0}px`, height: `${y1 - y0}px` };
}

/**
 * @param {Box} box
 * @param {string} more CSS classes.
 * @param {"full" | "short" | "none"} caption
 * @param {Child[]} children
 */
function boxElement(box, more, caption, ...children) {
  const score = box.score?.toFixed(2);
  const marks = [box.crowd && "crowd", box.difficult && "difficult", score].filter(Boolean);
  const hasRoomForName = (box.xyxy[2] - box.xyxy[0]) * viewport.scale > 7 * box.label.length + 36;
  const text = caption === "short" && score && !hasRoomForName ? score : [box.label, ...marks].join(" ");
  const kind = isProposal(box) ? "proposal" : "label";
  return h("div", { class: `box ${kind} ${more}`, style: { ...place(box.xyxy), "--colour": colourOf(box.label) } },
    caption !== "none" && h("span", { class: `caption ${caption} ${toStage(box.xyxy)[1] < 18 ? "inside" : ""}` }, text),
    ...children);
}

/** @param {Box} box */
function tools(box) {
  const [x0, y0, x1, y1] = toStage(box.xyxy);
  const left = Math.min(Math.max((x0 + x1) / 2, 150), stage.clientWidth - 150);
  const top = y1 + 56 < stage.clientHeight ? y1 + 12 : Math.max(y0 - 48, 8);
  return h("div", { class: "box-tools", style: { left: `${left}px`, top: `${top}px` } },
    h("button", { class: "quiet", title: "Change the class (L, or 1 to 9)", onclick: relabel },
      h("i", { class: "swatch", style: { "--colour": colourOf(box.label) } }), h("span", { class: "name" }, box.label), icon("down")),
    ...(isProposal(box)
      ? [h("button", { class: "quiet good", onclick: () => accept(box) }, "Accept", kbd("A")),
         h("button", { class: "quiet bad", onclick: () => discard(box) }, "Reject", kbd("X"))]
      : [iconButton("snap", "Snap to the object (S)", () => snap(box)), iconButton("bin", "Delete (X)", () => discard(box))]));
}

function renderPicture() {
  const image = openImage();
  if (app.imageId && requestedId !== app.imageId && !image?.problem) {
    requestedId = app.imageId;
    viewport.isFitted = true;
    picture.src = pictureUrl(app.imageId, "whole");
  }
  const shown = editableImage();
  picture.hidden = !shown;
  if (!shown) return;
  settle(shown.size);
  Object.assign(picture.style, place([0, 0, ...shown.size]), { imageRendering: viewport.scale > 4 ? "pixelated" : "" });
}

function renderBoxes() {
  const [image, selected, colours] = [editableImage(), selectedBox(), server().classes.map(({ name }) => name)];
  const boxes = image && !app.hidesBoxes ? [...shownProposals(image), ...image.boxes] : [];
  const others = boxes.filter((box) => !isSame(box, selected));
  update(byId("boxes"), [others, viewport, colours], () => others.map((box) => {
    const hasRoom = (box.xyxy[2] - box.xyxy[0]) * viewport.scale >= MIN_CAPTIONED_WIDTH;
    return boxElement(box, "", hasRoom && (boxes.length <= MAX_CAPTIONED_BOXES || !viewport.isFitted) ? "short" : "none");
  }));

  const held = selected && !app.hidesBoxes ? { ...selected, xyxy: (gesture.movesSelection && gesture.draft) || selected.xyxy } : null;
  update(byId("selection"), [held, viewport, colours, !gesture.draft], () => (held ? [
    boxElement(held, "selected", "full", ...["", ...HANDLES].map((handle) => h("i", { "data-handle": handle }))),
    !gesture.draft && tools(held),
  ] : []));
}

function renderGesture() {
  const { pointer, draft, movesSelection, isPanning, isSpaceDown } = gesture;
  const isPointing = pointer && editableImage() && !isPanning && !isSpaceDown && !movesSelection;
  const hovered = isPointing && !draft ? boxAt(pointer) : null;
  stage.dataset.cursor = isPanning ? "grabbing" : isSpaceDown ? "grab" : "";
  update(byId("gesture"), [isPointing && pointer, draft, hovered, viewport], () => [
    isPointing && h("i", { class: "guide across", style: { top: `${pointer[1]}px` } }),
    isPointing && h("i", { class: "guide down", style: { left: `${pointer[0]}px` } }),
    hovered && !isSame(hovered, app.selected) && boxElement(hovered, "hovered", "full"),
    draft && !movesSelection && boxElement({ label: activeClass() ?? "", xyxy: draft }, "draft", activeClass() ? "full" : "none"),
  ]);
}

function renderMessage() {
  const problem = openImage()?.problem;
  const isFirstVisit = !server().classes.length && !server().labelled && !app.unsaved.length && !gesture.draft;
  update(byId("stage-message"), [problem, !editableImage(), isFirstVisit], () => {
    if (problem) {
      return [emptyState(icon("warning"), "This image cannot be labelled", h("p", {}, problem),
        h("div", { class: "row" },
          h("button", { onclick: () => request("rescan") }, "Look again"),
          h("button", { class: "primary", onclick: openSuggested }, "Next image", kbd("N"))))];
    }
    if (!editableImage()) return [h("div", { class: "empty late" }, spinner())];
    return [isFirstVisit && h("div", { class: "callout" }, icon("box"), "Drag a box around one object to begin")];
  });
}

watch(() => {
  if (app.view === "label") [renderPicture, renderBoxes, renderGesture, renderMessage].forEach((render) => render());
});
