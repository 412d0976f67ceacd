/** The list of images. Only the rows in view exist, so that 10,000 cost no more than ten. */

import { open } from "./actions.js";
import { pictureUrl } from "./api.js";
import { byId, counted, h, icon, iconButton, meter, update } from "./dom.js";
import { toast } from "./popups.js";
import { app, changed, filteredRows, server, watch } from "./state.js";
import { request } from "./sync.js";

const ROW_HEIGHT = 52; // as in layout.css
const FILTERS = { all: "All images", new: "Not labelled", started: "Not complete", complete: "Complete", problem: "Missing or damaged" };
const [scroller, holder] = [byId("image-scroll"), byId("image-rows")];
const search = /** @type {HTMLInputElement} */ (byId("search"));
const filter = /** @type {HTMLSelectElement} */ (byId("filter"));

search.addEventListener("input", () => ((scroller.scrollTop = 0), changed({ search: search.value })));
search.addEventListener("keydown", ({ key }) => {
  if (key === "Enter") open(filteredRows().at(0)?.id ?? null);
  if (key === "Enter" || key === "Escape") search.blur();
});
filter.addEventListener("change", () => ((scroller.scrollTop = 0), filter.blur(), changed({ filter: filter.value })));
scroller.addEventListener("scroll", () => changed());

/** @type {Map<string, HTMLImageElement>} Kept while in view, so that a row's change does not reload its thumbnail. */
let thumbnails = new Map();
/** @type {string | null} */
let followedId = null;
/** @type {{inputs: unknown[], rows: ImageRow[]}} */
let listed = { inputs: [], rows: [] };

/** @param {ImageRow} row */
function thumbnail({ id }) {
  /** @param {Event} event */
  const onerror = (event) => /** @type {HTMLElement} */ (event.target).classList.add("broken");
  return thumbnails.get(id) ?? h("img", { src: pictureUrl(id, "thumbnail"), alt: "", loading: "lazy", fetchpriority: "low", onerror });
}

/**
 * @param {ImageRow} row
 * @param {number} place
 */
function rowElement(row, place) {
  const detail = { new: "Not labelled", started: counted(row.boxes, "box"), complete: counted(row.boxes, "box"), problem: "Missing or damaged" };
  return h("button", {
    class: `image-row ${row.status}`, style: { top: `${place * ROW_HEIGHT}px` }, title: row.name, tabindex: -1,
    "aria-current": row.id === app.imageId && "true", onclick: () => open(row.id),
  },
  h("span", { class: "thumbnail" }, thumbnails.get(row.id)),
  h("span", { class: "text" }, h("span", { class: "name" }, row.name.split("/").at(-1)), h("small", {}, detail[row.status])),
  row.status === "complete" ? icon("check") : row.status === "problem" ? icon("warning") : row.status === "started" && h("i", { class: "dot" }));
}

async function rescan() {
  if ((await request("rescan")) !== undefined && !server().notices.length) toast("No image was added or moved.");
}

function renderRows() {
  const inputs = [app.rows, app.search, app.filter];
  if (inputs.some((value, i) => value !== listed.inputs[i])) listed = { inputs, rows: filteredRows() };
  const { rows } = listed;
  holder.style.height = `${rows.length * ROW_HEIGHT}px`;
  if (followedId !== app.imageId && app.rows.length) {
    followedId = app.imageId;
    const top = rows.findIndex(({ id }) => id === app.imageId) * ROW_HEIGHT;
    const isOutOfView = top < scroller.scrollTop || top + ROW_HEIGHT > scroller.scrollTop + scroller.clientHeight;
    if (top >= 0 && isOutOfView) scroller.scrollTop = top - scroller.clientHeight / 2 + ROW_HEIGHT;
  }
  const first = Math.floor(scroller.scrollTop / ROW_HEIGHT);
  const visible = rows.slice(first, first + Math.ceil(scroller.clientHeight / ROW_HEIGHT) + 1);
  update(holder, [first, visible, app.imageId], () => {
    thumbnails = new Map(visible.filter(({ status }) => status !== "problem").map((row) => [row.id, thumbnail(row)]));
    if (!rows.length && app.rows.length) return [h("p", { class: "note" }, "No image matches.")];
    return visible.map((row, i) => rowElement(row, first + i));
  });
}

watch(() => {
  if (app.view !== "label") return;
  const { images, complete, classes } = server();
  update(byId("progress"), [images, complete], () => [
    h("div", { class: "row" },
      h("span", { class: "grow" }, h("b", {}, complete.toLocaleString("en")), ` of ${counted(images, "image")} complete`),
      iconButton("refresh", "Look for added or moved images", rescan)),
    meter(complete / images),
  ]);
  const options = [...Object.entries(FILTERS), ...classes.map(({ name }) => [`class ${name}`, `With ${name}`])];
  if (!options.some(([value]) => value === app.filter)) app.filter = "all";
  update(filter, options, () => options.map(([value, text]) => h("option", { value, selected: value === app.filter }, text)));
  renderRows();
});
