/** The bars above and below the stage. */

import { acceptAll, canFinish, finishImage, openNeighbour, openSuggested, setMinScore, toggleComplete } from "./actions.js";
import { byId, counted, h, icon, iconButton, kbd, spinner, update } from "./dom.js";
import { app, changed, editableImage, neighbour, openImage, server, shownProposals, watch } from "./state.js";
import { fit, viewport, zoom } from "./viewport.js";

const slider = /** @type {HTMLInputElement} */ (byId("score"));
slider.addEventListener("input", () => setMinScore(slider.valueAsNumber));
slider.addEventListener("pointerup", () => slider.blur());

function renderToolbar() {
  const [image, percent] = [openImage(), Math.round(100 * viewport.scale)];
  const name = app.rows.find(({ id }) => id === app.imageId)?.name ?? "";
  const [before, after] = [neighbour(-1), neighbour(1)];
  const inputs = [name, image?.split, image?.changed, percent, before, after, app.snapsNewBoxes, app.hidesBoxes];
  update(byId("toolbar"), inputs, () => [
    iconButton("left", "Previous in the list (←)", () => openNeighbour(-1), { disabled: !before }),
    iconButton("right", "Next in the list (→)", () => openNeighbour(1), { disabled: !after }),
    h("h1", { class: "name", title: name }, name),
    image?.split && h("span", { class: "badge", title: "Held-out images are never learned from." }, `${image.split} split`),
    image?.changed && h("span", { class: "badge warn", title: "Check that its boxes still fit." }, "File changed since it was labelled"),
    h("span", { class: "grow" }),
    h("button", {
      class: "quiet", title: "Fit each new box to the object in it", "aria-pressed": String(app.snapsNewBoxes),
      onclick: () => changed({ snapsNewBoxes: !app.snapsNewBoxes }),
    }, icon("snap"), "Snap"),
    iconButton("eye", "Hide the boxes (H)", () => changed({ hidesBoxes: !app.hidesBoxes }), { "aria-pressed": String(app.hidesBoxes) }),
    h("i", { class: "divider" }),
    iconButton("minus", "Zoom out (−)", () => zoom(1 / 1.4)),
    h("span", { class: "zoom" }, `${percent}%`),
    iconButton("plus", "Zoom in (+)", () => zoom(1.4)),
    iconButton("fit", "Fit the image (F)", fit),
  ]);
}

/**
 * Return whether the model is at work on this image, and a sentence on what to do next.
 * @param {ImageState} image
 * @returns {[boolean, string]}
 */
function hint(image) {
  const { activity, canPropose } = server().model;
  const shown = shownProposals(image).length;
  const hidden = (image.proposals?.length ?? 0) - shown;
  if (app.hidesBoxes) return [false, "The boxes are hidden. Press H to show them."];
  if (image.complete) return [false, "Complete: every object in this image is boxed."];
  if (activity === "failed") return [false, "There are no new proposals, but you can go on labelling by hand."];
  if (!canPropose && !server().classes.some(({ boxes }) => boxes) && !image.boxes.length) {
    return [false, image.split ? "This image is held out. Label others to teach the model." : "Proposals appear after your first box."];
  }
  if (activity === "starting") return [true, "Loading the model. You can keep drawing."];
  if (!image.proposals) return [true, canPropose ? "Looking at this image…" : "Learning from your boxes. You can keep drawing."];
  if (shown) return [!image.isCurrent, "Right-click wrong proposals, draw what is missing, then press Enter."];
  if (!image.isCurrent) return [true, "Learning from your last change…"];
  return [false, hidden > 0 ? `No sure proposals. Lower the score to see ${counted(hidden, "weaker one")}.` : "No proposals. Draw what is missing, then press Enter."];
}

function renderHint() {
  const image = editableImage();
  const [isBusy, text] = image ? hint(image) : [false, ""];
  const counts = image && [image.boxes.length, shownProposals(image).length];
  update(byId("hint"), [isBusy, text, counts], () => (counts ? [
    h("span", { class: "legend" }, h("i", { class: "key label" }), counted(counts[0], "label")),
    h("span", { class: "legend" }, h("i", { class: "key proposal" }), counted(counts[1], "proposal")),
    h("span", { class: "grow" }),
    isBusy && spinner(),
    h("span", { class: "name" }, text),
  ] : []));
}

function renderActions() {
  const image = editableImage();
  const count = image && !app.hidesBoxes ? shownProposals(image).length : 0;
  slider.value = String(app.minScore);
  slider.style.setProperty("--share", `${(100 * (app.minScore - 0.05)) / 0.9}%`);
  byId("score-value").textContent = app.minScore.toFixed(2);
  update(byId("image-actions"), [!image, image?.complete, count, canFinish(image)], () => [
    h("button", { disabled: !count, title: "Accept the proposals on show, and stay", onclick: acceptAll }, "Accept all", kbd("A")),
    h("button", {
      class: "tick", disabled: !image, "aria-pressed": String(!!image?.complete), onclick: toggleComplete,
      title: "Complete: the image has no other object of any class",
    }, icon("check"), "Complete", kbd("C")),
    h("button", { title: "Leave this image as it is, and open the one that teaches most", onclick: openSuggested }, "Skip", kbd("N")),
    h("button", {
      class: "primary", disabled: !canFinish(image), onclick: finishImage,
      title: "Accept the proposals on show, mark the image complete, and open the one that teaches most",
    }, image?.complete ? "Next image" : count ? `Accept ${count} and next` : "Done, next image", kbd("Enter")),
  ]);
}

watch(() => {
  if (app.view === "label") [renderToolbar, renderHint, renderActions].forEach((render) => render());
});
