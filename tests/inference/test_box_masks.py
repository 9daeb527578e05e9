import numpy as np
import pytest

from photograft import Cutter
from tests.helpers.images import add_ball, add_crate, compute_box, draw_grass_background

pytestmark = pytest.mark.slow


def test_occluder_with_own_box_is_excluded_from_occluded_mask():
    image = draw_grass_background(0, (240, 180))
    crate, ball = add_crate(image, (120, 90), 60) > 0, add_ball(image, (120, 90), 25) > 0
    behind, front = Cutter(device="cpu", quality="fast").cut_boxes(
        image, [compute_box(crate), compute_box(ball)]
    )
    assert (front.mask[ball] > 127).mean() > 0.9
    assert (behind.mask[ball] > 127).mean() < 0.1
    assert (behind.mask[crate & ~ball] > 127).mean() > 0.85


def test_duplicate_boxes_both_return_the_object():
    image = draw_grass_background(0)
    ball = add_ball(image, (80, 60), 30) > 0
    for cutout in Cutter(device="cpu", quality="fast").cut_boxes(
        image, [compute_box(ball), np.add(compute_box(ball), (-1, 0, 1, 1))]
    ):
        assert (cutout.mask[ball] > 127).mean() > 0.9
