"""The baselines' base class, their adapter to `Composer`, and their training stage.

Layers and composites are premultiplied RGBA tensors (N, 4, H, W).
"""

import copy
from dataclasses import dataclass, replace
from functools import partial
from types import SimpleNamespace

import numpy as np
import torch
from torch import nn

from photograft import Composer, Cutter, Decomposed
from photograft.config import PaperComposerSettings
from photograft.data.compositional_gan import PaperSampler
from photograft.data.statistics import compute_dataset_statistics
from photograft.image.compositing import CompositingParams
from photograft.inference.composer_protocol import RotatedItem
from photograft.inference.paper_composer_model import (
    AffinePlacement,
    PaperComposerConfig,
    compute_residual_map,
)
from photograft.inference.windows import compute_composite_frame, warp_to_window
from photograft.io.serialization import WEIGHTS_FILENAME, read_model_config, read_tensors, save_model
from photograft.losses.compositional_gan import iter_adversarial_updates
from photograft.models.blocks import move_to_device
from photograft.models.composition import composite_layers
from photograft.models.tensor_ops import seed_rng, to_batch
from photograft.training.composer import TrainingMethod, run_training_method
from photograft.training.optimization import create_paper_train_state
from photograft.training.run import TrainingOptions
from photograft.training.stages.compositional_gan import compute_mean_affines


class Baseline(nn.Module):
    """By default, pastes the item in front of the base at the mean placement.

    A subclass defines `build_discriminators(settings)` and `compute_losses(discriminators, sampler,
    batch_size, rng)`, which returns its non-adversarial losses by name and a list of `AdversarialBatch`.
    """

    setting_overrides = ()
    """(key, value) pairs that override the preset `paper`."""

    def __init__(self):
        super().__init__()
        self.register_buffer("start", torch.zeros(2, 2, 3))  # the mean affines of base and item

    def predict_affines(self, base, item):
        """Return the affines of base and item: (N, 2, 2, 3)."""
        return self.start.expand(len(base), -1, -1, -1)

    def translate_image(self, pasted):
        """Map a cut-and-paste composite to the final composite."""
        return pasted

    @classmethod
    def train_composer(cls, data_directory, category=None, **option_values):
        options = TrainingOptions(**option_values)
        overrides = {**dict(cls.setting_overrides), **(options.config or {})}
        settings, cutter = PaperComposerSettings().apply_overrides(overrides), Cutter(device=options.device)
        method = TrainingMethod(partial(_build_model_and_stages, cls), partial(BaselineModel.load, cls))
        model = run_training_method(method, settings, data_directory, category, None, cutter, options)
        return Composer(model, device=options.device)


def paste_item(base, item):
    return composite_layers(base, item, torch.ones_like(base[:, 3:]))


def sample_unpaired_batch(sampler, batch_size, rng):
    """Return real composites, and centered bases and items that are sampled independently of them."""
    real, fallback = sampler.sample_batch(rng, batch_size).composite, sampler.sample_batch(rng, batch_size)
    bases, items = (sampler.sample_unpaired(rng, batch_size, is_base) for is_base in (True, False))
    return real, fallback.base if bases is None else bases, fallback.item if items is None else items


@dataclass(frozen=True)
class BaselineModel:
    """Implements `ComposerModelProtocol`."""

    config: PaperComposerConfig
    network: Baseline

    def save(self, directory):
        save_model(directory, "composer", self.config.model_dump(), self.network.state_dict())

    @classmethod
    def load(cls, network_class, directory):
        config = read_model_config(directory, "composer", PaperComposerConfig)
        network = network_class(config.settings)
        network.load_state_dict(read_tensors(directory / WEIGHTS_FILENAME))
        return cls(config, network)

    def prepare_inference(self, device):
        network = copy.deepcopy(self.network).eval().requires_grad_(False)
        return replace(self, network=move_to_device(network, device))

    def rotate_item(self, item, base):
        return RotatedItem(item)

    def predict_placements(self, base, item, geometry):
        size, base_kind = self.config.settings.frame_size, self.config.statistics.base_kind
        return AffinePlacement.from_transformer(
            self.network.predict_affines, base, item, geometry, size, base_kind, self.network.start.device
        )

    def predict_compositing(self, base, item, is_on_scene, options):
        size = self.config.settings.frame_size
        matrix = compute_composite_frame(base, item, self.config.statistics.base_kind, size)
        windows = [warp_to_window(layer, matrix, size) for layer in (base, item)]
        pasted = paste_item(*to_batch(windows, self.network.start.device).chunk(2))
        residual = compute_residual_map(self.network.translate_image(pasted), pasted, matrix)
        return CompositingParams(item.matrix, residual=residual)

    def decompose(self, composite):
        """The baselines have no decomposition network, so the layers and labels are empty."""
        return Decomposed(0 * composite, 0 * composite, np.zeros(composite.shape[:2], np.uint8))


def _build_model_and_stages(network_class, run, data, views, settings, category):
    statistics = compute_dataset_statistics(data, False, None)
    sampler = PaperSampler(data, settings.frame_size, run.device.torch_device, statistics.has_rotation)
    with seed_rng(run.seed) as rng:
        network, discriminators = network_class(settings), network_class.build_discriminators(settings)
        network.start.copy_(compute_mean_affines(sampler, rng))
    generator_state, discriminator_state = (
        create_paper_train_state(module, run.device, settings.learning_rate)
        for module in (network, discriminators)
    )

    def step(rng):
        losses, batches = network.compute_losses(discriminators, sampler, settings.batch, rng)
        return iter_adversarial_updates(generator_state, losses, discriminator_state, batches, settings, rng)

    stage = SimpleNamespace(
        name=network_class.__name__,
        budget_weight=1,
        train_states={"generator": generator_state, "discriminators": discriminator_state},
        step=step,
        render_previews=list,
    )
    config = PaperComposerConfig(category=category, settings=settings, statistics=statistics, inpainted=[])
    return BaselineModel(config, generator_state.ema_model), [stage]
