"""The training stages of Compositional GAN, and the selection of those that a training set needs."""

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from photograft.config import PaperComposerSettings
from photograft.data.compositional_gan import PaperSampler
from photograft.data.examples import TrainingSet
from photograft.data.statistics import compute_dataset_statistics
from photograft.data.views import ViewSet
from photograft.errors import UsageError
from photograft.image.turntable import wrap_degrees
from photograft.inference.paper_composer_model import PaperComposerConfig, PaperComposerModel
from photograft.inference.windows import crop_object_window
from photograft.losses.common import AdversarialBatch
from photograft.losses.compositional_gan import (
    build_adversarial_batches,
    compute_pair_l1_loss,
    compute_rafn_losses,
    compute_supervised_losses,
    inpaint_inputs,
    iter_adversarial_updates,
)
from photograft.models.compositional_gan import (
    FLOW_STRIDE,
    AppearanceFlowNetwork,
    CompositionalGAN,
    LayerTriplet,
    PaperDiscriminators,
    PaperGenerators,
    apply_pair_affines,
    run_generators,
)
from photograft.models.discriminators import PatchDiscriminator
from photograft.models.tensor_ops import seed_rng, to_batch
from photograft.models.view_synthesis import VIEW_MARGIN, sample_grid
from photograft.training.loop import LossUpdates, Stage
from photograft.training.optimization import TrainState, create_paper_train_state
from photograft.training.run import TrainingRun
from photograft.training.stages.composition import PREVIEW_COUNT, make_preview_rows

_MEAN_AFFINE_SAMPLE_COUNT = 100


def build_paper_stages(
    run: TrainingRun,
    data: TrainingSet,
    views: ViewSet | None,
    settings: PaperComposerSettings,
    category: str | None,
) -> tuple[PaperComposerModel, list[Stage]]:
    """Return the model, whose networks are the EMA copies, and the stages that train it."""
    if views and settings.size % FLOW_STRIDE:
        raise UsageError(
            f"`size` must be a multiple of {FLOW_STRIDE} to train RAFN on views/, got {settings.size}."
        )
    statistics = compute_dataset_statistics(data, False, views.turntable if views else None)
    sampler = PaperSampler(data, settings.frame_size, run.device.torch_device, statistics.has_rotation)
    inpainted = _list_incomplete_layers(data) if settings.inpainting_share else []
    with seed_rng(run.seed) as rng:
        networks = CompositionalGAN(settings, statistics, inpainted)
        inpainting_discriminators = nn.ModuleDict(
            {name: PatchDiscriminator(8, settings.width) for name in inpainted}
        )
        networks.generators.transformer.start.copy_(compute_mean_affines(sampler, rng))

    def create_state[Network: nn.Module](network: Network) -> TrainState[Network]:
        return create_paper_train_state(network, run.device, settings.learning_rate)

    generators, discriminators = create_state(networks.generators), create_state(networks.discriminators)
    networks.generators, networks.discriminators = generators.ema_model, discriminators.ema_model
    stages: list[Stage] = []
    if inpainted:
        inpainters = create_state(networks.inpainters)
        networks.inpainters = inpainters.ema_model
        stages.append(
            PaperInpaintingStage(inpainters, create_state(inpainting_discriminators), sampler, settings)
        )
    if views and networks.viewpoint:
        flow_state = create_state(networks.viewpoint)
        networks.viewpoint = flow_state.ema_model
        stages.append(AppearanceFlowStage(flow_state, views, settings))
    stages.append(SpatialTransformerStage(generators, networks.inpainters, sampler, settings))
    stages.append(CompositionalGANStage(generators, discriminators, networks.inpainters, sampler, settings))
    config = PaperComposerConfig(
        category=category, settings=settings, statistics=statistics, inpainted=inpainted
    )
    return PaperComposerModel(config, networks), stages


def compute_mean_affines(sampler: PaperSampler, rng: np.random.Generator) -> Tensor:
    """Return the mean normalized affines (2, 2, 3) of base and item."""
    return sampler.sample_batch(rng, _MEAN_AFFINE_SAMPLE_COUNT).affines.mean(0)


def _list_incomplete_layers(data: TrainingSet) -> list[str]:
    """Return those of "base" and "item" that some example has no amodal layer of."""
    lacks_base = any(example.base is None for example in data.examples)
    lacks_item = data.base_kind.occludes_item and any(
        not example.instances[0].is_amodal for example in data.examples
    )
    return ["base"] * lacks_base + ["item"] * lacks_item


class SpatialTransformerStage:
    """The spatial transformer alone. Its steps are far cheaper than those of the full model."""

    name = "transformer"

    def __init__(
        self,
        generators: TrainState[PaperGenerators],
        inpainters: nn.ModuleDict,
        sampler: PaperSampler,
        settings: PaperComposerSettings,
    ) -> None:
        self.generators, self.inpainters = generators, inpainters
        self.sampler, self.settings, self.budget_weight = sampler, settings, settings.transformer_share
        self.train_states: dict[str, TrainState] = {"generators": generators}

    def step(self, rng: np.random.Generator) -> LossUpdates:
        real, placed, _ = self._sample_and_place(self.generators.network, rng, self.settings.batch)
        loss = self.settings.transformer_weight * compute_pair_l1_loss(placed, real[:2])
        yield self.generators, {"transformer": loss}

    def render_previews(self) -> list[np.ndarray]:
        """Each row shows the placed base and item, and the real composite."""
        rng = np.random.default_rng(0)
        real, placed, _ = self._sample_and_place(self.generators.ema_model, rng, PREVIEW_COUNT)
        return make_preview_rows(*placed, real.composite)

    def _sample_and_place(
        self, generators: PaperGenerators, rng: np.random.Generator, count: int
    ) -> tuple[LayerTriplet, tuple[Tensor, Tensor], Tensor]:
        """Return real triplets, their objects as the transformer places them, and their labels."""
        batch = self.sampler.sample_batch(rng, count)
        inputs = inpaint_inputs(self.inpainters, batch)
        real = LayerTriplet(*apply_pair_affines(*inputs, batch.affines), batch.composite)
        return real, apply_pair_affines(*inputs, generators.transformer(*inputs)), batch.labels


class CompositionalGANStage(SpatialTransformerStage):
    """The full objective of Section 5.4, end to end."""

    name = "composition by decomposition"

    def __init__(
        self,
        generators: TrainState[PaperGenerators],
        discriminators: TrainState[PaperDiscriminators],
        inpainters: nn.ModuleDict,
        sampler: PaperSampler,
        settings: PaperComposerSettings,
    ) -> None:
        super().__init__(generators, inpainters, sampler, settings)
        self.discriminators, self.budget_weight = discriminators, 1.0
        self.train_states["discriminators"] = discriminators

    def step(self, rng: np.random.Generator) -> LossUpdates:
        real, placed, labels = self._sample_and_place(self.generators.network, rng, self.settings.batch)
        fake, output = run_generators(self.generators.network, *placed)
        losses = compute_supervised_losses(real, fake, output, labels, self.settings)
        batches = build_adversarial_batches(self.discriminators.network, real, fake, output, self.settings)
        generators: TrainState = self.generators
        yield from iter_adversarial_updates(
            generators, losses, self.discriminators, batches, self.settings, rng
        )

    def render_previews(self) -> list[np.ndarray]:
        """Each row shows the real composite, the generated composite, and its decomposed base and item."""
        rng = np.random.default_rng(0)
        real, placed, _ = self._sample_and_place(self.generators.ema_model, rng, PREVIEW_COUNT)
        fake, output = run_generators(self.generators.ema_model, *placed)
        return make_preview_rows(real.composite, fake.composite, *output.compute_layers(fake.composite))


class PaperInpaintingStage:
    """Eq. 2, for each domain. The masks have the shape of the other object in another composite."""

    name = "inpainting"

    def __init__(
        self,
        inpainters: TrainState[nn.ModuleDict],
        discriminators: TrainState[nn.ModuleDict],
        sampler: PaperSampler,
        settings: PaperComposerSettings,
    ) -> None:
        self.inpainters, self.discriminators = inpainters, discriminators
        self.sampler, self.settings, self.budget_weight = sampler, settings, settings.inpainting_share
        self.train_states: dict[str, TrainState] = {
            "inpainters": inpainters,
            "inpainting discriminators": discriminators,
        }

    def step(self, rng: np.random.Generator) -> LossUpdates:
        batch = self.sampler.sample_batch(rng, self.settings.batch)
        segments = {"base": (batch.base, batch.base_occlusion), "item": (batch.item, batch.item_occlusion)}
        losses, adversarial_batches = {}, []
        for name, inpainter in self.inpainters.network.items():
            segment, occlusion = segments[name]
            unpaired = self.sampler.sample_unpaired(rng, len(segment), is_base=name == "base")
            # Without unpaired images the segments are the targets, and their occluded pixels are ignored.
            target, ignored = (
                (segment, occlusion) if unpaired is None else (unpaired, torch.zeros_like(occlusion))
            )
            mask = occlusion.roll(1, 0).maximum(ignored)
            inpainted, condition = inpainter(target, mask) * (1 - ignored), target * (1 - mask)
            losses[name] = self.settings.inpainting_weight * functional.l1_loss(inpainted, target)
            if self.settings.adversarial_weight:
                real, fake = (torch.cat([condition, layer], 1) for layer in (target, inpainted))
                adversarial_batches.append(AdversarialBatch(self.discriminators.network[name], real, fake))
        yield from iter_adversarial_updates(
            self.inpainters, losses, self.discriminators, adversarial_batches, self.settings, rng
        )

    def render_previews(self) -> list[np.ndarray]:
        """Each row shows the composite, and the inpainted base and item."""
        batch = self.sampler.sample_batch(np.random.default_rng(0), PREVIEW_COUNT)
        return make_preview_rows(batch.composite, *inpaint_inputs(self.inpainters.ema_model, batch))


class AppearanceFlowStage:
    """Trains RAFN to map an item at any azimuth to the azimuth of a base."""

    name = "viewpoint"

    def __init__(
        self, train_state: TrainState[AppearanceFlowNetwork], views: ViewSet, settings: PaperComposerSettings
    ) -> None:
        self.train_state, self.views = train_state, views
        self.settings, self.budget_weight = settings, settings.viewpoint_share
        self.train_states = {"viewpoint": train_state}

    def step(self, rng: np.random.Generator) -> LossUpdates:
        item, base, target = self.sample_batch(rng, self.settings.batch)
        flow = self.train_state.network(item, base[:, 3:])
        warped_item = sample_grid(item, flow.grid)
        losses = compute_rafn_losses(warped_item, flow.mask_logits, target, self.settings.flow_mask_weight)
        yield self.train_state, losses

    def render_previews(self) -> list[np.ndarray]:
        """Each row shows the item, the base, the synthesized view and the target view."""
        item, base, target = self.sample_batch(np.random.default_rng(0), PREVIEW_COUNT)
        flow = self.train_state.ema_model(item, base[:, 3:])
        synthesized = sample_grid(item, flow.grid) * flow.mask_logits.sigmoid()
        return make_preview_rows(item, base, synthesized, target)

    def sample_batch(self, rng: np.random.Generator, count: int) -> tuple[Tensor, ...]:
        """Return items, bases, and each item at its base's azimuth, all (N, 4, H, W)."""
        planes = []
        for _ in range(count):
            base_azimuth, base = self.views.bases[rng.integers(len(self.views.bases))]
            item_views = self.views.items[rng.integers(len(self.views.items))].images
            azimuths = np.array([*item_views])
            target_azimuth = azimuths[np.abs(wrap_degrees(azimuths - base_azimuth)).argmin()]
            images = item_views[rng.choice(azimuths)], base, item_views[target_azimuth]
            windows = [crop_object_window(image, VIEW_MARGIN, self.settings.size)[0] for image in images]
            planes.append(np.dstack(windows))
        return to_batch(planes, next(self.train_state.network.parameters()).device).chunk(3, 1)
