"""The written COCO and YOLO files, checked against the pixels and with third-party readers."""

import os
import socket

import cv2
import numpy as np
import pytest
import supervision
import yaml
from PIL import Image
from pycocotools.coco import COCO

from photograft.image.masks import compute_mask_iou
from photograft.io.coco_masks import encode_mask
from tests.generation.helpers import (
    LARGE_ITEMS,
    SIZE,
    generate_expected_files,
    iter_labeled_images,
    make_item,
    read_files,
    read_json,
    segment_by_color,
    start_process,
    write_annotated_inputs,
    write_coco,
    write_inputs,
    write_roboflow_inputs,
)
from tests.helpers.scenes import draw_background, draw_block, load_image, save_image


@pytest.mark.slow
@pytest.mark.parametrize("options", [[], ["--rotate", 180, "--per-picture", 7, *LARGE_ITEMS]])
def test_labels_match_pixels_and_are_disjoint(run, tmp_path, options):
    status, stdout, _ = run(
        "generate", *write_inputs(tmp_path, size=(320, 240)), "-n", 8, "-o", tmp_path / "o", *options
    )
    assert status == 0 and "must not already show the items" in stdout
    ious = []
    for image, masks in iter_labeled_images(tmp_path / "o"):
        assert image.shape == (240, 320, 3) and sum(mask for _, mask in masks).max() == 1
        for kind, color_mask in segment_by_color(image).items():
            if kind_masks := [mask for name, mask in masks if name == kind]:
                ious.append(compute_mask_iou(np.any(kind_masks, 0), color_mask))
    assert np.mean(ious) > 0.97


def test_defaults_write_coco_with_three_items_per_image_and_report(reference_directory):
    names = sorted(path.name for path in reference_directory.glob("[!.]*"))
    assert names == ["contact-sheet.jpg", "images", "instances.json", "report.html"]
    assert sorted(path.name for path in reference_directory.glob("images/*")) == [
        f"{index:06}.jpg" for index in range(12)
    ]
    annotations = read_json(reference_directory)["annotations"]
    assert [entry["id"] for entry in annotations] == list(range(1, len(annotations) + 1))
    assert 2.5 <= len(annotations) / 12 <= 3.5
    disc_count = sum(entry["item"].startswith("disc/") for entry in annotations)
    assert f"disc (#1)</th><td>{disc_count} pasted; " in (reference_directory / "report.html").read_text()
    assert load_image(reference_directory / "contact-sheet.jpg").shape[1] > 4 * SIZE[0]


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("labels", ["masks", "polygons"])
def test_pycocotools_reads_equal_masks_from_rle_and_polygons(
    run, inputs, reference_directory, tmp_path, labels
):
    run("generate", *inputs, "-n", 12, "-o", tmp_path, "--labels", labels, *LARGE_ITEMS)
    coco, expected = (
        COCO(tmp_path / "instances.json"),
        [instance for _, instances in iter_labeled_images(reference_directory) for instance in instances],
    )
    for annotation, (name, mask) in zip(coco.anns.values(), expected, strict=True):
        assert isinstance(annotation["segmentation"], dict if labels == "masks" else list)
        assert coco.cats[annotation["category_id"]]["name"] == name == annotation["item"].split("/")[0]
        assert np.array_equal(coco.annToMask(annotation), mask) and annotation["area"] == mask.sum()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("format", "labels", "min_iou"),
    [
        ("coco", "masks", 1),
        ("coco", "polygons", 0.85),
        ("coco", "boxes", 0),
        ("yolo", "masks", 0.97),
        ("yolo", "boxes", 0),
    ],
)
@pytest.mark.filterwarnings("ignore:Loading COCO polygon")
def test_supervision_reads_each_object_and_class(
    run, inputs, reference_directory, tmp_path, format, labels, min_iou
):
    run("generate", *inputs, "-n", 12, "-o", tmp_path, "--format", format, "--labels", labels, *LARGE_ITEMS)
    names = ["images", "instances.json"] if format == "coco" else ["images", "labels", "data.yaml"]
    dataset = getattr(supervision.DetectionDataset, f"from_{format}")(
        *(str(tmp_path / name) for name in names)
    )
    for path, (_, expected) in zip(
        sorted(dataset.image_paths), iter_labeled_images(reference_directory), strict=True
    ):
        detections = dataset.annotations[path]
        assert [dataset.classes[index] for index in detections.class_id] == [name for name, _ in expected]
        for index, (_, mask) in enumerate(expected):
            x, y, width, height = cv2.boundingRect(mask.view(np.uint8))
            assert detections.xyxy[index] == pytest.approx(
                [x, y, x + width, y + height], abs=1 if min_iou else 0.01
            )
            assert not min_iou or compute_mask_iou(np.asarray(detections.mask[index]), mask) >= min_iou


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_base_labels_are_preserved_trimmed_or_dropped(run, tmp_path):
    options, crowd = write_annotated_inputs(tmp_path)
    output_directory = tmp_path / "out"
    status, stdout, _ = run(
        "generate", *options, "-n", 6, "-o", output_directory, "--per-picture", 1, "--scale", 0.7
    )
    assert status == 0 and "must not" not in stdout
    coco = COCO(output_directory / "instances.json")
    assert {entry_id: entry["name"] for entry_id, entry in coco.cats.items()} == {
        0: "wall",
        7: "ant",
        30: "disc",
        31: "new",
    }
    assert coco.cats[0]["supercategory"] == "stuff" and len(coco.anns) == len(coco.dataset["annotations"])
    for *base_entries, pasted in coco.imgToAnns.values():
        item_mask, by_id = coco.annToMask(pasted) > 0, {entry["category_id"]: entry for entry in base_entries}
        assert pasted["category_id"] == (30 if pasted["item"] == "disc/a.png" else 31)
        assert np.array_equal(coco.annToMask(by_id[0]), ~item_mask)
        assert by_id[30]["bbox"] == [0, 0.5, 100, 99] and by_id[30]["segmentation"] == []
        ants = [
            entry for entry in base_entries if entry["category_id"] == 7
        ]  # the tiny polygon is always occluded
        assert [entry["iscrowd"] for entry in ants] == [1] * bool((crowd & ~item_mask).any())
        assert all(np.array_equal(coco.annToMask(entry), crowd & ~item_mask) for entry in ants)


def test_size_scales_labels_and_yolo_reports_crowds(run, tmp_path):
    options, _ = write_annotated_inputs(tmp_path)
    _, stdout, _ = run(
        "generate",
        *options,
        "-n",
        1,
        "-o",
        tmp_path / "o",
        "--per-picture",
        0,
        "--size",
        50,
        "--format",
        "yolo",
        "--labels",
        "boxes",
    )
    assert load_image(tmp_path / "o/images/000000.jpg").shape == (50, 50, 3) and "1 crowd regions" in stdout
    assert np.loadtxt(tmp_path / "o/labels/000000.txt").tolist() == [
        [0, 0.5, 0.5, 1, 1], [1, 0.5, 0.5, 0.04, 0.04], [2, 0.5, 0.5, 1, 0.99]
    ]  # fmt: skip
    assert yaml.safe_load((tmp_path / "o/data.yaml").read_text())["names"] == ["wall", "ant", "disc", "new"]


def test_yolo_with_val_writes_label_file_per_image(run, inputs, tmp_path):
    run("generate", *inputs, "-n", 5, "-o", tmp_path, "--val", 0.2, "--format", "yolo")
    data = yaml.safe_load((tmp_path / "data.yaml").read_text())
    assert data == {"train": "images/train", "val": "images/val", "names": ["disc", "pair", "ring"]}
    assert [len(list(tmp_path.glob(f"images/{split}/*.jpg"))) for split in ("train", "val")] == [4, 1]
    for image_path in tmp_path.glob("images/*/*"):
        assert (tmp_path / "labels" / image_path.parent.name / f"{image_path.stem}.txt").read_text()


def test_yolo_without_val_holds_out_bases(run, tmp_path):
    options, output = [*write_roboflow_inputs(tmp_path), "-n", 12], tmp_path / "yolo"
    run("generate", *options, "-o", tmp_path / "coco")
    assert "validates on 3 images" in run("generate", *options, "-o", output, "--format", "yolo").out
    sources = {
        f"./images/{image['file_name']}": image["base"][:2]
        for image in read_json(tmp_path / "coco")["images"]
    }
    config = yaml.safe_load((output / "data.yaml").read_text())
    train, val = ((output / config[split]).read_text().split() for split in ("train", "val"))
    assert sorted(train + val) == sorted(sources) and all((output / path).is_file() for path in sources)
    assert not {sources[path] for path in train} & {sources[path] for path in val}


def test_yolo_with_one_base_has_no_val(run, tmp_path):
    result = run(
        "generate", *write_inputs(tmp_path, base_count=1), "-n", 2, "-o", tmp_path / "out", "--format", "yolo"
    )
    assert "add 'val: DIR'" in result.out
    assert yaml.safe_load((tmp_path / "out/data.yaml").read_text()).keys() == {"train", "names"}


def test_yolo_keeps_cvat_masks_and_reports_dropped_labels(run, tmp_path):
    mask = np.zeros(SIZE[::-1], bool)
    mask[30:90, 40:120] = True
    cvat_mask = {"segmentation": encode_mask(mask), "iscrowd": 1, "attributes": {"occluded": False}}
    annotations = [
        {"category_id": 1, "bbox": [40, 30, 80, 60], **cvat_mask},
        {"category_id": 1, "bbox": [900, 0, 5, 5]},
    ]
    path = write_coco(tmp_path / "coco.json", [{"id": 1, "name": "car"}], annotations)
    options = [
        *write_inputs(tmp_path, base_count=1),
        "--annotations",
        path,
        "--format",
        "yolo",
        "--labels",
        "boxes",
    ]
    result = run("generate", *options, "-n", 1, "-o", tmp_path / "out", "--per-picture", 0)
    assert np.loadtxt(tmp_path / "out/labels/000000.txt").tolist() == [0, 0.5, 0.5, 0.5, 0.5]
    assert "1 of the bases' 2 labels were dropped" in result.out


@pytest.mark.slow
def test_torch_is_not_imported_without_models(command):
    with start_process(*command, "-n", 2, prelude="import sys; sys.modules['torch'] = None") as process:
        assert (process.communicate()[1], process.returncode) == ("", 0)


@pytest.mark.slow
def test_two_ranks_write_same_files_as_single_process(run, command, tmp_path):
    expected = generate_expected_files(run, command, tmp_path, "-n", 9, "--val", 0.3)
    run(*command, "-n", 2, "--val", 0.3)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        rendezvous = {
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": str(probe.getsockname()[1]),
            "WORLD_SIZE": "2",
        }
    environments = [os.environ | rendezvous | {"RANK": rank, "LOCAL_RANK": rank} for rank in "01"]
    processes = [start_process(*command, "-n", 9, "--val", 0.3, env=env) for env in environments]
    try:
        main_output, worker_output = (process.communicate(timeout=120) for process in processes)
    finally:
        for process in processes:
            process.kill()
    assert [process.returncode for process in processes] == [0, 0], main_output[1] + worker_output[1]
    assert "Wrote 9 images" in main_output[0] and "Wrote" not in worker_output[0]
    assert read_files(tmp_path / "out") == expected


def test_foreign_files_are_preserved(run, command, tmp_path):
    conflicting_path = save_image(tmp_path / "out/images/000001.jpg", draw_background())
    unrelated_path = save_image(tmp_path / "out/images/holiday.jpg", draw_background())
    status, _, error = run(*command, "-n", 2)
    assert (
        status == 2
        and str(conflicting_path) in error
        and load_image(conflicting_path).shape == draw_background().shape
    )
    assert run(*command, "-n", 2, "--overwrite").status == 0 and unrelated_path.exists()


def test_outputs_are_upright_without_exif(run, tmp_path):
    options, exif = write_inputs(tmp_path, base_count=0), Image.Exif()
    exif[274], exif[271] = 6, "SecretCamera"
    save_image(tmp_path / "bases/turned.JPG", draw_background(), format="JPEG", exif=exif)
    run("generate", *options, "-n", 1, "-o", tmp_path / "out")
    with Image.open(tmp_path / "out/images/000000.jpg") as image:
        assert image.size == draw_background().shape[:2] and not image.getexif()
    all_bytes = b"".join(read_files(tmp_path / "out", hidden=True).values())
    assert b"SecretCamera" not in all_bytes and bytes(tmp_path) not in all_bytes


@pytest.mark.slow
@pytest.mark.parametrize(
    ("base_size", "item", "may_be_empty"),
    [
        ((1, 1), make_item("disc"), True),
        ((10_000, 20), make_item("disc"), False),
        ((30, 20), make_item("disc", 900), False),
        ((64, 48), draw_block(1, 1, margin=1), True),
        ((64, 48), draw_block(2000, 100, margin=1), True),
        ((64, 48), make_item("disc") // np.uint8([1, 1, 1, 4]), False),
    ],
    ids=["dot", "strip", "huge item", "dot item", "strip item", "glass"],
)
def test_degenerate_image_sizes(run, tmp_path, base_size, item, may_be_empty):
    options = write_inputs(tmp_path, base_count=1, items_per_category=0, size=base_size)
    save_image(tmp_path / "items/a.png", item)
    status, stdout, _ = run("generate", *options, "-n", 2, "-o", tmp_path / "out")
    assert status == 0
    for image, masks in iter_labeled_images(tmp_path / "out"):
        assert image.shape[1::-1] == base_size and all(mask.any() for _, mask in masks)
        assert masks or (may_be_empty and "contain no item" in stdout)
