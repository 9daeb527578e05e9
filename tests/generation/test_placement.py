"""Placement at random and by a composer."""

import re
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from photograft import Composer, generate_dataset
from photograft.generation.assets import ItemAsset
from photograft.generation.placement import propose_random_patches
from photograft.generation.settings import SceneSettings
from photograft.inference.pairing import CompositionSession
from photograft.io.fingerprints import HashedFile
from photograft.models.placement import PlacementNetwork
from tests.generation.helpers import (
    MARKER_POSITIONS,
    copy_marker_model,
    iter_labeled_images,
    make_item,
    read_files,
    read_json,
    seeded,
    write_inputs,
)
from tests.helpers.scenes import (
    compute_box,
    draw_block,
    draw_boot,
    draw_marker_scene,
    get_basket_dataset,
    get_basket_model,
    get_marker_model,
    save_image,
)


def is_on_marker(mask):
    return np.abs(np.reshape(compute_box(mask), (2, 2)).mean(0) - MARKER_POSITIONS).max(1).min() < 9


@seeded
@given(
    st.tuples(st.integers(1, 300), st.integers(1, 300)),
    st.tuples(st.integers(1, 200), st.integers(1, 200)),
    st.floats(0, 180),
    st.integers(0, 99),
)
def test_random_patch_is_inside_image_and_respects_max_zoom(size, item_size, rotate, seed):
    item = ItemAsset(
        HashedFile(Path("a"), "a", ""), draw_block(*item_size), (0, 0, *item_size), 127, np.prod(item_size)
    )
    options = SceneSettings(rotate=rotate)
    patches = list(propose_random_patches([item], 1, size, options, np.random.default_rng(seed)))
    assert patches or min(size) == 1  # resampling can leave a one-pixel item with an empty mask
    for patch in patches:
        x0, y0, x1, y1 = patch.label.region
        assert 0 <= x0 < x1 <= size[0] and 0 <= y0 < y1 <= size[1]
        assert patch.amodal_area <= np.prod(np.multiply(item_size, options.max_zoom) + 1)


@pytest.mark.parametrize(
    ("options", "shape_count"), [(["--no-flip"], 1), ([], 1), (["--flip"], 2), (["--rotate", 180], 10)]
)
def test_flip_and_rotation_are_opt_in(run, tmp_path, options, shape_count):
    inputs = [
        *write_inputs(tmp_path, base_count=1, items_per_category=0),
        "-o",
        tmp_path / "o",
        "--per-picture",
        1,
        "--min-visible",
        1,
    ]
    save_image(tmp_path / "items/boot.png", draw_boot(2, margin=0))
    run("generate", *inputs, "-n", 10, "--scale", 0.4, *options)
    shapes = {
        mask[np.ix_(mask.any(1), mask.any(0))].tobytes()
        for _, ((_, mask),) in iter_labeled_images(tmp_path / "o")
    }
    assert len(shapes) == shape_count and read_json(tmp_path / "o")["categories"][0]["name"] == "items"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("category", "placed"), [("boot", {"boot"}), (None, {"boot", "ring"}), ("object", {"boot", "ring"})]
)
def test_composer_places_its_category(run, marker_inputs, tmp_path, tmp_path_factory, category, placed):
    model = copy_marker_model(category, tmp_path_factory, tmp_path / "model")
    status, stdout, _ = run(
        "generate", *marker_inputs, "-n", 10, "--model", model, "--per-picture", 1, "--png"
    )
    assert status == 0 and set(re.findall(r"'(\w+)': 1, placed by", stdout)) == placed
    off_marker = {
        name for _, ((name, mask),) in iter_labeled_images(tmp_path / "out") if not is_on_marker(mask)
    }
    assert off_marker == {"boot", "ring"} - placed


@pytest.mark.slow
def test_composer_patches_do_not_collide_and_match_labels(run, marker_inputs, tmp_path, tmp_path_factory):
    model = copy_marker_model("shoe", tmp_path_factory, tmp_path / "model")
    options = [
        *marker_inputs,
        "--items",
        tmp_path / "items/boot",
        "--model",
        model,
        "--per-picture",
        2,
        "--png",
    ]
    assert run("generate", *options, "-n", 3, "--blend", "plain").status == 0
    for image, masks in iter_labeled_images(tmp_path / "out"):
        assert [name for name, _ in masks] == [
            "shoe"
        ] * 2  # files outside subdirectories get the model's category
        label_counts, is_red = sum(mask for _, mask in masks), image[..., 0] // 2 > image[..., 1]
        assert (
            label_counts.max() == 1
            and label_counts[is_red].mean() > 0.95
            and is_red[label_counts > 0].mean() > 0.8
        )
    first = read_files(tmp_path / "out/images")
    run("generate", *options, "-n", 3, "--blend", "plain", "--overwrite")
    assert read_files(tmp_path / "out/images") == first


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ([], {"mirror": False, "relight": True, "shadow": True}),
        (["--flip", "--no-relight"], {"mirror": True, "relight": False, "shadow": True}),
        (["--no-shadow"], {"mirror": False, "relight": True, "shadow": False}),
    ],
)
def test_flags_reach_composer(run, marker_inputs, tmp_path_factory, monkeypatch, flags, expected):
    model, keywords = get_marker_model(tmp_path_factory), {}

    def record_keywords(method):
        return lambda *args, **kwargs: keywords.update(kwargs) or method(*args, **kwargs)

    monkeypatch.setattr(Composer, "pair", record_keywords(Composer.pair))
    monkeypatch.setattr(CompositionSession, "compose", record_keywords(CompositionSession.compose))
    status, stdout, _ = run("generate", *marker_inputs, "-n", 1, "--model", model, "--rotate", 5, *flags)
    assert status == 0 and keywords == expected
    assert "--rotate 5.0 has no effect" in stdout and stdout.count("has no effect") == 1


@pytest.mark.slow
def test_composer_respects_max_zoom(run, marker_inputs, tmp_path, tmp_path_factory):
    save_image(tmp_path / "tiny/a.png", draw_boot()[::4, ::4])
    model = get_marker_model(tmp_path_factory)
    _, stdout, _ = run("generate", *marker_inputs, "--items", tmp_path / "tiny", "-n", 2, "--model", model)
    assert not read_json(tmp_path / "out")["annotations"] and "2 images contain no item" in stdout


@pytest.mark.slow
def test_rgba_base_keeps_its_size(tmp_path, tmp_path_factory):
    data, model = get_basket_dataset(tmp_path_factory) / "train", get_basket_model(tmp_path_factory)
    generate_dataset(data / "bases", data / "items", 2, tmp_path, models=model, min_visible=0.1, max_zoom=4)
    assert [image.shape for image, _ in iter_labeled_images(tmp_path)] == [(64, 64, 3)] * 2
    assert read_json(tmp_path)["annotations"]


@pytest.mark.slow
def test_base_is_encoded_once_without_changing_placements(tmp_path_factory, monkeypatch):
    composer, items = Composer.load(get_marker_model(tmp_path_factory)), [draw_boot(), make_item("ring")]
    expected = [composer.pair(draw_marker_scene(), item).sample(1)[0].box for item in items]
    calls, encode, base = [], PlacementNetwork.encode, composer.read_base(draw_marker_scene())
    monkeypatch.setattr(PlacementNetwork, "encode", lambda *args: calls.append(1) or encode(*args))
    assert [composer.pair(base, item).sample(1)[0].box for item in items] == expected
    assert len(calls) == 1
