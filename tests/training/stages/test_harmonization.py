"""The harmonization stage, wired as in training, on a small dataset."""

import numpy as np
import pytest
import torch

from photograft import Composer
from photograft.data.harmonization import measure_colors
from photograft.models.harmonization import ColorSamples, apply_tone_curve
from tests.helpers.scenes import draw_background, draw_boot, load_dataset, write_scenes
from tests.helpers.stages import build_stages, run_stage_steps


@pytest.mark.parametrize("parts", [("masks",), ("masks", "bases"), ("bases",), ("bases", "items")])
@pytest.mark.parametrize("shadow", [True, False])
@pytest.mark.slow
def test_has_shadow_matches_training_data(tmp_path, parts, shadow):
    write_scenes(tmp_path, 8, parts, shadow)
    assert build_stages(load_dataset(tmp_path))[1].config.statistics.has_shadow == shadow


@pytest.mark.slow
def test_color_and_shadow_losses_decrease_and_inference_uses_both(tmp_path):
    write_scenes(tmp_path, 6, ["masks"], shadow=True)
    stages, model = build_stages(data := load_dataset(tmp_path))
    curves = run_stage_steps(stages["appearance"], range(161))
    for name in ("colour", "shadow"):
        assert np.mean(curves[name][-5:]) < 0.7 * np.mean(curves[name][:5]), name

    item, *surroundings = measure_colors(data.examples[0], data.examples[0].instances[0])[:3, None]
    with torch.no_grad():
        restored = apply_tone_curve(
            item / 2, model.networks.appearance.lighting(ColorSamples(item / 2, *surroundings))
        )
    assert (restored - item).abs().mean() < (item / 2).mean() / 2

    base = draw_background()
    gain = Composer(model, device="cpu").compose(base, draw_boot(), at=(36, 24, 60, 40)).pixels / base
    assert gain[41:43, 40:56].mean() < 0.8
    assert gain[:22].min() > 0.97
