import cv2
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from photograft.image.color import flatten_alpha
from photograft.image.masks import compute_mask_iou
from photograft.inference.matting import matte_array

RED, GREEN = np.array([200, 30, 40]), np.array([40, 190, 70])


def compute_disc_distance(side, radius=0.3):
    """Return the signed distance to the disc's boundary, as a fraction of `side`."""
    return radius - np.hypot(*((np.indices((side, side), np.float32) + 0.5) / side - 0.5))


def blend_colors(alpha, foreground, background):
    return np.rint(alpha[..., None] * foreground + (1 - alpha[..., None]) * background).astype(np.uint8)


ALPHA = (0.5 + compute_disc_distance(320) * 320 / 4).clip(0, 1)
IMAGE = blend_colors(ALPHA, RED, GREEN)


def make_coarse_logits(offset=0.0):
    """Return quarter-resolution logits whose boundary lies `offset` logit pixels outside the true one."""
    return (2 * (80 * compute_disc_distance(80) + offset)).clip(-9, 9)


def test_alpha_follows_soft_image_edge():
    alpha = matte_array(IMAGE, make_coarse_logits())[..., 3] / 255
    edge = (ALPHA > 0.25) & (ALPHA < 0.75)
    assert abs(alpha - ALPHA)[edge].mean() < 0.12
    assert (alpha[compute_disc_distance(320) > 0.02] == 1).all() and (
        alpha[compute_disc_distance(320) < -0.02] == 0
    ).all()


@pytest.mark.parametrize("offset", [-0.5, 0.5])
def test_image_edge_corrects_boundary(offset):
    logits = make_coarse_logits(offset)
    coarse_iou = compute_mask_iou(cv2.resize(logits, (320, 320)) > 0, ALPHA > 0.5)
    assert 1 - compute_mask_iou(matte_array(IMAGE, logits)[..., 3] > 127, ALPHA > 0.5) < (1 - coarse_iou) / 2


@pytest.mark.parametrize("offset", [0, 0.5])
@pytest.mark.parametrize("background_level", [0, 255], ids=["black", "white"])
def test_background_color_leaves_no_fringe(background_level, offset):
    rgba = matte_array(IMAGE, make_coarse_logits(offset))
    expected = blend_colors(rgba[..., 3] / 255, RED, background_level)
    assert abs(flatten_alpha(rgba, (background_level,) * 3).astype(int) - expected).max() < 30


def test_opaque_pixels_are_unchanged():
    image = IMAGE + np.random.default_rng(0).integers(20, size=IMAGE.shape, dtype=np.uint8)
    rgba = matte_array(image, make_coarse_logits())
    assert np.array_equal(rgba[..., :3][rgba[..., 3] == 255], image[rgba[..., 3] == 255])


def test_mask_is_kept_without_contrast():
    assert (
        compute_mask_iou(matte_array(np.zeros_like(IMAGE), make_coarse_logits())[..., 3] > 127, ALPHA > 0.5)
        > 0.98
    )


def test_background_color_inside_confident_object_stays_opaque():
    stripes = np.where(np.arange(320)[:, None, None] // 8 % 2, RED, GREEN)
    alpha = matte_array(blend_colors(ALPHA, stripes, GREEN), 4 * make_coarse_logits())[..., 3]
    assert alpha[compute_disc_distance(320) > 0.015].min() > 230


def test_thin_structure_is_preserved():
    image, logits = np.full((160, 160, 3), GREEN, np.uint8), np.full((40, 40), -6, np.float32)
    image[:, 80:88], logits[:, 20:22] = RED, 4
    alpha = matte_array(image, logits)[..., 3]
    assert alpha[:, 82:86].min() > 230 and alpha[:, :78].max() == alpha[:, 90:].max() == 0


@settings(derandomize=True, deadline=None, max_examples=60)
@given(*[st.tuples(st.integers(1, 60), st.integers(1, 60))] * 2)
def test_matting_accepts_any_image_and_logit_sizes(image_shape, logits_shape):
    rng = np.random.default_rng(0)
    image = rng.integers(256, size=(*image_shape, 3), dtype=np.uint8)
    logits = rng.normal(size=logits_shape).astype(np.float32)
    with np.errstate(all="raise", under="ignore"):
        assert matte_array(image, logits).shape == (*image_shape, 4)
    assert matte_array(image, abs(logits))[..., 3].min() == 255
    assert matte_array(image, -abs(logits))[..., 3].max() == 0
