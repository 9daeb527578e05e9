"""The networks of Compositional GAN (Section 5), at the sizes of the authors' code.

Layers and composites are premultiplied RGBA (N, 4, H, W) in [0, 1].
"""

from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from photograft.config import DatasetStatistics, PaperComposerSettings
from photograft.image.geometry import Size
from photograft.models.blocks import (
    ResidualBlock,
    ResNetGenerator,
    concatenate_inputs,
    make_conv_block,
    to_premultiplied_rgba,
)
from photograft.models.composition import DecompositionOutput, InpaintingNetwork
from photograft.models.discriminators import PatchDiscriminator
from photograft.models.view_synthesis import FlowOutput, make_coordinate_grid

_FLOW_WIDTHS = (16, 32, 64, 128, 256, 512)
FLOW_STRIDE = 2 ** len(_FLOW_WIDTHS)


class LayerTriplet(NamedTuple):
    """Two placed objects and their composite: x^c, y^c and c if real; x^T, y^T and c-hat if generated."""

    base: Tensor
    item: Tensor
    composite: Tensor


class RelativeSpatialTransformer(nn.Module):
    """The relative STN (Section 5.1). It sees both objects, and predicts an affine for each."""

    start: Tensor
    """(2, 2, 3) affines that the prediction is added to. Training sets them to the mean placement, since a
    pixel loss has no gradient until the shapes overlap."""

    def __init__(self, size: Size) -> None:
        super().__init__()
        self.layers = nn.Sequential()
        for channels, kernel_size in zip(pairwise([8, 8, 10, 30, 30]), (7, 5, 5, 5), strict=True):
            conv = nn.Conv2d(*channels, kernel_size, padding=kernel_size // 2)
            self.layers.extend([conv, nn.MaxPool2d(2), nn.BatchNorm2d(conv.out_channels), nn.ReLU()])
        # Without batch norm, all 32 ReLU units die within a few hundred steps.
        linear = nn.Linear(30 * (size[0] // 16) * (size[1] // 16), 32)
        self.layers.extend([nn.Flatten(), linear, nn.BatchNorm1d(32), nn.ReLU()])
        self.head = nn.Linear(32, 12)
        for parameter in self.head.parameters():
            nn.init.zeros_(parameter)
        self.register_buffer("start", torch.eye(2, 3).repeat(2, 1, 1))

    def forward(self, base: Tensor, item: Tensor) -> Tensor:
        """Return the normalized affines (N, 2, 2, 3) of the centered `base` and `item`."""
        return self.start + self.head(self.layers(concatenate_inputs(base, item))).float().view(-1, 2, 2, 3)


class AppearanceFlowNetwork(nn.Module):
    """RAFN (Section 5.2): G_RAFN and the mask network G_RAFN^M, on a shared encoder."""

    def __init__(self) -> None:
        super().__init__()
        self.encoder = nn.Sequential(
            *(make_conv_block(*channels, stride=2) for channels in pairwise([5, *_FLOW_WIDTHS]))
        )
        self.flow_decoder, self.mask_decoder = _make_flow_decoder(2), _make_flow_decoder(1)
        for parameter in self.flow_decoder[-1].parameters():
            nn.init.zeros_(parameter)

    def forward(self, item: Tensor, base_mask: Tensor) -> FlowOutput:
        """Predict the flow that shows `item`, x^r, from the viewpoint of `base_mask` (N, 1, H, W)."""
        features = self.encoder(concatenate_inputs(item, base_mask))
        grid = (make_coordinate_grid(item).atanh() + self.flow_decoder(features).float()).tanh()
        mask_logits = self.mask_decoder(features).float()
        return FlowOutput(grid, torch.ones_like(mask_logits), mask_logits, torch.ones_like(mask_logits))


def _make_flow_decoder(out_channels: int) -> nn.Sequential:
    widths = [*reversed(_FLOW_WIDTHS)]
    layers = nn.Sequential(*(ResidualBlock(widths[0]) for _ in range(3)))
    for channels in pairwise(widths):
        layers.extend([nn.Upsample(scale_factor=2), make_conv_block(*channels)])
    return layers.extend([nn.Upsample(scale_factor=2), nn.Conv2d(widths[-1], out_channels, 3, padding=1)])


class PaperInpainter(InpaintingNetwork):
    """G_f (Section 5.3)."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.translator = ResNetGenerator(5, 4, width=width)

    def predict_logits(self, masked_layer: Tensor, mask: Tensor) -> Tensor:
        return self.translator(masked_layer, mask)[0]


class PaperCompositionNetwork(ResNetGenerator):
    """G_c."""

    def __init__(self, width: int) -> None:
        super().__init__(8, 4, width=width)

    def generate_composite(self, base: Tensor, item: Tensor) -> Tensor:
        return to_premultiplied_rgba(self(base, item)[0])


class PaperDecompositionOutput(DecompositionOutput):
    def compute_layers(self, composite: Tensor) -> tuple[Tensor, Tensor]:
        """Return base and item. The generator synthesizes their visible parts as well."""
        base_logits, item_logits = self.hidden_logits.chunk(2, 1)
        return to_premultiplied_rgba(base_logits), to_premultiplied_rgba(item_logits)


class PaperDecompositionNetwork(nn.Module):
    """G_dec and the mask decoder G_dec^M, on a shared encoder."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.translator = ResNetGenerator(4, 3, 8, width=width)

    @property
    def mask_decoder(self) -> nn.Module:
        return self.translator.decoders[0]

    def forward(self, composite: Tensor) -> PaperDecompositionOutput:
        return PaperDecompositionOutput(*self.translator(composite))


class PaperGenerators(nn.Module):
    """G of Section 5.4: the networks that the full objective trains jointly."""

    def __init__(self, settings: PaperComposerSettings) -> None:
        super().__init__()
        self.transformer = RelativeSpatialTransformer(settings.frame_size)
        self.composition = PaperCompositionNetwork(settings.width)
        self.decomposition = PaperDecompositionNetwork(settings.width)


class PaperDiscriminators(nn.Module):
    """D_c, conditioned on both inputs, and D_dec for each object, conditioned on the composite."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.composite = PatchDiscriminator(12, width)
        self.base, self.item = PatchDiscriminator(8, width), PatchDiscriminator(8, width)


class CompositionalGAN(nn.Module):
    """All stored networks. ESMR needs the discriminators, and with unpaired data the inpainters too."""

    def __init__(
        self, settings: PaperComposerSettings, statistics: DatasetStatistics, inpainted_layers: list[str]
    ) -> None:
        super().__init__()
        self.viewpoint = AppearanceFlowNetwork() if statistics.turntable else None
        self.generators, self.discriminators = PaperGenerators(settings), PaperDiscriminators(settings.width)
        self.inpainters = nn.ModuleDict({name: PaperInpainter(settings.width) for name in inpainted_layers})


def run_generators(
    generators: PaperGenerators, base: Tensor, item: Tensor
) -> tuple[LayerTriplet, DecompositionOutput]:
    """Generate the composite of the placed `base` and `item`, and decompose it."""
    composite = generators.composition.generate_composite(base, item)
    return LayerTriplet(base, item, composite), generators.decomposition(composite)


def apply_affine(layers: Tensor, affines: Tensor) -> Tensor:
    """Warp `layers` (N, C, H, W) by normalized `affines` (N, 2, 3), which map input to output."""
    with torch.autocast(layers.device.type, enabled=False):
        inverse = torch.linalg.inv_ex(affines[:, :, :2]).inverse
        theta = torch.cat([inverse, -inverse @ affines[:, :, 2:]], 2)
        grid = functional.affine_grid(theta, [*layers.shape], align_corners=False)
        return functional.grid_sample(layers, grid, align_corners=False)


def apply_pair_affines(base: Tensor, item: Tensor, affines: Tensor) -> tuple[Tensor, Tensor]:
    """Warp `base` and `item` by their `affines` (N, 2, 2, 3)."""
    return apply_affine(base, affines[:, 0]), apply_affine(item, affines[:, 1])
