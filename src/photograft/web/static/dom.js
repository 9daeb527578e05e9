// DOM helpers shared by the views.

const DOWNLOAD_URL_LIFETIME_MS = 60_000;

export const getElement = (id) => document.getElementById(id);

export function createElement(tag, properties, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

export function setStatus(view, text, isError = false) {
  const status = view.querySelector(".status");
  status.textContent = text;
  status.classList.toggle("is-error", isError);
}

/** Runs `task` and shows the status text that it returns, or its error. A `busyText` marks `view` as busy meanwhile. */
export async function runWithStatus(view, busyText, task) {
  if (busyText) {
    view.ariaBusy = "true";
    setStatus(view, busyText);
  }
  try {
    setStatus(view, await task());
  } catch (error) {
    setStatus(view, error.message, true);
  }
  view.ariaBusy = "false";
}

/** Decodes `blob` before assigning it to `image`, so that its content and position can change in the same frame. */
export async function showImage(image, blob) {
  const decodedImage = createElement("img", { src: URL.createObjectURL(blob) });
  await decodedImage.decode().catch((error) => {
    URL.revokeObjectURL(decodedImage.src);
    throw error;
  });
  URL.revokeObjectURL(image.src);
  image.src = decodedImage.src;
  return decodedImage;
}

/** Saves `blob` as `<stem of sourceFile>-<suffix>.png`. */
export function downloadBlob(blob, sourceFile, suffix) {
  const download = sourceFile.name.replace(/(\.[^.]*)?$/, `-${suffix}.png`);
  const link = createElement("a", { href: URL.createObjectURL(blob), download });
  link.click();
  setTimeout(() => URL.revokeObjectURL(link.href), DOWNLOAD_URL_LIFETIME_MS);
}

export function populateSelect(select, names, onChange, selectedName = names[0]) {
  select.append(...names.map((name) => new Option(name, name, false, name === selectedName)));
  select.addEventListener("change", onChange);
}
