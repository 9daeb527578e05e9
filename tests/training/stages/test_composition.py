"""The inpainting, decomposition and composition stages, wired as in training, on a small dataset."""

import shutil

import numpy as np
import pytest
import torch

from photograft import Composer
from photograft.data.composition import compute_boundary_probabilities
from photograft.losses.composition import compute_order_loss
from photograft.models.composition import composite_layers, normalize_local_contrast
from photograft.training.stages.composition import inpaint_layers
from tests.helpers.scenes import get_basket_dataset, load_dataset, save_image
from tests.helpers.stages import build_stages, find_unconverged_curves, run_stage_steps


@pytest.fixture(scope="module")
def masked_objects(tmp_path_factory):
    directory = tmp_path_factory.mktemp("masked-objects")
    for part in ("composites", "masks"):
        shutil.copytree(get_basket_dataset(tmp_path_factory) / "train" / part, directory / part)
    return load_dataset(directory)


@pytest.mark.slow
def test_composition_and_decomposition_losses_decrease(tmp_path_factory):
    stages, _ = build_stages(load_dataset(get_basket_dataset(tmp_path_factory) / "train"))
    assert stages["inpainting"].budget_weight == 0
    curves = run_stage_steps(stages["composition"], [0] * 25)
    assert not find_unconverged_curves(curves, ["order", "composite"], 0.8)
    curves = run_stage_steps(stages["decomposition"], [0] * 20)
    assert not find_unconverged_curves(curves, ["labels", "overlap", "hidden parts"], 0.8)


@pytest.mark.parametrize("name", ["decomposition", "labels"])
@pytest.mark.slow
def test_decomposition_losses_backpropagate_into_composition_network(masked_objects, name):
    stage = build_stages(masked_objects)[0]["composition"]
    run_stage_steps(stage, [0])
    [(train_state, losses)] = stage.step(np.random.default_rng(0))
    gradients = torch.autograd.grad(losses[name], [*train_state.network.parameters()])
    assert all(gradient.any() for gradient in gradients)


@pytest.mark.slow
def test_order_loss_discounts_thin_parts_of_retrieved_layers(masked_objects):
    """The label map shows the item across a bar of the base. The real base may have had no bar there."""
    batch = build_stages(masked_objects)[0]["composition"].sampler.sample_batch(np.random.default_rng(0), 1)
    bar, sheet = torch.zeros(1, 4, 32, 32), torch.ones(1, 4, 32, 32)
    bar[..., 16] = 1
    batch = batch._replace(base_mask=0 * sheet[:, 3:], item_mask=sheet[:, 3:])
    original_loss, retrieved_loss = (
        compute_order_loss(
            -3 * sheet[:, 3:],
            bar,
            sheet,
            batch._replace(is_original=torch.tensor([is_original, 1]).view(1, 2, 1, 1)),
        )
        for is_original in (1.0, 0.0)
    )
    assert original_loss == pytest.approx(np.log(1 + np.exp(3)), abs=1e-3)
    assert retrieved_loss < 0.2


def test_local_contrast_normalization_amplifies_faint_lines():
    images = torch.full((2, 1, 9, 9), 0.5)
    images[0, ..., 4], images[1, ..., 4] = 0.54, 1
    faint, bright = normalize_local_contrast(images)[:, 0, 4]
    assert bright[4] < 2 * faint[4] and faint[2].abs() < 1e-4


@pytest.mark.slow
def test_sampler_favors_paired_examples_with_long_boundaries(tmp_path_factory):
    data = load_dataset(get_basket_dataset(tmp_path_factory) / "train")
    interleaved = data.examples[0]
    interleaved.labels[::2][interleaved.labels[::2] == 2] = 1
    probabilities = build_stages(data)[0]["composition"].sampler.probabilities
    assert probabilities[0] > 2 * np.median(probabilities)
    interleaved.is_base_retrieved = True
    assert compute_boundary_probabilities(data.examples)[0] == pytest.approx(
        np.median(compute_boundary_probabilities(data.examples)), rel=0.2
    )


@pytest.mark.slow
def test_composition_network_learns_both_occlusion_orders(tmp_path):
    """A red bar enters a blue plate from the left: in front of that half, and behind the other."""
    plate, bar = np.zeros((2, 64, 64, 4), np.uint8)
    plate[8:56, 16:56], bar[24:40, 4:52] = (0, 0, 200, 255), (200, 0, 0, 255)
    labels = plate[..., 3] // 255
    labels[24:40, 4:34] = 2
    files = {"layers/a.base": plate, "layers/a.item": bar, "masks/a": labels}
    for name, pixels in (files | {"composites/a": np.where(labels[..., None] == 2, bar, plate)}).items():
        save_image(tmp_path / f"{name}.png", pixels)
    stages, model = build_stages(load_dataset(tmp_path))
    run_stage_steps(stages["composition"], range(33))
    result = Composer(model, device="cpu").compose(plate, bar, at=(4, 24, 52, 40))
    assert (result.labels == labels)[24:40, 16:52].mean() > 0.85


@pytest.mark.slow
def test_inpainting_losses_decrease_and_only_occluded_pixels_change(masked_objects):
    stage = build_stages(masked_objects)[0]["inpainting"]
    assert stage.budget_weight > 0
    assert not find_unconverged_curves(run_stage_steps(stage, [0] * 20), ["base", "item"], 0.8)
    batch = stage.sampler.sample_batch(np.random.default_rng(0), 4)
    plain, with_distractors = (
        inpaint_layers(stage.inpainters.ema_model, batch, has_distractors)[0]
        for has_distractors in (False, True)
    )
    assert torch.equal((plain != batch.base).any(1, keepdim=True), batch.base_occlusion > 0)
    assert (with_distractors != batch.base).sum() > (plain != batch.base).sum()


@pytest.mark.parametrize(("in_front", "expected"), [(1, [0.5, 0, 0.5, 1]), (0, [0, 0, 1, 1])])
def test_composite_layers_follows_order(in_front, expected):
    base, glass = torch.tensor([[0, 0, 1, 1], [0.5, 0, 0, 0.5]]).view(2, 1, 4, 1, 1)
    assert composite_layers(base, glass, in_front).flatten().tolist() == expected
