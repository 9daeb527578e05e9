"""Training targets for harmonization and the contact shadow, measured from real composites."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from photograft.data.examples import Example, Instance
from photograft.image.masks import dilate_mask, inpaint_push_pull
from photograft.image.resample import warp_image
from photograft.inference.harmonization import COLOR_WINDOW_SIDE, sample_colors, sample_weighted_colors
from photograft.inference.shadow import SHADOW_WINDOW_SCALE, SHADOW_WINDOW_SIDE, render_silhouette
from photograft.inference.windows import compute_layer_window, warp_to_window
from photograft.structures import Layer


@dataclass(frozen=True)
class ShadowMeasurementConfig:
    visible_threshold: int = 250
    contact_offset: float = 0.3
    """The contact region starts this far below the item's center, in item heights."""
    max_shadow_radius: int = SHADOW_WINDOW_SIDE // 7
    """Ground farther than this from the silhouette counts as unshadowed."""
    intensity_offset: int = 8
    """Added to both RGB sums, so that their ratio is stable in dark pixels."""

    dark_attenuation: float = 0.15
    min_dark_fraction: float = 0.6
    """A shadow pixel exceeds `dark_attenuation` in this fraction of the examples in which it is visible."""
    min_visible_fraction: float = 0.5
    min_shadow_area: int = SHADOW_WINDOW_SIDE // 4


CONFIG = ShadowMeasurementConfig()


def measure_colors(example: Example, instance: Instance) -> Tensor:
    """Return (5, COLOR_SAMPLE_COUNT, 3): `ColorSamples`, then item pixels before and after compositing."""
    source_layer = instance.item if instance.is_original else instance.visible
    colors = sample_colors(Layer(example.composite), source_layer)
    matrix = compute_layer_window(source_layer, 1, COLOR_WINDOW_SIDE)
    source = warp_to_window(source_layer, matrix, COLOR_WINDOW_SIDE)
    target = warp_to_window(instance.visible, matrix, COLOR_WINDOW_SIDE)
    overlap = np.minimum(source[..., 3], target[..., 3])
    return torch.stack([*colors, *(sample_weighted_colors(pixels, overlap) for pixels in (source, target))])


def measure_shadow(example: Example, instance: Instance) -> np.ndarray:
    """Return the shadow window (H, W, 3), float32: silhouette, attenuation of the base, and validity."""
    side = SHADOW_WINDOW_SIDE
    silhouette, matrix = render_silhouette(instance.item)
    is_visible = warp_image(example.get_known_base_mask(), matrix, (side, side)) > CONFIG.visible_threshold
    shaded = warp_to_window(Layer(example.composite), matrix, side).astype(np.float32)
    if example.base and not example.is_base_retrieved:
        unshaded = warp_to_window(example.base, matrix, side).astype(np.float32)
    else:
        # Without a clean base, it is inpainted from distant ground, and only the contact region is measured.
        is_contact = np.arange(side)[:, None] >= side * (0.5 + CONFIG.contact_offset / SHADOW_WINDOW_SCALE)
        is_distant = dilate_mask(silhouette, CONFIG.max_shadow_radius) == 0
        inpainted = inpaint_push_pull(shaded, (is_visible & is_contact & is_distant).astype(np.float32))
        unshaded = np.where(is_contact[..., None], inpainted, shaded)
    offset = CONFIG.intensity_offset
    attenuation = 1 - (shaded[..., :3].sum(2) + offset) / (unshaded[..., :3].sum(2) + offset)
    return np.dstack([silhouette / 255, attenuation.clip(-1, 1), is_visible]).astype(np.float32)


def has_consistent_shadow(shadows: np.ndarray) -> bool:
    """Return whether `shadows` (N, H, W, 3), from `measure_shadow`, usually darken the same pixels."""
    is_visible = shadows[..., 2]
    is_dark = (shadows[..., 1] > CONFIG.dark_attenuation) * is_visible
    is_usually_dark = is_dark.sum(0) > CONFIG.min_dark_fraction * is_visible.sum(0)
    is_usually_visible = is_visible.mean(0) > CONFIG.min_visible_fraction
    return bool((is_usually_dark & is_usually_visible).sum() >= CONFIG.min_shadow_area)
