"""CycleGAN (Zhu et al. 2017), between items pasted at the mean placement and real composites.

It uses the same logistic GAN loss as the other methods here, not least squares, and has no image pool.
"""

from torch import nn
from torch.nn import functional

from baselines.baseline import Baseline, paste_item, sample_unpaired_batch
from photograft.losses.common import AdversarialBatch
from photograft.models.blocks import ResNetGenerator, to_premultiplied_rgba
from photograft.models.compositional_gan import apply_pair_affines
from photograft.models.discriminators import PatchDiscriminator

_CYCLE_WEIGHT = 10


class CycleGan(Baseline):
    setting_overrides = (("penalty_weight", 0), ("batch", 2))

    def __init__(self, settings):
        super().__init__()
        # The generators from pasted to real composites, and from real to pasted.
        self.forth, self.back = (ResNetGenerator(4, 4, width=settings.width) for _ in range(2))

    @staticmethod
    def build_discriminators(settings):
        return nn.ModuleList(PatchDiscriminator(4, settings.width) for _ in range(2))

    def translate_image(self, pasted):
        return to_premultiplied_rgba(self.forth(pasted)[0])

    def translate_to_pasted(self, composite):
        return to_premultiplied_rgba(self.back(composite)[0])

    def compute_losses(self, discriminators, sampler, batch_size, rng):
        real, base, item = sample_unpaired_batch(sampler, batch_size, rng)
        pasted = paste_item(*apply_pair_affines(base, item, self.predict_affines(base, item)))
        fake_composite, fake_pasted = self.translate_image(pasted), self.translate_to_pasted(real)
        forward_cycle_loss = functional.l1_loss(self.translate_to_pasted(fake_composite), pasted)
        backward_cycle_loss = functional.l1_loss(self.translate_image(fake_pasted), real)
        batches = [
            AdversarialBatch(discriminators[0], real, fake_composite),
            AdversarialBatch(discriminators[1], pasted, fake_pasted),
        ]
        return {"cycle": _CYCLE_WEIGHT * (forward_cycle_loss + backward_cycle_loss)}, batches
