import cv2
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from photograft.image.color import premultiply_alpha
from photograft.image.geometry import get_image_size, make_resize_transform, make_translation
from photograft.image.resample import (
    compute_size_for_area,
    limit_area,
    limit_longest_side,
    resize_channels,
    resize_image,
    warp_image,
    warp_rgba,
)
from tests.helpers.scenes import compute_box, draw_background, draw_block

sizes = st.tuples(st.integers(1, 200), st.integers(1, 200))


@settings(derandomize=True, deadline=None)
@given(sizes, sizes, st.sampled_from([(), (3,), (4,)]))
def test_resize_image_reaches_size_and_preserves_constant_color(source_size, target_size, channels):
    result = resize_image(np.full((*source_size[::-1], *channels), 255, np.uint8), target_size)
    assert result.shape == (*target_size[::-1], *channels)
    assert result.min() >= 254


@pytest.mark.parametrize("size_wh", [(16, 16), (23, 17)])
def test_resize_image_antialiases_stripes(size_wh):
    stripes = np.tile(np.uint8([0, 0, 255, 255]), (256, 64))
    assert abs(resize_image(stripes, size_wh) - 127.5).max() < 25


def test_resize_image_premultiplies_but_resize_channels_does_not():
    pair = np.uint8([[[200, 0, 0, 255], [0, 200, 0, 0]]])
    assert resize_image(pair, (1, 1))[0, 0] == pytest.approx([200, 0, 0, 128], abs=1)
    assert resize_channels(pair, (1, 1))[0, 0] == pytest.approx([100, 100, 0, 128], abs=1)


def test_size_limits_preserve_aspect_ratio_and_never_upscale():
    image = np.zeros((100, 400), np.uint8)
    assert [get_image_size(limit_longest_side(image, side)) for side in (1, 40, 900)] == [
        (1, 1),
        (40, 10),
        (400, 100),
    ]
    assert [get_image_size(limit_area(image, side)) for side in (20, 900)] == [(40, 10), (400, 100)]


@settings(derandomize=True)
@given(st.integers(1, 20000), st.integers(1, 20000))
def test_compute_size_for_area_respects_area_multiple_and_aspect_limit(width, height):
    result_width, result_height = compute_size_for_area((width, height), 336, multiple=14)
    assert result_width % 14 == result_height % 14 == 0
    assert result_width * result_height == pytest.approx(336**2, rel=0.1)
    assert result_width / result_height == pytest.approx(np.clip(width / height, 1 / 8, 8), rel=0.1)


def test_large_odd_sized_image_matches_area_filter():
    image = cv2.resize(np.random.default_rng(0).integers(256, size=(9, 9, 3), dtype=np.uint8), (1503, 1001))
    expected = cv2.resize(image, (90, 60), interpolation=cv2.INTER_AREA)
    assert cv2.absdiff(resize_image(image, (90, 60)), expected).max() <= 4


def test_warp_image_copies_pixels_under_integer_translation():
    warped = warp_image(draw_background(), make_translation(5, 3), (96, 64))
    assert (warped[3:, 5:] == draw_background()[:-3, :-5]).all()
    assert not warped[:3].any()


@pytest.mark.parametrize("size", [(20, 20), (20, 300)])
def test_warp_image_antialiases_stripes(size):
    stripes = np.tile(np.array([255, 0, 0], np.uint8), (300, 100))
    downscaled = warp_image(stripes, make_resize_transform((300, 300), size), size)
    assert downscaled[1:-1, 1:-1].astype(int) == pytest.approx(85, abs=10)


@pytest.mark.parametrize("side", [20, 100, 400])
def test_warp_image_does_not_shift_when_scaling(side):
    mask = np.zeros((200, 200), np.uint8)
    mask[40:100, 80:180] = 255
    warped = warp_image(mask, make_resize_transform((200, 200), (side, side)), (side, side))
    assert compute_box(warped > 127) == tuple(np.multiply((80, 40, 180, 100), side) // 200)


def test_warp_rgba_excludes_hidden_color():
    layer = draw_block(color=(255, 0, 0), margin=4)
    layer[layer[..., 3] == 0] = 0, 255, 0, 0
    warped = warp_rgba(layer, make_translation(0.5, 0.5), (32, 24))
    assert warped[10, 4, 3] in (127, 128)
    assert (warped[warped[..., 3] > 0, :3] == (255, 0, 0)).all()


def test_premultiply_alpha_handles_rgb_and_rgba():
    assert premultiply_alpha(np.uint8([[[200, 100, 0, 51]]])).tolist() == [[[40, 20, 0, 51]]]
    assert premultiply_alpha(np.uint8([[[200, 100, 0]]])).tolist() == [[[200, 100, 0, 255]]]
