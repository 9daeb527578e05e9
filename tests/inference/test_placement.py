"""Placement at inference: unusual aspect ratios, mean shift and the search over erased regions."""

import numpy as np
import pytest
import torch

from photograft import Composer
from photograft.config import ComposerSettings
from photograft.inference.composer_model import ComposerConfig, ComposerModel, ComposerNetworks
from photograft.inference.placement import apply_mean_shift
from photograft.models.placement import compute_cell_centers
from photograft.models.tensor_ops import seed_rng
from tests.helpers.random_models import OBJECT_STATISTICS, save_paper_composer
from tests.helpers.scenes import (
    TINY_COMPOSER_CONFIG,
    draw_background,
    draw_boot,
    draw_marker_scene,
    load_dataset,
    save_image,
    write_scenes,
)
from tests.helpers.stages import build_stages

BASE_SIDE = 192


def make_rectangle(width, height):
    return np.pad(np.full((height, width, 4), 255, np.uint8), ((2, 2), (2, 2), (0, 0)))


def make_composer(base_is_object, aspect_size_slope):
    statistics = OBJECT_STATISTICS.model_copy(update={"base_is_object": base_is_object, "typical_size": 0.25})
    with seed_rng(0):
        networks = ComposerNetworks(statistics)
    networks.placement.aspect_size_slope.data.fill_(aspect_size_slope)
    networks.placement.head.bias.data[:] = 0
    networks.placement.head.bias.data[0] = 10
    config = ComposerConfig(
        category=None, settings=ComposerSettings(**TINY_COMPOSER_CONFIG), statistics=statistics
    )
    return Composer(ComposerModel(config, networks), device="cpu")


def place_rectangle(composer, size_wh):
    return composer.pair(make_rectangle(BASE_SIDE, BASE_SIDE), make_rectangle(*size_wh)).placements()[0]


@pytest.mark.parametrize("base_is_object", [True, False])
@pytest.mark.parametrize(("size_wh", "aspect_size_slope"), [((400, 20), 0.125), ((20, 400), -0.125)])
@pytest.mark.slow
def test_thin_item_has_bounded_size_and_low_score(base_is_object, size_wh, aspect_size_slope):
    composer = make_composer(base_is_object, aspect_size_slope)
    placement = place_rectangle(composer, size_wh)
    assert np.subtract(placement.box[2:], placement.box[:2]).max() < 1.5 * BASE_SIDE
    assert placement.score < 0.15
    assert place_rectangle(composer, (60, 20)).score > 0.8


@pytest.mark.slow
def test_paper_preset_lowers_only_the_score_of_thin_items(tmp_path):
    composer = Composer.load(save_paper_composer(tmp_path / "model"), device="cpu")
    assert place_rectangle(composer, (400, 20)).score < 0.15
    assert place_rectangle(composer, (60, 20)).score > 0.4


def test_mean_shift_moves_poses_inward_without_crossing_gaps():
    poses = np.array([[x, 50, np.log(20), 0] for x in (*range(0, 81, 8), 160)])
    shifted = apply_mean_shift(poses, np.full(len(poses), 1 / len(poses)))
    assert 20 < shifted[0, 0] < 40 < shifted[-2, 0] < 60
    assert shifted[-1] == pytest.approx(poses[-1], abs=0.01)


@pytest.mark.slow
def test_untrained_network_keeps_item_inside_scene(tmp_path):
    write_scenes(tmp_path, 2)
    placements = (
        Composer(build_stages(load_dataset(tmp_path))[1]).pair(draw_background(), draw_boot()).sample(50)
    )
    boxes = np.array([placement.box for placement in placements])
    assert (np.abs(boxes - boxes.clip(0, (96, 64) * 2)).max(1) > 6).mean() < 0.15


@pytest.mark.slow
def test_erased_region_search_finds_pose_without_clean_bases(tmp_path):
    """The mock network predicts a step toward (40, 24) from the nearest erased region."""

    def predict_step_from_erased_region(_, inputs, prediction):
        views, target = inputs[0], torch.tensor([40.0, 24.0])
        centers = torch.from_numpy(compute_cell_centers((views.shape[3], views.shape[2])))
        texture = torch.nn.functional.avg_pool2d((views[:, :1] - 0.5).abs(), 8).flatten(1)
        poses = prediction.poses.clone()
        poses[..., :2] = (centers + target) / 2
        return prediction._replace(
            logits=-1000 * (texture > 0.2) - (centers - target).norm(dim=1), poses=poses
        )

    write_scenes(tmp_path, 4, ["masks"])
    _, model = build_stages(load_dataset(tmp_path))
    assert model.config.statistics.has_only_erased_bases
    model.networks.placement.register_forward_hook(predict_step_from_erased_region)
    checkerboard = (np.indices((64, 64, 3))[:2].sum(0) % 2 * 255).astype(np.uint8)
    x0, _, x1, y1 = Composer(model, device="cpu").compose(checkerboard, draw_boot()).placement.box
    assert ((x0 + x1) / 2, y1) == pytest.approx((40, 24), abs=3)

    save_image(tmp_path / "bases/clean.png", draw_marker_scene(9))
    assert not build_stages(load_dataset(tmp_path))[1].config.statistics.has_only_erased_bases
