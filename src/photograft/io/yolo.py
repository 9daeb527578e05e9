"""Writes Ultralytics' YOLO format: a text file per image with one line per object, and `data.yaml`."""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from photograft.image.geometry import Size
from photograft.image.polygons import join_rings, trace_center_polygons
from photograft.structures import Label

_DIGITS = 6
# Readers truncate or round each point to a pixel, and fill with OpenCV. So each point stays in the first half
# of its pixel, as far from the object's center as that allows.
_MIN_PIXEL_OFFSET, _MAX_PIXEL_OFFSET = 0.05, 0.45


def encode_labels(labels: Sequence[Label], size_wh: Size, names: Mapping[int, str], as_boxes: bool) -> bytes:
    """Return a label file. Class indices follow the sorted ids of `names`. The format has no crowds."""
    category_ids, lines = sorted(names), []
    for label in labels:
        if not label.is_crowd:
            values = _normalize_box(label, size_wh) if as_boxes else _trace_polygon(label) / size_wh
            numbers = f" %.{_DIGITS}f" * values.size % tuple(values.ravel().tolist())
            lines.append(f"{category_ids.index(label.category_id)}{numbers}\n")
    return "".join(lines).encode()


def encode_data_yaml(names: Mapping[int, str], train: str, val: str | None) -> bytes:
    """Return `data.yaml`. It has no `path` key, so paths are relative to it and the dataset can be moved."""
    import yaml

    # Always quoted, since YAML versions disagree on which plain scalars are numbers or booleans.
    name_lines = yaml.safe_dump([names[key] for key in sorted(names)], default_style='"')
    val_line = f"val: {val}" if val else "# Add a `val` key that names images which are not in `train`."
    return f"train: {train}\n{val_line}\nnames:\n{name_lines}".encode()


def encode_image_list(paths: Iterable[str]) -> bytes:
    """Ultralytics resolves a line that starts with `./` against the list's own directory."""
    return "".join(f"./{path}\n" for path in paths).encode()


def _normalize_box(label: Label, size_wh: Size) -> np.ndarray:
    """Return center and size, rounded to `_DIGITS` so that center +- size / 2 stays within [0, 1]."""
    steps = 10**_DIGITS
    start, end = np.reshape(label.box_xyxy, (2, 2)) / size_wh * steps
    center = np.rint((start + end) / 2).clip(1, steps - 1)
    size = np.rint(end - start).clip(1, 2 * np.minimum(center, steps - center))
    return np.array([center, size]) / steps


def _trace_polygon(label: Label) -> np.ndarray:
    """Return the points (N, 2), in image pixels, of one polygon that covers every part of `label`."""
    x0, y0, x1, y1 = label.box_xyxy
    if label.annotated_box:
        return np.array([[x0, y0], [x1, y0], [x1, y1], [x0, y1]])
    pixels = join_rings(trace_center_polygons(label.local_mask)) + label.origin_xy
    if len(pixels) < 3:  # a dot or a line; fewer points would be read as a box
        pixels = pixels[[0, 0, -1, -1]]
    return pixels + np.where(2 * pixels + 1 > (x0 + x1, y0 + y1), _MAX_PIXEL_OFFSET, _MIN_PIXEL_OFFSET)
