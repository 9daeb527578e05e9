"""The transforms from a base and an item to the networks' inputs."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from photograft.base_kind import OBJECT_BASE, SCENE_BASE
from photograft.config import DatasetStatistics
from photograft.image.color import premultiply_alpha
from photograft.image.geometry import make_similarity, make_translation, transform_box
from photograft.image.resample import warp_image
from photograft.inference.placement_views import compute_view_transform
from photograft.inference.windows import compute_pair_window, warp_to_window
from photograft.structures import Layer
from tests.helpers.scenes import draw_background, draw_block, draw_boot

points = st.tuples(st.floats(-100, 200), st.floats(-100, 200))
similarities = st.builds(
    make_similarity, points, points, st.floats(0.2, 5), st.floats(-1.5, 1.5), st.booleans()
)
deterministic = settings(derandomize=True, deadline=None, max_examples=30)
SCENE_STATISTICS = DatasetStatistics(
    base_is_object=False,
    placement_extent=1.5,
    has_rotation=False,
    typical_size=1,
    typical_log_aspect_ratio=0,
    has_occlusion=False,
    has_shadow=False,
    has_only_erased_bases=False,
)


@deterministic
@given(st.integers(1, 5000), st.integers(1, 5000), st.booleans())
def test_view_transform_contains_base_and_keeps_aspect_ratio(width, height, base_is_object):
    matrix, size = compute_view_transform(
        (0, 0, width, height), SCENE_STATISTICS.apply_overrides({"base_is_object": base_is_object}), 160
    )
    assert matrix[:, :2] == pytest.approx(matrix[0, 0] * np.eye(2))
    box = np.reshape(transform_box(matrix, (0, 0, width, height)), (2, 2)) / size
    assert box.mean(0) == pytest.approx(0.5)
    assert (box[1] - box[0]).max() == pytest.approx(1 / 1.5 if base_is_object else 1)


@deterministic
@given(similarities, st.booleans())
def test_pair_window_contains_item_and_object_base(transform, base_is_object):
    base, item = Layer(draw_block(90, 60, margin=1), make_translation()), Layer(draw_boot(), transform)
    matrix = compute_pair_window(base, item, OBJECT_BASE if base_is_object else SCENE_BASE, 32)
    boxes = np.array([transform_box(matrix, layer.box) for layer in [item, base][: 1 + base_is_object]])
    assert 0 < boxes.min() < 8
    assert boxes.min() + boxes.max() == pytest.approx(32)


@deterministic
@given(points, st.floats(0.8, 4), st.floats(-1, 1))
def test_warp_to_window_matches_uncropped_warp(center, scale, angle):
    matrix = make_similarity(np.divide(center, 2), (16, 16), scale, angle)
    expected = warp_image(premultiply_alpha(draw_background()), matrix, (32, 32)).astype(int)
    assert (
        np.abs(warp_to_window(Layer(draw_background(), make_translation()), matrix, 32) - expected).max() <= 9
    )
