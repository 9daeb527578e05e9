"""`cut --instances`."""

import json
import subprocess
import sys

import cv2
import numpy as np
import pytest
from pycocotools.coco import COCO

from photograft import Cutout, Cutter
from photograft.image.masks import compute_mask_iou
from tests.cli.test_cut import in_scratch_directory, list_names  # noqa: F401
from tests.faults.ranks import get_loopback_interface
from tests.helpers.images import add_ball, draw_grass_background, load_image, save_image

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:pycocotools")


def make_squares(count):
    image = np.zeros((40, 120, 3), np.uint8)
    for index in range(count):
        image[5 + index : 25, 10 + 25 * index : 28 + 25 * index] = 200
    return image


@pytest.fixture
def cut(run, monkeypatch):
    """Run the command with a fake cutter: each nonzero region is an object, with a translucent border."""

    def cut_regions(_, image):
        count, labels = cv2.connectedComponents(image[..., 0].copy())
        masks = (np.uint8(255) * (labels == label) for label in range(1, count))
        return [Cutout(np.dstack([image, cv2.blur(mask, (3, 3))]), 0.9) for mask in masks]

    monkeypatch.setattr(Cutter, "cut_instances", cut_regions)
    return lambda *arguments: run("cut", *arguments, "--instances")


@pytest.mark.parametrize("options", [[], ["--crop"]])
def test_annotations_match_cutouts_and_masks(cut, tmp_path, options):
    for name, count in {"a": 2, "a-1": 1, "empty": 0, "sub/写真[1]": 1}.items():
        save_image(tmp_path / f"in/{name}.png", make_squares(count))
    status, out, err = cut("in", "-o", "out", "--masks", "masks", *options)
    assert (status, err) == (0, "") and "No object found in in/empty.png" in out
    names = ["a-1-1.png", "a-1.png", "a-2.png", "sub/写真[1]-1.png"]
    assert list_names(tmp_path / "masks") == names
    assert list_names(tmp_path / "out") == sorted([*names, "instances.json"])
    coco = COCO(tmp_path / "out/instances.json")
    assert len(coco.imgs) == 4
    assert sorted(annotation["cutout"] for annotation in coco.anns.values()) == names
    for annotation in coco.anns.values():
        source = load_image(tmp_path / "in" / coco.imgs[annotation["image_id"]]["file_name"])
        cutout, mask = (load_image(tmp_path / parent / annotation["cutout"]) for parent in ("out", "masks"))
        x, y, width, height = annotation["cutout_bbox"]
        region, label = np.s_[y : y + height, x : x + width], coco.annToMask(annotation)
        assert (mask.shape == label.shape) == (not options)
        assert np.array_equal(mask, cutout[..., 3]) and np.array_equal(label[region], mask > 127)
        assert np.array_equal(cutout[mask > 0, :3], source[region][mask > 0])
        assert (annotation["area"], annotation["bbox"]) == (label.sum(), list(cv2.boundingRect(label)))


@pytest.mark.parametrize(
    ("existing", "arguments", "message"),
    [
        ("out/a-3.png", "in -o out", "--overwrite"),
        ("masks/a-12.png", "in -o out --masks masks", "--overwrite"),
        ("in/a-2.png", "in -o in --overwrite", "replace the input"),
        ("wall/a-2.png", "in -o wall --background wall/a-2.png --overwrite", "replace the input"),
        ("in/a.jpg", "in -o out", "both be written"),
        ("other.png", "in -o out --masks out", "both be written"),
    ],
)
def test_conflict_is_rejected_before_any_work(cut, tmp_path, existing, arguments, message):
    save_image(tmp_path / "in/a.png", make_squares(3))
    content = save_image(tmp_path / existing, make_squares(1)).read_bytes()
    status, _, err = cut(*arguments.split())
    assert status == 2 and message in err
    assert list_names(tmp_path) == sorted(["in/a.png", existing])
    assert (tmp_path / existing).read_bytes() == content


def test_foreign_annotations_are_preserved(cut, tmp_path):
    save_image(tmp_path / "in/a.png", make_squares(1))
    (tmp_path / "in/instances.json").write_text("{}")
    assert cut("in", "-o", "in").status == 2
    assert (tmp_path / "in/instances.json").read_text() == "{}"


def test_second_run_deletes_only_its_own_stale_results(cut, tmp_path):
    save_image(tmp_path / "in/a.png", make_squares(4))
    save_image(tmp_path / "in/a-2.png", make_squares(1))
    cut("in", "-o", "out", "--masks", "masks")
    save_image(tmp_path / "in/a.png", make_squares(1))
    save_image(tmp_path / "out/a-4.png", make_squares(2))
    status, out, _ = cut("in", "-o", "out", "--masks", "masks", "--overwrite")
    assert status == 0 and "Deleted 5 files" in out
    assert list_names(tmp_path / "out") == ["a-1.png", "a-2-1.png", "a-4.png", "instances.json"]
    assert list_names(tmp_path / "masks") == ["a-1.png", "a-2-1.png"]


def test_output_in_input_directory_is_repeatable(cut, tmp_path):
    save_image(tmp_path / "in/a.png", make_squares(2))
    assert cut("in", "-o", "in").status == cut("in", "-o", "in").status == 0
    assert list_names(tmp_path / "in") == ["a-1.png", "a-2.png", "a.png", "instances.json"]


def test_generate_names_categories_by_directory(cut, run, tmp_path):
    save_image(tmp_path / "bases/base.png", draw_grass_background(0))
    for category in "coin", "tile":
        cut(save_image(tmp_path / f"{category}s.png", make_squares(2)), "-o", f"items/{category}", "--crop")
    status, out, err = run("generate", "--bases", "bases", "--items", "items", "-n", 2, "-o", "dataset")
    assert (status, err) == (0, "") and "No item categories" not in out
    categories = json.loads((tmp_path / "dataset/instances.json").read_text())["categories"]
    assert [category["name"] for category in categories] == ["coin", "tile"]


@pytest.mark.slow
def test_two_ranks_separate_objects_like_one_process(run, tmp_path, monkeypatch):
    for seed in range(2):
        image = draw_grass_background(seed)
        balls = add_ball(image, (45, 60), 30), add_ball(image, (120, 60), 24)
        save_image(tmp_path / f"in/{seed}.png", image)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", get_loopback_interface())
    torchrun = "-m torch.distributed.run --nproc-per-node 2 --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0"
    arguments = ["cut", "in", "-o", "out", "--instances", "--quality", "fast"]
    command = [sys.executable, *torchrun.split(), "--local-addr", "127.0.0.1", "-m", "photograft", *arguments]
    subprocess.run(command, check=True, timeout=300)

    def read_outputs():
        return {name: (tmp_path / "out" / name).read_bytes() for name in list_names(tmp_path / "out")}

    distributed_outputs = read_outputs()
    assert list(distributed_outputs) == ["0-1.png", "0-2.png", "1-1.png", "1-2.png", "instances.json"]
    for number, ball in enumerate(balls, 1):
        assert compute_mask_iou(load_image(tmp_path / f"out/1-{number}.png")[..., 3] > 127, ball) > 0.9
    assert run(*arguments).status == 0
    assert read_outputs() == distributed_outputs
