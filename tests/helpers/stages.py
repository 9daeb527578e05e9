"""Runs single training stages without the training loop."""

from photograft.config import ComposerSettings
from photograft.models.tensor_ops import seed_rng
from photograft.training.composer import build_default_stages
from photograft.training.run import TrainingOptions, TrainingRun
from tests.helpers.scenes import TINY_COMPOSER_CONFIG


def build_stages(data, views=None, **overrides):
    """Return the stages by name, and the model that they train."""
    settings = ComposerSettings(**TINY_COMPOSER_CONFIG | overrides)
    with TrainingRun(TrainingOptions(steps=1, device="cpu"), {}, {}) as run:
        model, stages = build_default_stages(run, data, views, settings, None)
    return {stage.name: stage for stage in stages}, model


def run_stage_steps(stage, seeds):
    """Run one step per seed, and return each loss's values by name."""
    curves = {}
    for seed in seeds:
        with seed_rng(seed) as rng:
            for train_state, losses in stage.step(rng):
                for name, loss in losses.items():
                    assert loss.requires_grad, name
                    curves.setdefault(name, []).append(loss.item())
                assert train_state.apply_gradients(sum(losses.values()))
    return curves


def find_unconverged_curves(curves, names, max_ratio):
    return {name: curves[name] for name in names if not curves[name][-1] < max_ratio * curves[name][0]}
