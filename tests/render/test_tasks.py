"""Placed items rest on their support and intersect nothing."""

import numpy as np
import pytest

from photograft.render.containers import make_bottle
from photograft.render.furniture import make_chair
from photograft.render.mesh import concatenate_meshes, make_lathe, make_struts, make_superellipse
from photograft.render.tasks import limit_basket_depth, place_bottle, place_chair


def make_cup(radius=1.0, height=1.2, floor=0.2):
    profile = [(0, 0), (radius, 0), (radius, height), (radius - 0.05, height), (radius - 0.05, floor)]
    return make_lathe([*profile, (0, floor)], make_superellipse(32))


@pytest.mark.parametrize("seed", range(8))
def test_place_bottle_rests_on_floor_inside_wall_and_extends_above_rim(seed):
    rng = np.random.default_rng(seed)
    x, y, z = place_bottle(make_cup(), make_bottle(rng), rng).triangles.T
    assert y.min() == pytest.approx(0.2, abs=0.005)
    assert np.hypot(x, z)[y < 1.2].max() < 0.95
    assert y.max() > 1.7


@pytest.mark.parametrize("seed", range(4))
def test_place_bottle_avoids_handle(seed):
    rng = np.random.default_rng(seed)
    basket = concatenate_meshes(
        make_cup(), make_struts((-1, 2, 0), (1, 2, 0), 0.1, 0.8, width_axis=(0, 1, 0))
    )
    _, y, z = place_bottle(basket, make_bottle(rng), rng).triangles.T
    assert not ((y > 1.95) & (np.abs(z) < 0.4)).any()


def test_limit_basket_depth_scales_only_deep_baskets():
    assert limit_basket_depth(make_cup(height=4)).compute_bounds()[1] == pytest.approx((1, 1.5, 1), abs=0.02)
    angles = np.linspace(0, np.pi, 12)
    arch = np.stack([np.cos(angles), 1.2 + np.sin(angles), 0 * angles], 1)
    basket_with_handle = concatenate_meshes(
        make_cup(), make_struts(arch[:-1], arch[1:], 0.2, width_axis=(0, 0, 1))
    )
    assert limit_basket_depth(basket_with_handle) is basket_with_handle


@pytest.mark.parametrize("seed", range(3))
def test_place_chair_overlaps_open_table_and_stops_at_closed_table(seed):
    rng = np.random.default_rng(seed)
    chair = make_chair(rng)
    open_table, closed_table = (make_struts((0, bottom, 0), (0, 0.75, 0), 1.2, 0.8) for bottom in (0.72, 0))
    assert -0.3 < place_chair(open_table, chair, rng).compute_bounds()[1][2] < 0
    assert -0.45 < place_chair(closed_table, chair, rng).compute_bounds()[1][2] < -0.4
