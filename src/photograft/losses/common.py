"""Mask losses, non-saturating GAN losses and the gradient penalty. Logits are converted to float32."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

_MIN_TOTAL_WEIGHT = 1e-6


def compute_weighted_mean(values: Tensor, weights: Tensor) -> Tensor:
    """Return the mean of `values` under broadcast `weights`, or 0 if all weights are 0."""
    return (values * weights).sum() / weights.expand_as(values).sum().clamp(min=_MIN_TOTAL_WEIGHT)


def compute_bce_loss(logits: Tensor, target: Tensor, weights: Tensor | None = None) -> Tensor:
    """Return the mean binary cross-entropy of `logits` against `target` in [0, 1]."""
    losses = functional.binary_cross_entropy_with_logits(logits.float(), target, reduction="none")
    return losses.mean() if weights is None else compute_weighted_mean(losses, weights)


def compute_soft_iou(mask: Tensor, target: Tensor) -> Tensor:
    """Return the smoothed IoU (N,) of masks (N, C, H, W) in [0, 1]; 1 if both are empty."""
    intersection = (mask * target).sum((1, 2, 3))
    return (intersection + 1) / (torch.sum(mask + target, (1, 2, 3)) - intersection + 1)


class AdversarialBatch(NamedTuple):
    """A discriminator and its inputs. For a conditional GAN, `real` and `fake` include the condition."""

    discriminator: Callable[[Tensor], Tensor]
    real: Tensor
    fake: Tensor


def compute_discriminator_loss(real: Tensor, fake: Tensor) -> Tensor:
    """-log D(real) - log(1 - D(fake)): SS-CPGAN's Eq. 2, negated so that it is minimized."""
    return functional.softplus(-real.float()).mean() + functional.softplus(fake.float()).mean()


def compute_generator_loss(fake: Tensor) -> Tensor:
    """-log D(fake): SS-CPGAN's Eq. 3."""
    return functional.softplus(-fake.float()).mean()


def sum_discriminator_losses(
    batches: Sequence[AdversarialBatch], penalty_weight: float, rng: np.random.Generator
) -> dict[str, Tensor]:
    """Return the discriminators' summed loss, and the gradient penalty if `penalty_weight` is nonzero."""
    batch_losses = [
        compute_discriminator_loss(discriminator(real.detach()), discriminator(fake.detach()))
        for discriminator, real, fake in batches
    ]
    losses = {"discriminators": torch.stack(batch_losses).sum()}
    if penalty_weight:
        losses["penalty"] = (
            penalty_weight * torch.stack([compute_gradient_penalty(batch, rng) for batch in batches]).sum()
        )
    return losses


def sum_generator_losses(batches: Sequence[AdversarialBatch]) -> Tensor:
    """Return the generators' adversarial loss, summed over `batches`."""
    return torch.stack(
        [compute_generator_loss(discriminator(fake)) for discriminator, _, fake in batches]
    ).sum()


def compute_gradient_penalty(batch: AdversarialBatch, rng: np.random.Generator) -> Tensor:
    """Return the WGAN-GP penalty, mean((|gradient| - 1)^2) at random real-fake interpolates, in float32."""
    discriminator, real, fake = batch
    with torch.autocast(real.device.type, enabled=False):
        weights = torch.from_numpy(rng.random((len(real), 1, 1, 1), np.float32)).to(real.device)
        interpolated = real.detach().float().lerp(fake.detach().float(), weights).requires_grad_()
        (gradient,) = torch.autograd.grad(
            discriminator(interpolated).flatten(1).mean(1).sum(), interpolated, create_graph=True
        )
        return (gradient.flatten(1).norm(dim=1) - 1).square().mean()
