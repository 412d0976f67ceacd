/** The labelling page. Importing a view is what makes it follow the state. */

import "./header.js";
import "./image-list.js";
import "./stage.js";
import "./image-bars.js";
import "./class-list.js";
import "./review.js";
import "./train.js";
import { open, openSuggested } from "./actions.js";
import { toast } from "./popups.js";
import { app } from "./state.js";
import { keepPolling, startSaving } from "./sync.js";

addEventListener("unhandledrejection", ({ reason }) => toast(String(reason?.message ?? reason), { isError: true }));

await keepPolling();
while (!app.rows.length) await new Promise((resolve) => setTimeout(resolve, 200));
await startSaving();
const asked = app.rows.find(({ id }) => `#${id}` === location.hash);
await (asked ? open(asked.id) : openSuggested());
