"""Degenerate images and nonstandard COCO files, through the command line."""

import base64
import json
import re
from io import BytesIO
from pathlib import Path

import numpy as np
import pillow_heif
import pytest
from PIL import ExifTags, Image, ImageCms

from photograft.image.masks import compute_mask_iou
from tests.helpers.images import (
    compute_box,
    draw_ball_image,
    draw_grass_background,
    load_image,
    save_ball_images,
    save_image,
)
from tests.helpers.scenes import draw_block, draw_boot, draw_marker_scene, get_marker_model, write_scenes

pytestmark = pytest.mark.slow

IMAGE, BALL = draw_ball_image(40)
TRAIN = "train composer data -o model --config composer.toml --steps 1"
DEGENERATE = {
    "dot": draw_grass_background(0, (1, 1)),
    "strip": draw_grass_background(0, (10000, 20)),
    "flat": np.full((60, 80, 3), 99, np.uint8),
    "clear": np.zeros((60, 80, 4), np.uint8),
}


@pytest.fixture
def degenerate_images():
    for name, pixels in DEGENERATE.items():
        save_image(Path(f"in/{name}.png"), pixels)


def test_degenerate_images_are_cut_and_evaluated(run, ball_cutter, degenerate_images):
    status, stdout, stderr = run(
        "cut", "in", "-o", "out", "--masks", "truth", "--model", ball_cutter.directory
    )
    assert (status, stderr) == (0, "")
    for name, pixels in DEGENERATE.items():
        mask = load_image(f"truth/{name}.png")
        assert mask.shape == pixels.shape[:2]
        assert name == "strip" or (not mask.any() and f"No object found in in/{name}.png" in stdout)
    Path("in").rename("test")
    metrics = json.loads(run("evaluate", ball_cutter.directory, ".", "-o", "page.html", "--json").out)
    assert (metrics["count"], metrics["mae"]) == (4, 0)


@pytest.mark.parametrize(
    ("arguments", "result"), [("compose in big.png", "out/{}.png"), ("decompose in", "out/{}/labels.png")]
)
def test_degenerate_bases_keep_size_under_larger_item(
    run, tmp_path_factory, degenerate_images, arguments, result
):
    save_image(Path("big.png"), draw_boot(zoom=20))
    status, _, stderr = run(*arguments.split(), "-o", "out", "--model", get_marker_model(tmp_path_factory))
    assert status == 1 and "clear.png is fully transparent" in stderr and "1 skipped" in stderr
    for name in "dot", "strip", "flat":
        assert load_image(result.format(name)).shape[:2] == DEGENERATE[name].shape[:2]


def test_item_may_cover_whole_base(run):
    base, item = (
        save_image(Path("base.png"), draw_marker_scene()),
        save_image(Path("item.png"), draw_block(300, 300, margin=1)),
    )
    assert run("compose", base, item, "-o", "out.png", "--masks", "m", "--at=-99,-99,200,200").status == 0
    assert np.array_equal(load_image("m/base.png"), np.full((64, 96), 2))


def test_cutter_trains_on_only_non_blank_image(run, degenerate_images):
    Path("in/strip.png").unlink()
    arguments = "train", "cutter", "in", "-o", "model", "--config", "cutter.toml", "--steps", 1
    status, _, stderr = run(*arguments)
    assert (status, stderr.count("is blank")) == (1, 3) and "None of the images" in stderr
    assert not Path("model/config.json").exists()
    save_image(Path("in/ball.png"), IMAGE)
    assert "ball.png was added" in run(*arguments).out
    assert run("cut", "in/ball.png", "-o", "ball.png", "--model", "model").status == 0
    assert compute_mask_iou(load_image("ball.png")[..., 3] > 127, BALL) > 0.8


@pytest.mark.parametrize("mask", [BALL & False, BALL | True], ids=["nothing", "everything"])
def test_empty_or_full_prompt_masks_are_rejected(run, mask):
    save_image(Path("masks/0.png"), mask)
    images = save_ball_images(Path("in"), 1)
    status, _, stderr = run(
        "train", "cutter", images, "-o", "m", "--masks", "masks", "--config", "cutter.toml"
    )
    assert status == 1 and "mark nothing, or everything" in stderr


def test_label_map_encodings_are_accepted_and_invalid_examples_reported(run, tmp_path_factory):
    write_scenes(Path("data"), 4)
    palette = Image.fromarray(load_image("data/masks/00.png"))
    palette.putpalette([0, 0, 0, 128, 0, 0, 0, 128, 0])
    palette.save("data/masks/00.png")
    save_image(Path("data/masks/01.png"), load_image("data/masks/01.png") == 2)
    save_image(Path("data/masks/02.png"), load_image("data/masks/02.png") * 100)
    save_image(Path("data/bases/03.png"), np.zeros((64, 96, 4), np.uint8))
    trained = run(*TRAIN.split())
    assert "bases/03.png is fully transparent" in trained.err
    statistics = json.loads(Path("model/config.json").read_text())["statistics"]
    assert statistics["typical_size"] == pytest.approx(24 / 96, rel=0.02)
    for status, _, stderr in (
        trained,
        run("evaluate", get_marker_model(tmp_path_factory), "data", "-o", "page.html"),
    ):
        assert status == 1 and "02.png has the values 100, 200" in stderr
        assert "03" in stderr and "2 skipped" in stderr


@pytest.mark.parametrize(
    "arguments",
    [
        "train cutter empty -o out",
        "train composer empty -o out",
        "compose empty empty -o out --at 1,1,9,9",
        "decompose empty -o out --model {}",
        "evaluate {} empty -o page.html",
        "render chair-table -o out --meshes empty",
    ],
)
def test_empty_directory_gives_one_line_error(run, tmp_path_factory, arguments):
    Path("empty").mkdir()
    status, stdout, stderr = run(*arguments.format(get_marker_model(tmp_path_factory)).split())
    assert (status > 0, stdout, stderr.count("\n")) == (True, "", 1)
    assert "empty" in stderr and not Path("out").exists()


def test_base_encodings_give_same_composite(run):
    gray = draw_grass_background(0, (61, 47))[..., 1]
    image = Image.fromarray(gray).convert("RGB")
    save_image(Path("in/deep.png"), gray * np.uint16(257))
    image.save("in/plain.png")
    image.convert("L").save("in/grey.tif")
    image.convert("RGBA").save("in/opaque.png")
    image.save(
        "in/profiled.png", icc_profile=ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    )
    pillow_heif.from_pillow(image).save("in/phone.HEIC", quality=-1)
    assert (
        run(
            "compose", "in", save_image(Path("item.png"), draw_boot()), "-o", "out", "--at=50,20,74,36"
        ).status
        == 0
    )
    expected = load_image("out/plain.png").astype(int)
    assert expected.shape == (47, 61, 3)
    for name in "deep", "grey", "opaque", "profiled", "phone":
        assert abs(load_image(f"out/{name}.png") - expected).max() <= 2, name


def test_outputs_contain_no_input_exif(run, ball_cutter, tmp_path_factory):
    exif = Image.Exif()
    exif[ExifTags.Base.Artist] = "Secret Name"
    exif.get_ifd(ExifTags.IFD.GPSInfo)[ExifTags.GPS.GPSLatitude] = (48.0, 51.0, 29.0)
    write_scenes(Path("data"), 1)
    for path in Path("data").glob("*/*.png"):
        Image.fromarray(load_image(path)).save(path, exif=exif)
    Image.fromarray(IMAGE).save("photo.jpg", exif=exif, comment="Secret Name", xmp=b"<x>Secret Name</x>")
    model, pair = f"--model {get_marker_model(tmp_path_factory)}", "photo.jpg data/items/00.png"
    for arguments in (
        f"cut photo.jpg -o out/cut.png --masks out/masks --model {ball_cutter.directory} "
        "--background photo.jpg",
        *(f"compose {pair} -o out/c.{suffix} --heatmap {model}" for suffix in ("png", "jpg", "webp", "tif")),
        f"decompose photo.jpg -o out/parts {model}",
        f"evaluate {get_marker_model(tmp_path_factory)} data -o out/page.html",
        f"{TRAIN} -o out/model",
    ):
        assert run(*arguments.split()).status == 0
    files = {path: path.read_bytes() for path in Path("out").rglob("[!.]*.*")}
    images = [data for path, data in files.items() if path.suffix in (".png", ".jpg", ".webp", ".tif")]
    pages = b"".join(data for path, data in files.items() if path.suffix == ".html")
    images += map(base64.b64decode, re.findall(rb'base64,([^"]+)', pages))
    assert len(images) > 14
    assert not any(b"Secret" in data for data in [*files.values(), *images])
    assert not any(Image.open(BytesIO(data)).getexif().keys() & exif.keys() for data in images)


@pytest.fixture
def coco_dataset():
    """A COCO directory with the quirks of several annotation tools, a UTF-8 BOM and CRLF line endings."""
    for name in "sub/plain", "small":
        save_image(Path(f"data/images/{name}.png"), IMAGE)
    rotation_exif = Image.Exif()
    rotation_exif[ExifTags.Base.Orientation] = 6
    for name in "upright", "sideways":
        Image.fromarray(IMAGE).rotate(90, expand=True).save(
            f"data/images/{name}.jpg", exif=rotation_exif, quality=95
        )
    sizes = {"sub\\plain.png": (160.0, 120.0), "C:\\photos\\upright.jpg": (160, 120)}
    sizes |= {"sideways.jpg": (120, 160), "small.png": (80, 60)}
    images = [
        {"id": 7 * index, "file_name": name, "width": width, "height": height}
        for index, (name, (width, height)) in enumerate(sizes.items())
    ]
    x0, y0, x1, y1 = compute_box(BALL)
    ball = {"bbox": [x0 - 0.5, y0 - 0.5, x1 - x0 + 1, y1 - y0 + 1], "category_id": 0}
    annotations = [
        ball | {"id": 0, "image_id": 0, "segmentation": [[x0, y0, x1, y1]]},
        ball
        | {"id": 5, "image_id": 7, "segmentation": [[]], "bbox": [x0 - 4, y0 - 4, x1 - x0 + 8, 130 - y0]},
        ball | {"id": 6, "image_id": 7, "bbox": [200, 10, 20, 20]},
        ball | {"id": 8, "image_id": 14},
        ball | {"id": 9, "image_id": 21},
    ]
    document = {"images": images, "annotations": annotations, "categories": [{"id": 0, "name": "<b>all"}]}
    Path("data/instances.json").write_text(json.dumps(document, indent=1), "utf-8-sig", newline="\r\n")


@pytest.mark.parametrize(
    "arguments",
    [
        "cut data/images -o out --boxes data/instances.json --model {}",
        "train cutter data/images -o model --boxes data/instances.json --config cutter.toml --steps 1",
        f"{TRAIN} --cutter {{}}",
    ],
)
def test_coco_variants_of_annotation_tools_are_accepted(run, ball_cutter, coco_dataset, arguments):
    status, stdout, stderr = run(*arguments.format(ball_cutter.directory).split())
    assert status == 1 and "2 skipped" in stderr
    assert re.search("sideways.jpg .* EXIF rotation", stderr) and "small.png is 160 x 120 but" in stderr
    if arguments.startswith("cut"):
        for name in "sub/plain-0", "upright-5":
            assert compute_mask_iou(load_image(f"out/{name}.png")[..., 3] > 127, BALL) > 0.85
        assert "upright-6.png is empty" in stdout
        written = json.loads(Path("out/instances.json").read_text())["annotations"]
        assert written[0]["area"] == pytest.approx(BALL.sum(), rel=0.15)
    else:
        assert "Learning from 2 of the 4" in stdout or "Found 5 of '<b>all' in 4 images" in stdout
        assert "<b>" not in Path("model.report.html").read_text()
