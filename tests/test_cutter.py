import json
import shutil

import numpy as np
import pytest
import skimage.data
from PIL import Image

from photograft import Cutter
from photograft.errors import ModelError, UsageError
from photograft.image.masks import compute_mask_iou
from tests.helpers.images import (
    add_ball,
    add_crate,
    compute_box,
    draw_ball_and_crate,
    draw_ball_image,
    draw_grass_background,
    save_image,
)

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def untrained():
    return Cutter(device="cpu", quality="fast")


def test_untrained_cutter_segments_object_and_preserves_pixels(untrained):
    image, mask = draw_ball_image(0)
    cutout = untrained.cut(image)
    assert compute_mask_iou(cutout.mask > 127, mask) > 0.93
    assert cutout.box == pytest.approx(compute_box(mask), abs=2)
    assert cutout.confidence > 0.7
    assert np.array_equal(cutout.pixels[cutout.mask == 255, :3], image[cutout.mask == 255])


def test_untrained_cutter_segments_astronaut_without_flag(untrained):
    mask = untrained.cut(skimage.data.astronaut()).mask
    face, suit, flag, wall = mask[110, 225], mask[330, 200], mask[60, 40], mask[40, 340]
    assert (face, suit, flag, wall) == (255, 255, 0, 0)


def test_untrained_cutter_segments_multiple_objects(untrained):
    image = draw_grass_background(1, (240, 160))
    masks = [add_ball(image, center, 26) for center in ((50, 55), (120, 105), (190, 60))]
    assert compute_mask_iou(untrained.cut(image).mask > 127, np.any(masks, 0)) > 0.9


def test_cut_preserves_source_transparency(ball_cutter):
    image = draw_grass_background(0)
    add_ball(image, (80, 60), 34)
    rgba = np.dstack([image, np.full((120, 160), 255, np.uint8)])
    rgba[55:58, 70:73, 3], rgba[62:65, 85:88, 3] = 0, 200
    cutout = ball_cutter.cutter.cut(rgba)
    assert (cutout.mask[56, 71], cutout.mask[45, 80], cutout.mask[5, 5]) == (0, 255, 0)
    assert np.array_equal(cutout.pixels[62:65, 85:88], rgba[62:65, 85:88])


@pytest.mark.parametrize(
    "image",
    [np.full((90, 120, 3), 180, np.uint8), np.zeros((1, 1, 3), np.uint8), np.zeros((40, 40, 4), np.uint8)],
    ids=["blank", "one pixel", "transparent"],
)
def test_cut_without_object_returns_empty_mask_and_zero_confidence(untrained, image):
    cutout = untrained.cut(image)
    assert cutout.mask.shape == image.shape[:2]
    assert (cutout.mask.any(), cutout.box, cutout.confidence) == (False, None, 0)


@pytest.mark.parametrize("network", ["teacher", "student"])
def test_cut_preserves_extreme_image_shapes(ball_cutter, network):
    cutter = Cutter.load(ball_cutter.directory, network=network)
    for width, height in (10000, 20), (20, 10000), (1, 1), (1, 300), (3, 2):
        image = draw_grass_background(0, (width, height))
        add_ball(image, (width // 2, height // 2), max(1, max(width, height) // 20))
        assert cutter.cut(image).pixels.shape == (height, width, 4)


def test_cut_accepts_path_pillow_image_and_array(ball_cutter, tmp_path):
    image = draw_ball_image(7)[0]
    path, expected = save_image(tmp_path / "a.png", image), ball_cutter.cutter.cut(image).pixels
    assert np.array_equal(image, draw_ball_image(7)[0])
    for source in path, str(path), Image.fromarray(image):
        assert np.array_equal(ball_cutter.cutter.cut(source).pixels, expected)


def test_box_selects_object_and_bounds_mask(ball_cutter):
    image, ball, crate = draw_ball_and_crate(0)
    for mask in ball, crate:
        x0, y0, x1, y1 = box = compute_box(mask)
        predicted_mask = ball_cutter.cutter.cut(image, box).mask
        assert compute_mask_iou(predicted_mask > 127, mask) > 0.88
        assert predicted_mask[y0:y1, x0:x1].sum() == predicted_mask.sum()


def test_box_separates_object_from_identical_neighbor(ball_cutter):
    image = draw_grass_background(3)
    mask, _ = add_ball(image, (55, 50), 26), add_ball(image, (97, 82), 26)
    assert compute_mask_iou(ball_cutter.cutter.cut(image, compute_box(mask)).mask > 127, mask) > 0.88


def test_cut_boxes_assigns_overlap_to_smaller_box(ball_cutter):
    image = draw_grass_background(3)
    crate, ball = add_crate(image, (80, 60), 42), add_ball(image, (80, 60), 22)
    behind, in_front = ball_cutter.cutter.cut_boxes(image, [compute_box(crate), compute_box(ball)])
    assert compute_mask_iou(behind.mask > 127, crate & ~ball) > 0.88
    assert compute_mask_iou(in_front.mask > 127, ball) > 0.88


def test_cut_handles_empty_extreme_and_invalid_boxes(ball_cutter):
    cut, image = ball_cutter.cutter.cut, draw_ball_image(0)[0]
    for empty_box in (200, 0, 300, 50), (50, 50, 50, 80), (-20, -20, 0.5, 30):
        assert cut(image, empty_box).confidence == 0
    for valid_box in (-50, -50, 500, 500), (80, 60, 81, 61), (0, 59, 160, 60):
        assert cut(image, valid_box).mask.shape == (120, 160)
    for invalid_box in (1, 2, 3), (0, 0, np.nan, 9):
        with pytest.raises(UsageError, match="`box` must be four numbers"):
            cut(image, invalid_box)


def test_trained_cutter_segments_unseen_image(ball_cutter):
    image, mask = draw_ball_image(50)
    assert compute_mask_iou(ball_cutter.cutter.cut(image).mask > 127, mask) > 0.93


def test_saved_and_moved_model_gives_same_output_offline(ball_cutter, tmp_path, monkeypatch):
    image = draw_ball_image(50)[0]
    ball_cutter.cutter.save(tmp_path / "saved")
    new_directory = (tmp_path / "saved").rename(tmp_path / "moved")
    for name in "hf_hub_download", "try_to_load_from_cache":
        monkeypatch.setattr(f"huggingface_hub.{name}", lambda *_, **__: pytest.fail("The hub was queried."))
    assert np.array_equal(Cutter.load(new_directory).cut(image).pixels, ball_cutter.cutter.cut(image).pixels)
    first, second = (
        Cutter.load(directory, network="student") for directory in (new_directory, ball_cutter.directory)
    )
    assert np.array_equal(first.cut(image).pixels, second.cut(image).pixels)
    assert first.fingerprint == ball_cutter.cutter.fingerprint != Cutter().fingerprint
    shutil.rmtree(new_directory)


def test_model_directory_contains_no_images_or_absolute_paths(ball_cutter):
    files = [path for path in ball_cutter.directory.rglob("[!.]*") if path.is_file()]
    assert {path.suffix for path in files} == {".json", ".safetensors"}
    for path in files:
        with path.open("rb") as file:
            assert ball_cutter.directory.parent.name.encode() not in file.read(1 << 20)


def link_model_with_config(model, directory, **changes):
    (directory / "model.safetensors").symlink_to(model / "model.safetensors")
    (directory / "config.json").write_text(
        json.dumps(json.loads((model / "config.json").read_text()) | changes)
    )
    return directory


@pytest.mark.parametrize(("agreement", "network"), [(None, "teacher"), (0.3, "teacher"), (1.0, "student")])
def test_auto_network_selects_student_by_agreement(ball_cutter, tmp_path, agreement, network):
    directory, image = (
        link_model_with_config(ball_cutter.directory, tmp_path, agreement=agreement),
        draw_ball_image(9)[0],
    )
    masks = {
        name: Cutter.load(directory, network=name).cut(image).mask for name in ("auto", "teacher", "student")
    }
    assert [name for name in masks if np.array_equal(masks[name], masks["auto"])] == ["auto", network]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"kind": "composer"}, "is a composer"),
        ({"format_version": 99}, "newer"),
        ({"settings": 3}, "damaged"),
    ],
)
def test_load_rejects_invalid_model(ball_cutter, tmp_path, changes, message):
    with pytest.raises(ModelError, match=message):
        Cutter.load(link_model_with_config(ball_cutter.directory, tmp_path, **changes))


def test_untrained_cutter_rejects_student_network_and_save(untrained, tmp_path):
    for call in (
        lambda: Cutter(network="student"),
        lambda: Cutter(network="x"),
        lambda: untrained.save(tmp_path),
    ):
        with pytest.raises(UsageError):
            call()
