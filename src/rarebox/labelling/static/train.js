/** Training the full model, and writing the labels in other formats. */

import { call } from "./api.js";
import { byId, counted, h, icon, meter, plural, spinner, update } from "./dom.js";
import { app, changed, server, watch } from "./state.js";
import { request } from "./sync.js";

const FORMATS = { coco: "COCO", yolo: "YOLO", voc: "Pascal VOC", cvat: "CVAT", labelme: "LabelMe" };

const page = {
  /** @type {TrainedModel[]} */ models: [],
  listedFor: "",
  format: "coco",
  onlyComplete: true,
  isExporting: false,
  /** @type {{folder: string, images: number, leftOut: string[]} | undefined} */ exported: undefined,
};

/** @param {Partial<typeof page>} changes */
function set(changes) {
  Object.assign(page, changes);
  changed();
}

/** @param {string} text */
const code = (text) => h("code", {}, text);

/** @type {(count: number, noun: string) => HTMLElement} */
const fact = (count, noun) => h("div", {}, h("b", {}, count.toLocaleString("en")), h("small", {}, plural(count, noun)));

/** @param {TrainedModel} model */
const modelElement = ({ name, folder, hasCounts }) => h("div", { class: "result" },
  h("div", { class: "row" }, icon("check"), h("b", { class: "grow" }, name),
    hasCounts && h("a", { class: "button", href: `api/counts?model=${encodeURIComponent(name)}`, download: "counts.csv" }, icon("download"), "Counts as CSV")),
  code(folder));

function progress() {
  const { progress: { title, done, total }, started, model } = server().training;
  const seconds = Math.max(0, Math.round(Date.now() / 1000 - started));
  const elapsed = `${Math.floor(seconds / 60)}:${String(seconds % 60).padStart(2, "0")}`;
  return [
    h("div", { class: "row" }, spinner(),
      h("span", { class: "grow name" }, model ? "The model is saved. Counting the objects in every image" : title),
      h("small", {}, total ? `${done.toLocaleString("en")} of ${total.toLocaleString("en")} · ${elapsed}` : elapsed)),
    meter(total && done / total),
  ];
}

const trainingProgress = h("div", { class: "training" });

function trainCard() {
  const { classes, labelled, complete, baseModel, training: { state, progress: { error } } } = server();
  const boxes = classes.reduce((sum, own) => sum + own.boxes, 0);
  return [
    h("h2", {}, "Train the full model"),
    h("p", {}, baseModel ? "Adds your labels to the model that you started with, and saves the result as a new one. "
      : "Learns from all your labels for longer than the proposals can. ",
    "It then counts the objects in every image. This takes minutes, and you can go on labelling."),
    h("div", { class: "facts" }, fact(boxes, "box"), fact(classes.filter((own) => own.boxes).length, "class"),
      fact(complete, "complete image"), fact(labelled - complete, "other labelled image")),
    state === "running" && trainingProgress,
    state === "failed" && h("p", { class: "failure" }, icon("warning"), error),
    h("div", { class: "row" }, state === "running"
      ? h("button", { onclick: () => request("cancel") }, "Cancel")
      : h("button", { class: "primary", disabled: !boxes, onclick: () => request("train") }, page.models.length ? "Train again" : "Train"),
    h("small", {}, !boxes ? "Draw a box first." : state === "cancelled" && "Cancelled.")),
    ...page.models.map(modelElement),
    page.models.length > 0 && h("p", {}, "Use one on new images with ", code("rarebox predict MODEL IMAGES --out found")),
  ];
}

async function runExport() {
  set({ isExporting: true, exported: undefined });
  set({ exported: await request("export", { format: page.format, only_complete: page.onlyComplete }), isExporting: false });
}

function exportCard() {
  const [{ labelled, complete, imported, folder }, { exported, onlyComplete }] = [server(), page];
  const count = onlyComplete ? complete + imported : labelled;
  return [
    h("h2", {}, "Export the labels"),
    h("p", {}, "Writes your labels with copies of their images. Proposals that you did not accept are never among them."),
    h("span", { class: "segments" }, ...Object.entries(FORMATS).map(([format, text]) =>
      h("button", { "aria-pressed": String(format === page.format), onclick: () => set({ format }) }, text))),
    h("label", { class: "row" },
      h("input", { type: "checkbox", checked: !onlyComplete, onchange: () => set({ onlyComplete: !onlyComplete }) }),
      "Include images that are not complete"),
    !onlyComplete && h("small", {}, "Other trainers will learn the unmarked objects in those as background."),
    h("div", { class: "row" }, h("button", { disabled: !count || page.isExporting, onclick: runExport },
      page.isExporting ? spinner() : icon("download"), `Export ${counted(count, "image")}`)),
    exported && h("div", { class: "result" },
      h("div", { class: "row" }, icon("check"), h("b", {}, `Wrote ${counted(exported.images, "image")}`)), code(exported.folder),
      exported.leftOut.length > 0 && h("small", {}, `Left out ${counted(exported.leftOut.length, "image")}. ${exported.leftOut[0]}`)),
    h("p", {}, "Rarebox's own commands need no export. Give them the project: ", code(folder)),
  ];
}

watch(() => {
  if (app.view !== "train") return;
  const { version, training } = server();
  const stage = `${training.state} ${training.model}`;
  if (page.listedFor !== stage) {
    page.listedFor = stage;
    call("models").then((models) => set({ models }));
  }
  update(byId("train-card"), [version, stage, page.models], trainCard);
  update(trainingProgress, [training, Math.round(Date.now() / 1000)], progress);
  update(byId("export-card"), [version, page], exportCard);
});
