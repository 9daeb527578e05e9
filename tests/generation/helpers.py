"""Flat-colored items and uniform bases, so that a pixel's color identifies its category."""

import json
import shutil
import subprocess
import sys

import cv2
import numpy as np
from hypothesis import settings

from photograft.io.coco import read_coco
from photograft.io.coco_masks import encode_mask
from tests.helpers.scenes import draw_block, get_marker_model, load_image, save_image

GRAY = (128, 128, 128)
COLORS = {"disc": (230, 20, 20), "ring": (20, 20, 230), "pair": (20, 230, 20)}
SIZE = (160, 120)
LARGE_ITEMS = ["--scale", "0.4,0.7"]
MARKER_POSITIONS = [(20, 18), (72, 44)]
ROBOFLOW_CATEGORIES = [
    {"id": 0, "name": "things", "supercategory": "none"},
    {"id": 1.0, "name": "car", "supercategory": "things"},
]
seeded = settings(derandomize=True, database=None, deadline=None, max_examples=50)


def make_item(kind, size=64):
    alpha, half = np.zeros((size, size), np.uint8), size // 2
    if kind == "pair":
        alpha[:, : half - 4] = alpha[half // 2 :, half + 4 :] = 255
    else:
        cv2.circle(alpha, (half, half), half - 1, 255, -1, cv2.LINE_AA)
        cv2.circle(alpha, (half, half), half // 3, 255 * (kind != "ring"), -1, cv2.LINE_AA)
    return np.dstack([np.full((size, size, 3), COLORS[kind], np.uint8), alpha])


def write_inputs(root, base_count=4, items_per_category=3, size=SIZE):
    """Write bases and items under `root`, and return their command-line options."""
    for index in range(base_count):
        save_image(root / f"bases/b{index}.png", np.full((*size[::-1], 3), np.add(GRAY, index), np.uint8))
    for kind in COLORS:
        for index in range(items_per_category):
            save_image(root / f"items/{kind}/{kind}{index}.png", make_item(kind, 64 + 4 * index))
    return ["--bases", root / "bases", "--items", root / "items"]


def write_coco(path, categories, annotations):
    images = [{"id": 1, "file_name": "b0.png"}]
    entries = [
        {"id": entry_id, "image_id": 1, "bbox": [0, 0, 160, 120], **entry}
        for entry_id, entry in enumerate(annotations, 7)
    ]
    path.write_text(json.dumps({"images": images, "annotations": entries, "categories": categories}))
    return path


def write_roboflow_inputs(root):
    options = write_inputs(root, base_count=0, items_per_category=4)
    for index in range(12):
        pixels = np.full((48, 64, 3), index, np.uint8)
        save_image(root / f"bases/s{index % 4}_jpg.rf.{index:032x}.png", pixels)
    return options


def write_annotated_inputs(root):
    """Write one base with four annotations: a full-image wall, a tiny polygon, a crowd and a bare box."""
    save_image(root / "bases/street.png", np.full((100, 100, 3), 128, np.uint8))
    save_image(root / "items/disc/a.png", make_item("disc", 80))
    save_image(root / "items/new/a.png", draw_block(80, 80, COLORS["ring"], margin=1))
    crowd = np.zeros((100, 100), bool)
    crowd[45:55, :56] = True
    entries = [
        {"category_id": 0, "segmentation": [[0, 0, 100, 0, 100, 100, 0, 100]]},
        {"category_id": 7, "segmentation": [[48, 48, 52, 48, 52, 52, 48, 52]]},
        {"category_id": 7, "segmentation": encode_mask(crowd), "iscrowd": 1},
        {"category_id": 30, "bbox": [-5, 0.5, 120, 99]},
    ]
    coco = {
        "images": [{"id": 0, "file_name": "street.png", "width": 100, "height": 100}],
        "annotations": [{"id": entry_id, "image_id": 0, **entry} for entry_id, entry in enumerate(entries)],
        "categories": [
            {"id": 30, "name": "disc"},
            {"id": 0, "name": "wall", "supercategory": "stuff"},
            {"id": 7, "name": "ant"},
        ],
    }
    (root / "coco.json").write_text(json.dumps(coco))
    return ["--bases", root / "bases", "--items", root / "items", "--annotations", root / "coco.json"], crowd


def copy_marker_model(category, factory, directory):
    shutil.copytree(get_marker_model(factory), directory)
    config = read_json(directory, "config.json")
    (directory / "config.json").write_text(json.dumps(config | {"category": category}))
    return directory


def read_json(directory, name="instances.json"):
    return json.loads((directory / name).read_bytes())


def iter_labeled_images(output_directory):
    """Yield each image with the category name and bool mask of each of its objects."""
    coco = read_coco(output_directory / "instances.json")
    for image in coco.images:
        masks = [
            (coco.categories[entry.category_id], entry.decode_mask(image.size_wh) > 0)
            for entry in image.annotations
        ]
        yield load_image(output_directory / "images" / image.file_name), masks


def segment_by_color(image):
    palette = np.array([GRAY, *COLORS.values()])
    nearest = ((image[:, :, None].astype(int) - palette) ** 2).sum(3).argmin(2)
    return {kind: nearest == index for index, kind in enumerate(COLORS, 1)}


def read_files(directory, hidden=False):
    files = (path for path in directory.rglob("*") if path.is_file() and (hidden or path.name[0] != "."))
    return {path.relative_to(directory).as_posix(): path.read_bytes() for path in files}


def start_process(*arguments, prelude="", **kwargs):
    program = f"{prelude}\nfrom photograft.cli import main\nmain()"
    command_line = [sys.executable, "-c", program, *map(str, arguments)]
    return subprocess.Popen(command_line, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, **kwargs)


def generate_expected_files(run, command, tmp_path, *options):
    assert run(*command, "-o", tmp_path / "expected", *options).status == 0
    return read_files(tmp_path / "expected")
