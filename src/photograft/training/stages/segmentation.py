"""The cutter's training stages: distillation of pseudo-labels, and adversarial cut-and-paste."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from photograft.config import AnyCutterSettings, CutterSettings
from photograft.data.segmentation import SegmentationSampler
from photograft.image.geometry import get_image_size
from photograft.losses.common import compute_discriminator_loss, compute_generator_loss
from photograft.losses.segmentation import (
    compute_feedback_loss,
    compute_mask_losses,
    compute_self_supervised_loss,
    compute_self_supervised_weight,
    paste_foreground,
)
from photograft.models.discriminators import UNetDiscriminator
from photograft.models.segmentation import StudentNetwork, compute_student_input_size
from photograft.models.tensor_ops import to_images
from photograft.training.loop import LossUpdates
from photograft.training.optimization import TrainState

_LOW_RESOLUTION_SCALE = 0.5**0.5


class _StudentStage:
    def __init__(
        self, student: TrainState, sampler: SegmentationSampler, settings: AnyCutterSettings
    ) -> None:
        self.student, self.sampler, self.settings = student, sampler, settings

    def get_resolution(self) -> int:
        return self.settings.size

    def sample_batch(self, rng: np.random.Generator) -> tuple[Tensor, Tensor, Tensor]:
        """Return images (N, 3, H, W), pseudo-labels (N, 1, H, W) and backgrounds (N, 3, H, W), in [0, 1]."""
        sources = self.sampler.sample_images(rng, self.settings.batch)
        size = compute_student_input_size(get_image_size(sources[0]), self.get_resolution())
        images, masks = self.sampler.augment_foregrounds(rng, sources, size)
        return images, masks, self.sampler.sample_backgrounds(rng, len(sources), size)


class DistillationStage(_StudentStage):
    """Fits the pseudo-labels. Some objects are pasted onto other backgrounds, where their mask is exact."""

    name = "masks"
    settings: CutterSettings

    def __init__(
        self, student: TrainState[StudentNetwork], sampler: SegmentationSampler, settings: CutterSettings
    ) -> None:
        super().__init__(student, sampler, settings)
        self.budget_weight = 1 - settings.adversarial_share
        self.train_states = {"student": student}

    def get_resolution(self) -> int:
        is_early = self.student.update_count < self.settings.low_resolution_steps
        return round(self.settings.size * (_LOW_RESOLUTION_SCALE if is_early else 1))

    def step(self, rng: np.random.Generator) -> LossUpdates:
        images, masks, backgrounds = self.sample_batch(rng)
        pasted_count = round(self.settings.pasted_share * len(images))
        images[:pasted_count] = paste_foreground(
            images[:pasted_count], masks[:pasted_count], backgrounds[:pasted_count]
        )
        yield self.student, compute_mask_losses(self.student.network(images), masks)

    def render_previews(self) -> list[np.ndarray]:
        """Return each image beside the teacher's and the student's cutout."""
        images, masks, _ = self.sample_batch(np.random.default_rng(0))
        alphas = torch.ones_like(masks), masks, self.student.ema_model(images).sigmoid()
        return to_images(torch.cat([torch.cat([images, alpha], 1) for alpha in alphas], 3))


class CutAndPasteStage(_StudentStage):
    """SS-CPGAN: a U-Net discriminator scores the composites that the generator's masks produce."""

    name = "cut and paste"

    def __init__(
        self,
        generator: TrainState,
        discriminator: TrainState[UNetDiscriminator],
        sampler: SegmentationSampler,
        settings: AnyCutterSettings,
    ) -> None:
        super().__init__(generator, sampler, settings)
        self.budget_weight, self.discriminator = settings.adversarial_share, discriminator
        self.train_states: dict[str, TrainState] = {"student": generator, "discriminator": discriminator}

    def step(self, rng: np.random.Generator) -> LossUpdates:
        settings, (images, masks, backgrounds) = self.settings, self.sample_batch(rng)
        logits = self.student.network(images)
        losses = compute_mask_losses(logits, masks) if settings.uses_pseudo_labels else {}
        composites = paste_foreground(images, logits.sigmoid(), backgrounds)
        if settings.discriminates_at_half_size:
            images, composites, masks, logits = (
                functional.avg_pool2d(tensor, 2) for tensor in (images, composites, masks, logits)
            )

        real, fake, background_maps = self._run_discriminator(images, composites.detach())
        decoder_losses = (
            {} if background_maps is None else {"decoder": self._compute_decoder_loss(background_maps, masks)}
        )
        yield self.discriminator, {"discriminator": compute_discriminator_loss(real, fake), **decoder_losses}

        _, fake, background_maps = self._run_discriminator(images, composites)
        losses["realism"] = settings.adversarial_weight * compute_generator_loss(fake)
        if background_maps is not None:
            losses["feedback"] = settings.feedback_weight * compute_feedback_loss(logits, background_maps[0])
        yield self.student, losses

    def render_previews(self) -> list[np.ndarray]:
        images, _, backgrounds = self.sample_batch(np.random.default_rng(0))
        return to_images(paste_foreground(images, self.student.ema_model(images).sigmoid(), backgrounds))

    def _run_discriminator(
        self, images: Tensor, composites: Tensor
    ) -> tuple[Tensor, Tensor, tuple[Tensor, ...] | None]:
        """Return the real and fake logits, and the decoder's maps in use, with the feedback map first.

        Both inputs share one batch, or its normalization statistics alone would separate real from fake.
        """
        logits, maps = self.discriminator.network(torch.cat([images, composites]), self.settings.has_decoder)
        real, fake = logits.chunk(2)
        return real, fake, None if maps is None else maps.chunk(2)[not self.settings.feedback_from_photo :]

    def _compute_decoder_loss(self, maps: tuple[Tensor, ...], masks: Tensor) -> Tensor:
        """Return the second term of Eq. 5."""
        weight = self.settings.self_supervised_weight
        if isinstance(weight, str):
            weight = compute_self_supervised_weight(maps[0], masks)
        return weight * compute_self_supervised_loss(torch.cat(maps), torch.cat([masks] * len(maps)))
