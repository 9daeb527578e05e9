"""Small models with random weights, so that every layer affects a comparison."""

import cv2
import torch
from torch import nn

from photograft.config import DatasetStatistics, PaperComposerSettings, PaperCutterSettings
from photograft.inference.cutter_model import PaperCutterConfig, PaperCutterModel
from photograft.inference.paper_composer_model import PaperComposerConfig, PaperComposerModel
from photograft.models.compositional_gan import CompositionalGAN
from photograft.models.segmentation import PaperMaskGenerator
from photograft.models.tensor_ops import seed_rng, to_batch
from tests.helpers.images import draw_ball_image

OBJECT_STATISTICS = DatasetStatistics(
    base_is_object=True, placement_extent=1.3, has_rotation=False, typical_size=0.4,
    typical_log_aspect_ratio=0, has_only_erased_bases=False, has_occlusion=True, has_shadow=False,
)  # fmt: skip


def randomize_weights(network):
    for layer in network.modules():
        if isinstance(layer, nn.Conv2d | nn.ConvTranspose2d):
            nn.init.kaiming_normal_(layer.weight)
    return network


@torch.no_grad()
def calibrate_head(head, logits):
    """Rescale `head`, which produced `logits`, so that they have median 0 and standard deviation 4."""
    head.bias -= logits.median()
    for values in (head.weight, head.bias):
        values *= 4 / logits.std()


def save_paper_cutter(directory):
    with seed_rng(0):
        generator = randomize_weights(PaperMaskGenerator())
    # Equal for the four sub-pixels of a cell, or the mask would be a checkerboard.
    generator.decoder.head.weight.data[1:] = generator.decoder.head.weight.data[0]
    calibrate_head(
        generator.decoder.head, generator.eval()(to_batch([cv2.resize(draw_ball_image(5)[0], (64, 64))]))
    )
    PaperCutterModel(PaperCutterConfig(settings=PaperCutterSettings()), generator).save(directory)
    return directory


def save_paper_composer(directory):
    settings = PaperComposerSettings(size=32, aspect=2, width=4)
    with seed_rng(0):
        networks = randomize_weights(CompositionalGAN(settings, OBJECT_STATISTICS, []))
        transformer = networks.generators.transformer
        nn.init.normal_(transformer.head.weight, std=0.01)
        transformer.start[1] = torch.tensor([[0.6, 0.1, 0.1], [-0.2, 0.5, -0.1]])
    # Zero-mean kernels make the occlusion order vary with the image's detail.
    head = networks.generators.decomposition.mask_decoder[-1]
    head.weight.data -= head.weight.data.mean((2, 3), keepdim=True)
    head.weight.data *= 20
    head.bias.data[:] = 0
    config = PaperComposerConfig(category=None, settings=settings, statistics=OBJECT_STATISTICS, inpainted=[])
    PaperComposerModel(config, networks).save(directory)
    return directory
