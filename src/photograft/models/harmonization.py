"""Harmonization and contact-shadow networks. One tone curve applies to the whole item, preserving texture."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn

from photograft.models.blocks import UNetDecoder, UNetEncoder

COLOR_SAMPLE_COUNT = 256
LOG_OFFSET = 0.02  # added to RGB from 0 to 1 before taking its logarithm
TONE_AUGMENTATION_STD = (0.5, 0.35, 0.35, 0.35, 0.2, 0.3)  # of the parameters of `apply_tone_curve`
_RANKS = (3, 13, 38, 77, 128, 179, 218, 243, 252)
_MIN_RGB = 1e-4  # keeps the gradient of the contrast exponent finite


@dataclass(frozen=True)
class AppearanceConfig:
    level_offset: float = 1.5
    """Centers the log levels that are input to the harmonization network."""
    tint_gain: float = 5
    contrast_pivot: float = 0.25
    """The gray level that is invariant under a change of contrast."""
    shadow_logit_offset: float = 2


CONFIG = AppearanceConfig()


class ColorSamples(NamedTuple):
    """RGB samples from 0 to 1, each (..., COLOR_SAMPLE_COUNT, 3)."""

    item: Tensor
    nearby: Tensor
    scene: Tensor


class HarmonizationNetwork(nn.Module):
    """An MLP on color quantiles. Having no spatial input, it cannot memorize individual items."""

    def __init__(self) -> None:
        super().__init__()
        head = nn.Linear(96, 6)
        self.layers = nn.Sequential(
            nn.Linear(3 * 4 * len(_RANKS), 96), nn.GELU(), nn.Linear(96, 96), nn.GELU(), head
        )
        nn.init.zeros_(head.weight)
        nn.init.zeros_(head.bias)

    def forward(self, colors: ColorSamples) -> Tensor:
        """Return parameters (N, 6) for `apply_tone_curve`."""
        log_rgb = (torch.stack(colors, 1) + LOG_OFFSET).log()
        log_level = log_rgb.mean(3, keepdim=True)
        # Sorting by level separates the tints of shadows and highlights, which reveal the illuminant.
        order = log_level.argsort(dim=2, stable=True)
        tints = (log_rgb - log_level).gather(2, order.expand_as(log_rgb))
        bands = torch.stack([band.mean(2) for band in tints.tensor_split(len(_RANKS), 2)], 2)
        levels = log_level.gather(2, order[:, :, _RANKS])
        features = torch.cat([levels + CONFIG.level_offset, CONFIG.tint_gain * bands], 3)
        return self.layers(features.flatten(1)) / 2


class ShadowNetwork(nn.Module):
    """A U-Net on the silhouette alone, so that it learns the common shadow, not background clutter."""

    def __init__(self) -> None:
        super().__init__()
        self.encoder = UNetEncoder(1, (8, 16, 24))
        self.decoder = UNetDecoder((8, 16, 24), (8, 16), out_channels=1)

    def forward(self, silhouette: Tensor) -> Tensor:
        """Map `silhouette` (N, 1, H, W) to the attenuation of the base, from 0 to 1, of the same shape."""
        logits = self.decoder(self.encoder(silhouette.to(self.decoder.head.weight.dtype)))
        return (logits - CONFIG.shadow_logit_offset).sigmoid()


class AppearanceNetworks(nn.Module):
    """The two networks that the harmonization stage trains under one optimizer."""

    def __init__(self) -> None:
        super().__init__()
        self.lighting, self.shading = HarmonizationNetwork(), ShadowNetwork()


def apply_tone_curve(rgb: Tensor, parameters: Tensor) -> Tensor:
    """Adjust `rgb` (N, P, 3) by log `parameters` (N, 6): brightness, RGB cast, contrast, saturation."""
    brightness, cast, contrast, saturation = parameters[:, None].split([1, 3, 1, 1], 2)
    gray = rgb.mean(2, keepdim=True)
    rgb = (gray + (rgb - gray) * (saturation / 2).exp()).clamp(min=_MIN_RGB)
    pivot = CONFIG.contrast_pivot
    return pivot * (brightness + cast / 4).exp() * (rgb / pivot) ** (contrast / 2).exp()
