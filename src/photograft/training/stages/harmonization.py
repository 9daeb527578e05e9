"""The training stage of the harmonization and contact-shadow networks."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from photograft.inference.harmonization import RelightingStatistics
from photograft.losses.common import compute_weighted_mean
from photograft.models.harmonization import (
    TONE_AUGMENTATION_STD,
    AppearanceNetworks,
    ColorSamples,
    apply_tone_curve,
)
from photograft.models.tensor_ops import to_images
from photograft.training.loop import LossUpdates
from photograft.training.optimization import TrainState


@dataclass(frozen=True)
class HarmonizationTrainingConfig:
    color_batch_size: int = 96
    shadow_batch_size: int = 12
    perturbation_probability: float = 0.4
    """Below 0.5, so that the L1 loss, which regresses the median, leaves an ambiguous item unchanged."""
    paired_perturbation_probability: float = 0.25
    """Lower, because paired data contains the real distribution of input colors."""
    exposure_strength: float = 0.5
    """Of the tone augmentation that item and base share, relative to the item's perturbation."""
    level_offset: float = 0.1
    """Added to the target's mean level, by which the color error is normalized."""
    shadow_huber_beta: float = 0.1


CONFIG = HarmonizationTrainingConfig()
_MAX_PREVIEW_COUNT = 6


class HarmonizationStage:
    """Perturbs the items' colors and regresses those of the real composite; also regresses the shadows."""

    name = "appearance"

    def __init__(
        self,
        train_state: TrainState[AppearanceNetworks],
        colors: Sequence[Tensor],
        is_paired: bool,
        shadows: np.ndarray | None,
        budget_weight: float,
    ) -> None:
        self.train_state, self.budget_weight = train_state, budget_weight
        self.train_states = {"appearance": train_state}
        device = train_state.network.shading.decoder.head.weight.device
        self._colors = torch.stack([*colors]).to(device)
        self._shadows = None if shadows is None else torch.from_numpy(shadows).permute(0, 3, 1, 2).to(device)
        self._perturbation_probability = (
            CONFIG.paired_perturbation_probability if is_paired else CONFIG.perturbation_probability
        )

    def step(self, rng: np.random.Generator) -> LossUpdates:
        with torch.autocast(self._colors.device.type, enabled=False):
            losses = {"colour": self._compute_color_loss(rng)}
        if self._shadows is not None:
            batch = self._shadows[rng.integers(len(self._shadows), size=CONFIG.shadow_batch_size)]
            silhouette, attenuation, validity = batch.split(1, 1)
            prediction = self.train_state.network.shading(silhouette)
            errors = functional.smooth_l1_loss(
                prediction, attenuation, reduction="none", beta=CONFIG.shadow_huber_beta
            )
            losses["shadow"] = compute_weighted_mean(errors, validity)
        yield self.train_state, losses

    def render_previews(self) -> list[np.ndarray]:
        """Return silhouettes in blue with their predicted shadows."""
        if self._shadows is None:
            return []
        silhouettes = self._shadows[:_MAX_PREVIEW_COUNT, :1]
        base = (1 - self.train_state.ema_model.shading(silhouettes)) * (1 - silhouettes)
        return to_images(torch.cat([base, base, base + silhouettes], 1))

    @torch.no_grad()
    def calibrate_dead_zone(self, statistics: RelightingStatistics) -> RelightingStatistics:
        """Return `statistics` with the dead zone of the current EMA network on the unperturbed items."""
        colors = ColorSamples(*self._colors[:, :3].unbind(1))
        return statistics.calibrate_dead_zone(self.train_state.ema_model.lighting(colors), colors.item)

    def _compute_color_loss(self, rng: np.random.Generator) -> Tensor:
        def sample_tones(strength: np.ndarray | float) -> Tensor:
            parameters = rng.normal(0, TONE_AUGMENTATION_STD, (CONFIG.color_batch_size, 6)) * strength
            return torch.from_numpy(parameters).float().to(self._colors.device)

        batch = self._colors[rng.integers(len(self._colors), size=CONFIG.color_batch_size)]
        # One tone curve augments the entire example; a second perturbs only the item.
        exposure = sample_tones(CONFIG.exposure_strength)
        augmented = apply_tone_curve(batch.flatten(1, 2), exposure).clamp(max=1).view_as(batch)
        item, nearby, scene, source, target = augmented.unbind(1)
        perturbation = sample_tones(rng.random((CONFIG.color_batch_size, 1)) < self._perturbation_probability)
        item, source = (apply_tone_curve(rgb, perturbation).clamp(max=1) for rgb in (item, source))
        corrected = apply_tone_curve(
            source, self.train_state.network.lighting(ColorSamples(item, nearby, scene))
        )
        return ((corrected - target).abs().mean((1, 2)) / (target.mean((1, 2)) + CONFIG.level_offset)).mean()
