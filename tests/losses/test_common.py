from math import e, log

import numpy as np
import pytest
import torch
from torch import nn, tensor

from photograft.losses.common import (
    AdversarialBatch,
    compute_bce_loss,
    compute_discriminator_loss,
    compute_generator_loss,
    compute_gradient_penalty,
    compute_soft_iou,
    compute_weighted_mean,
    sum_discriminator_losses,
    sum_generator_losses,
)


def to_logits(*probabilities):
    return tensor(probabilities).logit()


def test_gan_losses_match_closed_form():
    assert compute_discriminator_loss(to_logits(0.8), to_logits(0.3)).item() == pytest.approx(
        -log(0.8) - log(0.7)
    )
    assert compute_generator_loss(to_logits(0.3, 0.6)).item() == pytest.approx(-(log(0.3) + log(0.6)) / 2)


def test_gan_losses_are_finite_for_large_logits():
    large_logit = tensor([512.0], dtype=torch.bfloat16)
    assert (compute_discriminator_loss(-large_logit, large_logit), compute_generator_loss(-large_logit)) == (
        1024,
        512,
    )


def test_bce_loss_with_and_without_weights():
    prediction, target = to_logits(0.8, 0.4), tensor([1.0, 0])
    assert compute_bce_loss(prediction, target).item() == pytest.approx(-(log(0.8) + log(0.6)) / 2)
    weighted = compute_bce_loss(prediction, target, tensor([3.0, 1]))
    assert weighted.item() == pytest.approx(-(3 * log(0.8) + log(0.6)) / 4)
    assert compute_bce_loss(prediction, target, torch.zeros(2)) == 0


def test_weighted_mean_broadcasts_weights():
    assert compute_weighted_mean(tensor([[1.0, 9], [3, 9]]), tensor([1.0, 0])) == 2


def test_soft_iou_is_per_sample_and_1_for_empty_masks():
    masks, targets = torch.zeros(2, 2, 1, 100, 100)
    masks[0, 0, :60], targets[0, 0, 20:80] = 1, 1
    assert compute_soft_iou(masks, targets).tolist() == pytest.approx([0.5, 1], abs=1e-3)


RNG = np.random.default_rng(0)


def make_linear_batch():
    """D(x) = 3 a + 4 b, with gradient norm 5 everywhere. D(real) = 3 and D(fake) = -4."""
    discriminator = nn.Conv2d(2, 1, 1, bias=False)
    discriminator.weight.data = torch.tensor([3.0, 4.0]).view(1, 2, 1, 1)
    real, fake = torch.tensor([[1.0, 0], [0, -1]]).view(2, 1, 2, 1, 1)
    return AdversarialBatch(discriminator, real, fake.requires_grad_())


def test_adversarial_losses_match_closed_form():
    losses = sum_discriminator_losses([make_linear_batch()] * 2, 10, RNG)
    assert losses["discriminators"].item() == pytest.approx(2 * (log(1 + e**-3) + log(1 + e**-4)))
    assert losses["penalty"].item() == pytest.approx(2 * 10 * (5 - 1) ** 2)
    assert sum_generator_losses([make_linear_batch()]).item() == pytest.approx(log(1 + e**4))


def test_gradient_penalty_is_evaluated_at_interpolates():
    batch = AdversarialBatch(lambda x: x**2 / 2, torch.zeros(4000, 1, 1, 1), torch.full((4000, 1, 1, 1), 2.0))
    assert compute_gradient_penalty(batch, RNG).item() == pytest.approx(1 / 3, abs=0.02)  # (x - 1)^2 on 0..2


def test_discriminator_losses_detach_generator():
    batch = make_linear_batch()
    sum(sum_discriminator_losses([batch], 10, RNG).values()).backward()
    assert batch.fake.grad is None
    assert batch.discriminator.weight.grad.abs().sum() > 1
