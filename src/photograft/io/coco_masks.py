"""COCO's mask encodings: polygons, run-length encoding (RLE), and RLE compressed into a string."""

from typing import Any

import cv2
import numpy as np
from pycocotools import mask as coco_mask
from pydantic import BaseModel, FiniteFloat, PositiveInt

_MAX_COORDINATE = 100_000  # pycocotools allocates memory in proportion to a polygon's perimeter

Polygons = list[list[FiniteFloat]]


class Rle(BaseModel):
    """Run lengths in column-major order, starting with background. `size` is (height, width)."""

    size: tuple[PositiveInt, PositiveInt]
    counts: str | list[int]

    def decode(self) -> np.ndarray:
        """Return uint8 (H, W) of 0 and 255. pycocotools returns uninitialized memory if runs are missing."""
        runs = _decode_counts(self.counts) if isinstance(self.counts, str) else self.counts
        height, width = self.size
        if sum(runs) != height * width or min(runs) < 0:
            raise ValueError("its run lengths do not add up to its size")
        values = (np.arange(len(runs)) % 2 * 255).astype(np.uint8)
        return cv2.transpose(np.repeat(values, runs).reshape(width, height))


Segmentation = Polygons | Rle


def filter_polygons(polygons: Polygons) -> Polygons:
    """Return the polygons with at least three points. pycocotools would read a two-point polygon as a box."""
    return [polygon[: len(polygon) // 2 * 2] for polygon in polygons if len(polygon) >= 6]


def compute_segmentation_box(segmentation: Segmentation) -> tuple[float, float, float, float]:
    """Return (x0, y0, x1, y1). Raise `ValueError` for invalid run lengths."""
    if isinstance(segmentation, Rle):
        x, y, width, height = cv2.boundingRect(segmentation.decode())
        return x, y, x + width, y + height
    points = np.concatenate(segmentation).reshape(-1, 2)
    (x0, y0), (x1, y1) = points.min(axis=0).tolist(), points.max(axis=0).tolist()
    return x0, y0, x1, y1


def decode_mask(segmentation: Segmentation, size_wh: tuple[int, int]) -> np.ndarray:
    """Return uint8 (H, W) of 0 and 255. Raise `ValueError` if the run lengths do not match `size_wh`."""
    width, height = size_wh
    if isinstance(segmentation, Rle):
        if segmentation.size != (height, width):
            raise ValueError(f"it is {segmentation.size[1]} x {segmentation.size[0]}, not {width} x {height}")
        return segmentation.decode()
    polygons = [np.clip(polygon, -_MAX_COORDINATE, _MAX_COORDINATE).tolist() for polygon in segmentation]
    rle = coco_mask.merge(coco_mask.frPyObjects(polygons, height, width))
    return Rle.model_validate(rle).decode()


def encode_mask(mask: np.ndarray) -> dict[str, Any]:
    """Return JSON-serializable compressed RLE of `mask` (H, W): bool, or uint8 thresholded above 127."""
    binary_mask = mask if mask.dtype == bool else mask > 127
    rle = coco_mask.encode(np.asfortranarray(binary_mask).view(np.uint8))
    return {"size": list(mask.shape), "counts": rle["counts"].decode("ascii")}


def compute_rle_area(rle: dict[str, Any]) -> int:
    """Return the foreground pixel count of a result of `encode_mask`."""
    return int(coco_mask.area(rle))


def _decode_counts(text: str) -> list[int]:
    """Each character holds five bits, lowest first, and a continuation bit. Later runs are delta-coded."""
    runs: list[int] = []
    value = shift = 0
    for character in text:
        code = ord(character) - ord("0")
        value |= (code & 0b11111) << shift
        shift += 5
        if not code & 0b100000:
            if code & 0b10000:  # the sign
                value -= 1 << shift
            runs.append(value + runs[-2] if len(runs) > 2 else value)
            value = shift = 0
    return runs
