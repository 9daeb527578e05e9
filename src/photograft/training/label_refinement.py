"""Refinement of the teacher's coarse masks with SAM, for pseudo-labels."""

from dataclasses import dataclass

import numpy as np

from photograft.image.geometry import compute_pixel_bounds, get_image_size
from photograft.image.masks import compute_mask_iou, dilate_mask
from photograft.inference.sam_predictor import (
    EncodedRegion,
    Prompt,
    SamPredictor,
    compute_prompt_box,
    list_components,
    sample_interior_points,
)


@dataclass(frozen=True)
class LabelRefinementConfig:
    """Radii are in pixels of SAM's logits."""

    crop_margin: float = 0.15
    max_component_count: int = 6
    min_component_fraction: float = 0.05
    point_count: int = 4
    stability_weight: float = 0.5
    min_iou: float = 0.5
    """A component that no proposal matches this well keeps its coarse outline."""
    outline_radius: int = 2
    omitted_part_radius: int = 4
    """A part of the coarse mask that SAM omits is restored if it is this thick, as a second object is."""
    coarse_weight: float = 0.4
    coarse_logit_limit: float = 3.0
    logit_bias: float = 0.25
    """Offsets SAM's tendency to drop thin parts at low resolutions."""


CONFIG = LabelRefinementConfig()


def encode_subject_region(
    sam: SamPredictor, image: np.ndarray, logits: np.ndarray, resolution: int
) -> EncodedRegion:
    """Encode the region of the uint8 RGB `image` around the mask of `logits`, which cover the whole image."""
    size = get_image_size(image)
    box = np.multiply(compute_prompt_box(logits > 0), np.tile(np.divide(size, get_image_size(logits)), 2))
    margin = CONFIG.crop_margin * (box[2:] - box[:2]).max()
    bounds = compute_pixel_bounds(tuple(box + np.repeat([-margin, margin], 2)), size)
    return sam.encode_region(image, resolution, bounds)


def refine_logits(region: EncodedRegion, coarse_logits: np.ndarray) -> np.ndarray:
    """Replace each component's outline by that of SAM's best match. Both logits have `region.size`."""
    coarse_logits = coarse_logits.clip(-CONFIG.coarse_logit_limit, CONFIG.coarse_logit_limit)
    unmatched, matches = coarse_logits > 0, []
    for component in list_components(unmatched, CONFIG.min_component_fraction)[: CONFIG.max_component_count]:
        if (match := _match_component(region, component)) is not None:
            matches.append(match)
            unmatched &= ~component
    if not matches:
        return coarse_logits
    logits = np.max(matches, 0) + CONFIG.coarse_weight * coarse_logits + CONFIG.logit_bias
    omitted = ((coarse_logits > 0) & (logits <= 0)).view(np.uint8)
    thick_parts = dilate_mask(dilate_mask(omitted, -CONFIG.omitted_part_radius), CONFIG.omitted_part_radius)
    restored = dilate_mask(thick_parts | unmatched, CONFIG.outline_radius) > 0
    return np.where(restored, np.maximum(logits, coarse_logits), logits)


def _match_component(region: EncodedRegion, component: np.ndarray) -> np.ndarray | None:
    """Return the logits of the best proposal for the bool `component`, or None if none matches it."""
    box = compute_prompt_box(component)
    prompts = [Prompt(box), Prompt(box, sample_interior_points(component, CONFIG.point_count))]
    scored_logits = [
        (iou + CONFIG.stability_weight * proposal.stability, proposal.logits)
        for proposal in region.decode_prompts(prompts)
        if (iou := compute_mask_iou(proposal.mask, component)) >= CONFIG.min_iou
    ]
    return max(scored_logits, key=lambda pair: pair[0])[1] if scored_logits else None
