// The Cut view.

import { downloadBlob, getElement, populateSelect, runWithStatus, showImage } from "./dom.js";
import { acceptFiles, createExampleButton, Dropzone } from "./dropzone.js";
import { coalesceCalls, createFormData, sendRequest } from "./http.js";

export function initCutView(models, examples) {
  const [view, canvas, modelSelect, boxInput, downloadButton] = ["view", "canvas", "model", "box", "download"].map((name) =>
    getElement(`cut-${name}`),
  );
  let cutout = null;

  async function cutImage() {
    downloadButton.disabled = true;
    try {
      const fields = { file: dropzone.file, model: modelSelect.value, box: boxInput.value.trim() };
      const response = await sendRequest("api/cut", createFormData(fields));
      cutout = await response.blob();
      const { naturalWidth: width, naturalHeight: height } = await showImage(getElement("cutout"), cutout);
      const confidence = Number(response.headers.get("X-Confidence"));
      canvas.style.setProperty("--aspect-ratio", width / height);
      downloadButton.disabled = !confidence;
      if (!confidence) return "No object was found. A box around it may help.";
      return `${width} × ${height} pixels, confidence ${confidence.toFixed(2)}.`;
    } catch (error) {
      cutout = null;
      throw error;
    } finally {
      canvas.hidden = !cutout;
    }
  }

  const scheduleCut = coalesceCalls(() => dropzone.file && runWithStatus(view, "Cutting…", cutImage));
  const cutWithBox = (boxText = "") => {
    boxInput.value = boxText;
    scheduleCut();
  };
  const dropzone = new Dropzone(getElement("cut-image"), cutWithBox);
  acceptFiles(view, [dropzone], cutWithBox);
  populateSelect(modelSelect, models.cutters, scheduleCut);
  boxInput.addEventListener("change", scheduleCut);
  downloadButton.addEventListener("click", () => downloadBlob(cutout, dropzone.file, "cut"));
  for (const { title, caption, box } of examples) {
    const button = createExampleButton(view, title, [title], [dropzone], () => cutWithBox(box?.join()));
    getElement("cut-examples").append(Object.assign(button, { title: caption }));
  }
}
