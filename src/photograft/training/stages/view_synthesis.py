"""The default preset's stage for view synthesis: azimuth classifiers, depth and flow, trained jointly."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from photograft.config import ComposerSettings
from photograft.data.transforms import apply_color_jitter
from photograft.data.views import ViewPair, ViewSet, sample_base_mask, sample_view_pair
from photograft.inference.view_synthesis import encode_azimuths, extend_colors, make_view_change
from photograft.losses.view_synthesis import compute_azimuth_loss, compute_depth_losses, compute_flow_losses
from photograft.models.tensor_ops import to_batch
from photograft.models.view_synthesis import FlowOutput, ViewSynthesisNetwork, center_depth, sample_grid
from photograft.training.loop import LossUpdates
from photograft.training.optimization import TrainState
from photograft.training.stages.composition import PREVIEW_COUNT, make_preview_rows


@dataclass(frozen=True)
class ViewTrainingConfig:
    max_depth_correction: float = 0.7
    """The flow trains on depth with a random fraction, up to this, of its error removed. With the full
    error it would learn to blur thin parts away."""
    min_flow_batch_size: int = 2
    """The flow trains on half of the batch, but on at least this many pairs."""


CONFIG = ViewTrainingConfig()


class ViewSynthesisStage:
    name = "viewpoint"

    def __init__(
        self,
        train_state: TrainState[ViewSynthesisNetwork],
        views: ViewSet,
        settings: ComposerSettings,
        budget_weight: float,
    ) -> None:
        self.train_state, self.views = train_state, views
        self.settings, self.budget_weight = settings, budget_weight
        self.train_states = {"viewpoint": train_state}
        self._device = train_state.network.azimuth_embedding.weight.device

    def step(self, rng: np.random.Generator) -> LossUpdates:
        network, settings, device = self.train_state.network, self.settings, self._device
        base_samples = [sample_base_mask(rng, self.views, settings.layer_size) for _ in range(settings.batch)]
        base_masks, base_azimuths = zip(*base_samples, strict=True)
        pairs = self._sample_pairs(rng, settings.batch)
        items, azimuths = to_batch([pair.source for pair in pairs], device), [pair.azimuth for pair in pairs]
        colors = apply_color_jitter(items[:, rng.permutation(3).tolist()]) * items[:, 3:]
        item_logits, features = network.item_classifier(torch.cat([colors, items[:, 3:]], 1))
        target_depth = torch.from_numpy(np.stack([pair.depth for pair in pairs]))[:, None].to(device)
        is_known = ~target_depth.isnan()
        depth = center_depth(network.predict_depth(features, encode_azimuths(azimuths, device)), is_known)
        errors = (depth - target_depth.nan_to_num()) * is_known

        count = max(CONFIG.min_flow_batch_size, len(pairs) // 2)
        correction = CONFIG.max_depth_correction * torch.rand(count, 1, 1, 1).to(device) * errors[:count]
        flow, warped_rgb = self._warp_sources(network, pairs[:count], (depth[:count] - correction).detach())
        targets = to_batch([pair.target for pair in pairs[:count]], device)
        base_logits, _ = network.base_classifier(to_batch(base_masks, device))
        losses = {
            "base azimuth": compute_azimuth_loss(base_logits, base_azimuths),
            "item azimuth": compute_azimuth_loss(item_logits, azimuths),
            **compute_depth_losses(errors, is_known),
            **compute_flow_losses(flow, warped_rgb, targets),
        }
        yield self.train_state, losses

    def render_previews(self) -> list[np.ndarray]:
        """Each row shows the source view, the synthesized view and the target view."""
        network, device = self.train_state.ema_model, self._device
        pairs = self._sample_pairs(np.random.default_rng(0), PREVIEW_COUNT)
        items = to_batch([pair.source for pair in pairs], device)
        targets = to_batch([pair.target for pair in pairs], device)
        _, features = network.item_classifier(items)
        depth = network.predict_depth(features, encode_azimuths([pair.azimuth for pair in pairs], device))
        flow, warped_rgb = self._warp_sources(network, pairs, center_depth(depth, items[:, 3:]))
        mask = flow.mask_logits.sigmoid()
        return make_preview_rows(items, torch.cat([warped_rgb * mask, mask], 1), targets)

    def _sample_pairs(self, rng: np.random.Generator, count: int) -> list[ViewPair]:
        resolution, max_delta = self.settings.layer_size, self.settings.most_turn
        return [sample_view_pair(rng, self.views, resolution, max_delta) for _ in range(count)]

    def _warp_sources(
        self, network: ViewSynthesisNetwork, pairs: Sequence[ViewPair], depth: Tensor
    ) -> tuple[FlowOutput, Tensor]:
        """Return the flow to each pair's target view, and the source's RGB (N, 3, H, W) warped by it."""
        deltas, is_mirrored = [pair.azimuth_delta for pair in pairs], [pair.is_mirrored for pair in pairs]
        view_change = make_view_change(deltas, is_mirrored, self.views.turntable.elevation, self._device)
        items = to_batch([pair.source for pair in pairs], self._device)
        flow = network.predict_flow(items, depth, view_change)
        colors = to_batch([extend_colors(pair.source) for pair in pairs], self._device)
        return flow, sample_grid(colors, flow.grid) * flow.gain
