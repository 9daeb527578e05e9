"""Inference with a composer of the preset `paper`."""

import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch

from photograft import Composer
from photograft.base_kind import OBJECT_BASE
from photograft.image.geometry import transform_box
from photograft.image.pose import ItemGeometry
from photograft.inference.paper_composer_model import AffinePlacement, PaperComposerModel
from photograft.structures import Layer
from tests.helpers.paper_composer import SMALL_PAPER_CONFIG, get_paper_model
from tests.helpers.scenes import (
    draw_block,
    draw_marker_scene,
    get_basket_dataset,
    get_furniture_dataset,
    get_marker_model,
    load_image,
    write_scenes,
)


@pytest.fixture
def inputs(tmp_path_factory):
    directory = get_basket_dataset(tmp_path_factory) / "test"
    return [min((directory / part).iterdir()) for part in ("bases", "items", "composites")]


def make_constant_composer(factory, label):
    """Return a composer whose generator outputs opaque blue, and whose mask decoder outputs `label`."""
    model = PaperComposerModel.load(get_paper_model(factory))
    generators = model.networks.generators
    with torch.no_grad():
        generators.composition.decoders[0][-1].bias.copy_(torch.tensor([-99, -99, 99, 99]))
        generators.decomposition.mask_decoder[-1].bias[label] = 99
    return Composer(model, device="cpu")


def test_affine_placement_is_relative_to_base():
    """The scale and shift that both affines share cancel, leaving only the item's vertical scale."""
    base, item = draw_block(40, 40), draw_block(40, 40)
    affines = torch.tensor([[[0.5, 0, 0.3], [0, 0.5, 0]], [[0.5, 0, 0.3], [0, 0.25, 0]]])[None]
    distribution = AffinePlacement.from_transformer(
        lambda *_: affines,
        Layer(base),
        item,
        ItemGeometry.from_rgba(item, False),
        (32, 32),
        OBJECT_BASE,
        None,
    )
    (pose,), (score,) = distribution.select_poses(1)
    assert transform_box(distribution.get_matrix(pose), (0, 0, 40, 40)) == pytest.approx(
        (0, 10, 40, 30), abs=1e-3
    )
    assert score == pytest.approx(1)


@pytest.mark.slow
@pytest.mark.parametrize(("label", "color"), [(1, (0, 200, 0)), (2, (220, 30, 40))])
def test_masked_output_selects_inputs_by_mask_decoder(tmp_path_factory, label, color):
    base = draw_block(200, 200, (0, 200, 0), margin=4)
    result = make_constant_composer(tmp_path_factory, label).compose(
        base, draw_block(margin=2), (50, 50, 150, 150), output="masked"
    )
    assert (result.labels[100, 100], *result.pixels[100, 100]) == (label, *color, 255)


@pytest.mark.slow
def test_generated_output_adds_input_detail_to_generator_output(tmp_path_factory):
    base = draw_block(320, 320, (100, 100, 100), margin=4)
    base[4:-4:2, 4:-4, :3] += 40
    result = make_constant_composer(tmp_path_factory, 2).compose(base, draw_block(margin=2), (10, 10, 60, 60))
    assert result.pixels[200:202, 200].tolist() == [
        pytest.approx((20, 20, 255, 255), abs=3),
        pytest.approx((0, 0, 235, 255), abs=3),
    ]


@pytest.mark.slow
def test_commands_accept_paper_model(run, tmp_path, tmp_path_factory, inputs):
    model, data = (
        shutil.copytree(get_paper_model(tmp_path_factory), tmp_path / "model"),
        get_basket_dataset(tmp_path_factory),
    )
    flag_sets = {"plain": ["--heatmap"], "refined": ["--refine"]}
    flag_sets["adversarial"] = [
        "--refine",
        "--train-data",
        get_basket_dataset(tmp_path_factory, unpaired=True) / "train",
    ]
    for name, flags in flag_sets.items():
        assert (
            run("compose", *inputs[:2], "--model", model, "-o", tmp_path / f"{name}.png", *flags).status == 0
        )
    assert not np.array_equal(load_image(tmp_path / "plain.png"), load_image(tmp_path / "refined.png"))
    assert run("decompose", inputs[2], "--model", model, "-o", tmp_path / "parts").status == 0
    assert load_image(tmp_path / "parts/item.png").shape == load_image(inputs[2]).shape
    assert '"overlap_accuracy": 0.' in run("evaluate", model, data / "test", "--json").out


@pytest.mark.slow
def test_train_data_requires_refine_and_paper_preset(run, tmp_path, tmp_path_factory, inputs):
    arguments = "compose", *inputs[:2], "-o", tmp_path / "a.png", "--train-data", tmp_path, "--model"
    status, _, error = run(*arguments, get_paper_model(tmp_path_factory))
    assert (status, "give --refine" in error) == (2, True)
    status, _, error = run(*arguments, get_marker_model(tmp_path_factory), "--refine")
    assert (status, "Only the preset paper" in error) == (2, True)


@pytest.mark.slow
def test_resumed_run_on_wide_scenes_has_identical_weights(run, tmp_path):
    write_scenes(tmp_path / "data", parts=["masks"])
    (tmp_path / "small.toml").write_text(
        "".join(f"{key} = {value}\n" for key, value in (SMALL_PAPER_CONFIG | {"aspect": 2}).items())
    )
    for name, steps in ("straight", 7), ("resumed", 4), ("resumed", 7):
        options = (
            "--preset",
            "paper",
            "--config",
            tmp_path / "small.toml",
            "--steps",
            steps,
            "--device",
            "cpu",
        )
        assert run("train", "composer", tmp_path / "data", "-o", tmp_path / name, *options).status == 0
    assert (
        len({(tmp_path / name / "model.safetensors").read_bytes() for name in ("straight", "resumed")}) == 1
    )
    assert (
        Composer.load(tmp_path / "resumed").compose(draw_marker_scene(), draw_block(margin=2)).pixels.shape
        == draw_marker_scene().shape
    )


@pytest.mark.slow
def test_flow_rotates_item_unless_turn_is_false(tmp_path, tmp_path_factory):
    data = get_furniture_dataset(tmp_path_factory)
    Composer.train(
        data / "train", preset="paper", steps=3, config=SMALL_PAPER_CONFIG | {"size": 64}, device="cpu"
    ).save(tmp_path)
    model = PaperComposerModel.load(tmp_path)
    with torch.no_grad():
        model.networks.viewpoint.mask_decoder[-1].bias.fill_(99)
    pair = draw_block(40, 40, margin=2), draw_block(10, 40, margin=2)
    rotated, unrotated = (
        Composer(model, device="cpu").pair(*pair, turn=turn).item.pixels for turn in (True, False)
    )
    assert np.array_equal(unrotated, pair[1])
    assert (rotated[..., 3] > 127).sum() > 40 * 40


@pytest.mark.slow
@pytest.mark.parametrize(("has_occlusion", "label"), [(True, 1), (False, 2)])
def test_item_is_in_front_if_training_data_has_no_occlusion(tmp_path_factory, has_occlusion, label):
    model = make_constant_composer(tmp_path_factory, 1)._source_model
    statistics = model.config.statistics.apply_overrides({"has_occlusion": has_occlusion})
    composer = Composer(
        replace(model, config=model.config.apply_overrides({"statistics": statistics})), device="cpu"
    )
    assert (
        composer.compose(draw_block(60, 60, margin=2), draw_block(margin=2), (10, 10, 50, 50)).labels[30, 30]
        == label
    )
