/** The classes, each with its boxes and the running precision and recall of its proposals. */

import { addClass } from "./actions.js";
import { byId, counted, h, icon, iconButton, kbd, meter, update } from "./dom.js";
import { below, confirm, menu, pickClass, toast } from "./popups.js";
import { activeClass, changed, colourOf, server, watch } from "./state.js";
import { request } from "./sync.js";

const MIN_SAMPLE = 10; // boxes, under which a percentage would mislead

/**
 * @param {ClassInfo} own
 * @param {Point} at
 * @param {string} title
 * @param {string} text
 */
async function rename({ name, boxes }, at, title, text) {
  const next = await pickClass(title, at, { text, newVerb: "Rename to", oldVerb: "Merge into", except: name });
  if (!next || next === name) return;
  const isMerge = server().classes.some((other) => other.name === next);
  if (isMerge && !(await confirm(`Merge “${name}” into “${next}”?`, `${counted(boxes, "box")} will be relabelled.`, "Merge"))) return;
  const done = await request("classes", { action: "rename", name, new_name: next });
  if (done) changed({ activeClass: done.name });
}

/** @param {ClassInfo} own */
async function remove({ name, boxes, images }) {
  const text = `${counted(boxes, "box")} in ${counted(images, "image")} will be deleted. You can undo this until Rarebox is stopped.`;
  if (!boxes || (await confirm(`Delete “${name}”?`, text, "Delete"))) request("classes", { action: "delete", name });
}

/** @param {ClassInfo} own */
async function reopen({ name }) {
  const before = server().complete;
  if (await request("classes", { action: "reopen", name })) toast(`${counted(before - server().complete, "image")} reopened for “${name}”.`);
}

/**
 * @param {ClassInfo} own
 * @param {MouseEvent} event
 */
function showMenu(own, event) {
  const at = below(/** @type {Element} */ (event.currentTarget));
  menu(at, [
    ["Rename…", () => rename(own, at, `Rename “${own.name}”`, own.name)],
    ["Merge into…", () => rename(own, at, `Merge “${own.name}”`, "")],
    ["Reopen complete images that lack it", () => reopen(own)],
    ["Delete…", () => remove(own)],
  ]);
}

/**
 * @param {string} title
 * @param {number} correct
 * @param {number} total
 * @param {string} explanation
 */
function figure(title, correct, total, explanation) {
  const text = total >= MIN_SAMPLE ? `${Math.round((100 * correct) / total)}%` : total ? `${correct} of ${total}` : "–";
  return h("span", { class: "figure", title: explanation }, h("span", {}, title), h("b", {}, text), meter(total && correct / total));
}

/**
 * @param {ClassInfo} own
 * @param {number} place
 */
function classElement(own, place) {
  const { name, boxes, correct, proposed, actual, measured_images: measured } = own;
  const basis = `in the last ${counted(measured, "complete image")} with this class, before you corrected them.`;
  return h("div", { class: "class-row", style: { "--colour": colourOf(name) }, "aria-current": name === activeClass() && "true" },
    h("button", { class: "choose", title: name, onclick: () => changed({ activeClass: name, selected: null }) },
      h("span", { class: "row" },
        h("i", { class: "swatch numbered" }, place < 9 && place + 1),
        h("span", { class: "name grow" }, name),
        h("span", { class: "count", title: `in ${counted(own.images, "image")}` }, counted(boxes, "box"))),
      measured > 0 && h("span", { class: "figures" },
        figure("Precision", correct, proposed, `${correct} of ${counted(proposed, "proposal")} were right ${basis}`),
        figure("Recall", correct, actual, `${correct} of ${counted(actual, "object")} were proposed ${basis}`))),
    iconButton("more", `Rename, merge or delete ${name}`, (event) => showMenu(own, event)));
}

const introduction = () => h("ol", { class: "steps" },
  h("li", {}, h("b", {}, "Draw a box"), "around one object, and name it."),
  h("li", {}, h("b", {}, "Check the proposals"), "that appear, dashed, on similar objects here and in the other images."),
  h("li", {}, h("b", {}, "Press Enter"), "when the image is right. Each one makes the next proposals better."));

watch(() => {
  const { classes } = server();
  update(byId("classes"), [classes, activeClass()], () => [
    h("div", { class: "row heading" },
      h("h3", { class: "grow" }, classes.length ? "Classes" : "How it works"),
      h("button", { id: "new-class", class: "quiet", onclick: () => addClass(below(byId("new-class"))) }, icon("plus"), "New class")),
    ...classes.map(classElement),
    !classes.length && introduction(),
    classes.length > 0 && h("p", { class: "note" }, ...(classes.some((own) => own.measured_images)
      ? ["Precision and recall are of the proposals before you corrected them. Stop when they are good enough, or no longer rise."]
      : ["Complete an image with ", kbd("Enter"), ". From the second on, each class shows how good its proposals were."])),
  ]);
});
