import numpy as np
import pytest
import torch

from photograft.image.resample import resize_image
from photograft.inference.linear_probe import (
    CropFeatures,
    compute_attention_seeds,
    compute_balanced_weights,
    compute_mask_seeds,
    compute_saliency_cues,
    compute_transition_matrix,
    diffuse_values,
    expand_box,
    fit_dual_coefficients,
    fit_probe,
    fit_single_image_probe,
    score_patches,
)
from tests.helpers.images import add_ball, draw_ball_image, draw_grass_background
from tests.inference.backbone import load_backbone


def make_vector(*values):
    return torch.tensor(values, dtype=torch.float64)


def compute_coverage(crop, mask):
    return torch.from_numpy(resize_image(mask.astype(np.float32), crop.grid[::-1])).flatten()


@pytest.fixture(scope="module")
def ball_crop():
    image, mask = draw_ball_image(0)
    return CropFeatures.encode_crop(load_backbone(), torch.tensor(image), 224), mask


def compute_broad_seeds(crop):
    transition = compute_transition_matrix(crop.compute_descriptors() @ crop.compute_descriptors().T)
    return compute_attention_seeds(compute_saliency_cues(crop, transition))[0]


@pytest.mark.slow
def test_dual_fit_matches_primal_fit(ball_crop):
    crop, seeds = ball_crop[0], compute_broad_seeds(ball_crop[0])
    kernel = crop.compute_descriptors() @ crop.compute_descriptors().T + 1
    direct = score_patches(fit_probe([crop], [seeds], ridge=0.1), crop)
    assert torch.allclose(kernel @ fit_dual_coefficients(kernel, seeds, ridge=0.1), direct, atol=1e-3)


@pytest.mark.slow
def test_attention_seeds_mark_foreground_and_background(ball_crop):
    crop, mask = ball_crop
    seeds, patch_coverage = compute_broad_seeds(crop), compute_coverage(crop, mask)
    assert (seeds[patch_coverage > 0.9] == 1).float().mean() > 0.8
    assert (seeds[patch_coverage == 0] == -1).float().mean() > 0.8


@pytest.mark.slow
def test_probe_generalizes_to_another_image(ball_crop):
    crop, mask = ball_crop
    probe = fit_probe([crop], [compute_mask_seeds(crop, mask * np.uint8(255))], ridge=0.01)
    image = draw_grass_background(5)
    mask = add_ball(image, (40, 40), 28)
    other_crop = CropFeatures.encode_crop(load_backbone(), torch.tensor(image), 224)
    scores, patch_coverage = score_patches(probe, other_crop), compute_coverage(other_crop, mask)
    assert scores[patch_coverage > 0.9].min() > 0
    assert (scores[patch_coverage == 0] < 0).float().mean() > 0.95


def test_balanced_weights_sum_to_half_per_class():
    weights = compute_balanced_weights(torch.tensor([1.0, 0, -1, -1, -1, -1]))
    assert weights.tolist() == [0.5, 0, 0.125, 0.125, 0.125, 0.125]


def test_diffuse_values_averages_similar_patches_only():
    descriptors = torch.eye(2)[[0, 0, 1, 1]]
    values = diffuse_values(
        torch.tensor([[1.0], [3], [10], [30]]),
        compute_transition_matrix(descriptors @ descriptors.T),
        steps=1,
    )
    assert values.flatten().tolist() == pytest.approx([3, 1, 30, 10], abs=0.1)


def test_expand_box_rounds_outward_and_clips():
    box = expand_box(make_vector(1.5, 10.5, 20.2, 30), make_vector(3, 4), make_vector(100, 32))
    assert box.tolist() == [0, 6, 24, 32]


def test_patch_centers_are_row_major_image_coordinates():
    crop = CropFeatures(
        make_vector(100, 10, 160, 50), torch.zeros(20, 30, 3).byte(), torch.zeros(6, 3, 384), torch.zeros(6)
    )
    assert crop.compute_patch_centers().tolist() == [[x, y] for y in (20, 40) for x in (110, 130, 150)]
    assert crop.compute_patch_offsets((110, 20, 150, 40))[[0, -1]].tolist() == [[-1, -1], [1, 1]]


def test_single_image_probe_prefers_small_object_to_attended_background():
    """Three patch classes: sky, a mountain with medium attention, and a bird with high attention."""
    classes = torch.zeros(16, 16, dtype=torch.long)
    classes[5:], classes[2:4, 7:9] = 1, 2
    tokens = torch.eye(384)[classes.flatten()][:, None].expand(-1, 3, -1)
    attention = torch.tensor([0.01, 1.0, 6.0])[classes.flatten()]
    crop = CropFeatures(
        make_vector(0, 0, 160, 160), torch.zeros(160, 160, 3).byte(), tokens, attention / attention.sum()
    )
    assert (compute_broad_seeds(crop)[classes.flatten() == 1] != -1).all()
    assert torch.equal(score_patches(fit_single_image_probe(crop), crop) > 0.15, classes.flatten() == 2)
