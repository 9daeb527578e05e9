"""The objective of Compositional GAN (Sections 4.2 and 5), and the order of its adversarial updates."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from photograft.config import PaperComposerSettings
from photograft.image.masks import BASE_LABEL, ITEM_LABEL
from photograft.losses.common import (
    AdversarialBatch,
    compute_bce_loss,
    sum_discriminator_losses,
    sum_generator_losses,
)
from photograft.losses.composition import compute_esmr_terms
from photograft.models.composition import DecompositionOutput
from photograft.models.compositional_gan import LayerTriplet, PaperDiscriminators


class PaperBatch(NamedTuple):
    """Premultiplied RGBA layers (N, 4, H, W) and masks (N, 1, H, W), in [0, 1]."""

    composite: Tensor
    """c."""
    labels: Tensor
    """(N, 3, H, W) soft labels: background, base, item."""
    base: Tensor
    """x, centered, and zero within `base_occlusion`."""
    item: Tensor
    """y, centered, and zero within `item_occlusion`."""
    base_occlusion: Tensor
    item_occlusion: Tensor
    affines: Tensor
    """(N, 2, 2, 3) normalized affines that map the centered base and item to x^c and y^c."""


class OptimizerState(Protocol):
    @property
    def update_count(self) -> int: ...


@torch.no_grad()
def inpaint_inputs(inpainters: nn.ModuleDict, batch: PaperBatch) -> tuple[Tensor, Tensor]:
    """Return the centered base and item, each completed by its inpainter if it has one (Section 5.3)."""
    base, item = (
        inpainters[name](layer, occlusion) if name in inpainters and occlusion.any() else layer
        for name, layer, occlusion in (
            ("base", batch.base, batch.base_occlusion),
            ("item", batch.item, batch.item_occlusion),
        )
    )
    return base, item


def compute_pair_l1_loss(predictions: tuple[Tensor, Tensor], targets: tuple[Tensor, Tensor]) -> Tensor:
    """Return the mean L1 loss over base and item, as in L_L1(STN) and L_L1(G_dec)."""
    return (
        functional.l1_loss(predictions[0], targets[0]) + functional.l1_loss(predictions[1], targets[1])
    ) / 2


def compute_supervised_losses(
    real: LayerTriplet,
    fake: LayerTriplet,
    output: DecompositionOutput,
    labels: Tensor,
    settings: PaperComposerSettings,
) -> dict[str, Tensor]:
    """Return the terms of Section 5.4 that lambda_1 and lambda_2 weight."""
    # Detached, or the transformer could minimize the loss by moving the objects out of the frame.
    inputs = fake.base.detach(), fake.item.detach()
    composite_loss = functional.l1_loss(fake.composite, real.composite)
    decomposition_loss = compute_pair_l1_loss(output.compute_layers(fake.composite), inputs)
    return {
        "composite": settings.pixel_weight * composite_loss,
        "decomposition": settings.decomposition_weight * decomposition_loss,
        "transformer": settings.transformer_weight * compute_pair_l1_loss(fake[:2], real[:2]),
        "labels": settings.mask_weight * functional.cross_entropy(output.label_logits, labels),
    }


def compute_paper_esmr_losses(
    fake: LayerTriplet, output: DecompositionOutput, settings: PaperComposerSettings
) -> dict[str, Tensor]:
    """Return the L1 terms of Section 4.2. A term is zero if its network had zero weight in training."""
    labels = output.label_logits.argmax(1, keepdim=True)
    masks = [labels == BASE_LABEL, labels == ITEM_LABEL]
    reconstruction_loss, masked_loss = compute_esmr_terms(fake.composite, output, masks, fake[:2])
    return {
        "reconstruction": settings.refine_weight * bool(settings.decomposition_weight) * reconstruction_loss,
        "masked": settings.refine_weight * bool(settings.mask_weight) * masked_loss,
    }


def compute_rafn_losses(
    warped_item: Tensor, mask_logits: Tensor, target: Tensor, mask_weight: float
) -> dict[str, Tensor]:
    """Return the terms of Eq. 1."""
    return {
        "flow": functional.l1_loss(warped_item, target),
        "mask": mask_weight * compute_bce_loss(mask_logits, target[:, 3:]),
    }


def build_adversarial_batches(
    discriminators: PaperDiscriminators,
    real: LayerTriplet,
    fake: LayerTriplet,
    output: DecompositionOutput,
    settings: PaperComposerSettings,
) -> list[AdversarialBatch]:
    """Return the inputs of L_cGAN(G_c, D_c) and L_cGAN(G_dec, D_dec), with detached conditioning."""
    if not settings.adversarial_weight:
        return []
    fake_input = torch.cat([fake.base.detach(), fake.item.detach(), fake.composite], 1)
    batches = [AdversarialBatch(discriminators.composite, torch.cat([*real], 1), fake_input)]
    if settings.decomposition_weight:
        fake_layers = output.compute_layers(fake.composite)
        for discriminator, real_layer, fake_layer in zip(
            (discriminators.base, discriminators.item), real[:2], fake_layers, strict=True
        ):
            real_input = torch.cat([real.composite, real_layer], 1)
            fake_input = torch.cat([fake.composite.detach(), fake_layer], 1)
            batches.append(AdversarialBatch(discriminator, real_input, fake_input))
    return batches


def iter_adversarial_updates[State: OptimizerState](
    generator: State,
    losses: dict[str, Tensor],
    discriminators: State | None,
    batches: Sequence[AdversarialBatch],
    settings: PaperComposerSettings,
    rng: np.random.Generator,
) -> Iterator[tuple[State, dict[str, Tensor]]]:
    """Yield the discriminators' losses, then the generator's: `losses` and the adversarial loss.

    The caller applies each update before it takes the next, so that the generator's loss sees the updated
    discriminators. If `discriminators` is None they are frozen.
    """
    if batches:
        if discriminators is not None:
            penalty_weight = settings.get_penalty_weight(discriminators.update_count)
            yield discriminators, sum_discriminator_losses(batches, penalty_weight, rng)
        losses = {**losses, "realism": settings.adversarial_weight * sum_generator_losses(batches)}
    yield generator, losses
