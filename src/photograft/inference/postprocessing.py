"""Post-processing of mask logits: small-region removal, a confidence score, and matting."""

from dataclasses import dataclass

import torch
from torch import Tensor

from photograft.inference.matting import compute_working_size, matte_image
from photograft.models.tensor_ops import (
    dilate_tensor,
    gather_values,
    get_spatial_size,
    label_components,
    resize_tensor,
    sum_by_index,
)


@dataclass(frozen=True)
class PostprocessConfig:
    uncertain_logit: float = 1.5
    """Logits of a smaller magnitude could have either sign."""
    min_region_fraction: float = 0.05
    """Of the largest region's area."""
    confident_region_logit: float = 3.0
    min_edge_contrast: float = 3.0
    """In 8-bit levels."""
    min_confidence: float = 0.01


CONFIG = PostprocessConfig()


def extract_cutout(image: Tensor, logits: Tensor) -> tuple[Tensor, Tensor]:
    """Return uint8 RGBA (H, W, 4) and a confidence, from uint8 RGB `image` and `logits` of any size."""
    thumbnail = resize_tensor(image, compute_working_size(image, logits))
    has_object = has_boundary_edge(resize_tensor(thumbnail, get_spatial_size(logits)), logits)
    cleaned = torch.where(has_object, suppress_uncertain_regions(logits), -CONFIG.uncertain_logit)
    return matte_image(image, cleaned, thumbnail), compute_confidence(logits) * has_object


def compute_confidence(logits: Tensor) -> Tensor:
    """Return the mask's stability under a change of threshold, in [0, 1]; 0 only for an empty mask.

    It is lowered if the mask is fragmented, or runs along the top or the sides, as background does.
    """
    mask, margin = logits > 0, CONFIG.uncertain_logit
    areas = sum_by_index(mask.float(), *label_components(mask))
    stability = (logits > margin).float().sum() / (logits > -margin).float().sum().clamp(min=1)
    cohesion = (areas.max() / areas.sum().clamp(min=1)).sqrt()
    confidence = stability * cohesion * (1 - compute_border_fraction(mask))
    return confidence.clamp(min=CONFIG.min_confidence) * (areas.max() > 0)


def compute_border_fraction(mask: Tensor) -> Tensor:
    """Return the fraction of the top and side borders in `mask`. Objects often touch the bottom one."""
    return torch.cat([mask[0], mask[:, 0], mask[:, -1]]).float().mean()


def has_boundary_edge(image: Tensor, logits: Tensor) -> Tensor:
    """Return False if the mask follows no edge of the same-sized `image`, as on a uniform surface."""
    boundary = _compute_morphological_gradient((logits > 0).byte()).flatten()
    contrast = boundary @ _compute_morphological_gradient(image).flatten(0, 1)
    return contrast.max() / boundary.sum().clamp(min=1) >= CONFIG.min_edge_contrast


def suppress_uncertain_regions(logits: Tensor) -> Tensor:
    """Suppress the connected components that are both small and uncertain."""
    mask = logits > 0
    labels, label_count = label_components(mask)
    areas = sum_by_index(mask.float(), labels, label_count)
    mean_logits = sum_by_index(logits, labels, label_count) / areas.clamp(min=1)
    is_small = areas < CONFIG.min_region_fraction * areas.max()
    is_removed = is_small & (mean_logits < CONFIG.confident_region_logit)
    return torch.where(gather_values(is_removed, labels) & mask, -CONFIG.uncertain_logit, logits)


def _compute_morphological_gradient(image: Tensor) -> Tensor:
    return dilate_tensor(image, 1).float() - dilate_tensor(image, -1).float()
