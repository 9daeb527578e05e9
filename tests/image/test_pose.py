"""Conversions between poses, matrices and boxes."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from photograft.image.geometry import (
    compose_transforms,
    compute_box_iou,
    make_similarity,
    make_translation,
    transform_box,
)
from photograft.image.pose import ItemGeometry, transform_poses
from tests.helpers.scenes import draw_boot

points = st.tuples(st.floats(-100, 200), st.floats(-100, 200))
poses = st.builds(lambda at, *rest: np.array([*at, *rest]), points, st.floats(1, 6), st.floats(-1.5, 1.5))
similarities = st.builds(
    make_similarity, points, points, st.floats(0.2, 5), st.floats(-1.5, 1.5), st.booleans()
)
deterministic = settings(derandomize=True, deadline=None, max_examples=30)


@pytest.mark.parametrize(("has_rotation", "anchor"), [(True, (13.5, 9.5)), (False, (13.5, 17.5))])
def test_anchor_is_center_with_rotation_and_bottom_center_without(has_rotation, anchor):
    pose = ItemGeometry.from_rgba(draw_boot(), has_rotation).to_pose(make_translation())
    assert pose == pytest.approx((*anchor, np.log(24 * 16) / 2, 0))


@deterministic
@given(poses, st.booleans())
def test_poses_matrices_and_boxes_agree(pose, has_rotation):
    geometry = ItemGeometry.from_rgba(draw_boot(), has_rotation)
    assert geometry.to_pose(geometry.to_matrix(pose)) == pytest.approx(pose, abs=1e-6)
    upright = geometry.to_matrix(pose * [1, 1, 1, 0])
    assert geometry.compute_boxes(pose) == pytest.approx(transform_box(upright, geometry.box), abs=1e-6)


@deterministic
@given(poses, similarities)
def test_transform_poses_matches_composed_matrices(pose, transform):
    geometry = ItemGeometry.from_rgba(draw_boot(), True)
    expected = geometry.to_pose(compose_transforms(geometry.to_matrix(pose), transform))
    assert transform_poses(pose, transform) == pytest.approx(expected, abs=1e-6)


def test_compute_box_iou_of_identical_overlapping_and_disjoint_boxes():
    others = np.array([[0, 0, 2, 2], [1, 0, 3, 2], [5, 5, 6, 6]])
    assert compute_box_iou(others[:1], others)[0] == pytest.approx([1, 1 / 3, 0])
