"""The default preset's ESMR, and its masked output."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch

from photograft import Composer
from photograft.errors import UsageError
from photograft.image.color import premultiply_alpha
from photograft.inference.composer_model import ComposerModel
from photograft.inference.test_time_optimization import CompositionPipeline, optimize_pipeline
from photograft.losses.composition import compute_esmr_loss
from photograft.models.composition import DecompositionOutput
from photograft.models.tensor_ops import to_batch
from tests.helpers.scenes import (
    RED,
    draw_background,
    draw_block,
    get_basket_dataset,
    get_basket_model,
    get_marker_model,
    load_image,
)


@pytest.fixture
def example(tmp_path_factory):
    return [
        load_image(get_basket_dataset(tmp_path_factory) / "test/layers" / f"00000.{name_prefix}.png")
        for name_prefix in ("base", "item")
    ]


def test_esmr_loss_matches_manual_computation():
    """One pixel, labeled item: a gray composite decomposes into a gray item and a base of alpha 0.5."""
    composite, base, item = torch.tensor([[0.5, 0.5, 0.5, 1], [0, 0, 0, 1], [1, 1, 1, 1]]).view(3, 1, 4, 1, 1)
    output = DecompositionOutput(torch.tensor([0, 0, 40.0]).view(1, 3, 1, 1), torch.zeros(1, 8, 1, 1))
    base_error, item_error, masked_error = (3 * 0.25 + 0.5) / 4, 1.5 / 4, 1.5 / 4
    assert compute_esmr_loss(composite, output, base, item) == pytest.approx(
        base_error + item_error + masked_error
    )


@pytest.mark.slow
def test_optimize_pipeline_tunes_copy_and_freezes_mask_decoder(tmp_path_factory, example):
    networks = Composer.load(get_basket_model(tmp_path_factory), device="cpu")._model.networks
    before = {name: value.clone() for name, value in networks.state_dict().items()}
    base, item = to_batch([premultiply_alpha(layer) for layer in example]).chunk(2)
    pipeline = CompositionPipeline(networks.composition, torch.full((1, 6), 0.3), networks.decomposition)
    tuned = optimize_pipeline(pipeline, base, item, 12, 2e-4)

    def compute_loss(candidate):
        composite = candidate.render_composite(base, item)
        return compute_esmr_loss(composite, candidate.decomposition(composite), base, item).item()

    assert compute_loss(tuned) < 0.9 * compute_loss(pipeline)
    assert all(torch.equal(value, before[name]) for name, value in networks.state_dict().items())
    changed = {
        f"{name_prefix}.{name.split('.')[0]}"
        for name_prefix in ("composition", "decomposition")
        for name, value in getattr(tuned, name_prefix).state_dict().items()
        if not torch.equal(value, before[f"{name_prefix}.{name}"])
    }
    assert {
        "composition.encoder",
        "composition.decoder",
        "decomposition.encoder",
        "decomposition.layer_decoder",
    } <= changed
    assert "decomposition.mask_decoder" not in changed
    assert tuned.tone[0, 0] < 0.2 and pipeline.tone[0, 0] == 0.3


@pytest.mark.slow
def test_esmr_does_not_affect_later_examples(tmp_path_factory, example):
    model = ComposerModel.load(get_basket_model(tmp_path_factory))
    settings = model.config.settings.model_copy(update={"refine_rate": 0.01})
    config = model.config.model_copy(update={"settings": settings})
    # Refinement leaves a correct item's colors alone, and the masked output shows its effect on the labels.
    compose = partial(Composer(replace(model, config=config), device="cpu").compose, output="masked")
    unrefined, first = (compose(*example, refine=refine) for refine in (False, True))
    compose(example[0], draw_block(margin=2), refine=True)
    assert np.array_equal(compose(*example, refine=True).pixels, first.pixels)
    assert np.array_equal(compose(*example).pixels, unrefined.pixels)
    assert not np.array_equal(first.pixels, unrefined.pixels)
    assert np.array_equal(first.placement.item, unrefined.placement.item)


@pytest.mark.slow
@pytest.mark.parametrize("item_in_front", [True, False])
def test_masked_output_follows_mask_decoder_and_preserves_colors(tmp_path_factory, item_in_front):
    model = ComposerModel.load(get_marker_model(tmp_path_factory))
    with torch.no_grad():
        model.networks.decomposition.mask_decoder.head.bias[8:] = 99 if item_in_front else -99
    composer, expected = Composer(model, device="cpu"), draw_background()
    if item_in_front:
        expected[24:40, 36:60] = RED
    masked = composer.compose(draw_background(), draw_block(margin=2), (36, 24, 60, 40), output="masked")
    assert np.array_equal(masked.pixels, expected)
    assert (masked.labels == 2).sum() == 24 * 16 * item_in_front
    assert (
        composer.compose(draw_background(), draw_block(margin=2), (36, 24, 60, 40)).labels == 2
    ).sum() == 24 * 16


@pytest.mark.parametrize("options", [{"refine": True}, {"output": "masked"}, {"output": "nicest"}])
def test_untrained_composer_rejects_options_that_require_model(options):
    with pytest.raises(UsageError, match=r"trained composer|got 'nicest'"):
        Composer().compose(draw_background(), draw_block(margin=2), (0, 0, 9, 9), **options)
    with pytest.raises(UsageError, match="trained composer"):
        Composer().decompose(draw_background())
