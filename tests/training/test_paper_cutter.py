import copy
import json
from math import log

import numpy as np
import pytest
import torch
from torch import nn

from photograft import Cutter
from photograft.config import PaperCutterSettings
from photograft.data.segmentation import SegmentationSampler
from photograft.device import Device
from photograft.errors import UsageError
from photograft.image.masks import compute_mask_iou
from photograft.image.resample import resize_image
from photograft.io.serialization import FORMAT_VERSION
from photograft.models.discriminators import UNetDiscriminator
from photograft.models.segmentation import PaperMaskGenerator
from photograft.models.tensor_ops import seed_rng
from photograft.training.optimization import create_paper_train_state
from photograft.training.pseudo_labels import run_grabcut
from photograft.training.stages.segmentation import CutAndPasteStage
from tests.helpers.images import (
    compute_box,
    draw_ball_image,
    draw_grass_background,
    load_image,
    save_ball_images,
    save_image,
)
from tests.helpers.paper_composer import find_changed_submodules

CPU = Device(torch.device("cpu"), torch.float32)
SMALL_CONFIG = {"size": 32, "batch": 4, "learning_rate": 4e-3}


def make_stage(discriminator=None, mask=None, **changes):
    image, true_mask = draw_ball_image(0)
    alpha = true_mask * np.uint8(255) if mask is None else np.full(true_mask.shape, mask, np.uint8)
    sampler = SegmentationSampler(
        [np.dstack([resize_image(array, (40, 40)) for array in (image, alpha)])],
        [draw_grass_background(1)],
        CPU.torch_device,
    )
    with seed_rng(0):
        train_states = [
            create_paper_train_state(network, CPU, 1e-3)
            for network in (PaperMaskGenerator(), discriminator or UNetDiscriminator())
        ]
    return CutAndPasteStage(*train_states, sampler, PaperCutterSettings(**SMALL_CONFIG | changes))


class ConstantDiscriminator(nn.Module):
    """Returns P(real) = 3/4 for every image, and P(background) = 1/4 for every pixel."""

    def __init__(self):
        super().__init__()
        self.logit = nn.Parameter(torch.tensor(log(3)))

    def forward(self, rgb, per_pixel):
        return self.logit.expand(len(rgb), 1), -self.logit.expand_as(rgb[:, :1]) if per_pixel else None


@pytest.mark.parametrize(
    ("setting", "mask", "decoder"),
    [("scheduled", 0, 0.5 * log(4)), ("scheduled", 255, 0), (10, 255, 10 * log(4 / 3)), (0, 0, None)],
)
def test_losses_match_closed_form(setting, mask, decoder):
    stage = make_stage(ConstantDiscriminator(), mask, self_supervised_weight=setting)
    for parameter in stage.student.network.decoder.head.parameters():
        nn.init.zeros_(parameter)  # a mask of one half
    with seed_rng(0) as rng:
        losses = {
            name: loss.item() for _, step_losses in stage.step(rng) for name, loss in step_losses.items()
        }
    expected = {"discriminator": log(4 / 3) + log(4), "realism": log(4 / 3)}
    expected |= (
        {} if decoder is None else {"decoder": decoder, "feedback": stage.settings.feedback_weight * log(2)}
    )
    assert losses == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize(
    ("loss", "updated_parts"),
    [
        ("discriminator", "encoder classifier"),
        ("decoder", "encoder decoder"),
        ("realism", "G"),
        ("feedback", "G"),
    ],
)
@pytest.mark.slow
def test_each_loss_updates_expected_networks(loss, updated_parts):
    stage = make_stage(self_supervised_weight=1)
    networks = nn.ModuleDict(
        {"G": stage.student.network, **dict(stage.discriminator.network.named_children())}
    )
    before = copy.deepcopy(networks)
    with seed_rng(0) as rng:
        for train_state, losses in stage.step(rng):
            if loss in losses:
                assert train_state.apply_gradients(losses[loss])
    assert find_changed_submodules(before, networks, [*networks]) == {*updated_parts.split()}


@pytest.mark.slow
def test_run_grabcut_segments_ball_deterministically():
    image, true_mask = draw_ball_image(0)
    assert compute_mask_iou(run_grabcut(image) > 127, true_mask) > 0.93
    assert np.array_equal(run_grabcut(image), run_grabcut(image))


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    root = tmp_path_factory.mktemp("paper-cutter")
    Cutter.train(
        save_ball_images(root / "photos", 6),
        out=root / "model",
        preset="paper",
        steps=70,
        config=SMALL_CONFIG,
    )
    return root / "model"


@pytest.mark.slow
def test_paper_cutter_trains_from_scratch_and_works_with_commands(run, model, tmp_path):
    image, true_mask = draw_ball_image(99)
    save_image(tmp_path / "test/a.png", image), save_image(tmp_path / "truth/a.png", true_mask)
    assert run("cut", tmp_path / "test/a.png", "--model", model, "-o", tmp_path / "a.png").status == 0
    assert compute_mask_iou(load_image(tmp_path / "a.png")[..., 3] > 127, true_mask) > 0.8
    assert json.loads(run("evaluate", model, tmp_path, "--json").out)["iou"] > 0.8
    boxed, outside = Cutter.load(model).cut_boxes(image, [compute_box(true_mask), (900, 900, 950, 950)])
    assert (compute_mask_iou(boxed.mask > 127, true_mask) > 0.5, outside.confidence) == (True, 0)


@pytest.mark.slow
def test_both_presets_store_current_format_version(model, ball_cutter):
    versions = [
        json.loads((directory / "config.json").read_bytes())["format_version"]
        for directory in (ball_cutter.directory, model)
    ]
    assert versions == [FORMAT_VERSION] * 2


@pytest.mark.slow
def test_paper_cutter_rejects_teacher_network_and_prompts(model, tmp_path):
    with pytest.raises(UsageError, match="no teacher"):
        Cutter.load(model, network="teacher")
    with pytest.raises(UsageError, match="no labels"):
        Cutter.train(model.parent / "photos", masks=save_ball_images(tmp_path, 1), preset="paper", steps=1)


@pytest.mark.slow
def test_resumed_run_produces_identical_weights(model, tmp_path):
    for name, steps in ("straight", 4), ("resumed", 2), ("resumed", 4):
        Cutter.train(
            model.parent / "photos",
            out=tmp_path / name,
            preset="paper",
            steps=steps,
            config=SMALL_CONFIG,
            device="cpu",
        )
    assert (
        len({(tmp_path / name / "model.safetensors").read_bytes() for name in ("straight", "resumed")}) == 1
    )
