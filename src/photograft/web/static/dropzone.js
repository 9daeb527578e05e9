// Image input by file dialog, drag and drop, paste or example button.

import { createElement, setStatus, showImage } from "./dom.js";
import { fetchBlob } from "./http.js";

function addDropListeners(target, onFiles) {
  target.addEventListener("dragover", () => target.classList.add("is-drag-over"));
  target.addEventListener("dragleave", () => target.classList.remove("is-drag-over"));
  target.addEventListener("drop", (event) => {
    target.classList.remove("is-drag-over");
    onFiles([...event.dataTransfer.files]);
  });
}

/** A file input that holds one image file and shows its thumbnail. */
export class Dropzone {
  file = null;

  constructor(input, onChange) {
    this.label = input.closest("label");
    const handleFiles = ([file]) => {
      if (!file) return;
      this.setFile(file);
      onChange();
    };
    input.addEventListener("change", () => {
      handleFiles(input.files);
      input.value = ""; // so that selecting the same file fires "change" again
    });
    addDropListeners(this.label, handleFiles);
  }

  setFile(file) {
    const thumbnail = this.label.querySelector("img");
    this.file = file;
    this.label.querySelector("span").textContent = file.name;
    // Browsers cannot decode every format that the server reads.
    showImage(thumbnail, file).then(() => (thumbnail.hidden = false), () => (thumbnail.hidden = true));
  }
}

/** Assigns files that are pasted, or dropped on the viewport, to `dropzones` in order; a single file to the first empty one. */
export function acceptFiles(view, dropzones, onChange) {
  const handleFiles = (files) => {
    if (!files.length) return;
    const targets = files.length > 1 ? dropzones : [dropzones.find((dropzone) => !dropzone.file) ?? dropzones.at(-1)];
    targets.forEach((dropzone, index) => dropzone.setFile(files[index]));
    onChange();
  };
  addDropListeners(view.querySelector(".viewport"), handleFiles);
  addEventListener("paste", (event) => view.hidden || handleFiles([...event.clipboardData.files]));
}

/** Returns a button that loads the example images `names` into `dropzones`. */
export function createExampleButton(view, title, names, dropzones, onSelect) {
  const thumbnails = names.map((name) => createElement("img", { src: `examples/${name}`, alt: "" }));
  const fetchFile = async (name) => new File([await fetchBlob(`examples/${name}`)], `${name.toLowerCase()}.png`);
  const onclick = async () => {
    try {
      const files = await Promise.all(names.map(fetchFile));
      dropzones.forEach((dropzone, index) => dropzone.setFile(files[index]));
      onSelect();
    } catch (error) {
      setStatus(view, error.message, true);
    }
  };
  return createElement("button", { onclick }, createElement("div", {}, ...thumbnails), title);
}
