// The Compose view. The server holds the draft and renders a low-resolution preview for each transform.

import { downloadBlob, getElement, populateSelect, runWithStatus, showImage } from "./dom.js";
import { acceptFiles, createExampleButton, Dropzone } from "./dropzone.js";
import { coalesceCalls, createFormData, fetchBlob, fetchJson, sendRequest } from "./http.js";
import { positionElement, TransformControls } from "./transform.js";

export function initComposeView(models, examples) {
  const [view, canvas, modelSelect, cutterSelect] = ["view", "canvas", "model", "cutter"].map((name) => getElement(`compose-${name}`));
  const [adjustments, heatmapFigure, composite] = ["adjustments", "heatmap-figure", "composite"].map(getElement);
  let draft = null;
  let isStale = false;

  const createDraft = () =>
    fetchJson("api/drafts", createFormData({ base: base.file, item: item.file, model: modelSelect.value, cutter: cutterSelect.value }));
  const deleteDraft = () => draft && fetch(`api/drafts/${draft.id}`, { method: "DELETE", keepalive: true }).catch(() => {});

  async function postTransform(endpoint) {
    const targetDraft = draft;
    const send = () => sendRequest(`api/drafts/${targetDraft.id}/${endpoint}`, controls.transform);
    try {
      return await send();
    } catch (error) {
      if (error.status !== 404) throw error;
      targetDraft.id = (await createDraft()).id; // the server evicted the draft
      return send();
    }
  }

  async function updatePreview() {
    const response = await postTransform("preview");
    await showImage(composite, await response.blob());
    positionElement(composite, JSON.parse(response.headers.get("X-Extent")), draft.stage);
    const score = JSON.parse(response.headers.get("X-Score"));
    if (score !== null) return `Fit ${Math.round(100 * score)}%.`;
    return "With no composer the item goes in front. A trained composer predicts its placement and occlusion.";
  }

  async function replaceDraft() {
    deleteDraft();
    draft = null;
    adjustments.disabled = heatmapFigure.hidden = true;
    try {
      draft = await createDraft();
      controls.setDraft(draft);
      if (draft.has_heatmap) await showImage(getElement("heatmap"), await fetchBlob(`api/drafts/${draft.id}/heatmap`));
      const statusText = await updatePreview();
      adjustments.disabled = false;
      heatmapFigure.hidden = !draft.has_heatmap;
      return statusText;
    } finally {
      canvas.hidden = adjustments.disabled;
    }
  }

  const scheduleUpdate = coalesceCalls(() => {
    if (!isStale) return draft && runWithStatus(view, null, updatePreview);
    isStale = false;
    return base.file && item.file && runWithStatus(view, "Composing…", replaceDraft);
  });
  const onInputChange = () => {
    isStale = true;
    scheduleUpdate();
  };
  const controls = new TransformControls(canvas, scheduleUpdate);
  const [base, item] = ["base", "item"].map((id) => new Dropzone(getElement(id), onInputChange));
  acceptFiles(view, [base, item], onInputChange);
  populateSelect(modelSelect, models.composers, onInputChange);
  populateSelect(cutterSelect, models.cutters, onInputChange, "untrained");
  addEventListener("pagehide", deleteDraft);
  getElement("compose-download").addEventListener("click", () =>
    runWithStatus(view, "Composing at full size…", async () => {
      downloadBlob(await (await postTransform("picture")).blob(), base.file, "composite");
      return "Downloaded.";
    }),
  );
  for (const example of examples) {
    const names = [example.base, example.item];
    getElement("compose-examples").append(createExampleButton(view, example.title, names, [base, item], onInputChange));
  }
}
