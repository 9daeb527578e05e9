from types import SimpleNamespace

import numpy as np
import pytest

from photograft.device import select_device
from photograft.image.masks import compute_mask_iou, dilate_mask
from photograft.inference.sam_predictor import Proposal, SamPredictor
from photograft.training.label_refinement import encode_subject_region, refine_logits
from tests.helpers.images import draw_ball_image


def make_logits(*boxes):
    logits = np.full((64, 64), -10, np.float32)
    for x0, y0, x1, y1 in boxes:
        logits[y0:y1, x0:x1] = 10
    return logits


@pytest.mark.parametrize(
    ("coarse_boxes", "expected_boxes"),
    [
        pytest.param([(8, 8, 42, 42)], [(10, 10, 40, 40)], id="thick outline"),
        pytest.param([(10, 10, 60, 40)], [(10, 10, 60, 40)], id="touching second object"),
        pytest.param([(8, 8, 42, 42), (50, 2, 55, 60)], [(10, 10, 40, 40), (50, 2, 55, 60)], id="unmatched"),
        pytest.param([(45, 45, 60, 60)], [(45, 45, 60, 60)], id="no match"),
        pytest.param([], [], id="empty"),
    ],
)
def test_refinement_takes_outline_from_proposal_and_keeps_other_objects(coarse_boxes, expected_boxes):
    region = SimpleNamespace(decode_prompts=lambda _: [Proposal(make_logits((10, 10, 40, 40)), 1, 1)])
    refined = refine_logits(region, make_logits(*coarse_boxes))
    np.testing.assert_array_equal(refined > 0, make_logits(*expected_boxes) > 0)


@pytest.mark.slow
def test_sam_corrects_dilated_mask():
    (image, mask), size = draw_ball_image(0), (160, 120)
    coarse = np.where(dilate_mask(mask.view(np.uint8), 3), np.float32(3), -3)
    region = encode_subject_region(SamPredictor(select_device("cpu")), image, coarse, 256)
    refined = region.paste_logits(refine_logits(region, region.crop_logits(coarse, size)), size, size)
    assert compute_mask_iou(coarse > 0, mask) < 0.85 < 0.93 < compute_mask_iou(refined > 0, mask)
