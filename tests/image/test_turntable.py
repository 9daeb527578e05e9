"""Turntable rotations, visual hulls and symmetry tests."""

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from photograft.image.geometry import make_translation
from photograft.image.turntable import (
    VisualHull,
    estimate_elevation,
    has_symmetric_shape,
    has_symmetric_texture,
    make_relative_rotation,
    make_view_rotation,
)
from photograft.render.furniture import make_chair
from photograft.render.rasterizer import Viewport, render_mesh, to_camera_space

ANGLES = st.floats(-360, 360)


def draw_cylinder_views(decorate):
    """Return views of a banded cylinder under a side light. `decorate` draws on the front view."""
    views = {azimuth: np.zeros((128, 128, 4), np.uint8) for azimuth in range(0, 360, 45)}
    for view in views.values():
        view[10:118, 24:104] = 255
        view[10:118, 24:104, :3] = np.linspace(230, 150, 80)[:, None]
        view[20:28, 24:104, :3] //= 2
    decorate(views[0])
    return views


@given(ANGLES, ANGLES, st.floats(0, 60))
def test_relative_rotation_maps_one_view_to_another(azimuth, degrees, elevation):
    expected = make_view_rotation(azimuth + degrees, elevation)
    assert make_relative_rotation(degrees, elevation) @ make_view_rotation(
        azimuth, elevation
    ) == pytest.approx(expected, abs=1e-5)


def test_view_rotation_points_front_right_at_90_degrees_and_down_at_0():
    assert make_view_rotation(90, 0) @ (0, 0, 1) == pytest.approx((1, 0, 0), abs=1e-6)
    assert make_view_rotation(0, 30) @ (0, 0, 1) == pytest.approx((0, 0.5, 0.75**0.5), abs=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize(("elevation", "min_correlation"), [(9, 0.85), (33, 0.79)])
def test_silhouettes_determine_elevation_depth_and_symmetry(elevation, min_correlation):
    """A visual hull fills concavities, of which a higher camera sees more, so its depth is less accurate."""
    chair = make_chair(np.random.default_rng(1))
    viewport = Viewport.from_turntable(chair, elevation)
    layers = {
        azimuth: render_mesh(to_camera_space(chair, azimuth, elevation), viewport, 96)
        for azimuth in range(0, 360, 20)
    }
    silhouettes = {azimuth: layer.to_image()[..., 3].copy() for azimuth, layer in layers.items()}
    estimate, coverage = estimate_elevation([silhouettes])
    assert estimate == pytest.approx(elevation, abs=2) and coverage > 0.9
    depth = VisualHull.from_silhouettes(silhouettes, elevation).render_depth(40, make_translation(), (96, 96))
    is_opaque = (silhouettes[40] == 255) & np.isfinite(depth)
    true_depth = layers[40].depth_buffer.decode_depth().reshape(288, 288)[1::3, 1::3] / 3
    assert is_opaque.sum() > 0.95 * (silhouettes[40] == 255).sum()
    assert np.corrcoef(depth[is_opaque], true_depth[is_opaque])[0, 1] > min_correlation

    assert has_symmetric_shape([silhouettes])
    assert not has_symmetric_shape([{(azimuth + 40) % 360: alpha for azimuth, alpha in silhouettes.items()}])


@pytest.mark.parametrize(
    ("decorate", "expected"),
    [
        (lambda view: None, True),
        (lambda view: cv2.rectangle(view, (54, 60), (73, 80), (200, 0, 0, 255), -1), True),
        (lambda view: cv2.circle(view, (45, 70), 4, (200, 0, 0, 255), -1), False),
        (lambda view: cv2.putText(view, "SALE", (48, 70), 0, 0.4, (40, 40, 40, 255)), False),
    ],
)
def test_has_symmetric_texture_detects_lettering_and_logos(decorate, expected):
    assert has_symmetric_texture(draw_cylinder_views(decorate)) is expected
