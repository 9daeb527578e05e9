"""Each Compositional GAN loss against a manually computed value, on one-pixel images."""

from math import log
from types import SimpleNamespace

import pytest
import torch

from photograft.config import PaperComposerSettings
from photograft.losses.compositional_gan import (
    build_adversarial_batches,
    compute_paper_esmr_losses,
    compute_rafn_losses,
    compute_supervised_losses,
)
from photograft.models.compositional_gan import LayerTriplet, PaperDecompositionOutput

SETTINGS = PaperComposerSettings()


def make_pixel(*values):
    return torch.tensor(values, dtype=torch.float32).view(1, -1, 1, 1)


def make_gray_pixel(value):
    return make_pixel(*[value] * 4)


REAL, FAKE = (
    LayerTriplet(make_gray_pixel(0.9), make_gray_pixel(0.1), make_gray_pixel(1)),
    LayerTriplet(make_gray_pixel(0.5), make_gray_pixel(0.3), make_gray_pixel(0.75)),
)
# Label probabilities are 1/6, 2/6 and 3/6. The decomposed base is all ones, and the item all zeros.
OUTPUT = PaperDecompositionOutput(make_pixel(log(1), log(2), log(3)), make_pixel(*[99] * 4, *[-99] * 4))


def to_floats(losses):
    return {name: loss.item() for name, loss in losses.items()}


def test_supervised_losses_match_manual_computation():
    assert to_floats(
        compute_supervised_losses(REAL, FAKE, OUTPUT, make_pixel(0, 1, 0), SETTINGS)
    ) == pytest.approx(
        {
            "composite": 100 * 0.25,
            "decomposition": 100 * (0.5 + 0.3) / 2,
            "transformer": 100 * (0.4 + 0.2) / 2,
            "labels": 50 * log(3),
        }
    )


def test_esmr_losses_match_manual_computation():
    # The most probable label is the item, so only the item's masked term is nonzero.
    assert to_floats(compute_paper_esmr_losses(FAKE, OUTPUT, SETTINGS)) == pytest.approx(
        {"reconstruction": 100 * (0.5 + 0.3), "masked": 100 * (0.75 - 0.3)}
    )


@pytest.mark.parametrize(
    ("weight", "term"), [("decomposition_weight", "reconstruction"), ("mask_weight", "masked")]
)
def test_esmr_omits_term_of_untrained_network(weight, term):
    losses = to_floats(compute_paper_esmr_losses(FAKE, OUTPUT, SETTINGS.apply_overrides({weight: 0})))
    assert [name for name, loss in losses.items() if loss == 0] == [term]


def test_rafn_losses_match_manual_computation():
    losses = compute_rafn_losses(
        make_gray_pixel(0.25), make_pixel(log(3)), make_gray_pixel(1), SETTINGS.flow_mask_weight
    )
    assert to_floats(losses) == pytest.approx({"flow": 0.75, "mask": 0.5 * -log(0.75)})


def test_adversarial_batches_hold_condition_and_sample():
    discriminators = SimpleNamespace(composite="c", base="x", item="y")

    def summarize_batches(settings):
        return {
            discriminator: [[round(value, 2) for value in inputs.flatten()[::4].tolist()] for inputs in pair]
            for discriminator, *pair in build_adversarial_batches(
                discriminators, REAL, FAKE, OUTPUT, settings
            )
        }

    assert summarize_batches(SETTINGS) == {
        "c": [[0.9, 0.1, 1], [0.5, 0.3, 0.75]],
        "x": [[1, 0.9], [0.75, 1]],
        "y": [[1, 0.1], [0.75, 0]],
    }
    assert [*summarize_batches(SETTINGS.apply_overrides({"decomposition_weight": 0}))] == ["c"]
    assert summarize_batches(SETTINGS.apply_overrides({"adversarial_weight": 0})) == {}


def test_lazy_gradient_penalty_preserves_mean_weight():
    assert [SETTINGS.get_penalty_weight(step) for step in range(5)] == [40, 0, 0, 0, 40]
