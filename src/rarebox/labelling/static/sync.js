/** Keeps the page and the server in step: edits go out in order until they are on disk, and the state is polled. */

import { call, RequestError } from "./api.js";
import { toast } from "./popups.js";
import { app, changed, neighbour, server } from "./state.js";

const POLL_MS = 400;
const RETRY_MS = 2000;

let ownChanges = 0; // in flight, to tell them from those of another tab
let rowsVersion = "";
/** @type {Promise<boolean> | null} */
let sending = null;

/** @param {ServerState} state */
function receive(state) {
  const before = app.server;
  if (before && state.version < before.version) return;
  const isSameImage = before?.image && state.image?.id === before.image.id;
  if (isSameImage && !ownChanges && JSON.stringify(state.image?.boxes) !== JSON.stringify(before.image?.boxes)) {
    toast("This image was changed in another tab or program. You see it as it is now.");
  }
  const image = state.image?.id === app.imageId ? state.image : (before?.image ?? null);
  changed({ server: { ...state, image }, connectionError: null });
}

/** Fetch the state now, and the list of images if that may have changed. */
export async function refresh() {
  const image = app.view === "label" ? app.imageId : null;
  const neighbours = [neighbour(1), neighbour(-1)].filter(Boolean);
  try {
    receive(await call("state", { image, neighbours, is_visible: !document.hidden }));
    const version = `${server().version} ${server().model.unreadable}`;
    if (version === rowsVersion) return;
    rowsVersion = version;
    const rows = await call("images");
    if (version === rowsVersion) changed({ rows });
  } catch (error) {
    rowsVersion = "";
    changed({ connectionError: /** @type {Error} */ (error).message });
  }
}

export async function keepPolling() {
  await refresh();
  setTimeout(keepPolling, document.hidden || app.connectionError ? RETRY_MS : POLL_MS);
}

/**
 * Show some edits at once, and save them as one step for undo.
 * @param {string} title
 * @param {Edit[]} edits
 */
export function save(title, ...edits) {
  changed({ unsaved: [...app.unsaved, { title, edits }] });
  if (app.saveError) keepInBrowser();
  return flush();
}

/** Resolve to whether every edit is on disk. */
export function flush() {
  return (sending ??= send().finally(() => (sending = null)));
}

async function send() {
  ownChanges++;
  try {
    while (app.unsaved.length) {
      try {
        receive(await call("edit", { ...app.unsaved[0], image: app.imageId }));
      } catch (error) {
        if (!(error instanceof RequestError)) throw error;
        if (error.mayPass) {
          changed({ saveError: error.message });
          keepInBrowser();
          return false;
        }
        toast(`${app.unsaved[0].title}: not done. ${error.message}`, { isError: true });
      }
      changed({ unsaved: app.unsaved.slice(1) });
      if (app.saveError) keepInBrowser();
    }
    changed({ saveError: null });
    return true;
  } finally {
    ownChanges--;
  }
}

/**
 * Make a request that may change the labels, after the edits before it. Resolve to undefined if it fails.
 * @param {string} route
 * @param {object} [body]
 */
export async function request(route, body) {
  ownChanges++;
  try {
    if (!(await flush())) throw new Error("That has to wait until your edits are saved.");
    const result = await call(route, body);
    await refresh();
    return result;
  } catch (error) {
    toast(/** @type {Error} */ (error).message, { isError: true });
  } finally {
    ownChanges--;
  }
}

// Each tab has its own key, so that two with unsaved edits do not overwrite each other's.
const tab = crypto.randomUUID();
const keyPrefix = () => `unsaved ${JSON.stringify(server().folder)} `;

function keepInBrowser() {
  if (app.unsaved.length) localStorage.setItem(keyPrefix() + tab, JSON.stringify(app.unsaved));
  else localStorage.removeItem(keyPrefix() + tab);
}

/** Send the edits that an earlier page of this project could not save, and guard this page's own. */
export async function startSaving() {
  setInterval(() => app.saveError && flush(), RETRY_MS);
  addEventListener("beforeunload", (event) => app.unsaved.length && event.preventDefault());
  addEventListener("pagehide", keepInBrowser);
  // The page of a later run takes over this one's edits. Kept here too, they would come back after they were undone.
  addEventListener("storage", ({ key, oldValue, newValue }) => {
    if (key !== keyPrefix() + tab || newValue !== null || !app.connectionError) return;
    const unsaved = app.unsaved.slice(JSON.parse(oldValue ?? "[]").length);
    changed({ unsaved, saveError: unsaved.length ? app.saveError : null });
  });
  const keys = Object.keys(localStorage).filter((key) => key.startsWith(keyPrefix()));
  if (!keys.length) return;
  changed({ unsaved: keys.flatMap((key) => JSON.parse(localStorage.getItem(key) ?? "[]")) });
  keepInBrowser();
  keys.forEach((key) => localStorage.removeItem(key));
  if (await flush()) toast("Edits that were not saved last time are saved now.");
  keepInBrowser();
}
