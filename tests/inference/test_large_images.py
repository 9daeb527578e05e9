"""Large layers are downscaled for the networks, which must not change the predictions."""

import cv2
import pytest

from photograft import Composer
from photograft.image.geometry import make_similarity
from photograft.image.masks import compute_mask_iou
from photograft.structures import Layer
from tests.helpers.scenes import draw_boot, get_basket_dataset, get_basket_model, load_image


def load_upscaled_pair(data_directory, scale):
    return [
        cv2.resize(load_image(min((data_directory / "test" / part).iterdir())), None, fx=scale, fy=scale)
        for part in ("bases", "items")
    ]


def test_limit_resolution_preserves_layer_box():
    layer = Layer(draw_boot(zoom=70, margin=300), make_similarity((0, 0), (40, 9), 0.5, 0.3))
    assert layer.limit_resolution().pixels.shape == (683, 1024, 4)
    assert layer.limit_resolution().box == pytest.approx(layer.box, abs=0.5)


@pytest.mark.slow
def test_predictions_match_on_downscaled_and_full_resolution_layers(tmp_path_factory, monkeypatch):
    composer = Composer.load(get_basket_model(tmp_path_factory))
    pair = load_upscaled_pair(get_basket_dataset(tmp_path_factory), 20)
    downscaled = composer.compose(*pair)
    monkeypatch.setattr(Layer, "limit_resolution", lambda layer: layer)
    full_resolution = composer.compose(*pair, downscaled.placement)
    assert full_resolution.placement.score == pytest.approx(downscaled.placement.score, rel=0.05)
    assert compute_mask_iou(downscaled.labels == 2, full_resolution.labels == 2) > 0.95
