"""The default preset's stages for inpainting (Section 5.3), decomposition and composition (Section 5.4)."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from photograft.config import ComposerSettings
from photograft.data.composition import CONFIG as SAMPLING_CONFIG
from photograft.data.composition import LayerSampler, compute_boundary_probabilities
from photograft.data.transforms import apply_color_jitter
from photograft.losses.common import compute_weighted_mean
from photograft.losses.composition import (
    LayerBatch,
    compute_cycle_losses,
    compute_decomposition_losses,
    compute_order_loss,
)
from photograft.models.composition import (
    CompositionNetwork,
    DecompositionNetwork,
    LayerInpainters,
    UNetInpainter,
    composite_layers,
)
from photograft.models.tensor_ops import to_images
from photograft.training.loop import LossUpdates
from photograft.training.optimization import TrainState

PREVIEW_COUNT = 6


@dataclass(frozen=True)
class LayerTrainingConfig:
    cycle_batch_size: int = 1
    """Generated composites that are decomposed per step. Decomposition costs three times as much each."""
    color_jitter_strength: float = 0.5
    mask_shift_divisor: int = 5
    """A synthetic inpainting mask is shifted by up to the resolution divided by this."""


CONFIG = LayerTrainingConfig()


class InpaintingStage:
    """Self-supervised: each inpainter fills the shape of the other object from another example."""

    name = "inpainting"

    def __init__(
        self,
        inpainters: TrainState[LayerInpainters],
        sampler: LayerSampler,
        batch_size: int,
        budget_weight: float,
    ) -> None:
        self.inpainters, self.sampler = inpainters, sampler
        self.batch_size, self.budget_weight = batch_size, budget_weight
        self.train_states = {"inpainters": inpainters}

    def step(self, rng: np.random.Generator) -> LossUpdates:
        batch, networks = self.sampler.sample_batch(rng, self.batch_size), self.inpainters.network
        losses = {"base": _run_inpainting(networks.base, batch.base, batch.base_occlusion, batch.item_mask)}
        if batch.item_occlusion.any():
            losses["item"] = _run_inpainting(networks.item, batch.item, batch.item_occlusion, batch.base_mask)
        yield self.inpainters, losses

    def render_previews(self) -> list[np.ndarray]:
        """Each row shows the composite, and the inpainted base and item."""
        batch = self.sampler.sample_batch(np.random.default_rng(0), PREVIEW_COUNT)
        return make_preview_rows(batch.composite, *inpaint_layers(self.inpainters.ema_model, batch))


class DecompositionStage:
    """Trains decomposition on real composites."""

    name = "decomposition"

    def __init__(
        self,
        decomposition: TrainState[DecompositionNetwork],
        inpainters: LayerInpainters,
        sampler: LayerSampler,
        batch_size: int,
        budget_weight: float,
    ) -> None:
        self.decomposition, self.inpainters, self.sampler = decomposition, inpainters, sampler
        self.batch_size, self.budget_weight = batch_size, budget_weight
        self.train_states = {"decomposition": decomposition}

    def step(self, rng: np.random.Generator) -> LossUpdates:
        batch = self.sampler.sample_batch(rng, self.batch_size, wide=True)
        alpha = batch.composite[:, 3:]
        colors = apply_color_jitter(batch.composite[:, :3], CONFIG.color_jitter_strength)
        output = self.decomposition.network(torch.cat([colors * alpha, alpha], 1))
        amodal_layers = inpaint_layers(self.inpainters, batch)
        yield self.decomposition, compute_decomposition_losses(output, amodal_layers, batch)

    def render_previews(self) -> list[np.ndarray]:
        """Each row shows the composite, and the predicted base and item."""
        composite = self.sampler.sample_batch(np.random.default_rng(0), PREVIEW_COUNT).composite
        layers = self.decomposition.ema_model(composite).compute_layers(composite)
        return make_preview_rows(composite, *layers)


class CompositionStage:
    """Trains the depth order from label maps, and by cycle consistency through the frozen decomposition."""

    name = "composition"

    def __init__(
        self,
        composition: TrainState[CompositionNetwork],
        decomposition: DecompositionNetwork,
        inpainters: LayerInpainters,
        sampler: LayerSampler,
        settings: ComposerSettings,
        budget_weight: float,
    ) -> None:
        self.composition, self.decomposition, self.inpainters = composition, decomposition, inpainters
        self.sampler = replace(sampler, probabilities=compute_boundary_probabilities(sampler.data.examples))
        self.settings, self.budget_weight = settings, budget_weight
        self.train_states = {"composition": composition}

    def step(self, rng: np.random.Generator) -> LossUpdates:
        batch = self.sampler.sample_batch(rng, self.settings.batch)
        base, item = inpaint_layers(self.inpainters, batch, has_distractors=self.settings.decoys > 0)
        logits = self.composition.network(base, item)
        composite = composite_layers(base, item, logits.sigmoid())
        is_paired, subset = batch.is_original.prod(1, keepdim=True), slice(CONFIG.cycle_batch_size)
        output = self.decomposition(composite[subset])
        layer_loss, label_loss = compute_cycle_losses(
            composite[subset],
            output,
            (base[subset], item[subset]),
            batch.compute_labels()[subset],
            is_paired[subset],
        )
        losses = {
            "order": compute_order_loss(logits, base, item, batch),
            "composite": compute_weighted_mean((composite - batch.composite).abs(), is_paired),
            "decomposition": self.settings.decomposition_weight * layer_loss,
            "labels": self.settings.mask_weight * label_loss,
        }
        yield self.composition, losses

    def render_previews(self) -> list[np.ndarray]:
        """Each row shows base, item, the predicted composite and the real composite."""
        batch = self.sampler.sample_batch(np.random.default_rng(0), PREVIEW_COUNT)
        base, item = inpaint_layers(self.inpainters, batch)
        composite = composite_layers(base, item, self.composition.ema_model(base, item).sigmoid())
        return make_preview_rows(base, item, composite, batch.composite)


@torch.no_grad()
def inpaint_layers(
    inpainters: LayerInpainters, batch: LayerBatch, has_distractors: bool = False
) -> tuple[Tensor, Tensor]:
    """Return the amodal base and item.

    With `has_distractors`, visible regions are inpainted too, so that artifacts do not reveal the order.
    """

    def inpaint_layer(inpainter: UNetInpainter, layer: Tensor, occlusion: Tensor) -> Tensor:
        is_incomplete = occlusion.flatten(1).any(1)
        if not is_incomplete.any():
            return layer
        mask = torch.maximum(occlusion, occlusion.roll(1, 0)) if has_distractors else occlusion
        return layer.index_put((is_incomplete,), inpainter(layer[is_incomplete], mask[is_incomplete]))

    base = inpaint_layer(inpainters.base, batch.base, batch.base_occlusion)
    return base, inpaint_layer(inpainters.item, batch.item, batch.item_occlusion)


def _run_inpainting(inpainter: UNetInpainter, layer: Tensor, occlusion: Tensor, occluders: Tensor) -> Tensor:
    """Erase another example's `occluders` from `layer`, inpaint, and return the L1 loss on known pixels."""
    # Without the shift, in windows centered on the item the synthetic mask would lie within `occlusion`.
    max_shift = layer.shape[2] // CONFIG.mask_shift_divisor
    shift_x, shift_y = torch.randint(-max_shift, max_shift + 1, (2,)).tolist()
    mask = (occluders.roll((1, shift_y, shift_x), (0, 2, 3)) > SAMPLING_CONFIG.occluder_threshold).float()
    inpainted = inpainter(layer, torch.maximum(occlusion, mask))
    return compute_weighted_mean((inpainted - layer).abs(), mask * (1 - occlusion))


def make_preview_rows(*layers: Tensor) -> list[np.ndarray]:
    """Concatenate premultiplied `layers` (N, 4, H, W) horizontally over white, as N uint8 RGB images."""
    rows = torch.cat(layers, 3)
    return to_images(rows[:, :3] + 1 - rows[:, 3:])
