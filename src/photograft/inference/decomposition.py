"""Decomposition of a composite into amodal layers at full resolution.

Visible pixels are copied from the composite; only occluded ones come from the network.
"""

from dataclasses import dataclass

import cv2
import numpy as np
import torch
from torch import nn

from photograft.config import DatasetStatistics
from photograft.image.compositing import VisibilityMap, blend_pixels, upsample_visibility
from photograft.image.geometry import (
    Size,
    compute_mask_box,
    compute_transform_scale,
    get_image_size,
    invert_transform,
    transform_box,
)
from photograft.image.masks import (
    BASE_LABEL,
    ITEM_LABEL,
    dilate_mask,
    find_nonzero_pixels,
    inpaint_push_pull,
    remove_small_regions,
)
from photograft.image.resample import warp_image
from photograft.inference.matting import matte_array
from photograft.inference.windows import fit_square_window, warp_to_window
from photograft.models.composition import IN_FRONT_LOGIT, DecompositionNetwork
from photograft.models.tensor_ops import average_flipped, to_batch
from photograft.structures import Decomposed, Layer


@dataclass(frozen=True)
class DecompositionConfig:
    detection_scale: int = 2
    """Factor on the resolution of the pass that finds the items in a scene."""
    min_region_fraction: float = 0.1
    """A detected region is dropped if it is smaller than this fraction of the largest."""
    hidden_blur_fraction: float = 1 / 8
    """Sigma of the blur of an object's occluded colors, as a fraction of the window's height."""
    opaque_alpha: int = 250
    """Only pixels with higher alpha serve as the color reference at the seam."""
    alpha_gain: int = 1024
    """8-bit levels per unit of predicted alpha around 0.5, which sharpens an occluded part's edge."""


CONFIG = DecompositionConfig()
_COLOR_CHANNELS, _BASE_ALPHA_CHANNEL, _ITEM_ALPHA_CHANNEL = [0, 1, 2, 4, 5, 6], 3, 7


@torch.no_grad()
def decompose_composite(
    network: DecompositionNetwork, statistics: DatasetStatistics, resolution: int, composite: np.ndarray
) -> Decomposed:
    """Select a square window on `composite`, uint8 RGBA (H, W, 4), and decompose it there."""
    kind, layer = statistics.base_kind, Layer(composite)
    window_size = resolution * CONFIG.detection_scale if kind.localizes_items else resolution
    matrix = fit_square_window(layer.box, kind.base_margin, window_size)
    if kind.localizes_items:
        order, _ = _predict_window(network, warp_to_window(layer, matrix, window_size))
        item_mask = remove_small_regions(order > 0, CONFIG.min_region_fraction)
        if box := compute_mask_box(item_mask.view(np.uint8), threshold=0):
            item_box = transform_box(invert_transform(matrix), box)
            item_matrix = fit_square_window(item_box, kind.window_margin, resolution)
            # Zoom in only if the window around the items covers less of the image.
            if (
                compute_transform_scale(item_matrix)
                > compute_transform_scale(matrix) / CONFIG.detection_scale
            ):
                matrix, window_size = item_matrix, resolution
    return decompose_in_window(network, statistics, matrix, (window_size, window_size), composite)


@torch.no_grad()
def decompose_in_window(
    network: nn.Module, statistics: DatasetStatistics, matrix: np.ndarray, size: Size, composite: np.ndarray
) -> Decomposed:
    """Decompose `composite` by the `DecompositionOutput` of `network` in the window `matrix` of `size`."""
    kind, window = statistics.base_kind, warp_to_window(Layer(composite), matrix, size)
    order, hidden = _predict_window(network, window)
    if kind.localizes_items:  # upsampling replicates the border, and the scene outside the window is base
        order = np.pad(order[1:-1, 1:-1], 1, constant_values=-IN_FRONT_LOGIT)
    to_composite, alpha = invert_transform(matrix), cv2.extractChannel(composite, 3)
    item_mask = upsample_visibility(composite, VisibilityMap(order, to_composite, matte_array))
    labels = (BASE_LABEL + (item_mask > 127) * np.uint8(ITEM_LABEL - BASE_LABEL)) * (alpha > 127)

    base_occlusion = item_mask
    if kind.is_cutout:
        # Keep only low-frequency shading, since the predicted detail leaks from the occluder.
        sigma = size[1] * CONFIG.hidden_blur_fraction
        hidden[..., _COLOR_CHANNELS] = cv2.GaussianBlur(hidden[..., _COLOR_CHANNELS], (0, 0), sigma)
    else:
        hidden[..., _BASE_ALPHA_CHANNEL] = 1
        # Dilate, or the item's soft edge would remain in the scene as a halo.
        base_occlusion = dilate_mask(item_mask, 1 + round(compute_transform_scale(to_composite)))
    if not statistics.has_occlusion:
        hidden[..., _ITEM_ALPHA_CHANNEL] = 0

    def merge_layer(prediction: np.ndarray, is_visible: np.ndarray, occlusion: np.ndarray) -> np.ndarray:
        matched = _match_visible_colors(prediction, window, is_visible)
        upsampled = warp_image(matched, to_composite, get_image_size(composite), cv2.BORDER_REPLICATE)
        return _fill_occlusion(composite, upsampled, occlusion)

    base = merge_layer(hidden[..., :4], order <= 0, base_occlusion)
    item = merge_layer(hidden[..., 4:], order > 0, ~item_mask)
    return Decomposed(base, item, labels)


def _predict_window(network: nn.Module, window: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return flip-averaged order logits (H, W), and the occluded parts' RGBA (H, W, 8) in [0, 1]."""
    output = network(to_batch([window, window[:, ::-1]], next(network.parameters()).device))
    logits = average_flipped(torch.cat([output.compute_order_logits(), output.hidden_logits], 1))
    logits = logits[0].permute(1, 2, 0).cpu()
    order = logits[..., 0].numpy().clip(-IN_FRONT_LOGIT, IN_FRONT_LOGIT)
    # The blur removes the decoder's checkerboard artifacts.
    hidden = cv2.GaussianBlur(logits[..., 1:].sigmoid().numpy().copy(), (3, 3), 0)
    return inpaint_push_pull(order, window[..., 3] / np.float32(255)), hidden


def _match_visible_colors(prediction: np.ndarray, window: np.ndarray, is_visible: np.ndarray) -> np.ndarray:
    """Return `prediction` (H, W, 4) as uint8 RGBA, offset smoothly to equal `window` where `is_visible`."""
    weights = dilate_mask(is_visible.view(np.uint8), -1) * (window[..., 3] > CONFIG.opaque_alpha)
    colors = prediction[..., :3] * 255
    colors += inpaint_push_pull(window[..., :3] - colors, weights.astype(np.float32))
    alpha = (prediction[..., 3] - 0.5) * CONFIG.alpha_gain + 128
    return np.dstack([colors, alpha]).clip(0, 255).astype(np.uint8)


def _fill_occlusion(composite: np.ndarray, hidden: np.ndarray, occlusion: np.ndarray) -> np.ndarray:
    """Blend `composite` into `hidden`, in place, keeping `hidden` where uint8 `occlusion` (H, W) is 255."""
    alpha = cv2.extractChannel(composite, 3)
    hidden_alpha = cv2.min(cv2.extractChannel(hidden, 3), alpha)
    boundary = find_nonzero_pixels((occlusion > 0) & (occlusion < 255) & (alpha > 0))
    if boundary[0].size:
        fraction = occlusion[boundary] / np.float32(255)
        visible_weight = alpha[boundary] * (1 - fraction) / 255
        hidden_weight = hidden_alpha[boundary] * fraction / 255
        blended = blend_pixels(composite[boundary], hidden[boundary], visible_weight, hidden_weight)
        hidden[boundary], hidden_alpha[boundary] = blended, blended[:, 3]
    cv2.insertChannel(hidden_alpha, hidden, 3)
    return cv2.copyTo(composite, (occlusion == 0).view(np.uint8), hidden)
