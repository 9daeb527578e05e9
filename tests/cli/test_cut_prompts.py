"""`cut` with `--quality`, `--box`, `--point` and `--exclude`."""

import numpy as np
import pytest

from photograft import Cutter
from photograft.errors import ModelError
from photograft.image.masks import compute_mask_iou
from tests.cli.test_cut import in_scratch_directory, list_names  # noqa: F401
from tests.helpers.images import (
    compute_box,
    draw_ball_and_crate,
    draw_grass_background,
    load_image,
    save_image,
)

IMAGE, BALL, CRATE = draw_ball_and_crate(0)


def format_center(mask):
    return "{:.0f},{:.0f}".format(*np.argwhere(mask).mean(axis=0)[::-1])


@pytest.mark.slow
@pytest.mark.parametrize(("options", "uses_sam"), [([], True), (["--quality", "fast"], False)])
def test_quality_selects_sam(run, tmp_path, monkeypatch, options, uses_sam):
    monkeypatch.setattr("photograft.inference.sam_predictor.load_pretrained_weights", fail_sam_download)
    status, _, err = run("cut", save_image(tmp_path / "a.png", IMAGE), "-o", "cut.png", *options)
    assert (status, err) == ((1, "SAM cannot be downloaded.\n") if uses_sam else (0, ""))


def fail_sam_download(_):
    raise ModelError("SAM cannot be downloaded.")


@pytest.mark.slow
def test_box_applies_to_each_image_and_skips_those_outside(run, tmp_path):
    for name, image in {"a": IMAGE, "b": IMAGE, "small": draw_grass_background(0, (40, 30))}.items():
        save_image(tmp_path / f"in/{name}.png", image)
    box = compute_box(BALL)
    status, _, err = run("cut", "in", "-o", "out", "--quality", "fast", "--box", ",".join(map(str, box)))
    assert (status, list_names(tmp_path / "out")) == (1, ["a.png", "b.png"])
    assert "small.png: --box must overlap the 40 x 30 image" in err
    assert np.array_equal(load_image(tmp_path / "out/b.png"), Cutter(quality="fast").cut(IMAGE, box).pixels)


@pytest.mark.slow
def test_clicks_correct_mask_and_skip_images_outside(run, tmp_path):
    save_image(tmp_path / "in/a.png", IMAGE)
    save_image(tmp_path / "in/small.png", draw_grass_background(0, (40, 30)))
    clicks = "--point", format_center(CRATE), "--exclude", format_center(BALL)
    status, _, err = run("cut", "in", "-o", "out", "--quality", "fast", *clicks)
    assert (status, list_names(tmp_path / "out")) == (1, ["a.png"])
    assert "small.png: Each of --point must be x, y within the 40 x 30 image" in err
    assert compute_mask_iou(load_image(tmp_path / "out/a.png")[..., 3] > 127, CRATE) > 0.9


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--quality good", "--quality must be best or fast"),
        ("--box 1,2,3", "--box '1,2,3' is not a box"),
        ("--box 50,50,10,90", "--box must have x1 >= x0 + 1"),
        ("--box 160,0,300,90", "--box must overlap the 160 x 120 image"),
        ("--point 5", "--point '5' is not a point"),
        ("--exclude nan,5", "--exclude 'nan,5' is not a point"),
        ("--point 160,5", "--point must be x, y within"),
        pytest.param("--point 5,5 " * 65, "at most 64 times together, got 65", id="65 points"),
        ("--instances", "names one file"),
        ("--instances --point 5,5", "--instances selects the objects itself, so --point has no effect"),
        ("--instances --box 0,0,9,9", "so --box has no effect"),
        ("--boxes b.json --instances", "so --instances has no effect"),
        ("--boxes b.json --exclude 5,5", "so --exclude has no effect"),
    ],
)
def test_invalid_prompt_is_usage_error(run, tmp_path, options, message):
    status, out, err = run("cut", save_image(tmp_path / "a.png", IMAGE), "-o", "cut.png", *options.split())
    assert (status, out, list_names(tmp_path)) == (2, "", ["a.png"])
    assert message in err
