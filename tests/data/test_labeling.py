"""Labeling from label maps, change detection, a cutter and COCO annotations."""

import json

import cv2
import numpy as np
import pytest

from photograft import Composer, Cutter
from photograft.data.index import index_dataset
from photograft.errors import DataError, PhotograftError
from photograft.image.masks import compute_mask_iou
from photograft.io.coco_masks import encode_mask
from tests.helpers.scenes import (
    TINY_COMPOSER_CONFIG,
    RecordingProgress,
    compute_box,
    draw_background,
    draw_ball,
    draw_boot,
    load_dataset,
    load_image,
    paste_item,
    save_image,
    write_scenes,
)


def draw_rectangle(x0, y0, x1, y1):
    mask = np.zeros((64, 96), bool)
    mask[y0:y1, x0:x1] = True
    return mask


def write_coco(directory, annotations, pixels=None, count=1):
    pixels = draw_background() if pixels is None else pixels
    height, width = pixels.shape[:2]
    images = [
        {"id": index, "file_name": f"{index}.png", "width": width, "height": height} for index in range(count)
    ]
    for image in images:
        save_image(directory / "images" / image["file_name"], pixels)
    document = {
        "images": images,
        "annotations": [
            {"id": index, "image_id": 0, "category_id": 1} | annotation
            for index, annotation in enumerate(annotations)
        ],
        "categories": [{"id": 1, "name": "car"}, {"id": 2, "name": "tree"}],
    }
    (directory / "instances.json").write_text(json.dumps(document))


def make_polygon_annotation(x0, y0, x1, y1):
    return {"bbox": [x0, y0, x1 - x0, y1 - y0], "segmentation": [[x0, y0, x1, y0, x1, y1, x0, y1]]}


def make_compressed_annotation(x0, y0, x1, y1):
    return make_polygon_annotation(x0, y0, x1, y1) | {
        "segmentation": encode_mask(draw_rectangle(x0, y0, x1, y1) * np.uint8(255))
    }


def make_uncompressed_annotation(x0, y0, x1, y1):
    changes = np.flatnonzero(np.diff(draw_rectangle(x0, y0, x1, y1).T.ravel())) + 1
    counts = np.diff([0, *changes, 64 * 96]).tolist()
    return make_polygon_annotation(x0, y0, x1, y1) | {"segmentation": {"size": [64, 96], "counts": counts}}


@pytest.mark.parametrize("parts", [("masks", "bases", "items"), ("masks",), ("bases",), ("bases", "items")])
def test_items_are_located_on_bases_of_mixed_sizes(tmp_path, parts):
    boxes = write_scenes(tmp_path, 4, parts, sizes=[(96, 64), (60, 110)])
    data = load_dataset(tmp_path)
    assert not data.base_is_object
    assert sorted(example.labels.shape for example in data.examples) == [(64, 96)] * 2 + [(110, 60)] * 2
    item_boxes = sorted(instance.item.box for example in data.examples for instance in example.instances)
    assert np.array(item_boxes) == pytest.approx(np.array(sorted(boxes.values())), abs=0.8)
    for example in data.examples:
        assert (example.base is not None) == ("bases" in parts)
        assert example.instances[0].is_amodal == ("items" in parts)


@pytest.mark.parametrize(("item", "background"), [(255, 0), (2, 0), (2, 1)])
def test_scene_label_map_is_split_into_instances(tmp_path, item, background):
    lenses, other = (
        draw_rectangle(10, 10, 20, 20) | draw_rectangle(22, 10, 32, 20),
        draw_rectangle(60, 30, 80, 50),
    )
    save_image(tmp_path / "composites/a.png", draw_background())
    save_image(tmp_path / "masks/a.png", np.where(lenses | other, item, background).astype(np.uint8))
    [example] = load_dataset(tmp_path).examples
    assert (example.labels == 1 + (lenses | other)).all()
    assert [instance.visible.box for instance in example.instances] == [(10, 10, 32, 20), (60, 30, 80, 50)]


@pytest.mark.parametrize(
    ("labels", "reason"),
    [
        (np.ones((64, 96)), "no item"),
        (np.full((64, 96), 2), "both base and item"),
        (np.eye(9) * 255, "not the size"),
        (np.eye(64, 96) * 77, "77"),
    ],
)
def test_invalid_label_map_is_reported_and_skipped(tmp_path, labels, reason):
    write_scenes(tmp_path, 2, ["masks"])
    save_image(tmp_path / "masks/01.png", labels.astype(np.uint8))
    lines = RecordingProgress()
    assert len(load_dataset(tmp_path, progress=lines).examples) == 1
    [skipped] = lines.skipped
    assert "01.png" in skipped
    assert reason in skipped


@pytest.mark.parametrize(
    ("exposure", "camera_shift"),
    [(1, (0, 0)), (1.25, (0, 0)), (0.75, (0, 0)), (1, (2, -1.5)), (1.2, (-2.5, 1))],
)
def test_change_detection_tolerates_exposure_and_camera_shift(tmp_path, exposure, camera_shift):
    before = draw_background(size=(128, 96))
    camera = np.column_stack([np.eye(2), camera_shift])
    after = cv2.warpAffine(before, camera, (128, 96), borderMode=cv2.BORDER_REFLECT)
    after, mask = paste_item(after, draw_boot(2), [[1, 0, 40], [0, 1, 30]])
    save_image(tmp_path / "bases/a.jpg", before, quality=70)
    save_image(tmp_path / "composites/a.jpg", cv2.convertScaleAbs(after, alpha=exposure), quality=70)
    [example] = load_dataset(tmp_path).examples
    assert compute_mask_iou(example.labels == 2, mask) > 0.85
    assert cv2.absdiff(example.base.pixels, example.composite)[~mask, :3].mean() < 4


def test_item_alpha_fills_undetected_region(tmp_path):
    item, before = draw_boot(2), np.full((64, 96, 3), 150, np.uint8)
    item[26:34, 8:18, :3] = 150
    after, mask = paste_item(before, item, [[1, 0, 20], [0, 1, 10]])
    for part, pixels in {"composites": after, "bases": before, "items": item}.items():
        save_image(tmp_path / part / "a.png", pixels)
    assert compute_mask_iou(load_dataset(tmp_path).examples[0].labels == 2, mask) > 0.97


def test_unchanged_image_has_no_item(tmp_path):
    save_image(tmp_path / "bases/a.jpg", draw_background(), quality=60)
    save_image(tmp_path / "composites/a.jpg", draw_background(), quality=90)
    with pytest.raises(DataError, match="None of the composites"):
        load_dataset(tmp_path)


@pytest.mark.slow
def test_cutter_labels_composite(tmp_path):
    pixels, mask = draw_ball()
    save_image(tmp_path / "composites/a.png", pixels)
    with pytest.raises(DataError, match="`cutter`"):
        load_dataset(tmp_path)
    [example] = load_dataset(tmp_path, cutter=Cutter(device="cpu", quality="fast")).examples
    assert compute_mask_iou(example.labels == 2, mask) > 0.85


def test_coco_mask_encodings_yield_separate_instances(tmp_path):
    boxes = [(4, 4, 24, 20), (26, 6, 50, 30), (60, 10, 70, 50)]
    factories = make_polygon_annotation, make_compressed_annotation, make_uncompressed_annotation
    annotations = [make_annotation(*box) for make_annotation, box in zip(factories, boxes, strict=True)]
    write_coco(tmp_path, [*annotations, make_polygon_annotation(4, 40, 30, 60) | {"category_id": 2}], count=2)
    data = load_dataset(tmp_path, "car")
    [example] = data.examples
    assert [instance.visible.box for instance in example.instances] == boxes
    assert (example.labels == 1 + sum(draw_rectangle(*box) for box in boxes)).all()
    assert len(data.unpaired_bases) == 1


@pytest.mark.slow
def test_coco_boxes_without_masks_are_segmented(tmp_path):
    pixels, mask = draw_ball()
    x0, y0, x1, y1 = map(int, compute_box(mask))
    write_coco(tmp_path, [{"bbox": [x0, y0, x1 - x0, y1 - y0]}], pixels)
    [example] = load_dataset(tmp_path, "car").examples
    assert compute_mask_iou(example.labels == 2, mask) > 0.88  # the box itself gives 0.75


@pytest.mark.parametrize("has_mask", [True, False])
def test_crowd_region_becomes_ignore_mask(tmp_path, has_mask):
    crowd = (
        make_uncompressed_annotation(50, 20, 90, 60)
        | {"iscrowd": 1}
        | ({} if has_mask else {"segmentation": []})
    )
    write_coco(tmp_path, [make_polygon_annotation(4, 4, 24, 20), crowd, crowd | {"image_id": 1}], count=2)
    data = load_dataset(tmp_path, "car")
    [example] = data.examples
    assert [instance.visible.box for instance in example.instances] == [(4, 4, 24, 20)]
    assert ((example.ignore_mask > 0) == draw_rectangle(50, 20, 90, 60)).all()
    assert not data.unpaired_bases


@pytest.mark.parametrize("category", ["boat", None])
def test_unresolved_category_error_lists_categories(tmp_path, category):
    write_coco(
        tmp_path,
        [make_polygon_annotation(4, 4, 24, 20), make_polygon_annotation(4, 40, 30, 60) | {"category_id": 2}],
    )
    with pytest.raises(PhotograftError, match=r"car.*tree"):
        Composer.train(tmp_path, category=category, steps=1)


@pytest.mark.slow
def test_model_trained_on_coco_stores_category(tmp_path):
    write_coco(
        tmp_path, [make_polygon_annotation(4, 4, 24, 20), make_polygon_annotation(40, 30, 70, 50)], count=2
    )
    Composer.train(
        tmp_path,
        category="car",
        out=tmp_path / "m",
        steps=4,
        config=TINY_COMPOSER_CONFIG,
        progress=(lines := RecordingProgress()),
    )
    assert lines.messages[0].startswith("Found 2 of 'car' in 1 images, and 1 images with none")
    assert Composer.load(tmp_path / "m").category == "car"


def test_layer_files_provide_amodal_item_in_scene(tmp_path):
    write_scenes(tmp_path, 1, ["masks"])
    labels = load_image(tmp_path / "masks/00.png")
    x0, y0, x1, y1 = box = compute_box(labels == 2)
    save_image(tmp_path / "layers/00.item.png", np.dstack([draw_background(), (labels == 2) * np.uint8(255)]))
    save_image(tmp_path / "layers/00.base.png", draw_background())
    labels[y1 - 6 :] = 1
    save_image(tmp_path / "masks/00.png", labels)
    [example] = load_dataset(tmp_path).examples
    assert example.is_paired
    assert (example.instances[0].item.box, example.instances[0].visible.box) == (box, (x0, y0, x1, y1 - 6))


@pytest.mark.parametrize("part", ["base", "item"])
def test_transparent_layer_is_reported_and_skipped(tmp_path, part):
    write_scenes(tmp_path, 2, ["masks"])
    save_image(tmp_path / f"layers/01.{part}.png", np.zeros((64, 96, 4), np.uint8))
    lines = RecordingProgress()
    assert len(load_dataset(tmp_path, progress=lines).examples) == 1
    [skipped] = lines.skipped
    assert f"01.{part}.png is fully transparent" in skipped


def test_unused_annotations_are_counted(tmp_path):
    write_coco(
        tmp_path,
        [
            make_polygon_annotation(4, 4, 24, 20),
            make_polygon_annotation(40, 40, 42, 42),
            {"caption": "no location"},
        ],
    )
    load_dataset(tmp_path, "car", progress=(lines := RecordingProgress()))
    assert any(line.startswith("1 annotations are left out") for line in lines.messages)
    assert (
        index_dataset(tmp_path, "car", has_cutter=False)
        .summary_lines[-1]
        .startswith("1 annotations with no bbox")
    )
