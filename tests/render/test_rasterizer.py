"""The rasterizer and the camera, against analytic geometry."""

import numpy as np
import pytest

from photograft.image.masks import BACKGROUND_LABEL, BASE_LABEL, ITEM_LABEL
from photograft.render.furniture import make_chair
from photograft.render.materials import Material
from photograft.render.mesh import make_lathe, make_slab, make_struts, make_superellipse
from photograft.render.rasterizer import (
    Viewport,
    composite_by_depth,
    compute_symmetry_order,
    rasterize_triangles,
    render_centered,
    render_mesh,
    to_camera_space,
)

RED, BLUE = Material((0.9, 0.0, 0.0)), Material((0.0, 0.0, 0.9))


def test_rasterize_triangles_matches_brute_force_barycentric_test():
    size = 48
    vertices = np.random.default_rng(0).uniform(-15, size + 15, (3, 3, 12)).astype(np.float32)
    rows, columns = np.divmod(np.arange(size * size), size)
    x, y, z = vertices.transpose(0, 2, 1)
    weights = np.linalg.inv(np.stack([x, y, np.ones_like(x)], 1)) @ [columns, rows, np.ones_like(rows)]
    depths = np.where((weights >= 0).all(1), np.einsum("fc,fcs->fs", z, weights), -np.inf)

    depth_buffer = rasterize_triangles(vertices, size)

    covered = depth_buffer.find_covered_samples()
    assert np.array_equal(covered, np.flatnonzero(np.isfinite(depths.max(0))))
    assert (depth_buffer.get_face_indices(covered) == depths.argmax(0)[covered]).mean() > 0.995
    assert np.allclose(depth_buffer.decode_depth()[covered], depths.max(0)[covered], atol=0.15)


def test_render_centered_sphere_is_watertight_and_antialiased_with_straight_alpha():
    angles = np.linspace(0, np.pi, 25)
    sphere = make_lathe(np.stack([np.sin(angles), -np.cos(angles)], 1), make_superellipse(48))
    image = render_centered(to_camera_space(sphere.apply_material(RED), 17, 25), 64)
    alpha = image[..., 3]
    assert (alpha[np.hypot(*np.mgrid[:64, :64] - 31.5) < 27.5] == 255).all()
    assert alpha.sum() / 255 == pytest.approx(np.pi * (0.9 * 32) ** 2, rel=0.01)
    edge = (alpha > 0) & (alpha < 128)
    assert edge.sum() > 40
    assert image[edge, 0].min() > 120
    assert image[20, 20, 0] > image[44, 44, 0] + 30  # lit from the upper left


def test_composite_by_depth_resolves_mutual_occlusion():
    viewport = Viewport(0, 0, 2)
    base = render_mesh(
        make_struts((-1, 0, 1), (1, 0, -1), 0.5, 0.1, width_axis=(0, 1, 0)).apply_material(RED), viewport, 32
    )
    item = render_mesh(
        make_struts((-1, 0, -1), (1, 0, 1), 0.5, 0.1, width_axis=(0, 1, 0)).apply_material(BLUE), viewport, 32
    )
    composite, labels = composite_by_depth(base, item)
    assert (labels[16, 8], labels[16, 24], labels[2, 16]) == (BASE_LABEL, ITEM_LABEL, BACKGROUND_LABEL)
    assert (composite[16, 8, :3].argmax(), composite[16, 24, :3].argmax()) == (0, 2)


def test_to_camera_space_rotates_front_to_the_right_at_azimuth_90():
    front_marker = make_struts((0, 0, 0.9), (0, 0, 1.1), 0.1)
    for azimuth, expected in [(0, (0, -0.5, 0.866)), (90, (1, 0, 0))]:
        assert np.allclose(
            np.mean(to_camera_space(front_marker, azimuth, 30).compute_bounds(), 0), expected, atol=0.01
        )


def test_compute_symmetry_order_of_round_square_oblong_and_asymmetric_meshes():
    def make_tabletop(exponent, z_radius):
        slab = make_slab(0.6, 0.7, 0.5, make_superellipse(48, exponent, z_radius))
        return slab.apply_material(Material((1, 1, 1)))

    meshes = (
        make_tabletop(2, 1),
        make_tabletop(200, 1),
        make_tabletop(200, 0.5),
        make_chair(np.random.default_rng(0)),
    )
    assert [compute_symmetry_order(mesh, 20) for mesh in meshes] == [36, 4, 2, 1]
