"""Prediction of the contact shadow from the item's silhouette."""

from dataclasses import dataclass

import cv2
import numpy as np
import torch

from photograft.image.compositing import AffineMap
from photograft.image.geometry import invert_transform
from photograft.image.masks import inpaint_push_pull
from photograft.inference.windows import compute_layer_window, warp_to_window
from photograft.models.harmonization import ShadowNetwork
from photograft.models.tensor_ops import to_batch
from photograft.structures import Layer

SHADOW_WINDOW_SIDE = 48
SHADOW_WINDOW_SCALE = 2.0  # relative to the item's box


@dataclass(frozen=True)
class ShadowConfig:
    alpha_threshold: int = 128
    border_fade_gain: float = 4
    """The shadow is multiplied by a Hann window with this gain, clamped to 1."""
    blur_sigma: float = 0.7
    min_attenuation: float = 0.04
    """Subtracted everywhere, so that faint predictions leave the base unchanged."""


CONFIG = ShadowConfig()


def render_silhouette(item: Layer) -> tuple[np.ndarray, np.ndarray]:
    """Return the uint8 alpha of `item` in the shadow window, and the matrix (2, 3) into that window."""
    matrix = compute_layer_window(item, SHADOW_WINDOW_SCALE, SHADOW_WINDOW_SIDE)
    return warp_to_window(item, matrix, SHADOW_WINDOW_SIDE)[..., 3], matrix


@torch.no_grad()
def predict_shadow(network: ShadowNetwork, item: Layer) -> AffineMap:
    """Return the attenuation of the base around the placed `item`, from 0 to 1."""
    silhouette, matrix = render_silhouette(item)
    attenuation = network(to_batch([silhouette], network.decoder.head.weight.device))[0, 0].cpu().numpy()
    # Pixels under the item are unsupervised, so the surrounding shadow is extrapolated there.
    attenuation = inpaint_push_pull(attenuation, (silhouette < CONFIG.alpha_threshold).astype(np.float32))
    fade = np.minimum(np.hanning(SHADOW_WINDOW_SIDE) * CONFIG.border_fade_gain, 1).astype(np.float32)
    attenuation = cv2.GaussianBlur(attenuation, (0, 0), CONFIG.blur_sigma) * fade * fade[:, None]
    return AffineMap(np.maximum(attenuation - CONFIG.min_attenuation, 0), invert_transform(matrix))
