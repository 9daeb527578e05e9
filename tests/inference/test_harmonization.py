"""The limits on relighting, with a harmonization network trained on synthetic color samples."""

import json
from dataclasses import replace

import cv2
import numpy as np
import pytest
import torch

from photograft import Composer
from photograft.device import Device
from photograft.inference.composer_model import ComposerModel
from photograft.inference.harmonization import (
    RelightingStatistics,
    limit_refined_tone,
    relight_pixels,
    shrink_tone,
)
from photograft.models.harmonization import (
    AppearanceNetworks,
    ColorSamples,
    HarmonizationNetwork,
    apply_tone_curve,
)
from photograft.models.tensor_ops import seed_rng
from photograft.training.optimization import TrainState
from photograft.training.stages.harmonization import HarmonizationStage
from tests.helpers.scenes import TINY_COMPOSER_CONFIG, draw_background, draw_boot, load_dataset, write_scenes
from tests.helpers.stages import build_stages, run_stage_steps

YELLOW = (240, 200, 30)
PURPLE_TONE = (-0.8, -0.9, -2.1, 0.5, -0.5, -1.5)  # what a model of street scenes predicts for a yellow toy


def draw_samples(seed, count, source_gain=1.0):
    """Gray items whose level follows their scene's, up to a reflectance that no network can observe."""
    rng = np.random.default_rng(seed)
    exposure = rng.uniform(0.2, 0.35, (count, 1, 1, 1))
    colors = exposure * rng.uniform(0.5, 1.4, (count, 3, 256, 1)) * rng.normal(1, 0.03, (count, 3, 256, 3))
    target, nearby, scene = torch.from_numpy(colors).float().unbind(1)
    target = target * torch.from_numpy(rng.lognormal(0, 0.1, (count, 1, 1))).float()
    return torch.stack([target * source_gain, nearby, scene, target * source_gain, target], 1)


def train_harmonization(samples, is_paired):
    with seed_rng(0):
        train_state = TrainState(AppearanceNetworks(), Device(torch.device("cpu"), torch.float32), 3e-3)
    stage = HarmonizationStage(train_state, list(samples), is_paired, None, 1)
    run_stage_steps(stage, range(81))
    statistics = stage.calibrate_dead_zone(RelightingStatistics.from_samples(samples))
    return train_state.ema_model.lighting, statistics


def compute_error(samples, network=None, statistics=None):
    """The mean absolute error in levels of 255; without `network`, that of the uncorrected items."""
    colors, (source, target) = ColorSamples(*samples[:, :3].unbind(1)), samples[:, 3:].unbind(1)
    if network:
        source = apply_tone_curve(source, shrink_tone(network(colors), colors, statistics))
    return 255 * (source - target).abs().mean()


@pytest.fixture(scope="module")
def trained_harmonization():
    return train_harmonization(draw_samples(0, 100), is_paired=False)


@pytest.fixture(scope="module")
def composer_model(tmp_path_factory):
    directory = tmp_path_factory.mktemp("scenes")
    write_scenes(directory, 4, ["masks"])
    return build_stages(load_dataset(directory))[1]


def remove_statistics(model):
    return replace(model, config=model.config.apply_overrides({"relighting": None}))


@pytest.mark.parametrize("has_statistics", [True, False])
@pytest.mark.slow
def test_correct_items_move_at_most_two_levels_and_large_errors_are_halved(
    trained_harmonization, has_statistics
):
    network, statistics = trained_harmonization[0], trained_harmonization[1] if has_statistics else None
    assert compute_error(draw_samples(1, 100), network, statistics) <= 2
    for gain in (0.5, 2):
        samples = draw_samples(1, 100, gain)
        assert compute_error(samples, network, statistics) < compute_error(samples) / 2


@pytest.mark.parametrize("source_gain", [0.85, 0.3])
@pytest.mark.slow
def test_paired_mismatch_inside_the_dead_zone_or_beyond_the_default_bound_is_learned(source_gain):
    network, statistics = train_harmonization(draw_samples(0, 100, source_gain), is_paired=True)
    samples = draw_samples(1, 100, source_gain)
    assert compute_error(samples, network, statistics) < compute_error(samples) / 2


@pytest.mark.parametrize("tinted_indices", [[0], [1, 2]], ids=["item", "base"])
def test_correction_fades_gradually_to_zero_on_out_of_distribution_colors(tinted_indices):
    statistics = RelightingStatistics.from_samples(draw_samples(0, 100))
    colors = draw_samples(1, 1)[:, :3].repeat(40, 1, 1, 1)
    colors[:, tinted_indices, :, 2] *= torch.linspace(1, 0.1, 40)[:, None, None]
    tone = torch.tensor([[-0.6, 0, 0, 0, 0, 0]]).expand(40, 6)
    weights = shrink_tone(tone, ColorSamples(*colors.unbind(1)), statistics)[:, 0] / -0.6
    assert (weights[0], weights[-1]) == (1, 0)
    assert (weights.diff() <= 0).all()
    assert ((weights > 0.2) & (weights < 0.8)).any()


@pytest.mark.parametrize(("max_change", "expected"), [(0, 0.03), (0.1, 0.095), (0.3, 0.285)])
def test_calibrated_dead_zone_covers_95_percent_of_the_predictions(max_change, expected):
    samples = draw_samples(0, 101)
    tone = torch.zeros(101, 6)
    tone[:, 0] = (1 - torch.linspace(0, max_change, 101)).log()
    statistics = RelightingStatistics.from_samples(samples).calibrate_dead_zone(tone, samples[:, 0])
    assert statistics.dead_zone == pytest.approx(expected, abs=1e-4)
    assert not shrink_tone(tone, ColorSamples(*samples[:, :3].unbind(1)), statistics)[:95].any()


def test_small_correction_is_applied_only_outside_the_dead_zone_of_the_model():
    samples = draw_samples(0, 100)
    statistics, colors = RelightingStatistics.from_samples(samples), ColorSamples(*samples[:1, :3].unbind(1))
    tone = torch.tensor([[-0.15, 0, 0, 0, 0, 0]])
    assert torch.equal(shrink_tone(tone, colors, statistics), tone)
    assert not shrink_tone(tone, colors, statistics.apply_overrides({"dead_zone": 0.15})).any()
    assert not shrink_tone(tone, colors, None).any()


def test_without_statistics_gain_is_bounded_and_an_implausible_tone_is_dropped():
    colors = ColorSamples(*draw_samples(0, 2)[:, :3].unbind(1))
    bounded, dropped = shrink_tone(torch.tensor([(-1.5, 0, 0, 0, 0, 0), PURPLE_TONE]), colors, None)
    assert bounded[0].exp() == pytest.approx(1 / 2.2)
    assert not dropped.any()


@pytest.mark.parametrize("tone", [PURPLE_TONE, (0.7, 0, 0, 0, 0, 0), (0, -0.6, 0.6, -0.6, 0.3, 0.3)])
def test_relight_pixels_keeps_hue_under_casts_and_clipping(tone):
    source = np.array([[YELLOW, (230, 120, 20), (40, 90, 200), (180, 130, 100)]], np.uint8)
    result = relight_pixels(torch.tensor([tone]), source)
    source_hue, result_hue = (
        cv2.cvtColor(rgb / np.float32(255), cv2.COLOR_RGB2HSV)[..., 0] for rgb in (source, result)
    )
    assert (result != source).any(2).all()
    assert result_hue == pytest.approx(source_hue, abs=3)


@pytest.mark.parametrize(
    ("refined", "predicted", "expected"), [(0.1, 0, 0), (0.4, 0.3, 0.3), (-0.6, 0.3, 0.3), (0.2, 0.3, 0.2)]
)
def test_refined_tone_changes_the_item_no_more_than_the_predicted_tone(refined, predicted, expected):
    tones = [torch.tensor([[log_gain, 0.0, 0, 0, 0, 0]]) for log_gain in (refined, predicted)]
    assert limit_refined_tone(*tones, draw_samples(0, 1)[:, 0], None)[0, 0] == pytest.approx(expected)


def test_relight_pixels_white_balances_neutral_pixels():
    source = np.array([[(100, 100, 100), (0, 0, 0)]], np.uint8)
    result = relight_pixels(torch.tensor([[0, 0.4, 0, -0.4, 0, 0]]), source)
    assert result.tolist() == [[[111, 100, 90], [0, 0, 0]]]


@pytest.mark.parametrize("has_statistics", [True, False])
@pytest.mark.parametrize("refine", [False, True])
@pytest.mark.slow
def test_compose_leaves_a_yellow_item_unchanged(composer_model, has_statistics, refine):
    model = composer_model if has_statistics else remove_statistics(composer_model)
    model.networks.appearance.lighting.layers[-1].bias.copy_(2 * torch.tensor(PURPLE_TONE))
    item = draw_boot()
    item[..., :3] = YELLOW
    composer = Composer(model, device="cpu")
    relit, plain = (
        composer.compose(draw_background(), item, at=(36, 24, 60, 40), relight=relight, refine=refine)
        for relight in (True, False)
    )
    assert np.array_equal(relit.pixels, plain.pixels)


@pytest.mark.slow
@pytest.mark.parametrize("has_statistics", [True, False])
def test_config_round_trips_as_format_3(composer_model, tmp_path, has_statistics):
    model = composer_model if has_statistics else remove_statistics(composer_model)
    model.save(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    assert (config["format_version"], config["relighting"] is not None) == (3, has_statistics)
    assert ComposerModel.load(tmp_path).config == model.config


@pytest.mark.slow
def test_training_calibrates_the_saved_and_the_returned_model(tmp_path, monkeypatch):
    def predict_constant_tone(self, colors):
        return torch.tensor([[np.log(0.75), 0, 0, 0, 0, 0]]).float() + 0 * original_forward(self, colors)

    original_forward = HarmonizationNetwork.forward
    monkeypatch.setattr(HarmonizationNetwork, "forward", predict_constant_tone)
    write_scenes(tmp_path / "data", 4, ["masks"])
    composer = Composer.train(
        tmp_path / "data", out=tmp_path / "saved", steps=1, config=TINY_COMPOSER_CONFIG, device="cpu"
    )
    composer.save(tmp_path / "returned")
    for name in ("saved", "returned"):
        dead_zone = ComposerModel.load(tmp_path / name).config.relighting.dead_zone
        assert dead_zone == pytest.approx(0.25, abs=1e-3), name
