/** The top bar, and the banners that say what went wrong. */

import { showView, travel } from "./actions.js";
import { byId, counted, h, icon, iconButton, spinner, update } from "./dom.js";
import { showShortcuts } from "./keys.js";
import { app, changed, server, watch } from "./state.js";
import { flush, request } from "./sync.js";

/** @type {[ViewName, string, string][]} */
const TABS = [["label", "box", "Label"], ["review", "grid", "Review"], ["train", "download", "Train and export"]];
/** @type {Set<string>} */
const dismissed = new Set();

function modelText() {
  const { model: { activity, canPropose, searched }, images } = server();
  const count = `${searched.toLocaleString("en")} of ${images.toLocaleString("en")}`;
  if (activity === "starting") return "Loading the model";
  if (activity === "failed") return "No model";
  if (activity === "learning") return "Learning";
  if (activity === "idle") return canPropose ? "Up to date" : "Ready";
  return !canPropose ? `Preparing ${count}` : searched < images - server().complete ? `Searching ${count}` : "Improving";
}

/**
 * @param {string} kind
 * @param {string} title
 * @param {string} text
 * @param {Child} [button]
 */
const banner = (kind, title, text, button) =>
  h("div", { class: `banner ${kind}` }, icon("warning"), h("span", { class: "grow" }, h("b", {}, title), " ", text), button);

function renderBanners() {
  const { saveError, connectionError, unsaved } = app;
  const [modelError, notices] = [server().model.error, server().notices.filter((text) => !dismissed.has(text))];
  update(byId("banners"), [saveError, saveError && unsaved.length, connectionError, modelError, notices], () => [
    saveError && banner("error", `${counted(unsaved.length, "edit")} not saved.`,
      `${saveError} This browser keeps them, and tries again.`, h("button", { onclick: flush }, "Try now")),
    !saveError && connectionError && banner("error", "Disconnected.", `${connectionError} All your edits are saved.`),
    modelError && banner("warn", "Proposals have stopped.", modelError, h("button", { onclick: () => request("rescan") }, "Try again")),
    ...notices.map((text) => banner("warn", "", text, iconButton("cross", "Dismiss", () => (dismissed.add(text), changed())))),
  ]);
}

watch(() => {
  const { name, folder, undo, redo, model: { activity }, training } = server();
  document.body.dataset.view = app.view;
  document.title = `${name} · Rarebox`;
  update(byId("project-name"), name, () => [h("span", { title: folder }, name)]);
  const isTraining = training.state === "running";
  update(byId("tabs"), [app.view, isTraining], () => TABS.map(([view, symbol, text]) =>
    h("button", { "aria-current": view === app.view && "page", onclick: () => showView(view) },
      view === "train" && isTraining ? spinner() : icon(symbol), text)));

  const mood = activity === "failed" || app.connectionError ? "bad" : activity === "idle" ? "good" : "busy";
  const text = app.connectionError ? "Disconnected" : modelText();
  update(byId("model-status"), [mood, text], () => [h("i", { class: `dot ${mood}` }), text]);
  const saving = app.saveError ? "Not saved" : app.unsaved.length ? "Saving…" : "Saved";
  byId("save-status").className = app.saveError ? "bad" : "";
  update(byId("save-status"), saving, () => [saving !== "Saving…" && icon(app.saveError ? "warning" : "check"), saving]);
  update(byId("history"), [undo, redo], () => [
    iconButton("undo", `Undo${undo ? `: ${undo}` : ""} (Ctrl+Z)`, () => travel("undo"), { disabled: !undo }),
    iconButton("redo", `Redo${redo ? `: ${redo}` : ""} (Ctrl+Shift+Z)`, () => travel("redo"), { disabled: !redo }),
    iconButton("keys", "All shortcuts (?)", showShortcuts),
  ]);
  renderBanners();
});
