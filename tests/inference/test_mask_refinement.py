import numpy as np
import pytest
import torch

from photograft.image.geometry import get_image_size
from photograft.image.masks import compute_mask_iou, compute_signed_distance, dilate_mask
from photograft.image.resample import resize_image
from photograft.inference.linear_probe import CropFeatures
from photograft.inference.mask_refinement import refine_mask, refine_scores
from tests.helpers.images import draw_ball_image
from tests.inference.backbone import load_backbone


def to_mask(logits, image):
    return resize_image(np.asarray(logits), get_image_size(image)) > 0


def refine_arrays(*arrays):
    return refine_mask(*map(torch.tensor, arrays)).numpy()


def compute_coverage(crop, mask):
    return torch.from_numpy(resize_image(mask.astype(np.float32), crop.grid[::-1])).flatten()


@pytest.fixture(scope="module")
def ball_crop():
    image, mask = draw_ball_image(0)
    return CropFeatures.encode_crop(load_backbone(), torch.tensor(image), 224), mask


@pytest.mark.parametrize("error", [3, -3], ids=["halo", "too tight"])
def test_refine_mask_aligns_coarse_mask_with_edge(error):
    image, mask = draw_ball_image(1)
    coarse = dilate_mask(mask.view(np.uint8), error).view(bool)
    prior = (compute_signed_distance(coarse) / 4).clip(-6, 6)
    assert compute_mask_iou(coarse, mask) < 0.85
    assert compute_mask_iou(refine_arrays(image, prior, coarse, ~coarse) > 0, mask) > 0.96


def test_refine_mask_removes_isolated_pixels_without_edges():
    left = np.indices((60, 80))[1] < 40
    prior = np.where(left, 2, -2).astype(np.float32)
    prior[5::10, 5::10] *= -1
    assert (
        compute_mask_iou(refine_arrays(np.full((60, 80, 3), 128, np.uint8), prior, left, ~left) > 0, left)
        == 1
    )


@pytest.mark.slow
def test_refine_scores_exceeds_patch_resolution(ball_crop):
    crop, mask = ball_crop
    scores = torch.where(compute_coverage(crop, mask) > 0.05, 1.0, -1.0)
    assert compute_mask_iou(to_mask(crop.upsample_scores(scores), mask), mask) < 0.88
    assert compute_mask_iou(to_mask(refine_scores(crop, scores), mask), mask) > 0.94
