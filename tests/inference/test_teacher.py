import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from photograft.image.geometry import get_image_size
from photograft.image.masks import compute_mask_iou
from photograft.image.resample import resize_image
from photograft.inference import teacher
from photograft.inference.teacher import SecondPassConfig, find_crop_box, paste_logits, predict_teacher_logits
from tests.helpers.images import add_ball, compute_box, draw_grass_background
from tests.inference.backbone import load_backbone


def to_mask(logits, image):
    return resize_image(np.asarray(logits), get_image_size(image)) > 0


def make_vector(*values):
    return torch.tensor(values, dtype=torch.float64)


@pytest.mark.slow
def test_second_pass_improves_small_object(monkeypatch):
    image = draw_grass_background(2, (640, 480))
    mask = add_ball(image, (400, 200), 30)
    two_pass_iou = compute_mask_iou(
        to_mask(predict_teacher_logits(load_backbone(), torch.tensor(image), 224), image), mask
    )
    monkeypatch.setattr(teacher, "CONFIG", SecondPassConfig(max_area_fraction=0))
    assert two_pass_iou > max(
        0.9,
        compute_mask_iou(
            to_mask(predict_teacher_logits(load_backbone(), torch.tensor(image), 224), image), mask
        ),
    )


@pytest.mark.parametrize("logit", [-9, 9])
def test_find_crop_box_rejects_empty_and_full_masks(logit):
    assert not find_crop_box(torch.full((100, 100), float(logit)), make_vector(400, 400))[1]


@settings(derandomize=True, deadline=None, max_examples=40)
@given(st.integers(0, 190), st.integers(0, 140), st.integers(1, 10), st.integers(1, 10), st.integers(1, 9))
def test_find_crop_box_contains_foreground(x, y, width, height, zoom):
    logits = np.full((150, 200), -9, np.float32)
    logits[y : y + height, x : x + width] = 9
    (x0, y0, x1, y1), is_useful = find_crop_box(torch.tensor(logits), make_vector(200, 150) * zoom)
    assert is_useful
    assert 0 <= x0 <= x * zoom < (x + width) * zoom <= x1 <= 200 * zoom
    assert 0 <= y0 <= y * zoom < (y + height) * zoom <= y1 <= 150 * zoom


@settings(derandomize=True, deadline=None, max_examples=40)
@given(st.integers(0, 200), st.integers(0, 100), st.integers(20, 100), st.integers(20, 100))
def test_paste_logits_restores_crop_position(x, y, width, height):
    box = (x, y, x + width, y + height)
    logits = paste_logits(torch.full((120, 120), 5.0), make_vector(*box), make_vector(300, 200)).numpy()
    assert compute_box(logits > 0) == box
