"""Harmonization at inference: color sampling, then dead zone, bounds, out-of-distribution fade and hue."""

import math
from dataclasses import dataclass
from typing import Annotated, Self

import cv2
import numpy as np
import torch
from pydantic import Field, NonNegativeFloat, PositiveFloat
from torch import Tensor

from photograft.config import BaseSettings
from photograft.image.masks import dilate_mask
from photograft.inference.windows import compute_layer_window, warp_to_window
from photograft.models.harmonization import (
    COLOR_SAMPLE_COUNT,
    LOG_OFFSET,
    TONE_AUGMENTATION_STD,
    ColorSamples,
    apply_tone_curve,
)
from photograft.structures import Layer

COLOR_WINDOW_SIDE = 48


@dataclass(frozen=True)
class HarmonizationConfig:
    nearby_window_scale: float = 2.5
    """Side of the window from which nearby colors are sampled, relative to the item's box."""
    min_relative_weight: float = 0.9
    """Colors are sampled where the weight reaches this fraction of its maximum."""

    dead_zone_quantile: float = 0.95
    """Albedo and illumination are ambiguous. The dead zone covers this fraction of the training items."""
    min_dead_zone: float = 0.03
    """Relative color change. A lower bound, since a network can overfit a small dataset."""
    default_dead_zone: float = 0.2
    """For uncalibrated networks, which were trained to expect 80% of the items to be lit incorrectly."""
    dead_zone_ramp_width: float = 0.05
    max_log_gain: float = math.log(2.2)
    max_color_parameters: tuple[float, ...] = (0.6, 0.6, 0.6, 0.3, 0.3)
    """Gains of 16% per channel, contrast and saturation."""
    extrapolation_range: tuple[float, float] = (4.5, 6.5)
    """Norm of the z-scores of a tone. 99.7% of the augmented training samples stay below the first value."""

    min_feature_std: tuple[float, ...] = (0.08, 0.08, 0.05) + (0.25, 0.1, 0.05, 0.05, 0.04) * 2
    """Variation that augmentation covers, ordered as `_compute_features`. Keeps small datasets usable."""
    inlier_quantile: float = 0.98
    min_inlier_distance: float = 3.0
    fade_end_ratio: float = 1.5

    mismatch_fraction: float = 0.5
    """Paired data needs relighting if this fraction of its items changes by more than `mismatch_log_gain`."""
    mismatch_log_gain: float = 0.06
    log_gain_margin: float = 1.25

    hue_saturation_range: tuple[float, float] = (0.08, 0.2)
    """HSV saturation over which a pixel goes from neutral to having a hue."""


CONFIG = HarmonizationConfig()
_FEATURE_COUNT = len(CONFIG.min_feature_std)
_MIN_CHROMA = 1e-6


class RelightingStatistics(BaseSettings):
    """The colors that the harmonization network was trained on."""

    feature_mean: Annotated[tuple[float, ...], Field(min_length=_FEATURE_COUNT, max_length=_FEATURE_COUNT)]
    feature_std: Annotated[
        tuple[PositiveFloat, ...], Field(min_length=_FEATURE_COUNT, max_length=_FEATURE_COUNT)
    ]
    inlier_distance: PositiveFloat
    """The standardized Euclidean distance from `feature_mean` at which the correction starts to fade."""
    has_lighting_mismatch: bool
    """Whether most input items differ in color from their composites. If so, there is no dead zone."""
    max_log_gain: PositiveFloat
    dead_zone: NonNegativeFloat = CONFIG.default_dead_zone
    """Predictions up to this relative color change are dropped."""

    @classmethod
    def from_samples(cls, samples: Tensor) -> Self:
        """Summarize `samples` (N, 5, COLOR_SAMPLE_COUNT, 3), the stacked results of `measure_colors`."""
        item, nearby, scene, source, target = samples.unbind(1)
        features = _compute_features(ColorSamples(item, nearby, scene))
        mean = features.mean(0)
        std = features.std(0, correction=0).hypot(torch.tensor(CONFIG.min_feature_std))
        distances = ((features - mean) / std).norm(dim=1)
        log_gains = ((target.mean(1) + LOG_OFFSET) / (source.mean(1) + LOG_OFFSET)).log().abs().amax(1)
        mismatch_fraction = (log_gains > CONFIG.mismatch_log_gain).float().mean()
        inlier_log_gain = float(log_gains.quantile(CONFIG.inlier_quantile))
        inlier_distance = float(distances.quantile(CONFIG.inlier_quantile))
        return cls(
            feature_mean=tuple(mean.tolist()),
            feature_std=tuple(std.tolist()),
            inlier_distance=max(CONFIG.min_inlier_distance, inlier_distance),
            has_lighting_mismatch=bool(mismatch_fraction >= CONFIG.mismatch_fraction),
            max_log_gain=max(CONFIG.max_log_gain, CONFIG.log_gain_margin * inlier_log_gain),
            dead_zone=CONFIG.min_dead_zone,
        )

    def calibrate_dead_zone(self, tone: Tensor, item: Tensor) -> Self:
        """Return a copy whose dead zone covers the `tone` (N, 6) predicted for a correctly lit `item`."""
        changes = _compute_relative_change(item, clamp_tone(tone, self))
        dead_zone = max(CONFIG.min_dead_zone, float(changes.quantile(CONFIG.dead_zone_quantile)))
        return self.apply_overrides({"dead_zone": dead_zone})

    def compute_inlier_weight(self, colors: ColorSamples) -> Tensor:
        """Return (N,) weights: 1 for `colors` like the training data, falling to 0 for outliers."""
        residuals = _compute_features(colors) - torch.tensor(self.feature_mean)
        distances = (residuals / torch.tensor(self.feature_std)).norm(dim=1)
        return 1 - _apply_ramp(distances / self.inlier_distance, 1, CONFIG.fade_end_ratio)


def sample_colors(base: Layer, item: Layer) -> ColorSamples:
    """Sample the placed `item`, the `base` around it, and the entire `base`, excluding occluded pixels."""
    side = COLOR_WINDOW_SIDE

    def sample_base_colors(pixels: np.ndarray, matrix: np.ndarray) -> Tensor:
        item_alpha = warp_to_window(item, matrix, side)[..., 3]
        return sample_weighted_colors(pixels, pixels[..., 3] * (dilate_mask(item_alpha, 1) == 0))

    item_pixels = warp_to_window(item, compute_layer_window(item, 1, side), side)
    to_nearby = compute_layer_window(item, CONFIG.nearby_window_scale, side)
    to_scene = compute_layer_window(base, 1, side)
    scene_pixels = base.get_or_compute("scene_colors", lambda: warp_to_window(base, to_scene, side))
    return ColorSamples(
        sample_weighted_colors(item_pixels, item_pixels[..., 3]),
        sample_base_colors(warp_to_window(base, to_nearby, side), to_nearby),
        sample_base_colors(scene_pixels, to_scene),
    )


def sample_weighted_colors(premultiplied: np.ndarray, weights: np.ndarray) -> Tensor:
    """Return evenly spaced RGB samples (COLOR_SAMPLE_COUNT, 3) from where `weights` are near their peak."""
    is_eligible = weights >= CONFIG.min_relative_weight * weights.max()
    colors = cv2.cvtColor(premultiplied, cv2.COLOR_mRGBA2RGBA)[is_eligible, :3]
    return torch.from_numpy(colors[np.linspace(0, len(colors) - 1, COLOR_SAMPLE_COUNT).astype(int)]) / 255


def shrink_tone(tone: Tensor, colors: ColorSamples, statistics: RelightingStatistics | None) -> Tensor:
    """Bound the predicted `tone` (N, 6), and shrink it to 0 where it is within the noise or extrapolated.

    Without `statistics` (format 1), only an implausible prediction reveals out-of-distribution input.
    """
    if statistics:
        weight = statistics.compute_inlier_weight(colors)
    else:
        z_scores = (tone / torch.tensor(TONE_AUGMENTATION_STD)).norm(dim=1)
        weight = 1 - _apply_ramp(z_scores, *CONFIG.extrapolation_range)
    tone = clamp_tone(tone, statistics)
    if not (statistics and statistics.has_lighting_mismatch):
        dead_zone = statistics.dead_zone if statistics else CONFIG.default_dead_zone
        change = _compute_relative_change(colors.item, tone)
        weight = weight * _apply_ramp(change, dead_zone, dead_zone + CONFIG.dead_zone_ramp_width)
    return tone * weight[:, None]


def limit_refined_tone(
    refined: Tensor, predicted: Tensor, item: Tensor, statistics: RelightingStatistics | None
) -> Tensor:
    """Return the clamped `refined` tone (1, 6), or `predicted` if that changes `item` (1, P, 3) less.

    Test-time optimization has no information on the illumination, so a larger correction is only drift.
    """
    return min(
        (predicted, clamp_tone(refined, statistics)),
        key=lambda tone: float((apply_tone_curve(item, tone).clamp(max=1) - item).abs().mean()),
    )


def clamp_tone(tone: Tensor, statistics: RelightingStatistics | None) -> Tensor:
    """Clamp each parameter of `tone` (N, 6) to the range that a change of light can explain."""
    limits = tone.new_tensor(
        [statistics.max_log_gain if statistics else CONFIG.max_log_gain, *CONFIG.max_color_parameters]
    )
    return tone.clamp(-limits, limits)


def relight_pixels(tone: Tensor, rgb: np.ndarray) -> np.ndarray:
    """Apply `tone` (1, 6) to uint8 `rgb` (H, W, 3). Only near-neutral pixels can change hue."""
    # Planar, because torch is several times as fast along the long axis.
    source = torch.from_numpy(cv2.transpose(rgb.reshape(-1, 3))) / 255
    corrected = apply_tone_curve(source.T[None], tone)[0].T.clamp_(max=1)
    source_min, source_max = source.amin(0), source.amax(0)
    source_chroma = (source_max - source_min).clamp_(min=_MIN_CHROMA)
    # HSV hue depends only on where each channel lies between the pixel's minimum and maximum.
    same_hue = torch.lerp(corrected.amin(0), corrected.amax(0), (source - source_min).div_(source_chroma))
    saturation = source_chroma / source_max.clamp_(min=1 / 255)
    corrected.lerp_(same_hue, _apply_ramp(saturation, *CONFIG.hue_saturation_range))
    return cv2.transpose(cv2.convertScaleAbs(corrected.numpy(), alpha=255)).reshape(rgb.shape)


def _compute_relative_change(item: Tensor, tone: Tensor) -> Tensor:
    """Return (N,): the mean absolute change of `item` (N, P, 3) under `tone`, over the higher level."""
    corrected = apply_tone_curve(item, tone).clamp(max=1)
    level = torch.maximum(item.mean((1, 2)), corrected.mean((1, 2)))
    return (corrected - item).abs().mean((1, 2)) / level


def _compute_features(colors: ColorSamples) -> Tensor:
    """Return (N, _FEATURE_COUNT), without the item's level and contrast, which are being corrected."""
    log_rgb = (torch.stack(colors, 1) + LOG_OFFSET).log()
    level = log_rgb.mean(3)
    red, green, blue = log_rgb.unbind(3)
    tints = (red - green).mean(2), ((red + green) / 2 - blue).mean(2)
    features = torch.stack([level.mean(2), level.std(2), *tints, log_rgb.std(3).mean(2)], 2)
    return features.flatten(1)[:, 2:]


def _apply_ramp(values: Tensor, start: float, end: float) -> Tensor:
    """Return 0 up to `start`, 1 from `end`, and linear in between."""
    return ((values - start) / (end - start)).clamp(0, 1)
