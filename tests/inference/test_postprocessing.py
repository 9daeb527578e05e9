import torch

from photograft.image.masks import compute_signed_distance
from photograft.inference.postprocessing import (
    compute_confidence,
    has_boundary_edge,
    suppress_uncertain_regions,
)
from tests.helpers.images import draw_ball_image


def make_square_logits(*squares):
    logits = torch.full((100, 100), -8.0)
    for x, y, length, value in squares:
        logits[y : y + length, x : x + length] = value
    return logits


def test_suppress_uncertain_regions_removes_only_small_uncertain_components():
    retained_squares = (10, 10, 40, 8), (70, 10, 4, 8), (60, 60, 20, 1)
    cleaned = suppress_uncertain_regions(make_square_logits(*retained_squares, (10, 80, 4, 1)))
    assert torch.equal(cleaned > 0, make_square_logits(*retained_squares) > 0)


def test_confidence_penalizes_top_and_side_borders_but_not_bottom():
    assert compute_confidence(make_square_logits((30, 55, 45, 8))) == 1
    assert round(compute_confidence(make_square_logits((0, 0, 45, 8))).item(), 2) == 0.7


def test_confidence_decreases_with_blur_and_fragmentation():
    distance = torch.tensor(compute_signed_distance(draw_ball_image(0)[1]))
    sharp, blurred = (8 * distance).clip(-9, 9), distance / 10
    scattered = sharp.clone()
    scattered[::3, ::3] = 9
    assert (
        compute_confidence(torch.full_like(distance, -9))
        == 0
        < compute_confidence(blurred)
        < compute_confidence(sharp)
        <= 1
    )
    assert compute_confidence(scattered) < compute_confidence(sharp) > 0.9


def test_confidence_is_lower_at_top_border_than_at_bottom():
    logits = torch.full((60, 80), -9.0)
    logits[30:, 10:70] = 9
    assert compute_confidence(logits.flip(0)) < compute_confidence(logits) == 1


def test_has_boundary_edge_is_false_on_uniform_image():
    image, mask = draw_ball_image(0)
    logits = torch.tensor(compute_signed_distance(mask))
    assert has_boundary_edge(torch.tensor(image), logits)
    assert not has_boundary_edge(torch.full(image.shape, 200).byte(), logits)
