from unittest.mock import patch

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from photograft.errors import PictureError
from photograft.image.compositing import AffineMap, CompositingParams, VisibilityMap, render_composite
from photograft.image.geometry import get_image_size, make_resize_transform, make_similarity, make_translation
from photograft.image.resample import warp_image
from photograft.inference.matting import matte_array
from tests.helpers.scenes import RED, compute_box, draw_background, draw_block, draw_boot, paste_item

BLUE = (0, 0, 200)
NEIGHBOR_OFFSETS = [(y, x) for y in (-1, 0, 1) for x in (-1, 0, 1)]


def make_constant_visibility(value, size=(96, 64)):
    return VisibilityMap(np.full((8, 8), value, np.float32), make_resize_transform((8, 8), size), matte_array)


def test_integer_translation_equals_paste():
    base, item = draw_background(), draw_boot()
    pixels, labels, base_matrix = render_composite(base, item, CompositingParams(make_translation(30, 20)))
    expected, mask = paste_item(base, item, make_translation(30, 20))
    assert (pixels == expected).all()
    assert (labels == 1 + mask).all()
    assert (base_matrix == make_translation()).all()
    assert (base == draw_background()).all()
    assert (item == draw_boot()).all()


def test_uncovered_pixels_are_unchanged():
    base, matrix = draw_background(), make_similarity((14, 10), (48.3, 30.6), 1.7, 0.5)
    pixels, labels, _ = render_composite(base, draw_boot(), CompositingParams(matrix, relight=np.invert))
    _, footprint = paste_item(
        base, np.maximum.reduce([np.roll(draw_boot(), (y, x), (0, 1)) for y, x in NEIGHBOR_OFFSETS]), matrix
    )
    assert (pixels[~footprint] == base[~footprint]).all()
    assert (labels == 2).sum() == pytest.approx((draw_boot()[..., 3] > 0).sum() * 1.7**2, rel=0.03)


@pytest.mark.parametrize(("alpha", "label"), [(51, 1), (204, 2)])
def test_translucent_item_blends_and_larger_weight_sets_label(alpha, label):
    item = np.full((4, 4, 4), (250, 0, 0, alpha), np.uint8)
    pixels, labels, _ = render_composite(
        np.full((4, 4, 3), BLUE, np.uint8), item, CompositingParams(make_translation())
    )
    assert pixels[1, 1] == pytest.approx(np.array([250 * alpha, 0, 200 * (255 - alpha)]) / 255, abs=1.5)
    assert (labels == label).all()


@pytest.mark.parametrize(("x", "box"), [(-10, (0, 5, 14, 21)), (90, (90, 5, 96, 21)), (500, None)])
def test_scene_base_keeps_size(x, box):
    pixels, labels, _ = render_composite(
        draw_background(), draw_block(), CompositingParams(make_translation(x, 5))
    )
    assert pixels.shape == (64, 96, 3)
    assert compute_box(labels == 2) == box if box else (pixels == draw_background()).all()


def test_object_base_expands_to_item_without_its_margin():
    base = draw_block(20, 20, BLUE, margin=1)
    pixels, labels, base_matrix = render_composite(
        base, draw_block(30, 8, margin=50), CompositingParams(make_translation(-55, -54))
    )
    assert (base_matrix == make_translation(5, 4)).all()
    assert pixels.shape == (26, 30, 4)
    assert compute_box(labels == 2) == (0, 0, 30, 8)
    assert (pixels[8:, 5:27] == base[4:]).all()
    assert ((labels > 0) == (pixels[..., 3] == 255)).all()


def test_canvas_expansion_is_limited():
    with pytest.raises(PictureError, match="120 megapixels"):
        render_composite(
            draw_block(margin=1), draw_block(), CompositingParams(make_translation(20_000, 20_000))
        )


@pytest.mark.parametrize(("logit", "label", "color"), [(8, 2, RED), (-8, 1, BLUE)])
def test_visibility_applies_only_to_overlap(logit, label, color):
    params = CompositingParams(
        make_translation(-10, 10), visibility=make_constant_visibility(logit, (22, 22))
    )
    pixels, labels, _ = render_composite(draw_block(20, 20, BLUE, margin=1), draw_block(24, 8), params)
    assert (labels[10:18, 11:24] == label).all()
    assert (pixels[10:18, 11:24] == (*color, 255)).all()
    assert (pixels[10:18, :11] == (*RED, 255)).all()
    assert (labels[10:18, :11] == 2).all()


def test_visibility_stays_in_base_frame_after_expansion():
    logits = np.repeat(np.float32([[8], [-8]]), 10, 0).repeat(20, 1)
    params = CompositingParams(
        make_translation(10, -30),
        visibility=VisibilityMap(logits, make_resize_transform((20, 20), (42, 42)), matte_array),
    )
    _, labels, _ = render_composite(draw_block(40, 40, BLUE, margin=1), draw_block(10, 70), params)
    assert compute_box(labels == 2) == pytest.approx((10, 0, 20, 30 + 21), abs=1)


def test_shadow_affects_base_and_harmonization_affects_item():
    base, shadow = (
        np.full((64, 96, 3), 200, np.uint8),
        AffineMap(np.full((10, 40), 0.25, "f"), make_translation(20, 30)),
    )
    _, expected_labels, _ = render_composite(base, draw_block(), CompositingParams(make_translation(30, 20)))
    pixels, labels, _ = render_composite(
        base, draw_block(), CompositingParams(make_translation(30, 20), shadow=shadow, relight=np.invert)
    )
    base[30:40, 20:60] = 150
    base[20:36, 30:54] = np.subtract(255, RED)
    assert (pixels == base).all()
    assert (labels == expected_labels).all()


@settings(derandomize=True, deadline=None)
@given(st.integers(1, 6), st.integers(1, 6), st.sampled_from([3, 4]), st.integers(0, 999))
def test_render_composite_matches_two_layer_alpha_formula(width, height, channels, seed):
    rng = np.random.default_rng(seed)
    base, item = rng.integers(256, size=(2, height, width, 4), dtype=np.uint8)
    base[..., 3], item[..., 3], front = rng.choice(np.uint8([0, 100, 255]), (3, height, width))
    base_alpha, item_alpha = base[..., 3:] / 255 if channels == 4 else 1, item[..., 3:] / 255
    item_weight = item_alpha * (1 - (1 - front[..., None] / 255) * base_alpha)
    base_weight = base_alpha * (1 - front[..., None] / 255 * item_alpha)
    with patch("photograft.image.compositing.upsample_visibility") as upsample_mock:
        upsample_mock.side_effect = lambda region, visibility: warp_image(
            front, visibility.matrix, get_image_size(region)
        )
        pixels, labels, _ = render_composite(
            base[..., :channels],
            item,
            CompositingParams(make_translation(), VisibilityMap(front, make_translation(), matte_array)),
        )
    alpha = pixels[..., 3:] / 255 if channels == 4 else 1
    assert np.allclose(
        pixels[..., :3] * alpha, item_weight * item[..., :3] + base_weight * base[..., :3], atol=2
    )
    assert np.allclose(alpha, item_weight + base_weight, atol=0.003)
    assert (labels[..., None] == (1 + (item_weight > base_weight)) * (item_weight + base_weight >= 0.5)).all()
