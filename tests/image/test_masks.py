import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from photograft.image.masks import (
    compute_mask_iou,
    compute_signed_distance,
    dilate_mask,
    inpaint_region,
    remove_small_regions,
)


def parse_mask(text):
    return np.array([[letter == "#" for letter in text]])


def test_compute_mask_iou_including_empty_masks():
    assert compute_mask_iou(parse_mask("###.."), parse_mask(".###.")) == 0.5
    assert compute_mask_iou(parse_mask("#."), parse_mask("..")) == 0
    assert compute_mask_iou(parse_mask(".."), parse_mask("..")) == 1


def test_remove_small_regions_is_relative_to_largest():
    assert np.array_equal(
        remove_small_regions(parse_mask("####.#.##........."), 0.5), parse_mask("####...##.........")
    )
    assert not remove_small_regions(parse_mask("..."), 0.5).any()


def test_inpaint_region_interpolates_and_preserves_known_pixels():
    ramp = np.tile(np.linspace(0, 250, 64).astype(np.uint8)[:, None], (48, 1, 3))
    region = np.zeros((48, 64), np.uint8)
    region[16:32, 20:44] = 1
    result = inpaint_region(np.where(region[..., None], np.uint8([255, 0, 255]), ramp), region)
    assert np.array_equal(result[region == 0], ramp[region == 0])
    assert abs(result.astype(int) - ramp).max() < 30


@settings(derandomize=True, deadline=None, max_examples=40)
@given(st.integers(1, 40), st.integers(1, 40), st.integers(0, 1600))
def test_inpaint_region_propagates_single_known_pixel(height, width, index):
    region = np.ones((height, width), np.uint8)
    region.flat[index % region.size] = 0
    image = np.where(region[..., None], np.uint8(0), np.uint8([10, 120, 250]))
    assert (inpaint_region(image, region) == (10, 120, 250)).all()


def test_dilate_mask_dilates_and_erodes():
    mask = np.pad(np.ones((3, 3), np.uint8), 4)
    assert [dilate_mask(mask, radius).sum() for radius in (-2, -1, 0, 2)] == [0, 1, 9, 49]


def test_signed_distance_is_positive_inside_and_finite():
    inside = np.indices((5, 6))[1] < 3
    assert compute_signed_distance(inside)[2] == pytest.approx([3, 2, 1, -1, -2, -3], rel=0.05)
    assert 0 < compute_signed_distance(inside | True).min() < 100
