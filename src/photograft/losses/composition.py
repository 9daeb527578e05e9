"""Losses of composition, decomposition and ESMR, and the batch that they are computed on."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from photograft.losses.common import compute_bce_loss, compute_soft_iou, compute_weighted_mean
from photograft.models.composition import DecompositionOutput


@dataclass(frozen=True)
class OrderLossConfig:
    """The probability that the real object is present at a pixel of a retrieved layer."""

    radius_divisor: int = 32
    """Alpha is averaged within a radius of the resolution divided by this."""
    min_presence: float = 0.05
    max_presence: float = 0.99


CONFIG = OrderLossConfig()
_MIN_LIKELIHOOD, _MIN_LABEL_WEIGHT = 1e-6, 1e-3


class LayerBatch(NamedTuple):
    """Premultiplied RGBA layers (N, 4, H, W) and masks (N, 1, H, W), in [0, 1]."""

    composite: Tensor
    base: Tensor
    item: Tensor
    base_mask: Tensor
    """Where the composite shows the base; likewise `item_mask` and `all_items_mask`."""
    item_mask: Tensor
    all_items_mask: Tensor
    base_occlusion: Tensor
    """Where the base may continue behind the item; zero for an amodal layer. Likewise `item_occlusion`."""
    item_occlusion: Tensor
    is_original: Tensor
    """(N, 2, 1, 1), for base and item: 1 for the object that the composite shows, 0 for a retrieved one."""

    def compute_labels(self) -> Tensor:
        """Return soft labels (N, 3, H, W): background, base, item. Unlabeled pixels sum to less than 1."""
        return torch.cat([1 - self.composite[:, 3:], self.base_mask, self.all_items_mask], 1)


def compute_order_loss(logits: Tensor, base: Tensor, item: Tensor, batch: LayerBatch) -> Tensor:
    """Return the cross-entropy of order `logits` (N, 1, H, W) on labeled pixels where the layers overlap.

    Near a retrieved layer's edge the real object may be absent, in which case the other object is visible
    whatever the order. The likelihood marginalizes over that.
    """
    alphas = torch.cat([base[:, 3:], item[:, 3:]], 1)
    radius = alphas.shape[2] // CONFIG.radius_divisor
    mean_alphas = functional.avg_pool2d(alphas, 2 * radius + 1, 1, radius)
    presence = (mean_alphas**2).clamp(CONFIG.min_presence, CONFIG.max_presence)
    has_base, has_item = presence.lerp(torch.ones_like(presence), batch.is_original).chunk(2, 1)
    item_likelihood = has_item * (1 - has_base + has_base * logits.sigmoid())
    base_likelihood = has_base * (1 - has_item + has_item * (-logits).sigmoid())
    labeled = batch.base_mask + batch.item_mask
    weights = (alphas.prod(1, keepdim=True) * labeled) ** 2
    log_odds = (item_likelihood + _MIN_LIKELIHOOD).log() - (base_likelihood + _MIN_LIKELIHOOD).log()
    return compute_bce_loss(log_odds, batch.item_mask / labeled.clamp(min=_MIN_LABEL_WEIGHT), weights)


def compute_decomposition_losses(
    output: DecompositionOutput, amodal_layers: tuple[Tensor, Tensor], batch: LayerBatch
) -> dict[str, Tensor]:
    """Return the segmentation losses of `output`, and the loss of its occluded parts."""
    rgb, alpha = batch.composite[:, :3], batch.composite[:, 3:]
    labels, amodal_losses = batch.compute_labels(), []
    for logits, layer, visible, occluded, is_original in zip(
        output.hidden_logits.chunk(2, 1),
        amodal_layers,
        (batch.base_mask, batch.item_mask),
        (batch.item_mask, batch.base_mask),
        batch.is_original.chunk(2, 1),
        strict=True,
    ):
        # Visible color is supervised too, so that inference can match the prediction to it at the seam.
        colors = logits[:, :3].sigmoid()
        visible_error = (colors * alpha - rgb).abs()
        # A retrieved layer has another object's colors, so its target is the mean visible color.
        mean_color = (rgb * visible).sum((2, 3), True) / (visible.sum((2, 3), True) + 1)
        target = (mean_color * layer[:, 3:]).lerp(layer[:, :3], is_original)
        occluded_error = (colors * layer[:, 3:] - target).abs()
        amodal_losses += [
            compute_bce_loss(logits[:, 3:], layer[:, 3:], occluded),
            compute_weighted_mean(visible_error, visible) + compute_weighted_mean(occluded_error, occluded),
        ]
    label_loss = functional.cross_entropy(output.label_logits, labels)
    item_probability = output.compute_order_logits().sigmoid() * labels[:, 1:].sum(1, keepdim=True)
    return {
        "labels": label_loss,
        "overlap": 1 - compute_soft_iou(item_probability, labels[:, 2:]).mean(),
        "hidden parts": torch.stack(amodal_losses).sum() / 2,
    }


def compute_cycle_losses(
    composite: Tensor,
    output: DecompositionOutput,
    inputs: Sequence[Tensor],
    labels: Tensor,
    is_paired: Tensor,
) -> tuple[Tensor, Tensor]:
    """Compare `output`, the decomposition of a generated `composite`, with what that was made from.

    Return the L1 loss against `inputs`, base and item, and the cross-entropy on `labels` where `is_paired`.
    """
    layer_loss = functional.l1_loss(torch.cat(output.compute_layers(composite)), torch.cat([*inputs]))
    label_losses = functional.cross_entropy(output.label_logits, labels, reduction="none")
    return layer_loss, compute_weighted_mean(label_losses[:, None], is_paired)


def compute_esmr_loss(composite: Tensor, output: DecompositionOutput, base: Tensor, item: Tensor) -> Tensor:
    """Return the default preset's ESMR loss, which uses the soft masks of `output`."""
    masks = [(sign * output.compute_order_logits()).sigmoid() * composite[:, 3:] for sign in (-1, 1)]
    return torch.add(*compute_esmr_terms(composite, output, masks, (base, item)))


def compute_esmr_terms(
    composite: Tensor, output: DecompositionOutput, masks: Sequence[Tensor], inputs: Sequence[Tensor]
) -> tuple[Tensor, Tensor]:
    """Return the four L1 terms of Section 4.2 as two sums over base and item.

    The first compares the decomposed layers with `inputs`; the second, `composite` within `masks`.
    """
    reconstruction = [
        functional.l1_loss(*pair) for pair in zip(output.compute_layers(composite), inputs, strict=True)
    ]
    masked = [(mask * (composite - layer)).abs().mean() for mask, layer in zip(masks, inputs, strict=True)]
    return reconstruction[0] + reconstruction[1], masked[0] + masked[1]
