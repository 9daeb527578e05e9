// The API reference view, rendered from the OpenAPI document.

import { createElement, getElement } from "./dom.js";

export function initApiView(openapi) {
  const view = getElement("api-view");
  getElement("api-example").textContent = `curl -F file=@photo.jpg ${new URL("api/cut", location.href)} -o cutout.png`;
  for (const [path, operations] of Object.entries(openapi.paths)) {
    for (const [method, { summary, description = "", requestBody }] of Object.entries(operations)) {
      const [mediaType, body] = Object.entries(requestBody?.content ?? {})[0] ?? [];
      const { properties = {}, required = [] } = openapi.components.schemas[body?.schema.$ref.split("/").at(-1)] ?? {};
      const rows = Object.entries(properties).map(([name, field]) => {
        const fieldDescription = [field.description, field.enum && `One of ${field.enum.join(", ")}.`].join(" ");
        const cells = [name, required.includes(name) ? "required" : String(field.default ?? ""), fieldDescription];
        return createElement("tr", {}, ...cells.map((text) => createElement("td", {}, text)));
      });
      view.append(
        createElement("h2", {}, `${method.toUpperCase()} ${path}`),
        createElement("p", {}, `${summary}. ${mediaType ? `Accepts ${mediaType}.` : ""} ${description}`),
        createElement("table", {}, ...rows),
      );
    }
  }
}
