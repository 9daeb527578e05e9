"""Correcting a mask with a click, so that only the connected change that contains the click is applied."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import cv2
import numpy as np

from photograft.image.masks import dilate_mask
from photograft.inference.sam_predictor import (
    EncodedRegion,
    PointXY,
    Prompt,
    compute_depth,
    list_components,
    sample_interior_points,
)


@dataclass(frozen=True)
class ClickConfig:
    """Lengths are in pixels of SAM's logits."""

    anchor_count: int = 3
    anchor_clearance: float = 0.5
    """Anchors lie beyond this quantile of the mask's distances from the click."""
    centrality_exponent: float = 6.0
    """People click near the middle of what is wrong."""
    conflict_weight: float = 0.001
    max_remnant_fraction: float = 0.3
    seam_radius: int = 2
    dot_radius: float = 1.5
    dot_logit: float = 6.0


CONFIG = ClickConfig()


class Click(NamedTuple):
    point: PointXY
    is_foreground: bool


class MaskEdit(NamedTuple):
    """Maps (h, w) of an encoded region."""

    logits: np.ndarray
    """Positive where pixels take the click's label."""
    area: np.ndarray
    """bool: the only pixels that may change."""
    predicted_iou: float


def predict_edit(region: EncodedRegion, mask: np.ndarray, click: Click, others: Sequence[Click]) -> MaskEdit:
    """Return the change to the bool `mask` that `click` most likely means. Points are in logit pixels."""
    pixel = _to_pixel(click.point, mask)
    is_editable = ~mask if click.is_foreground else mask.copy()
    is_editable[pixel] = True
    opposite = [
        _to_pixel(other.point, mask) for other in others if other.is_foreground != click.is_foreground
    ]
    rows, columns = np.indices(mask.shape)
    distance = np.hypot(rows - pixel[0], columns - pixel[1])
    dot = (CONFIG.dot_logit * (1 - distance / CONFIG.dot_radius)).astype(np.float32)

    edits, weights = [], []
    for logits, predicted_iou in _propose_changes(region, mask, distance, click, others):
        if logits[pixel] > 0:
            area = _extract_clicked_component((logits > 0) & is_editable, pixel)
            depth = compute_depth(area)
            weight = (depth[pixel] / depth.max()) ** CONFIG.centrality_exponent * predicted_iou
            weights.append(weight * CONFIG.conflict_weight ** sum(area[other] for other in opposite))
            edits.append(MaskEdit(logits, area, predicted_iou))
    if not edits:
        edits, weights = [MaskEdit(dot, dot > 0, 1.0)], [1.0]
    # The edit with the highest expected IoU is safer than the most likely one.
    areas = np.array([edit.area.ravel() for edit in edits], np.float32)
    intersections = areas @ areas.T
    sizes = intersections.diagonal()
    best = edits[np.argmax(intersections / (sizes[:, None] + sizes - intersections) @ weights)]
    area, logits = best.area, np.maximum(best.logits, dot)
    if not click.is_foreground:
        remnants = dilate_mask(_find_remnants(mask, area, opposite).view(np.uint8), 1) > 0
        area, logits = area | remnants, np.where(remnants, CONFIG.dot_logit, logits)
    return MaskEdit(logits, dilate_mask(area.view(np.uint8), CONFIG.seam_radius) > 0, best.predicted_iou)


def _find_remnants(
    mask: np.ndarray, removed: np.ndarray, kept_pixels: Sequence[tuple[int, int]]
) -> np.ndarray:
    """Return the small pieces of `mask` that hung on the `removed` part, such as its handle."""
    remnants, neighborhood = np.zeros_like(mask), dilate_mask(removed.view(np.uint8), 1) > 0
    for piece in list_components(mask & ~removed, 0)[1:]:
        is_small = piece.sum() < CONFIG.max_remnant_fraction * removed.sum()
        if is_small and piece[neighborhood].any() and not any(piece[pixel] for pixel in kept_pixels):
            remnants |= piece
    return remnants


def _propose_changes(
    region: EncodedRegion, mask: np.ndarray, distance: np.ndarray, click: Click, others: Sequence[Click]
) -> list[tuple[np.ndarray, float]]:
    """Return logits that are positive where the label would change, each with its predicted IoU."""
    clicked_object = [Prompt(foreground=[click.point])]
    changes = []
    if mask.any():
        # SAM answers a lone corrective click with a worse mask, so anchors hold the rest of the subject.
        far = mask & (distance >= np.quantile(distance[mask], CONFIG.anchor_clearance))
        anchors, clicks = sample_interior_points(far, CONFIG.anchor_count), [*others, click]
        foreground, background = (
            [c.point for c in clicks if c.is_foreground == label] for label in (True, False)
        )
        subject = region.decode_prompts([Prompt(None, [*anchors, *foreground], background)])
        changes += [(logits if click.is_foreground else -logits, iou) for logits, iou, _ in subject]
        clicked_object.append(Prompt(None, [click.point], anchors))
    return changes + [(logits, iou) for logits, iou, _ in region.decode_prompts(clicked_object)]


def _extract_clicked_component(change: np.ndarray, pixel: tuple[int, int]) -> np.ndarray:
    """Opening detaches the slivers by which two masks of one object differ along its whole boundary."""
    opened = dilate_mask(dilate_mask(change.view(np.uint8), -1), 1)
    _, labels = cv2.connectedComponents(opened if opened[pixel] else change.view(np.uint8), connectivity=4)
    return labels == labels[pixel]


def _to_pixel(point: PointXY, mask: np.ndarray) -> tuple[int, int]:
    row, column = np.clip(point[::-1], 0, np.subtract(mask.shape, 1)).astype(int).tolist()
    return row, column
