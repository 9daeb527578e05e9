// Entry point: initializes the three views and shows the one named by the URL fragment.

import { initApiView } from "./api.js";
import { initComposeView } from "./compose.js";
import { initCutView } from "./cut.js";
import { fetchJson } from "./http.js";

function showActiveView() {
  const views = [...document.querySelectorAll("[data-view]")];
  const activeView = views.find((view) => location.hash === `#${view.dataset.view}`) ?? views[0];
  for (const view of views) view.hidden = view !== activeView;
  for (const link of document.querySelectorAll("nav a")) {
    link.ariaCurrent = link.hash === `#${activeView.dataset.view}` ? "page" : null;
  }
}

addEventListener("hashchange", showActiveView);
// By default, a file dropped outside a drop target replaces the page.
for (const type of ["dragover", "drop"]) addEventListener(type, (event) => event.preventDefault());

const [models, examples, openapi] = await Promise.all(["api/models", "examples", "openapi.json"].map((url) => fetchJson(url)));
initCutView(models, examples.photos);
initComposeView(models, examples.pairs);
initApiView(openapi);
showActiveView();
