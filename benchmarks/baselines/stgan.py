"""ST-GAN (Lin et al. 2018): a cascade of spatial transformers refines the item's warp adversarially.

Here the warps are affine, the cascade is trained end to end, and it starts near the mean placement.
"""

import torch
from torch import nn

from baselines.baseline import Baseline, paste_item, sample_unpaired_batch
from photograft.losses.common import AdversarialBatch
from photograft.models.blocks import UNetEncoder, concatenate_inputs
from photograft.models.compositional_gan import apply_affine
from photograft.models.discriminators import PatchDiscriminator

_TRANSFORMER_COUNT, _WIDTHS = 3, (16, 32, 64, 64)
_UPDATE_SCALE, _PERTURBATION_STD, _TRUST_REGION_WEIGHT = 0.1, 0.1, 1.0


class StGan(Baseline):
    setting_overrides = (("size", 64), ("width", 32), ("batch", 20), ("learning_rate", 1e-4))

    def __init__(self, settings):
        super().__init__()
        feature_area = settings.frame_size[0] * settings.frame_size[1] // 4 ** len(_WIDTHS)
        self.encoders = nn.ModuleList(UNetEncoder(8, _WIDTHS) for _ in range(_TRANSFORMER_COUNT))
        self.heads = nn.ModuleList(
            nn.Linear(_WIDTHS[-1] * feature_area, 6) for _ in range(_TRANSFORMER_COUNT)
        )
        for parameter in self.heads.parameters():
            nn.init.zeros_(parameter)

    @staticmethod
    def build_discriminators(settings):
        return PatchDiscriminator(4, settings.width)

    def predict_affines(self, base, item):
        mean_affines = super().predict_affines(base, item)
        return torch.stack([mean_affines[:, 0], self._refine_affine(base, item, mean_affines[:, 1])[0]], 1)

    def compute_losses(self, discriminator, sampler, batch_size, rng):
        real, base, item = sample_unpaired_batch(sampler, batch_size, rng)
        perturbations = torch.zeros(batch_size, 2, 3)
        perturbations[:, :, 2] = _PERTURBATION_STD * torch.randn(batch_size, 2)
        affine, updates = self._refine_affine(base, item, self.start[1] + perturbations.to(base.device))
        trust_region_loss = _TRUST_REGION_WEIGHT * updates.square().sum((2, 3)).mean()
        fake = paste_item(base, apply_affine(item, affine))
        return {"trust region": trust_region_loss}, [AdversarialBatch(discriminator, real, fake)]

    def _refine_affine(self, base, item, affine):
        """Return the item's final affine (N, 2, 3) and the updates (_TRANSFORMER_COUNT, N, 2, 3)."""
        updates = []
        for encoder, head in zip(self.encoders, self.heads, strict=True):
            features = encoder(concatenate_inputs(base, apply_affine(item, affine.detach())))[-1]
            updates.append(_UPDATE_SCALE * head(features.flatten(1)).float().view(-1, 2, 3))
            affine = affine + updates[-1]
        return affine, torch.stack(updates)
