"""Instance masks from box prompts, by a kernel probe on the DINO features around each box."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import cv2
import numpy as np
import torch
from torch import Tensor

from photograft.image.geometry import Box, FloatBox, get_image_size, make_box_transform, transform_box
from photograft.inference.linear_probe import (
    EPSILON,
    CropFeatures,
    add_relative_margin,
    compute_transition_matrix,
    diffuse_values,
    fit_dual_coefficients,
    threshold_seeds,
)
from photograft.inference.mask_refinement import refine_scores
from photograft.inference.teacher import BACKGROUND_LOGIT
from photograft.models.backbones import Dino
from photograft.models.tensor_ops import wrap_array

_BACKGROUND_PRIORITY = -100.0


@dataclass(frozen=True)
class BoxMaskConfig:
    """Offsets are in coordinates where the box spans [-1, 1]."""

    margin_fraction: float = 0.2
    max_inside_offset: float = 1.04
    max_smaller_area_fraction: float = 0.8
    """Boxes below this fraction of a box's area suppress its foreground seeds."""
    smaller_box_falloff: float = 0.67
    attention_exponent: float = 0.1
    seed_center_weight: float = 0.5
    outside_weight: float = 2.25
    peak_quantile: float = 0.95
    saliency_thresholds: tuple[float, float] = (0.45, 0.55)
    spatial_kernel_weight: float = 0.2
    """Separates the object from a neighbor of the same category."""
    ridge: float = 0.015
    foreground_bias: float = 0.39
    score_center_weight: float = 0.13
    blur_sigma: float = 2.0
    log_area_weight: float = 0.5
    """Of two overlapping objects, the smaller is usually in front: a rider's bag, a cat on a sofa."""
    min_priority_margin: float = 0.2
    occluded_logit: float = BACKGROUND_LOGIT / 3


CONFIG = BoxMaskConfig()


class BoxMaskPrediction(NamedTuple):
    region: Box
    """In image pixels. The float32 maps (h, w) cover it, at a size of their own."""
    logits: np.ndarray
    priority: np.ndarray
    """Decides between two masks that contain the same pixel."""


def predict_box_masks(
    dino: Dino, image: np.ndarray, boxes: Sequence[FloatBox], resolution: int
) -> list[BoxMaskPrediction | None]:
    """Return a prediction for each box on the uint8 RGB `image`, or None if it covers less than a pixel."""
    clipped_boxes = [clip_box(box, image) for box in boxes]
    valid_boxes = np.array([box for box in clipped_boxes if box]).reshape(-1, 4)
    tensor = wrap_array(image)
    return resolve_overlaps(
        [box and _predict_box_mask(dino, tensor, box, valid_boxes, resolution) for box in clipped_boxes]
    )


def clip_box(box: FloatBox, image: np.ndarray) -> FloatBox | None:
    """Return the part of `box` within `image`, or None if that is less than a pixel wide or high."""
    x0, y0, x1, y1 = np.clip(box, 0, get_image_size(image) * 2).tolist()
    return (x0, y0, x1, y1) if min(x1 - x0, y1 - y0) >= 1 else None


def make_box_prediction(region: Box, logits: np.ndarray, scores: np.ndarray) -> BoxMaskPrediction:
    """Give the mask's pixels a priority: their `scores`, from about -1 to 1, lowered for a large object."""
    mask_area = (logits > 0).mean() * (region[2] - region[0]) * (region[3] - region[1])
    priority = np.where(
        logits > 0, scores - CONFIG.log_area_weight * np.log1p(mask_area), _BACKGROUND_PRIORITY
    )
    return BoxMaskPrediction(region, logits, priority.astype(np.float32))


def resolve_overlaps(predictions: Sequence[BoxMaskPrediction | None]) -> list[BoxMaskPrediction | None]:
    """Give each pixel that several masks contain to those without a clearly lower priority."""
    valid = [prediction for prediction in predictions if prediction]
    regions = np.array([prediction.region for prediction in valid]).reshape(-1, 4)
    return [
        prediction
        and _remove_occluded_pixels(
            prediction, [valid[i] for i in _find_overlaps(prediction.region, regions)]
        )
        for prediction in predictions
    ]


def _find_overlaps(box: FloatBox, boxes: np.ndarray) -> np.ndarray:
    """Return the indices of the `boxes` (N, 4) that intersect `box`, so that only neighbors are compared."""
    return np.flatnonzero(((boxes[:, :2] < box[2:]) & (boxes[:, 2:] > box[:2])).all(1))


def _predict_box_mask(
    dino: Dino, image: Tensor, box: FloatBox, all_boxes: np.ndarray, resolution: int
) -> BoxMaskPrediction:
    bounds = add_relative_margin(box, CONFIG.margin_fraction, image)
    crop = CropFeatures.encode_crop(dino, image, resolution, bounds)
    max_area = CONFIG.max_smaller_area_fraction * _compute_box_area(box)
    scores = _score_box_patches(
        crop,
        box,
        [
            other
            for other in all_boxes[_find_overlaps(crop.box, all_boxes)]
            if _compute_box_area(other) < max_area
        ],
    )
    refined = refine_scores(crop, scores, boundary_offset=0).numpy()
    refined = cv2.GaussianBlur(refined, (0, 0), CONFIG.blur_sigma)

    to_logits = make_box_transform(crop.box, (0, 0, *get_image_size(refined)))
    x0, y0, x1, y1 = map(round, transform_box(to_logits, box))
    logits = np.full_like(refined, BACKGROUND_LOGIT)
    logits[y0:y1, x0:x1] = refined[y0:y1, x0:x1]
    return make_box_prediction(crop.box, logits, crop.upsample_scores(scores))


def _score_box_patches(crop: CropFeatures, box: FloatBox, smaller_boxes: Sequence[FloatBox]) -> Tensor:
    """Return scores (N,). The object is central in `box`, absent outside it, and not in `smaller_boxes`."""
    offsets, descriptors = crop.compute_patch_offsets(box), crop.compute_descriptors()
    affinity = descriptors @ descriptors.T
    is_outside, eccentricity = offsets.abs().amax(1) > CONFIG.max_inside_offset, offsets.square().sum(1)
    suppression = torch.zeros(len(offsets))
    for other_offsets in map(crop.compute_patch_offsets, smaller_boxes):
        falloff = torch.exp(-CONFIG.smaller_box_falloff * other_offsets.square().sum(1))
        suppression = suppression.maximum((other_offsets.abs().amax(1) < 1) * falloff)
    center_prior = torch.exp(-CONFIG.seed_center_weight * eccentricity - suppression)
    cues = [crop.attention**CONFIG.attention_exponent * center_prior * ~is_outside, is_outside.float()]
    centrality, outside_affinity = diffuse_values(
        torch.stack(cues, 1), compute_transition_matrix(affinity), steps=1
    ).T
    saliency = centrality * torch.exp(-CONFIG.outside_weight * outside_affinity)
    saliency /= saliency.quantile(CONFIG.peak_quantile) + EPSILON
    seeds = threshold_seeds(saliency, *CONFIG.saliency_thresholds).masked_fill(is_outside, -1)

    kernel = affinity + 1 + CONFIG.spatial_kernel_weight * torch.exp(-torch.cdist(offsets, offsets).square())
    scores = kernel @ fit_dual_coefficients(kernel, seeds, CONFIG.ridge)
    scores = scores + CONFIG.foreground_bias - CONFIG.score_center_weight * eccentricity
    return torch.where(is_outside, scores.clamp(max=0), scores)


def _remove_occluded_pixels(
    prediction: BoxMaskPrediction, neighbors: Sequence[BoxMaskPrediction]
) -> BoxMaskPrediction:
    """Remove from `prediction` the pixels where another mask has a clearly higher priority."""
    logits, size = prediction.logits.copy(), get_image_size(prediction.logits)
    to_logits = make_box_transform(prediction.region, (0, 0, *size))
    for other in neighbors:
        other_region = transform_box(to_logits, other.region)
        matrix = make_box_transform((0, 0, *get_image_size(other.priority)), other_region)
        other_priority = cv2.warpAffine(other.priority, matrix, size, borderValue=_BACKGROUND_PRIORITY)
        is_occluded = other_priority > prediction.priority + CONFIG.min_priority_margin
        logits[is_occluded & (logits > 0)] = CONFIG.occluded_logit
    return prediction._replace(logits=logits)


def _compute_box_area(box: FloatBox) -> float:
    return (box[2] - box[0]) * (box[3] - box[1])
