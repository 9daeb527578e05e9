from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch

from photograft.config import CutterSettings
from photograft.device import select_device
from photograft.inference import cutter_model
from photograft.models.tensor_ops import resize_tensor
from tests.helpers.images import add_ball, draw_grass_background


def make_student(logit):
    """A student that segments red pixels at a resolution of 48."""

    def predict_logits(image, _):
        return resize_tensor(torch.where(image[..., 1] < image[..., 0], 1.0, -1.0), (48, 48)) * logit

    return SimpleNamespace(predict_logits=predict_logits)


@pytest.mark.parametrize(
    ("logit", "threshold", "uses_teacher"), [(10, 0.5, False), (1, 0.5, True), (1, 0, False)]
)
def test_teacher_runs_only_below_confidence_threshold(monkeypatch, logit, threshold, uses_teacher):
    monkeypatch.setattr(cutter_model, "predict_teacher_logits", teacher := Mock())
    monkeypatch.setattr(cutter_model, "load_dino", load_dino := Mock())
    add_ball(image := draw_grass_background(0), (80, 60), 40)
    predictor = cutter_model.MaskPredictor(
        CutterSettings(), select_device("cpu"), dict, None, make_student(logit), threshold
    )
    logits = predictor.predict_logits(torch.tensor(image))
    assert (logits is teacher.return_value, load_dino.called) == (uses_teacher, uses_teacher)
