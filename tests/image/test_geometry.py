import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

from photograft.image.geometry import (
    compose_transforms,
    compute_box_center,
    compute_mask_box,
    compute_opaque_box,
    compute_transform_angle,
    compute_transform_scale,
    invert_transform,
    make_box_transform,
    make_resize_transform,
    make_similarity,
    transform_box,
    transform_points,
)
from tests.helpers.scenes import draw_block

points = st.tuples(st.floats(-200, 200), st.floats(-200, 200))
scales, angles = st.floats(0.1, 10), st.floats(-3, 3)
matrices = st.builds(make_similarity, points, points, scales, angles, st.booleans())
boxes = st.builds(
    lambda origin, w, h: (*origin, origin[0] + w, origin[1] + h), points, st.floats(1, 99), st.floats(1, 99)
)
deterministic = settings(derandomize=True, deadline=None, max_examples=30)


@deterministic
@given(points, points, scales, angles, st.booleans())
def test_similarity_parameters_round_trip(source, target, scale, angle, mirrored):
    matrix = make_similarity(source, target, scale, angle, mirrored)
    assert transform_points(matrix, source) == pytest.approx(target, abs=1e-6)
    assert (compute_transform_scale(matrix), compute_transform_angle(matrix)) == pytest.approx((scale, angle))
    assert (np.linalg.det(matrix[:, :2]) < 0) == mirrored


def test_positive_angles_are_clockwise():
    rotation_90 = make_similarity((0, 0), (0, 0), angle=np.pi / 2)
    assert transform_points(rotation_90, (1, 0)) == pytest.approx((0, 1))


@deterministic
@given(matrices, matrices, points)
def test_compose_transforms_applies_first_matrix_first(first, second, point):
    expected = transform_points(second, transform_points(first, point))
    assert transform_points(compose_transforms(first, second), point) == pytest.approx(expected, abs=1e-6)


@deterministic
@given(matrices)
def test_invert_transform_composes_to_identity(matrix):
    assert compose_transforms(matrix, invert_transform(matrix)) == pytest.approx(np.eye(2, 3), abs=1e-6)


@deterministic
@given(boxes, boxes)
def test_box_transform_maps_source_onto_target(source, target):
    matrix = make_box_transform(source, target)
    assert transform_box(matrix, source) == pytest.approx(target, abs=1e-6)


def test_pixel_centers_have_integer_coordinates():
    assert compute_box_center((0, 0, 1, 1)) == pytest.approx((0, 0))
    assert transform_points(make_resize_transform((2, 2), (4, 8)), (0, 0)) == pytest.approx((0.5, 1.5))


def test_transform_box_contains_all_corners():
    rotation_45 = make_similarity((-0.5, -0.5), (-0.5, -0.5), np.sqrt(2), np.pi / 4)
    assert transform_box(rotation_45, (-1, -1, 1, 1)) == pytest.approx((-2, -2, 2, 2))


@settings(derandomize=True, deadline=None, max_examples=60, database=None)
@given(arrays(np.uint8, array_shapes(min_dims=2, max_dims=2, max_side=12)))
def test_compute_mask_box_matches_nonzero_bounds(mask):
    for view in (mask, mask.T):
        ys, xs = np.nonzero(view > 127)
        assert compute_mask_box(view) == (
            (xs.min(), ys.min(), xs.max() + 1, ys.max() + 1) if len(xs) else None
        )


@pytest.mark.parametrize(
    ("inside", "halo", "box"), [(255, 100, (3, 3, 27, 19)), (60, 9, (3, 3, 27, 19)), (0, 0, None)]
)
def test_opaque_box_excludes_halo_but_keeps_translucent_object(inside, halo, box):
    layer = draw_block(margin=3)
    layer[..., 3] = np.where(layer[..., 3], inside, halo)
    assert compute_opaque_box(layer) == box
    assert compute_opaque_box(layer[..., :3]) == (0, 0, 30, 22)
