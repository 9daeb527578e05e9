"""Writing labels in the COCO and YOLO formats."""

import json
import math

import cv2
import numpy as np
import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

from photograft.image.polygons import trace_center_polygons
from photograft.io.coco_masks import Rle, decode_mask
from photograft.io.coco_writer import encode_coco, make_annotation_entry
from photograft.io.yolo import encode_data_yaml, encode_labels
from photograft.structures import Label

SIZE = (23, 19)
masks = arrays(bool, array_shapes(min_dims=2, max_dims=2, max_side=12), fill=st.nothing()).filter(np.any)
labels = st.builds(Label, st.just(7), st.tuples(st.integers(0, 11), st.integers(0, 7)), masks)
deterministic = settings(derandomize=True, database=None, deadline=None, max_examples=60)


@deterministic
@given(labels, st.sampled_from(["masks", "polygons"]))
def test_coco_annotation_round_trips_any_mask(label, shape):
    entry = json.loads(json.dumps(make_annotation_entry(label, SIZE, shape)))
    segmentation = Rle(**entry["segmentation"]) if shape == "masks" else entry["segmentation"]
    mask = decode_mask(segmentation, SIZE)
    assert np.array_equal(mask > 0, label.to_full_mask(SIZE))
    assert (tuple(entry["bbox"]), entry["area"]) == (cv2.boundingRect(mask), np.count_nonzero(mask))


@deterministic
@given(labels, st.sampled_from([np.floor, np.round]))
def test_yolo_polygon_covers_every_component(label, to_pixel):
    (line,) = encode_labels([label], SIZE, {2: "a", 7: "b"}, as_boxes=False).decode().splitlines()
    index, *numbers = line.split()
    points = np.array(numbers, float).reshape(-1, 2)
    assert index == "1" and len(points) >= 3 and 0 <= points.min() <= points.max() <= 1
    filled = cv2.fillPoly(np.zeros(SIZE[::-1], np.uint8), [to_pixel(points * SIZE).astype(np.int32)], 1)
    expected = label.to_full_mask(SIZE)
    assert filled[expected].all() and cv2.boundingRect(filled) == cv2.boundingRect(expected.astype(np.uint8))
    if len(trace_center_polygons(label.local_mask)) == 1 and len(points) < 5:
        assert np.array_equal(filled, expected)


@settings(deterministic, max_examples=300)
@given(st.integers(1, 10_000), st.floats(0, 1), st.booleans(), st.booleans(), st.booleans())
@pytest.mark.slow
def test_yolo_coordinates_parse_within_range(width, fraction, at_right_edge, has_mask, as_boxes):
    length = max(fraction * width, 1e-4)
    column_count = math.ceil(length)
    start, column = (width - length, width - column_count) if at_right_edge else (0, 0)
    box = None if has_mask else (start, 0, start + length, 3)
    label = Label(1, (column, 0), np.ones((3, column_count), bool), annotated_box=box)
    fields = encode_labels([label], (width, 3), {1: "a"}, as_boxes).decode().split()[1:]
    for dtype in np.float32, np.float64:
        points = np.array(fields, dtype).reshape(-1, 2)
        if as_boxes:
            center, size = points
            points = np.array([center - size / 2, center + size / 2])
            assert size.min() > 0
            assert points == pytest.approx(np.reshape(label.box_xyxy, (2, 2)) / (width, 3), abs=2e-6)
        assert 0 <= points.min() <= points.max() <= 1


def test_yolo_polygon_preserves_hole():
    mask = np.ones((15, 15), bool)
    mask[4:11, 4:11] = False
    label = Label(1, (2, 2), mask)
    points = np.array(encode_labels([label], SIZE, {1: "a"}, False).split()[1:], float).reshape(-1, 2)
    filled = cv2.fillPoly(np.zeros(SIZE[::-1], np.uint8), [(points * SIZE).astype(np.int32)], 1)
    assert np.array_equal(filled, label.to_full_mask(SIZE))


@deterministic
@given(labels, labels)
def test_apply_occluder_subtracts_occluder_mask(label, occluder):
    assert np.array_equal(
        label.apply_occluder(occluder).crop_to_mask().to_full_mask(SIZE),
        label.to_full_mask(SIZE) & ~occluder.to_full_mask(SIZE),
    )


def test_yolo_boxes_are_center_and_size_without_crowds():
    box, crowd = Label(3, (10, 20), np.ones((40, 20), bool)), Label(3, (0, 0), np.ones((5, 5), bool), True)
    text = encode_labels([crowd, box], (100, 200), {3: "a"}, as_boxes=True)
    assert text == b"0 0.200000 0.200000 0.200000 0.200000\n"


@deterministic
@given(
    st.lists(
        st.text("aN01 :#'\"\\\n\0é猫😀") | st.sampled_from(["no", "1e3", "a: b", "# c", "null", "007"]),
        min_size=1,
    )
)
@pytest.mark.slow
def test_category_names_round_trip_as_strings(names):
    names_by_id = dict(enumerate(names, 5))
    assert yaml.safe_load(encode_data_yaml(names_by_id, "a", "b")) == {
        "train": "a",
        "val": "b",
        "names": names,
    }
    categories = [{"id": key, "name": name} for key, name in names_by_id.items()]
    assert json.loads(encode_coco([], categories))["categories"] == categories
