"""Decomposition of composites into amodal layers."""

import numpy as np
import pytest

from photograft import Composer
from photograft.image.masks import compute_mask_iou
from tests.helpers.scenes import (
    RED,
    draw_block,
    get_basket_model,
    load_dataset,
    load_image,
    save_image,
    write_scenes,
)
from tests.helpers.stages import build_stages, run_stage_steps

pytestmark = pytest.mark.slow


def test_decomposition_recovers_amodal_objects_and_preserves_visible_pixels(tmp_path):
    """A red bar passes in front of a blue post's top, and behind its foot."""
    post, bar = np.zeros((2, 64, 64, 4), np.uint8)
    post[4:60, 24:40], bar[8:22, 4:60], bar[42:56, 4:60] = (0, 0, 200, 255), (*RED, 255), (*RED, 255)
    labels = post[..., 3] // 255
    labels[(bar[..., 3] > 0) & ((labels == 0) | (np.arange(64)[:, None] < 32))] = 2
    composite = np.where(labels[..., None] == 2, bar, post)
    for name, pixels in {
        "layers/a.base": post,
        "layers/a.item": bar,
        "masks/a": labels,
        "composites/a": composite,
    }.items():
        save_image(tmp_path / f"{name}.png", pixels)
    stages, model = build_stages(load_dataset(tmp_path))
    run_stage_steps(stages["decomposition"], range(61))

    def upsample_image(image):
        return image.repeat(4, 0).repeat(4, 1)

    decomposed = Composer(model, device="cpu").decompose(upsample_image(composite))
    assert (decomposed.labels == upsample_image(labels)).mean() > 0.98
    for predicted, expected in (
        (decomposed.base, upsample_image(post)),
        (decomposed.item, upsample_image(bar)),
    ):
        assert compute_mask_iou(predicted[..., 3] > 127, expected[..., 3] > 127) > 0.9
        assert np.abs(predicted.astype(int) - expected)[expected[..., 3] > 0].mean() < 12
    assert np.array_equal(decomposed.base[110:150, 100:156], upsample_image(post)[110:150, 100:156])


def test_occluder_texture_does_not_leak_into_occluded_region(tmp_path_factory, monkeypatch):
    def predict_window(network, window):
        order, hidden = np.full(window.shape[:2], -8, np.float32), np.ones((*window.shape[:2], 8), np.float32)
        order[:, 10:22] = 8
        hidden[::2, 10:22, :3] = 0
        return order, hidden

    monkeypatch.setattr("photograft.inference.decomposition._predict_window", predict_window)
    decomposed = Composer.load(get_basket_model(tmp_path_factory)).decompose(draw_block(32, 32, margin=2))
    assert decomposed.labels[12:24, 18].min() == 2
    assert np.ptp(decomposed.base[12:24, 18], axis=0).max() < 8


def test_decomposition_segments_item_and_inpaints_scene(tmp_path):
    write_scenes(tmp_path, 4)
    stages, model = build_stages(load_dataset(tmp_path))
    run_stage_steps(stages["decomposition"], range(81))
    composite, labels = load_image(tmp_path / "composites/00.png"), load_image(tmp_path / "masks/00.png")
    decomposed = Composer(model, device="cpu").decompose(composite)
    assert compute_mask_iou(decomposed.labels == 2, labels == 2) > 0.7
    assert np.array_equal(decomposed.item[..., 3] > 127, decomposed.labels == 2)
    assert decomposed.base[..., 3].min() == 255
    assert (decomposed.base[..., 0] // 2 > decomposed.base[..., 1]).sum() < 0.1 * (labels == 2).sum()
    assert (decomposed.base[..., :3] == composite).all(2).mean() > 0.8
