"""Alpha matting: from low-resolution logits to soft alpha and foreground colors at full resolution.

Local foreground and background colors are estimated at the resolution of the logits. Only a narrow band
around the boundary is then processed at full resolution.
"""

from dataclasses import dataclass

import cv2
import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from photograft.arrays import primitive
from photograft.models.tensor_ops import (
    append_alpha,
    blur_planes,
    dilate_tensor,
    extract_integers,
    find_nonzero,
    get_size_tensor,
    get_spatial_size,
    is_known_true,
    resize_nearest,
    resize_tensor,
    split_chunks,
    wrap_array,
)


@dataclass(frozen=True)
class MattingConfig:
    """Lengths are in pixels of the logits, and colors in 8-bit levels."""

    band_radius: int = 2
    """The image may move the boundary this far to either side."""
    color_window: int = 11
    boundary_sample_weight: float = 0.01
    """Boundary pixels may have the other side's color, so they count only where a region has no interior."""
    noise_variance: float = 150.0
    color_variance_weight: float = 10.0
    saturated_logit: float = 4.0
    prior_blur_sigma: float = 0.7
    prior_blur_size: int = 7
    base_gain: float = 1.15
    max_upscale_gain: float = 4.0
    chunk_size: int = 1 << 15


CONFIG = MattingConfig()
_BOX_KERNEL = [1 / CONFIG.color_window] * CONFIG.color_window
_PRIOR_KERNEL = cv2.getGaussianKernel(CONFIG.prior_blur_size, CONFIG.prior_blur_sigma).ravel().tolist()


@primitive
def matte_array(image: np.ndarray, logits: np.ndarray) -> np.ndarray:
    """Apply `matte_image` to NumPy arrays."""
    return matte_image(wrap_array(image), wrap_array(logits)).numpy()


def matte_image(image: Tensor, logits: Tensor, thumbnail: Tensor | None = None) -> Tensor:
    """Estimate alpha and remove the background's color from mixed pixels.

    Args:
        image: uint8 RGB (H, W, 3).
        logits: float32 (h, w) of any size, positive on the foreground.
        thumbnail: `image` resized to `compute_working_size(image, logits)`, if the caller has it.

    Returns:
        uint8 RGBA (H, W, 4) with straight alpha.
    """
    size = get_spatial_size(image)
    logits = resize_tensor(logits, compute_working_size(image, logits))
    foreground = (logits > 0).byte()
    rgba = append_alpha(image, resize_nearest((logits > 0).float().mul(255).byte(), size))
    band = dilate_tensor(foreground, CONFIG.band_radius) != dilate_tensor(foreground, -CONFIG.band_radius)
    if is_known_true(~band.any()):
        return rgba

    if thumbnail is None:
        thumbnail = resize_tensor(image, get_spatial_size(logits))
    colors = thumbnail.permute(2, 0, 1).contiguous().float()
    moments = torch.cat([colors, (colors * colors).sum(0, keepdim=True), torch.ones_like(colors[:1])])
    statistics = [_estimate_local_colors(moments, region.float()) for region in (logits > 0, logits <= 0)]
    maps = torch.cat([*statistics, _compute_prior(logits)])[None]
    image_size = get_size_tensor(image).float()
    upscale = image_size[0] / get_size_tensor(logits).float()[0]
    pixels = rgba.flatten(0, 1)
    for coordinates in split_chunks(find_nonzero(resize_nearest(band.byte(), size)), CONFIG.chunk_size):
        grid = (2 * coordinates.flip(1) + 1) / image_size - 1
        samples = functional.grid_sample(maps, grid[None, None], padding_mode="border", align_corners=False)
        samples = samples[0, :, 0]
        indices = coordinates[:, 0] * size[0] + coordinates[:, 1]
        observed = pixels.index_select(0, indices).T[:3].contiguous().float()
        pixels[indices] = _unmix_colors(observed, samples[:4], samples[4:8], samples[8], upscale).T
    return pixels.view(rgba.shape)


def compute_working_size(image: Tensor, logits: Tensor) -> list[int]:
    """Return the width and height of whichever of `image` and `logits` has fewer pixels."""
    image_size, logits_size = get_size_tensor(image), get_size_tensor(logits)
    is_finer = logits_size[0] * logits_size[1] > image_size[0] * image_size[1]
    return extract_integers(torch.where(is_finer, image_size, logits_size))


def _estimate_local_colors(moments: Tensor, region: Tensor) -> Tensor:
    """Return the local mean color and variance (4, h, w) of `region`. `moments` is R, G, B, |RGB|², 1."""
    weights = dilate_tensor(region, -CONFIG.band_radius) + region * CONFIG.boundary_sample_weight
    sums = blur_planes(moments * weights, _BOX_KERNEL)
    means = sums[:4] / (sums[4] + 1e-7)
    return torch.cat([means[:3], (means[3:] - (means[:3] * means[:3]).sum(0)).clamp(min=0)])


def _compute_prior(logits: Tensor) -> Tensor:
    """Return (1, h, w) in [-1, 1]. Weak logits are rescaled, or uncertainty would become transparency."""
    temperature = dilate_tensor(logits.abs(), 1).clamp(1e-3, CONFIG.saturated_logit) / 2
    return blur_planes(torch.tanh(logits / temperature)[None], _PRIOR_KERNEL)


def _unmix_colors(
    colors: Tensor, foreground: Tensor, background: Tensor, prior: Tensor, upscale: Tensor
) -> Tensor:
    """Return uint8 RGBA (4, N). Color decides alpha as far as the two sides differ, and `prior` the rest."""
    contrast = foreground[:3] - background[:3]
    separation = (contrast * contrast).sum(0)
    color_alpha = ((colors - background[:3]) * contrast).sum(0) / (separation + 1)
    variance = CONFIG.color_variance_weight * (foreground[3] + background[3])
    color_weight = separation / (separation + variance + CONFIG.noise_variance)
    # Only unambiguous color may override a confident prior.
    color_weight = color_weight * (1 - prior * prior * (1 - color_weight))
    evidence = color_weight * (color_alpha.clamp(0, 1) - 0.5) + (1 - color_weight) * prior / 2
    gain = CONFIG.base_gain + (1 - color_weight) * upscale.clamp(max=CONFIG.max_upscale_gain)
    alpha = (0.5 + gain * evidence).clamp(0, 1)
    # Without the background's contribution, which would show as a fringe. At alpha 1 this equals `colors`.
    unmixed = foreground[:3] + alpha * (colors - background[:3] - alpha * contrast)
    return torch.cat([unmixed, alpha[None] * 255]).clamp(0, 255).round().byte()
