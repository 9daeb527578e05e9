import cv2
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from photograft.image.closed_form_matting import find_matting_box, matte_region
from photograft.image.color import flatten_alpha
from photograft.image.masks import compute_signed_distance

SIDE, CELL_SIZE, BROWN = 256, 4, (170, 120, 80)


def draw_disc(radius, side=SIDE):
    rows, columns = np.indices((side, side)) - side / 2 + 0.5
    return (radius + 0.5 - np.hypot(rows, columns)).clip(0, 1).astype(np.float32)


def draw_fur():
    alpha, rng = (draw_disc(70) * 255).astype(np.uint8), np.random.default_rng(0)
    for angle, length in zip(rng.uniform(0, 2 * np.pi, 220), rng.uniform(76, 92, 220), strict=True):
        tip = np.rint(SIDE / 2 + length * np.array([np.cos(angle), np.sin(angle)])).astype(int)
        cv2.line(alpha, (SIDE // 2, SIDE // 2), tip.tolist(), 255, 1, cv2.LINE_AA)
    return alpha / np.float32(255)


def run_matting(foreground, background, alpha, mask, cell_size=CELL_SIZE):
    image = np.rint(alpha[..., None] * foreground + (1 - alpha[..., None]) * background).astype(np.uint8)
    logits = (3 * compute_signed_distance(mask) / cell_size).clip(-10, 10)
    return matte_region(image, logits, cell_size, (0, 0, *alpha.shape[::-1]))


@pytest.mark.parametrize("backdrop", [(0, 230, 30), (20, 40, 230), (240, 0, 240), (255, 255, 255)])
def test_matting_leaves_no_backdrop_color_between_hairs(backdrop):
    alpha = draw_fur()
    rgba = run_matting(BROWN, backdrop, alpha, draw_disc(84) > 0.5)
    rim = (draw_disc(92) > 0) & (draw_disc(70) < 1)
    color_error = np.abs(flatten_alpha(rgba, BROWN).astype(int) - BROWN).max(2)
    assert (color_error[rim] > 20).mean() < 0.01
    assert np.abs(rgba[..., 3] / 255 - alpha)[rim].mean() < 0.08


def test_matting_recovers_a_blurred_edge():
    alpha = cv2.GaussianBlur(draw_disc(80), (0, 0), 2.5)
    rgba = run_matting(BROWN, (0, 230, 30), alpha, alpha > 0.5)
    is_mixed = (alpha > 0.2) & (alpha < 0.95)
    assert np.abs(rgba[..., 3] / 255 - alpha)[is_mixed].mean() < 0.08
    assert (rgba[is_mixed, 1] < rgba[is_mixed, 0]).all()


@pytest.mark.parametrize("label", [np.s_[100:160, :], np.s_[100:160, 100:160]], ids=["wrapped", "inset"])
def test_matting_keeps_a_white_label_on_white(label):
    alpha, colors = np.zeros((SIDE, SIDE), np.float32), np.full((SIDE, SIDE, 3), (30, 70, 180))
    alpha[30:226, 60:196], colors[label] = 1, 255
    rgba = run_matting(colors, 255, alpha, alpha > 0)
    assert rgba[34:222, 64:192, 3].min() == 255


def test_matting_keeps_the_white_of_an_eye_on_white():
    alpha, colors = draw_disc(90), np.full((SIDE, SIDE, 3), (215, 0, 10), np.uint8)
    for radius, level in (10, 0), (8, 255), (6, 0), (4, 255):
        cv2.circle(colors, (SIDE // 2 + 68, SIDE // 2), radius, (level,) * 3, -1)
    assert run_matting(colors, 255, alpha, alpha > 0.5)[draw_disc(87) == 1, 3].min() == 255


def test_matting_keeps_a_pale_rim_on_white():
    alpha = draw_disc(90)
    colors = np.where(draw_disc(80)[..., None] > 0.5, (30, 70, 180), (232, 232, 232))
    assert run_matting(colors, 255, alpha, alpha > 0.5)[draw_disc(87) == 1, 3].min() > 240


def test_matting_keeps_a_shaded_side_on_black():
    alpha, shading = draw_disc(90), np.linspace(2, -0.6, SIDE).clip(0, 1)[:, None, None]
    shading[SIDE // 2 + 66 :] = 0
    rgba = run_matting(shading * (150, 110, 170), 0, alpha, alpha > 0.5)
    assert rgba[draw_disc(82) == 1, 3].min() > 240


def test_matting_gives_a_hard_object_a_smooth_outline_on_gravel():
    gravel = cv2.GaussianBlur(np.random.default_rng(0).uniform(0, 255, (SIDE, SIDE, 1)), (0, 0), 0.6)[
        ..., None
    ]
    alpha = draw_disc(80)
    result = run_matting((120, 100, 95), gravel, alpha, draw_disc(81) > 0.5)[..., 3]
    assert result[draw_disc(77) == 1].min() == 255
    assert result[draw_disc(84) == 0].max() == 0


def test_matting_places_the_edge_at_full_resolution():
    alpha = draw_disc(300, side=900)
    rgba = run_matting(BROWN, (20, 40, 230), alpha, draw_disc(308, side=900) > 0.5, cell_size=24)
    assert np.abs(rgba[..., 3] / 255 - alpha).sum() / (2 * np.pi * 300) < 1  # mean displacement in pixels


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.integers(1, 60), st.integers(1, 60), st.floats(0.1, 30), st.integers(0, 100))
def test_matting_keeps_the_colors_of_opaque_pixels_at_any_size(width, height, cell_size, seed):
    rng = np.random.default_rng(seed)
    image, logits = rng.integers(256, size=(height, width, 3), dtype=np.uint8), rng.normal(1, 6, (4, 5))
    box = find_matting_box(logits > 0, cell_size, (width, height))
    rgba = matte_region(image, logits.astype(np.float32), cell_size, box)
    expected, is_opaque = image[box[1] : box[3], box[0] : box[2]], rgba[..., 3] == 255
    np.testing.assert_allclose(rgba[is_opaque, :3], expected[is_opaque], atol=1)
