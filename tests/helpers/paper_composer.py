"""A configuration of the preset `paper` that is small enough to train in a test."""

import torch

from photograft import Composer
from photograft.config import PaperComposerSettings
from photograft.training.run import TrainingOptions, TrainingRun
from photograft.training.stages.compositional_gan import build_paper_stages
from tests.helpers.scenes import get_basket_dataset, get_cached_directory

SMALL_PAPER_CONFIG = {"size": 32, "width": 4, "batch": 2, "refine_steps": 2}


def build_small_paper_stages(data, views=None, **overrides):
    """Return the stages by name, and the model that they train."""
    with TrainingRun(TrainingOptions(steps=1, device="cpu"), {}, {}) as run:
        model, stages = build_paper_stages(
            run, data, views, PaperComposerSettings(**SMALL_PAPER_CONFIG | overrides), None
        )
    return {stage.name: stage for stage in stages}, model


def get_paper_model(factory):
    """Return the directory of a model of unpaired bottles and baskets, which has every network but RAFN."""
    data = get_basket_dataset(factory, unpaired=True) / "train"

    def train_model(directory):
        Composer.train(data, preset="paper", steps=8, config=SMALL_PAPER_CONFIG, device="cpu").save(directory)

    return get_cached_directory(factory, "paper-model", train_model)


def find_changed_submodules(first, second, paths):
    """Return those submodule `paths` whose parameters differ between the networks `first` and `second`."""
    return {
        path
        for path in paths
        for pair in zip(
            *(network.get_submodule(path).parameters() for network in (first, second)), strict=True
        )
        if not torch.equal(*pair)
    }
