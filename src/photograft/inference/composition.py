"""The low-resolution visibility map: logits that the item is in front of the base."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from photograft.arrays import xp
from photograft.image.compositing import VisibilityMap
from photograft.image.geometry import invert_transform
from photograft.image.masks import inpaint_push_pull
from photograft.inference.matting import matte_array
from photograft.models.composition import IN_FRONT_LOGIT
from photograft.models.tensor_ops import to_array


@dataclass(frozen=True)
class VisibilityConfig:
    overlap_gain: float = 1.5
    """A logit is fully trusted where the layers' overlap, times this, reaches its maximum."""
    min_occluder_alpha: int = 64
    """A base that was cut from an image hides nothing where its alpha is lower."""


CONFIG = VisibilityConfig()
_MIN_OVERLAP = 1e-9


def compute_visibility(
    order: Tensor, layers: Sequence[np.ndarray], matrix: np.ndarray, has_background: bool = False
) -> VisibilityMap:
    """Extrapolate depth-order logits beyond the layers' overlap, so that the composite has no fringe.

    Args:
        order: (1, 1, H, W) logits that the item is in front.
        layers: Base and item in the same window, each (H, W, 4) uint8.
        matrix: (2, 3), from the base's pixels to the window's.
        has_background: Whether the base was cut from an image whose background stays behind the item.
    """
    base_alpha, item_alpha = (xp.astype(layer[..., 3], xp.float32) for layer in layers)
    overlap = base_alpha / 255 * item_alpha / 255
    weights = xp.minimum(CONFIG.overlap_gain * overlap / xp.maximum(overlap.max(), _MIN_OVERLAP), 1) ** 2
    clamped_logits = to_array(order[0, 0], np.float32).clip(-IN_FRONT_LOGIT, IN_FRONT_LOGIT)
    logits = inpaint_push_pull(clamped_logits, weights)
    logits = xp.where(overlap.max() > 0, logits, IN_FRONT_LOGIT)
    if has_background:
        logits = xp.where(base_alpha < CONFIG.min_occluder_alpha, IN_FRONT_LOGIT, logits)
    return VisibilityMap(logits, invert_transform(matrix), matte_array)
