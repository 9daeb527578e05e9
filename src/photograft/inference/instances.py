"""Splitting a foreground mask into separate objects."""

from dataclasses import dataclass

import cv2
import numpy as np

from photograft.image.masks import dilate_mask
from photograft.inference.sam_predictor import EncodedRegion, Prompt, compute_depth, list_components


@dataclass(frozen=True)
class InstanceConfig:
    """Lengths are in pixels of SAM's logits."""

    fragment_fraction: float = 0.1
    fragment_distance: int = 3
    """A component below `fragment_fraction` of a neighbor within this distance is a part of it."""
    min_peak_fraction: float = 0.4
    max_peak_count: int = 32
    min_predicted_iou: float = 0.75
    max_overlap: float = 0.1
    max_part_fraction: float = 0.8
    min_coverage: float = 0.85
    max_contact: float = 0.15
    """Of an object's boundary, with each neighbor. Parts of one object, like clothes, share more."""


CONFIG = InstanceConfig()


def label_instances(region: EncodedRegion, mask: np.ndarray) -> np.ndarray:
    """Return int32 labels: for every pixel, the number (from 1) of the nearest object in the bool `mask`."""
    labels = np.zeros(mask.shape, np.int32)
    areas = [0]
    for component in list_components(mask, 0):
        neighbors = labels[dilate_mask(component.view(np.uint8), CONFIG.fragment_distance) > 0]
        if component.sum() >= CONFIG.fragment_fraction * np.take(areas, neighbors).max():
            for instance in _split_touching_objects(region, component):
                labels[instance] = len(areas)
                areas.append(int(instance.sum()))
    if not labels.any():
        return labels + 1
    _, nearest = cv2.distanceTransformWithLabels(
        (labels == 0).view(np.uint8), cv2.DIST_L2, 3, labelType=cv2.DIST_LABEL_PIXEL
    )
    return labels[labels > 0][nearest - 1]


def _split_touching_objects(region: EncodedRegion, component: np.ndarray) -> list[np.ndarray]:
    """Prompt SAM at each lobe of `component`, and accept disjoint masks that cover it and barely touch."""
    depth = compute_depth(component)
    prompts: list[Prompt] = []
    min_depth, (rows, columns) = CONFIG.min_peak_fraction * depth.max(), np.indices(depth.shape)
    peaks = depth * (depth >= dilate_mask(np.ascontiguousarray(depth), 2))
    while peaks.max() >= min_depth and len(prompts) < CONFIG.max_peak_count:
        row, column = np.unravel_index(peaks.argmax(), peaks.shape)
        prompts.append(Prompt(foreground=[(float(column) + 0.5, float(row) + 0.5)]))
        peaks[np.hypot(rows - row, columns - column) <= depth[row, column]] = 0
    if len(prompts) < 2:
        return [component]
    proposals = region.decode_prompts(prompts)
    masks = [
        proposal.mask & component
        for proposal in proposals
        if proposal.predicted_iou > CONFIG.min_predicted_iou
    ]
    instances: list[np.ndarray] = []
    covered = np.zeros_like(component)
    for mask in sorted(masks, key=np.count_nonzero, reverse=True):
        area = mask.sum()
        if (
            0 < area < CONFIG.max_part_fraction * component.sum()
            and (mask & covered).sum() < CONFIG.max_overlap * area
        ):
            instance = mask & ~covered
            if _measure_contact(instance, instances) < CONFIG.max_contact:
                instances.append(instance)
                covered |= instance
    return instances if covered.sum() > CONFIG.min_coverage * component.sum() else [component]


def _measure_contact(mask: np.ndarray, neighbors: list[np.ndarray]) -> float:
    ring = (dilate_mask(mask.view(np.uint8), 2) > 0) & ~mask
    return max((float(neighbor[ring].mean()) for neighbor in neighbors), default=0)
