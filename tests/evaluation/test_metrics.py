"""Mask, pixel and distribution metrics on inputs with known values."""

import numpy as np
import pytest
import scipy.linalg

from photograft.evaluation.metrics import (
    compute_fid,
    compute_kid,
    compute_mask_metrics,
    compute_pixel_metrics,
)


def draw_square(left, side=100):
    mask = np.zeros((300, 400), np.uint8)
    mask[100 : 100 + side, left : left + side] = 255
    return mask


def test_mask_metrics_of_perfect_missing_and_empty_masks():
    ground_truth, empty = draw_square(100), draw_square(0, 0)
    assert (
        compute_mask_metrics(ground_truth, ground_truth)
        == compute_mask_metrics(empty, empty)
        == {"iou": 1, "boundary_f": 1, "mae": 0}
    )
    assert compute_mask_metrics(empty, ground_truth) == pytest.approx(
        {"iou": 0, "boundary_f": 0, "mae": 1 / 12}
    )


def test_mask_metrics_of_half_shifted_mask():
    # Half of the top and of the bottom agree, and four pixels of tolerance at each of their four ends.
    expected = {"iou": 1 / 3, "boundary_f": (100 + 16) / 396, "mae": 1 / 12}
    assert compute_mask_metrics(draw_square(150), draw_square(100)) == pytest.approx(expected, abs=0.003)


def test_boundary_f_score_tolerates_small_shift_but_not_extra_component():
    assert compute_mask_metrics(draw_square(103), draw_square(100))["boundary_f"] == 1
    assert compute_mask_metrics(draw_square(50) | draw_square(250), draw_square(50))[
        "boundary_f"
    ] == pytest.approx(2 / 3)


def test_mask_metrics_ignore_unknown_region_of_trimap():
    ground_truth = draw_square(100) | draw_square(200) & 128
    for mask in draw_square(100), draw_square(100) | draw_square(200):
        assert compute_mask_metrics(mask, ground_truth) == {"iou": 1, "boundary_f": 1, "mae": 0}


def test_mask_metrics_use_128_in_soft_ground_truth():
    metrics = compute_mask_metrics(
        np.array([[255, 0, 0, 0]], np.uint8), np.array([[255, 128, 127, 0]], np.uint8)
    )
    assert (metrics["iou"], metrics["mae"]) == pytest.approx((0.5, 0.25))


def test_pixel_metrics_omit_ssim_for_small_images():
    black = np.zeros((9, 9, 3), np.uint8)
    assert compute_pixel_metrics(black, black) == {"l1": 0, "ssim": 1}
    assert compute_pixel_metrics(black[:2], black[:2] + 51) == {"l1": 0.2}


def test_fid_matches_covariance_formula():
    rng = np.random.default_rng(0)
    first, second = rng.normal(0, 1, (40, 5)), rng.normal(1, 2, (30, 5))
    a, b = np.cov(first.T), np.cov(second.T)
    expected = np.square(first.mean(0) - second.mean(0)).sum() + np.trace(
        a + b - 2 * scipy.linalg.sqrtm(a @ b)
    )
    assert compute_fid(first, second) == pytest.approx(expected)
    assert compute_fid(first, first) == pytest.approx(0, abs=1e-9)


def test_kid_matches_closed_form():
    assert compute_kid(np.array([[0.0], [1]]), np.array([[1.0], [2]])) == 1 + 27 - 2 * (1 + 1 + 8 + 27) / 4
