"""Batched color augmentation."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class ColorJitterConfig:
    """Standard deviations of the logarithm of each factor, at `strength` 1."""

    saturation_std: float = 0.25
    contrast_std: float = 0.15
    brightness_std: float = 0.15
    channel_gain_std: float = 0.05


_CONFIG = ColorJitterConfig()


def apply_color_jitter(rgb: Tensor, strength: float = 1.0) -> Tensor:
    """Randomize the saturation, contrast, brightness and cast of each image of `rgb` (N, 3, H, W), 0 to 1."""

    def sample_factors(channel_count: int, std: float) -> Tensor:
        return (torch.randn(len(rgb), channel_count, 1, 1) * std * strength).exp().to(rgb.device)

    saturation = sample_factors(1, _CONFIG.saturation_std)
    contrast = sample_factors(1, _CONFIG.contrast_std)
    gain = sample_factors(1, _CONFIG.brightness_std) * sample_factors(3, _CONFIG.channel_gain_std)
    gray = (rgb[:, :1] + rgb[:, 1:2] + rgb[:, 2:3]) / 3
    scaled = rgb * (saturation * contrast * gain)
    return (
        scaled.addcmul_(gray, (1 - saturation) * contrast * gain).add_((1 - contrast) * gain / 2).clamp_(0, 1)
    )
