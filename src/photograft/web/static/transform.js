// The transform box around the item. Pointer, keyboard and sliders all update one `transform`, in base pixels.

import { getElement } from "./dom.js";

const IDENTITY = { x: 0, y: 0, zoom: 1, angle: 0 };
const KEY_STEPS_PER_WIDTH = 200;
const SHIFT_STEP_MULTIPLIER = 5;
const KEY_ZOOM_FACTOR = 1.04;
const KEY_ANGLE_DEGREES = 2;

const clamp = (value, min, max) => Math.min(Math.max(value, min), max);

/** Positions `element` over the box [x0, y0, x1, y1] of a canvas that spans [left, top, right, bottom]. */
export function positionElement(element, [x0, y0, x1, y1], [left, top, right, bottom]) {
  const toPercentX = (length) => `${(100 * length) / (right - left)}%`;
  const toPercentY = (length) => `${(100 * length) / (bottom - top)}%`;
  Object.assign(element.style, {
    left: toPercentX(x0 - left),
    top: toPercentY(y0 - top),
    width: toPercentX(x1 - x0),
    height: toPercentY(y1 - y0),
  });
}

export class TransformControls {
  transform = IDENTITY;

  constructor(canvas, onChange) {
    Object.assign(this, { canvas, onChange, boxElement: getElement("transform-box") });
    this.boxElement.addEventListener("pointerdown", (event) => this.#startDrag(event));
    this.boxElement.addEventListener("keydown", (event) => this.#handleKeyDown(event));
    getElement("zoom").addEventListener("input", ({ target }) => this.#updateTransform({ zoom: Math.exp(target.valueAsNumber) }));
    getElement("angle").addEventListener("input", ({ target }) => this.#updateTransform({ angle: target.valueAsNumber }));
    getElement("reset").addEventListener("click", () => this.#updateTransform(IDENTITY));
  }

  setDraft(draft) {
    const [x0, y0, x1, y1] = draft.box;
    const [left, top, right, bottom] = draft.stage;
    Object.assign(this, { draft, transform: IDENTITY, center: [(x0 + x1) / 2, (y0 + y1) / 2], boundsWidth: right - left });
    this.canvas.style.setProperty("--aspect-ratio", this.boundsWidth / (bottom - top));
    [getElement("zoom").min, getElement("zoom").max] = draft.zooms.map(Math.log);
    this.#renderControls();
  }

  #updateTransform(changes) {
    const { x, y, zoom, angle } = { ...this.transform, ...changes };
    const [left, top, right, bottom] = this.draft.stage;
    const [centerX, centerY] = this.center;
    this.transform = {
      x: clamp(x, Math.min(0, left - centerX), Math.max(0, right - centerX)),
      y: clamp(y, Math.min(0, top - centerY), Math.max(0, bottom - centerY)),
      zoom: clamp(zoom, ...this.draft.zooms),
      angle: clamp(angle, -180, 180),
    };
    this.#renderControls();
    this.onChange();
  }

  #renderControls() {
    const { x, y, zoom, angle } = this.transform;
    const box = this.draft.box.map((coordinate, index) => {
      const center = this.center[index % 2];
      return center + [x, y][index % 2] + zoom * (coordinate - center);
    });
    positionElement(this.boxElement, box, this.draft.stage);
    this.boxElement.style.rotate = `${angle}deg`;
    getElement("zoom").value = Math.log(zoom);
    getElement("angle").value = angle;
  }

  #startDrag(startEvent) {
    if (startEvent.button !== 0) return;
    const startTransform = this.transform;
    const scale = this.boundsWidth / this.canvas.getBoundingClientRect().width;
    const { left, top, width, height } = this.boxElement.getBoundingClientRect();
    const getRadius = (event) => Math.hypot(event.clientX - left - width / 2, event.clientY - top - height / 2);
    const computeTranslation = (event) => ({
      x: startTransform.x + scale * (event.clientX - startEvent.clientX),
      y: startTransform.y + scale * (event.clientY - startEvent.clientY),
    });
    const computeZoom = (event) => ({ zoom: (startTransform.zoom * getRadius(event)) / Math.max(1, getRadius(startEvent)) });
    const computeChanges = startEvent.target === this.boxElement ? computeTranslation : computeZoom;
    this.boxElement.setPointerCapture(startEvent.pointerId);
    this.boxElement.onpointermove = (event) => this.#updateTransform(computeChanges(event));
    this.boxElement.onlostpointercapture = () => (this.boxElement.onpointermove = null);
  }

  #handleKeyDown(event) {
    const { x, y, zoom, angle } = this.transform;
    const step = ((event.shiftKey ? SHIFT_STEP_MULTIPLIER : 1) * this.boundsWidth) / KEY_STEPS_PER_WIDTH;
    const changes = {
      ArrowLeft: { x: x - step },
      ArrowRight: { x: x + step },
      ArrowUp: { y: y - step },
      ArrowDown: { y: y + step },
      "+": { zoom: zoom * KEY_ZOOM_FACTOR },
      "=": { zoom: zoom * KEY_ZOOM_FACTOR },
      "-": { zoom: zoom / KEY_ZOOM_FACTOR },
      "[": { angle: angle - KEY_ANGLE_DEGREES },
      "]": { angle: angle + KEY_ANGLE_DEGREES },
    }[event.key];
    if (!changes || event.metaKey || (event.ctrlKey && !event.altKey)) return; // reserved for browser zoom
    event.preventDefault();
    this.#updateTransform(changes);
  }
}
