import math

import pytest
import torch

from photograft.losses.segmentation import (
    compute_feedback_loss,
    compute_mask_losses,
    compute_self_supervised_loss,
    compute_self_supervised_weight,
    paste_foreground,
)

LOGIT_OF_THREE_QUARTERS = math.log(3)


def make_row(*values):
    return torch.tensor(values, dtype=torch.float32).view(1, 1, 1, -1)


def test_paste_foreground_blends_by_mask():
    assert paste_foreground(
        make_row(8, 8, 8), make_row(1, 0.25, 0), make_row(4, 4, 4)
    ).flatten().tolist() == [8, 5, 4]


def test_self_supervised_loss_targets_inverse_of_pseudo_mask():
    assert compute_self_supervised_loss(
        make_row(LOGIT_OF_THREE_QUARTERS), make_row(0)
    ).item() == pytest.approx(-math.log(0.75))
    assert compute_self_supervised_loss(
        make_row(LOGIT_OF_THREE_QUARTERS), make_row(1)
    ).item() == pytest.approx(-math.log(0.25))


@pytest.mark.parametrize(
    ("percent", "weight"), [(0, 0.5), (18, 0.5), (22, 0.1), (78, 0.1), (82, 0), (100, 0)]
)
def test_self_supervised_weight_decreases_with_iou(percent, weight):
    background = make_row(*[-5] * percent, *[5] * (200 - percent))
    assert compute_self_supervised_weight(background, make_row(*[1] * 100, *[0] * 100)) == weight


def test_feedback_loss_has_gradient_for_mask_only():
    mask, background = (
        make_row(LOGIT_OF_THREE_QUARTERS).requires_grad_(),
        make_row(LOGIT_OF_THREE_QUARTERS).requires_grad_(),
    )
    loss = compute_feedback_loss(mask, background)
    loss.backward()
    assert loss.item() == pytest.approx(-0.25 * math.log(0.75) - 0.75 * math.log(0.25))
    assert (mask.grad.item(), background.grad) == (pytest.approx(0.75 - 0.25), None)


def test_mask_losses_match_closed_form():
    losses = compute_mask_losses(make_row(LOGIT_OF_THREE_QUARTERS, -LOGIT_OF_THREE_QUARTERS), make_row(1, 0))
    assert losses["mask"].item() == pytest.approx(-math.log(0.75))
    assert losses["overlap"].item() == pytest.approx(1 - (0.75 + 1) / (1.25 + 1))
