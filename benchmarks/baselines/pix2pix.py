"""pix2pix (Isola et al. 2017), from the item pasted at the mean placement to the real composite.

Its generator here is the ResNet that Compositional GAN uses, so that only the method differs.
"""

import torch
from torch.nn import functional

from baselines.baseline import Baseline, paste_item
from photograft.losses.common import AdversarialBatch
from photograft.models.blocks import ResNetGenerator, to_premultiplied_rgba
from photograft.models.compositional_gan import apply_pair_affines
from photograft.models.discriminators import PatchDiscriminator

_PIXEL_WEIGHT = 100


class Pix2Pix(Baseline):
    setting_overrides = (("penalty_weight", 0),)

    def __init__(self, settings):
        super().__init__()
        self.translator = ResNetGenerator(4, 4, width=settings.width)

    @staticmethod
    def build_discriminators(settings):
        return PatchDiscriminator(8, settings.width)

    def translate_image(self, pasted):
        return to_premultiplied_rgba(self.translator(pasted)[0])

    def compute_losses(self, discriminator, sampler, batch_size, rng):
        batch = sampler.sample_batch(rng, batch_size)
        affines = self.predict_affines(batch.base, batch.item)
        pasted = paste_item(*apply_pair_affines(batch.base, batch.item, affines))
        generated = self.translate_image(pasted)
        real, fake = (torch.cat([pasted, composite], 1) for composite in (batch.composite, generated))
        pixel_loss = _PIXEL_WEIGHT * functional.l1_loss(generated, batch.composite)
        return {"composite": pixel_loss}, [AdversarialBatch(discriminator, real, fake)]
