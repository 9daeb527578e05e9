"""ST-GAN, pix2pix and CycleGAN of `benchmarks/baselines`."""

import copy

import numpy as np
import pytest
import torch
from baselines import BASELINES

from tests.helpers.paper_composer import SMALL_PAPER_CONFIG, find_changed_submodules
from tests.helpers.scenes import draw_block, get_basket_dataset


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "modules", "translates_image"),
    [("st-gan", ["heads"], False), ("pix2pix", ["translator"], True), ("cyclegan", ["forth", "back"], True)],
)
def test_baseline_trains_resumes_and_composes(tmp_path, tmp_path_factory, name, modules, translates_image):
    train_directory, options = (
        get_basket_dataset(tmp_path_factory) / "train",
        {"out": tmp_path, "config": SMALL_PAPER_CONFIG, "device": "cpu"},
    )
    initial_network = copy.deepcopy(
        BASELINES[name].train_composer(train_directory, steps=1, **options)._model.network
    )
    composer = BASELINES[name].train_composer(train_directory, steps=5, **options)
    assert find_changed_submodules(initial_network, composer._model.network, modules) == {*modules}
    assert not torch.equal(initial_network.start[0], initial_network.start[1])
    result = composer.compose(draw_block(60, 60, (0, 0, 200), 2), draw_block(margin=2), (10, 10, 50, 50))
    assert result.labels[30, 30] == 2
    assert np.array_equal(result.pixels[30, 30], draw_block()[0, 0]) != translates_image
