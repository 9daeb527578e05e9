from collections import defaultdict
from math import log

import numpy as np
import pytest
import torch
from torch import nn

from photograft.config import CutterSettings
from photograft.data.segmentation import SegmentationSampler
from photograft.device import Device
from photograft.image.masks import compute_mask_iou
from photograft.image.resample import resize_image
from photograft.models.discriminators import UNetDiscriminator
from photograft.models.segmentation import StudentNetwork
from photograft.models.tensor_ops import seed_rng
from photograft.training.optimization import TrainState
from photograft.training.stages.segmentation import CutAndPasteStage, DistillationStage
from tests.helpers.images import draw_ball_image

CPU = Device(torch.device("cpu"), torch.float32)
SETTINGS = CutterSettings(size=32, batch=4, low_resolution_steps=0)


def make_labeled_image(seed):
    image, mask = draw_ball_image(seed)
    return np.dstack([image, mask * np.uint8(255)])[::3, ::3].copy()


@pytest.fixture
def rng():
    with seed_rng(0) as generator:
        yield generator


@pytest.fixture
def stages(rng):
    """Both stages, with a one-layer student. Backgrounds are blue, so composites are distinguishable."""
    sampler = SegmentationSampler(
        [make_labeled_image(seed) for seed in range(4)],
        [np.full((40, 40, 3), (0, 0, 200), np.uint8)],
        CPU.torch_device,
    )
    student = TrainState(nn.Conv2d(3, 1, 1), CPU, 0.3)
    discriminator = TrainState(UNetDiscriminator(), CPU, 5e-3)
    return DistillationStage(student, sampler, SETTINGS), CutAndPasteStage(
        student, discriminator, sampler, SETTINGS
    )


def test_each_loss_has_gradients_for_expected_networks(stages, rng):
    stage = stages[1]
    discriminator = stage.discriminator.network
    parts = {
        "student": stage.student.network,
        "classifier": discriminator.classifier,
        "decoder": discriminator.decoder,
    }
    owners, reached = {}, {}
    for train_state, losses in stage.step(rng):
        for name, loss in losses.items():
            owners[name] = "student" if train_state is stage.student else "discriminator"
            weights = [next(part.parameters()) for part in parts.values()]
            gradients = torch.autograd.grad(loss, weights, retain_graph=True, allow_unused=True)
            reached[name] = {
                part
                for part, gradient in zip(parts, gradients, strict=True)
                if gradient is not None and gradient.any()
            }
    assert {name: (owners[name], reached[name]) for name in owners} == {
        "discriminator": ("discriminator", {"classifier"}),
        "decoder": ("discriminator", {"decoder"}),
        "mask": ("student", {"student"}),
        "overlap": ("student", {"student"}),
        "realism": ("student", {"student", "classifier"}),
        "feedback": ("student", {"student"}),
    }


def test_weighted_losses_match_closed_form(stages, rng):
    """The mock returns P(real) = 0.8 for images and 0.25 for composites, and P(background) = 0.75."""
    stage = stages[1]
    stage.settings = SETTINGS.apply_overrides({"adversarial_weight": 2, "feedback_weight": 3})
    stage.sample_batch = lambda _: [torch.ones(1, 1, 8, 8)] * 3
    stage.student.network = torch.zeros_like
    outputs = torch.tensor([0.8, 0.25]).logit(), torch.full((2, 1, 4, 4), 0.75).logit()
    stage.discriminator.network = lambda *_: outputs
    losses = {name: loss.item() for _, step_losses in stage.step(rng) for name, loss in step_losses.items()}
    assert losses == pytest.approx(
        {
            "discriminator": -log(0.8) - log(0.75),
            "decoder": 0.5 * -log(0.25),
            "mask": log(2),
            "overlap": 1 - 33 / 65,
            "realism": 2 * -log(0.25),
            "feedback": 3 * log(2),
        }
    )


def test_update_changes_only_its_own_network(stages, rng):
    train_states = list(stages[1].train_states.values())

    def flatten_weights():
        return [
            torch.cat([parameter.detach().flatten() for parameter in state.network.parameters()])
            for state in train_states
        ]

    for train_state, losses in stages[1].step(rng):
        before = flatten_weights()
        train_state.apply_gradients(sum(losses.values()))
        assert [not old.equal(new) for old, new in zip(before, flatten_weights(), strict=True)] == [
            state is train_state for state in train_states
        ]


@pytest.mark.parametrize(
    ("stage", "names"),
    [(0, ["mask", "overlap"]), (1, ["discriminator", "decoder"]), (1, ["realism"]), (1, ["feedback"])],
)
@pytest.mark.slow
def test_each_loss_decreases_when_optimized(stages, stage, names):
    curves = defaultdict(list)
    for _ in range(12):
        with seed_rng(1) as batch_rng:
            for train_state, losses in stages[stage].step(batch_rng):
                if names[0] in losses:
                    train_state.apply_gradients(sum(losses[name] for name in names))
                    for name in names:
                        curves[name].append(losses[name].item())
    assert all(curves[name][-1] < curves[name][0] for name in names), curves


@pytest.mark.slow
def test_discriminator_learns_to_classify_real_images(stages, rng):
    stage = stages[1]
    for _ in range(20):
        train_state, losses = next(stage.step(rng))
        train_state.apply_gradients(losses["discriminator"])
    images, _, backgrounds = stage.sample_batch(rng)
    images = torch.cat([images, (images + backgrounds) / 2])[..., ::2, ::2]
    real, fake = stage.discriminator.network(images)[0].chunk(2)
    assert real.mean() > 0 > fake.mean()


def test_distillation_starts_at_low_resolution(stages, rng):
    stage = stages[0]
    stage.settings = SETTINGS.apply_overrides({"size": 224, "low_resolution_steps": 1})
    assert stage.sample_batch(rng)[0].shape[2:] == (128, 192)
    stage.student.update_count = 1
    assert stage.sample_batch(rng)[0].shape[2:] == (192, 256)


def test_distillation_pastes_configured_fraction_onto_backgrounds(stages, rng):
    stage, inputs_seen = stages[0], []
    stage.settings = SETTINGS.apply_overrides({"pasted_share": 0.5})
    stage.student.network.register_forward_pre_hook(lambda _, inputs: inputs_seen.append(inputs[0]))
    next(stage.step(rng))
    assert (inputs_seen[0].mean((2, 3)).argmax(1) == 2).tolist() == [True, True, False, False]


@pytest.mark.slow
def test_student_learns_to_segment_unseen_image(rng):
    network = StudentNetwork()
    network.encoder.load_pretrained()
    network.encoder.requires_grad_(False)
    student, sampler = (
        TrainState(network, CPU, 2e-2),
        SegmentationSampler([make_labeled_image(index) for index in range(4)], [], CPU.torch_device),
    )
    for _ in range(37):
        for train_state, losses in DistillationStage(student, sampler, SETTINGS).step(rng):
            train_state.apply_gradients(sum(losses.values()))
    image, mask = draw_ball_image(30)
    assert (
        compute_mask_iou(
            resize_image(student.ema_model.predict_logits(torch.tensor(image), 32).numpy(), (160, 120)) > 0,
            mask,
        )
        > 0.75
    )
