import json

import numpy as np
import pytest
from PIL import Image
from pycocotools import mask as coco_mask

from photograft import Cutout, Cutter
from photograft.image.masks import compute_mask_iou
from tests.helpers.images import (
    compute_box,
    draw_ball_and_crate,
    draw_ball_image,
    draw_grass_background,
    load_image,
    save_ball_images,
    save_coco,
    save_image,
)

IMAGE, BALL = draw_ball_image(40)


@pytest.fixture(autouse=True)
def in_scratch_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def cut(run, ball_cutter):
    return lambda *arguments: run("cut", *arguments, "--model", ball_cutter.directory)


def list_names(directory):
    return sorted(
        path.relative_to(directory).as_posix() for path in directory.rglob("[!.]*") if path.is_file()
    )


@pytest.mark.slow
def test_single_image_needs_no_model(run, tmp_path):
    status, out, err = run("cut", save_image(tmp_path / "a.jpg", IMAGE), "-o", "cut.png")
    assert (status, err) == (0, "")
    assert "cut.png" in out
    assert compute_mask_iou(load_image(tmp_path / "cut.png")[..., 3] > 127, BALL) > 0.9


@pytest.mark.slow
def test_directory_is_mirrored_and_matches_single_results(cut, tmp_path):
    save_ball_images(tmp_path / "in", 2)
    image = save_image(tmp_path / "in/зима/my 写真.v2.png", IMAGE)
    assert cut("in", "-o", "out", "--masks", "masks").status == cut(image, "-o", "alone.png").status == 0
    assert (
        list_names(tmp_path / "out")
        == list_names(tmp_path / "masks")
        == ["0.png", "1.png", "зима/my 写真.v2.png"]
    )
    alone = load_image(tmp_path / "alone.png")
    assert np.array_equal(load_image(tmp_path / "out/зима/my 写真.v2.png"), alone)
    assert np.array_equal(load_image(tmp_path / "masks/зима/my 写真.v2.png"), alone[..., 3])


@pytest.mark.slow
def test_crop_trims_to_object(cut, tmp_path):
    cut(save_image(tmp_path / "a.png", IMAGE), "-o", "cut.png", "--crop")
    (x0, y0, x1, y1), alpha = compute_box(BALL), load_image(tmp_path / "cut.png")[..., 3]
    assert alpha.shape == pytest.approx((y1 - y0, x1 - x0), abs=5)
    assert compute_box(alpha > 0) == (0, 0, *alpha.shape[::-1])


@pytest.mark.parametrize(
    ("name", "options", "color"),
    [
        ("cut.jpg", [], (255, 255, 255)),
        ("cut.png", ["--background", "#2040ff"], (32, 64, 255)),
        ("cut.png", ["--background", "wall.png"], (9, 99, 199)),
    ],
)
@pytest.mark.slow
def test_background_option_flattens_alpha(cut, tmp_path, name, options, color):
    save_image(tmp_path / "wall.png", np.full((7, 5, 3), (9, 99, 199), np.uint8))
    assert cut(save_image(tmp_path / "a.png", IMAGE), "-o", name, *options).status == 0
    result = load_image(tmp_path / name)
    assert tuple(result[3, 3]) == color
    assert np.median(abs(result.astype(int) - IMAGE)[BALL]) <= 2


@pytest.mark.slow
def test_image_without_object_gives_empty_result(cut, tmp_path):
    save_image(tmp_path / "in/wall.png", np.full((60, 80, 3), 200, np.uint8))
    status, out, err = cut("in", "-o", "out", "--masks", "masks", "--crop")
    assert (status, err) == (0, "")
    assert "No object found in in/wall.png" in out
    assert np.array_equal(load_image(tmp_path / "masks/wall.png"), np.zeros((60, 80)))


def test_least_confident_results_are_listed_in_order(run, tmp_path, monkeypatch):
    confidences = dict(zip("0123456789", (0.9, 0.8, 0.9, 0.35, 0.7, 0.9, 0.9, 0.15, 0.9, 0.6), strict=True))
    pixels = np.full((2, 2, 4), 255, np.uint8)
    monkeypatch.setattr(Cutter, "cut", lambda _, path, box, **clicks: Cutout(pixels, confidences[path.stem]))
    out = run("cut", save_ball_images(tmp_path / "in", 10), "-o", "out").out
    assert out.partition("least certain:")[2].split() == ["0.15", "out/7.png", "0.35", "out/3.png"]


@pytest.mark.filterwarnings("ignore::DeprecationWarning:pycocotools")
@pytest.mark.slow
def test_boxes_give_cutouts_masks_and_annotations(cut, tmp_path):
    image, ball, crate = draw_ball_and_crate(0)
    for name in "pair", "unboxed", "unlisted":
        save_image(tmp_path / f"in/{name}.png", image)
    objects = {"pair.png": [("ball", ball), ("crowd", ball | crate), ("crate", crate)], "unboxed.png": []}
    boxes = save_coco(tmp_path / "boxes.json", objects)
    status, _, err = cut("in", "-o", "out", "--boxes", boxes, "--masks", "masks")
    assert (status, err) == (0, "")
    assert list_names(tmp_path / "out") == ["instances.json", "pair-1.png", "pair-3.png"]

    written = json.loads((tmp_path / "out/instances.json").read_text())
    for annotation, truth in zip(written["annotations"][::2], (ball, crate), strict=True):
        mask = coco_mask.decode(annotation.pop("segmentation")) > 0
        assert compute_mask_iou(mask, truth) > 0.88
        assert annotation.pop("area") == mask.sum()
        assert np.array_equal(load_image(tmp_path / f"masks/pair-{annotation['id']}.png") > 127, mask)
    assert written == json.loads(boxes.read_text())


@pytest.mark.slow
def test_boxes_for_another_image_size_are_rejected(cut, tmp_path):
    save_image(tmp_path / "in/a.png", draw_grass_background(0, (80, 60)))
    status, _, err = cut(
        "in", "-o", "out", "--boxes", save_coco(tmp_path / "b.json", {"a.png": [("ball", BALL)]})
    )
    assert status == 1
    assert "a.png is 80 x 60" in err


@pytest.mark.slow
def test_image_formats_give_same_mask(cut, tmp_path):
    image, exif, directory = (
        Image.fromarray(IMAGE),
        Image.Exif(),
        save_image(tmp_path / "in/plain.png", IMAGE).parent,
    )
    exif[0x0112] = 6
    image.rotate(90, expand=True).save(directory / "rotated.JPG", exif=exif, quality=95)
    image.convert("CMYK").save(directory / "cmyk.tiff")
    image.convert("RGBA").save(directory / "opaque.webp", lossless=True)
    image.quantize(256).save(directory / "palette.png")
    assert cut("in", "-o", "out", "--masks", "masks").status == 0
    plain = load_image(tmp_path / "masks/plain.png")
    assert np.array_equal(load_image(tmp_path / "masks/opaque.png"), plain)
    for name in "rotated", "cmyk", "palette":
        assert compute_mask_iou(load_image(tmp_path / f"masks/{name}.png") > 127, plain > 127) > 0.95, name


@pytest.mark.slow
def test_invalid_files_are_named_and_skipped(cut, tmp_path):
    good = save_image(tmp_path / "in/good.jpg", IMAGE)
    bad = {"empty.png": b"", "text.jpg": b"words", "truncated.jpg": good.read_bytes()[:1500]}
    for name, content in (bad | {".hidden.jpg": b"", "notes.txt": b""}).items():
        (good.parent / name).write_bytes(content)
    Image.new("1", (12000, 11000)).save(good.parent / "huge.png")
    status, _, err = cut("in", "-o", "out")
    assert (status, list_names(tmp_path / "out")) == (1, ["good.png"])
    assert all(name in err for name in [*bad, "huge.png", "4 skipped"])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("in/a.png -o in/a.png", "replace the input"),
        ("in -o in", "replace the input"),
        ("in twin/a.jpg -o out", "both be written"),
        ("in -o out --masks out", "both be written"),
        ("in -o out --masks handmade", "--overwrite"),
        ("in -o one.png", "give a directory"),
        ("in/a.png -o a.gif", "Cannot write"),
        ("in -o out --background nocolour", "neither a color"),
        ("missing -o out", "does not exist"),
        ("empty -o out", "no images"),
    ],
)
def test_usage_error_is_raised_before_any_work(run, tmp_path, arguments, message):
    for name in "in/a.png", "twin/a.jpg", "handmade/a.png":
        save_image(tmp_path / name, IMAGE)
    (tmp_path / "empty").mkdir()
    before = {name: (tmp_path / name).read_bytes() for name in list_names(tmp_path)}
    status, out, err = run("cut", *arguments.split())
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert message in err
    assert {name: (tmp_path / name).read_bytes() for name in list_names(tmp_path)} == before


@pytest.mark.slow
def test_output_inside_input_directory_is_repeatable(cut, tmp_path):
    save_image(tmp_path / "in/a.png", IMAGE)
    save_image(tmp_path / "in/out/a.png", ~BALL)
    assert cut("in", "-o", "in/out", "--overwrite").status == cut("in", "-o", "in/out").status == 0
    assert list_names(tmp_path / "in") == ["a.png", "out/a.png"]
    assert load_image(tmp_path / "in/out/a.png").shape == (120, 160, 4)


@pytest.mark.parametrize(("option", "value"), [("--device", "cuda:99"), ("--model", "nowhere")])
def test_missing_device_or_model_gives_one_line_error(run, tmp_path, option, value):
    status, _, err = run("cut", save_image(tmp_path / "a.png", IMAGE), "-o", "out", option, value)
    assert (status, err.count("\n")) == (1, 1)
    assert value in err
    assert not (tmp_path / "out").exists()


@pytest.mark.slow
def test_boxes_keep_existing_masks(cut, tmp_path):
    image, ball, crate = draw_ball_and_crate(0)
    save_image(tmp_path / "in/a.png", image)
    boxes = save_coco(tmp_path / "boxes.json", {"a.png": [("ball", ball), ("crate", crate)]})
    document, triangle = json.loads(boxes.read_text()), [[10, 10, 60, 10, 10, 50]]
    document["annotations"][0]["segmentation"] = triangle
    boxes.write_text(json.dumps(document))
    assert cut("in", "-o", "out", "--boxes", boxes).status == 0
    existing, predicted = json.loads((tmp_path / "out/instances.json").read_text())["annotations"]
    assert existing == document["annotations"][0]
    expected_mask = coco_mask.decode(coco_mask.frPyObjects(triangle, 120, 160))[..., 0] * 255
    assert np.array_equal(load_image(tmp_path / "out/a-1.png")[..., 3], expected_mask)
    assert compute_mask_iou(coco_mask.decode(predicted["segmentation"]) > 0, crate) > 0.88


@pytest.mark.parametrize(
    ("file_name", "kind", "expected"),
    [("other.jpg", "ball", ["other.jpg", "a.png"]), ("a.png", "crowd", ["iscrowd=1"])],
)
@pytest.mark.slow
def test_boxes_without_any_object_are_an_error(cut, tmp_path, file_name, kind, expected):
    save_image(tmp_path / "in/a.png", IMAGE)
    boxes = save_coco(tmp_path / "boxes.json", {file_name: [(kind, BALL)]})
    status, _, err = cut("in", "-o", "out", "--boxes", boxes)
    assert status != 0 and not (tmp_path / "out").exists()
    assert all(text in err for text in expected)
