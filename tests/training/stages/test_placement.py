"""The placement stage, wired as in training, on a small dataset."""

import numpy as np
import pytest
import torch

from photograft import Composer
from photograft.data.placement import PlacementSample
from photograft.image.geometry import compute_transform_angle, make_similarity
from photograft.image.pose import ItemGeometry
from photograft.models.placement import compute_cell_centers
from photograft.training.stages.placement import compute_pseudo_label_penalty
from tests.helpers.scenes import (
    draw_background,
    draw_block,
    draw_boot,
    draw_marker_scene,
    load_dataset,
    paste_item,
    save_image,
    write_scenes,
)
from tests.helpers.stages import build_stages, find_unconverged_curves, run_stage_steps


def record_input_views(stage):
    """Return the RGB inputs of two steps, without the negative view that ends each batch."""
    views = []
    stage.train_state.network.register_forward_pre_hook(lambda _, inputs: views.append(inputs[0][:-1, :3]))
    run_stage_steps(stage, range(2))
    return torch.cat(views)


def compute_max_redness(views):
    return (views[:, 0] - views[:, 1:].amax(1)).amax((1, 2))


@pytest.mark.slow
def test_placement_losses_decrease(tmp_path):
    write_scenes(tmp_path, 3)
    stages, _ = build_stages(load_dataset(tmp_path))
    assert not find_unconverged_curves(run_stage_steps(stages["placement"], [0] * 14), ["place", "pose"], 0.7)


@pytest.mark.slow
def test_self_training_starts_after_warmup_and_its_loss_decreases(tmp_path):
    write_scenes(tmp_path, 3, ["masks"])
    save_image(tmp_path / "bases/clean.png", draw_marker_scene(9))
    stage = build_stages(load_dataset(tmp_path))[0]["placement"]
    assert "self-training" not in run_stage_steps(stage, [0])
    stage.train_state.update_count = 10_000
    assert not find_unconverged_curves(run_stage_steps(stage, [0] * 8), ["self-training"], 0.8)


@pytest.mark.slow
def test_pseudo_label_is_transformed_into_new_view(tmp_path, monkeypatch):
    """The EMA model and the network both predict the marker in their own views, so they must agree."""

    def predict_marker(_, inputs, prediction):
        views, width = inputs[0], inputs[0].shape[3]
        greenest = (views[:, 1] - views[:, 0]).flatten(1).topk(20).indices
        marker = torch.stack([greenest % width, greenest // width], 2).median(1, keepdim=True).values
        distances = (torch.from_numpy(compute_cell_centers((width, views.shape[2]))) - marker).square().sum(2)
        return prediction._replace(logits=0 * prediction.logits - distances / 10)

    write_scenes(tmp_path, 2, ["masks"], sizes=[(128, 128)])
    save_image(tmp_path / "bases/clean.png", draw_marker_scene(9, (128, 128), [(84, 76)]))
    stage = build_stages(load_dataset(tmp_path))[0]["placement"]
    stage.train_state.update_count = 10_000
    monkeypatch.setattr("photograft.training.stages.placement.erase_region", lambda *_: None)
    for network in (stage.train_state.ema_model, stage.train_state.network):
        network.register_forward_hook(predict_marker)
    assert (
        np.median(run_stage_steps(stage, range(5))["self-training"]) < 25
    )  # two cells off would cost 25 more


def test_pseudo_label_penalty_grows_with_occupancy_and_size_error():
    is_occupied = np.zeros((8, 12), bool)
    is_occupied[:, :3] = True
    geometry = ItemGeometry.from_rgba(draw_block(16, 16), has_rotation=True)
    sample = PlacementSample(np.zeros((64, 96, 4)), geometry, False, is_occupied.ravel())
    poses = np.array(
        [[63.5, 31.5, np.log(16), 0], [23.5, 31.5, np.log(16), 0], [63.5, 31.5, np.log(16) - 0.6, 0]]
    )
    assert compute_pseudo_label_penalty(sample, poses, np.log(16)) == pytest.approx([0, 5, 4.5])


@pytest.mark.slow
def test_placement_network_learns_rotation(tmp_path):
    composite, _ = paste_item(draw_background(), draw_boot(2), make_similarity((26, 18), (48, 32), angle=0.5))
    for part, pixels in {"composites": composite, "bases": draw_background(), "items": draw_boot(2)}.items():
        save_image(tmp_path / part / "a.png", pixels)
    stages, model = build_stages(load_dataset(tmp_path), size=48)
    run_stage_steps(stages["placement"], range(61))
    placement = Composer(model, device="cpu").compose(draw_background(), draw_boot()).placement
    assert compute_transform_angle(placement.item) == pytest.approx(0.5, abs=0.25)


@pytest.mark.slow
def test_erased_region_covers_entire_item(tmp_path):
    write_scenes(tmp_path, 6, ["masks"])
    data = load_dataset(tmp_path)
    for example in data.examples:
        example.composite[example.labels == 1, :3] = 128
    assert compute_max_redness(record_input_views(build_stages(data, batch=12)[0]["placement"])).max() < 0.15


@pytest.mark.slow
def test_distractors_increase_erased_area(tmp_path):
    noise = np.random.default_rng(0).integers(60, 200, (64, 96, 1), np.uint8).repeat(3, 2)
    composite, mask = paste_item(noise, draw_block(8, 8), [[1, 0, 44], [0, 1, 28]])
    save_image(tmp_path / "composites/a.png", composite)
    save_image(tmp_path / "masks/a.png", mask * np.uint8(255))

    def compute_erased_fraction(distractor_count):
        views = record_input_views(
            build_stages(load_dataset(tmp_path), decoys=distractor_count)[0]["placement"]
        )[:, :1]
        pool = torch.nn.MaxPool2d(5, 1)
        return (pool(views) + pool(-views) < 0.01)[..., 4:-4, 4:-4].float().mean()

    assert compute_erased_fraction(3) > 1.5 * compute_erased_fraction(0) > 0


@pytest.mark.slow
def test_ignored_cells_are_not_trained_as_negatives(tmp_path):
    write_scenes(tmp_path, 2, ["masks"])

    def compute_cell_loss(ignore_value):
        data = load_dataset(tmp_path)
        for example in data.examples:
            example.ignore_mask = np.full_like(example.labels, ignore_value)
        return run_stage_steps(build_stages(data)[0]["placement"], [0])["place"][0]

    assert compute_cell_loss(255) < compute_cell_loss(0) - 0.2


@pytest.mark.slow
@pytest.mark.parametrize("is_frozen", [True, False])
def test_freeze_early_layers_controls_encoder_gradients(tmp_path, is_frozen):
    write_scenes(tmp_path, 2)
    stage = build_stages(load_dataset(tmp_path), freeze_early_layers=is_frozen)[0]["placement"]
    run_stage_steps(stage, range(1))
    assert (stage.train_state.network.encoder.conv1.weight.grad is None) == is_frozen
