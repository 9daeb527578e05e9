"""ESMR (Compositional GAN, Section 4.2): fine-tuning composition and decomposition on one test example.

Both presets optimize a copy of their networks, so that one example never affects the next. The mask decoder
stays frozen. `base` and `item` are placed, premultiplied RGBA layers (1, 4, H, W) in [0, 1].
"""

import copy
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch
from torch import Tensor, nn

from photograft.config import PaperComposerSettings
from photograft.device import Device
from photograft.losses.composition import compute_esmr_loss
from photograft.losses.compositional_gan import (
    PaperBatch,
    build_adversarial_batches,
    compute_paper_esmr_losses,
    inpaint_inputs,
    iter_adversarial_updates,
)
from photograft.models.composition import (
    IN_FRONT_LOGIT,
    CompositionNetwork,
    DecompositionNetwork,
    composite_layers,
)
from photograft.models.compositional_gan import (
    CompositionalGAN,
    LayerTriplet,
    PaperDiscriminators,
    PaperGenerators,
    apply_pair_affines,
    run_generators,
)
from photograft.models.harmonization import apply_tone_curve


@dataclass(frozen=True)
class EsmrConfig:
    composition_rate_factor: float = 0.1
    """Composition sees both amodal layers, so where the two networks disagree it is usually right."""
    tone_rate_factor: float = 500.0
    """Six tone parameters must change the output as much per step as a whole network does."""
    betas: tuple[float, float] = (0.5, 0.99)
    paper_betas: tuple[float, float] = (0.5, 0.999)


CONFIG = EsmrConfig()
_MIN_ALPHA = 1e-3


@dataclass(frozen=True)
class CompositionPipeline:
    """The default preset's differentiable path from two layers to a composite and back."""

    composition: CompositionNetwork | None
    """None keeps the item in front."""
    tone: Tensor | None
    """(1, 6) parameters of `apply_tone_curve`. None keeps the item's colors."""
    decomposition: DecompositionNetwork

    def predict_order(self, base: Tensor, item: Tensor) -> Tensor:
        """Return logits (1, 1, H, W) that the item is in front."""
        if self.composition is None:
            return torch.full_like(base[:, 3:], IN_FRONT_LOGIT)
        return self.composition.predict_order(base, item)

    def render_composite(self, base: Tensor, item: Tensor) -> Tensor:
        harmonized = item
        if self.tone is not None:
            alpha = item[:, 3:]
            colors = apply_tone_curve((item[:, :3] / alpha.clamp(min=_MIN_ALPHA)).flatten(2).mT, self.tone)
            harmonized = torch.cat([colors.mT.reshape_as(item[:, :3]) * alpha, alpha], 1)
        return composite_layers(base, harmonized, self.predict_order(base, item).sigmoid())


def optimize_pipeline(
    pipeline: CompositionPipeline, base: Tensor, item: Tensor, step_count: int, learning_rate: float
) -> CompositionPipeline:
    """Return a copy of `pipeline` after `step_count` Adam steps with linear learning-rate decay."""
    tuned = copy.deepcopy(pipeline)
    tuned.decomposition.requires_grad_(True).mask_decoder.requires_grad_(False)
    groups = [{"params": _list_trainable_parameters(tuned.decomposition), "lr": learning_rate}]
    if tuned.composition is not None:
        parameters = [*tuned.composition.requires_grad_(True).parameters()]
        groups.append({"params": parameters, "lr": CONFIG.composition_rate_factor * learning_rate})
    if tuned.tone is not None:
        tone = tuned.tone.requires_grad_(True)
        groups.append({"params": [tone], "lr": CONFIG.tone_rate_factor * learning_rate})
    optimizer = torch.optim.Adam(groups, betas=CONFIG.betas, fused=True)
    with torch.enable_grad():
        for step in range(step_count):
            composite = tuned.render_composite(base, item)
            optimizer.zero_grad()
            compute_esmr_loss(composite, tuned.decomposition(composite), base, item).backward()
            optimizer.step()
            for group in optimizer.param_groups:
                group["lr"] *= (step_count - step - 1) / (step_count - step)
    return tuned


class BatchSampler(Protocol):
    """A source of real composites, on which ESMR trains the discriminators."""

    def sample_batch(self, rng: np.random.Generator, count: int, /) -> PaperBatch: ...


def optimize_paper_networks(
    networks: CompositionalGAN,
    base: Tensor,
    item: Tensor,
    settings: PaperComposerSettings,
    device: Device,
    real_sampler: BatchSampler | None,
) -> tuple[PaperGenerators, PaperDiscriminators]:
    """Return copies of the generators and discriminators after ESMR as published.

    The spatial transformer is frozen, and so are the discriminators if `real_sampler` is None.
    """
    generators, discriminators = copy.deepcopy(networks.generators), copy.deepcopy(networks.discriminators)
    generators.composition.requires_grad_(True)
    generators.decomposition.requires_grad_(True).mask_decoder.requires_grad_(False)
    generator_state = _AdamState(generators, settings.refine_rate)
    discriminator_state = (
        _AdamState(discriminators.requires_grad_(True), settings.refine_rate) if real_sampler else None
    )
    rng = np.random.default_rng(0)
    with torch.enable_grad(), device.autocast():
        for _ in range(settings.refine_steps):
            fake, output = run_generators(generators, base, item)
            real = _sample_real_triplet(networks.inpainters, real_sampler, rng) if real_sampler else fake
            batches = build_adversarial_batches(discriminators, real, fake, output, settings)
            esmr_losses = compute_paper_esmr_losses(fake, output, settings)
            for state, losses in iter_adversarial_updates(
                generator_state, esmr_losses, discriminator_state, batches, settings, rng
            ):
                state.apply_losses(losses)
    return generators, discriminators


def _sample_real_triplet(
    inpainters: nn.ModuleDict, sampler: BatchSampler, rng: np.random.Generator
) -> LayerTriplet:
    batch = sampler.sample_batch(rng, 1)
    base, item = apply_pair_affines(*inpaint_inputs(inpainters, batch), batch.affines)
    return LayerTriplet(base, item, batch.composite)


def _list_trainable_parameters(network: nn.Module) -> list[nn.Parameter]:
    return [parameter for parameter in network.parameters() if parameter.requires_grad]


class _AdamState:
    """Adam at a constant rate, without the warm-up, EMA and all-reduce of training."""

    def __init__(self, network: nn.Module, learning_rate: float) -> None:
        self.update_count = 0
        self._parameters = _list_trainable_parameters(network)
        self._optimizer = torch.optim.Adam(self._parameters, learning_rate, CONFIG.paper_betas, fused=True)

    def apply_losses(self, losses: dict[str, Tensor]) -> None:
        self._optimizer.zero_grad()
        with torch.autocast(self._parameters[0].device.type, enabled=False):
            torch.stack([*losses.values()]).sum().backward(inputs=self._parameters)
        self._optimizer.step()
        self.update_count += 1
