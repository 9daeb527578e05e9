"""The default preset's composition, decomposition and inpainting networks.

Layers and composites are premultiplied RGBA (N, 4, H, W) in [0, 1].
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from photograft.image.compositing import compute_layer_transmittance
from photograft.models.backbones import ResNet
from photograft.models.blocks import UNetDecoder, UNetEncoder, to_premultiplied_rgba
from photograft.models.tensor_ops import average_flipped

IN_FRONT_LOGIT = 8.0
"""The order logit of an item that is certainly in front. Predicted logits are clipped to this magnitude."""


@dataclass(frozen=True)
class LayerNetworkConfig:
    widths: tuple[int, ...] = (32, 48, 96, 128)
    narrow_widths: tuple[int, ...] = (16, 32, 48, 64)
    half_contrast_step: float = 0.02
    """The brightness difference that `normalize_local_contrast` maps to 0.5."""
    alpha_edge_gain: float = 3.0


CONFIG = LayerNetworkConfig()


class CompositionNetwork(nn.Module):
    """G_c. It predicts only the depth order of two layers; the renderer produces the pixels."""

    def __init__(self) -> None:
        super().__init__()
        self.encoder = UNetEncoder(8, CONFIG.widths)
        self.decoder = UNetDecoder(CONFIG.widths, CONFIG.widths[:-1], out_channels=1)

    def forward(self, base: Tensor, item: Tensor) -> Tensor:
        """Return logits (N, 1, H, W) that the item is in front."""
        gray_base, gray_item = (layer[:, :3].mean(1, keepdim=True) for layer in (base, item))
        base_edges = normalize_local_contrast(gray_base)
        alpha_edges = CONFIG.alpha_edge_gain * _apply_high_pass(base[:, 3:])
        inputs = torch.cat([base, base_edges, alpha_edges, gray_item, item[:, 3:]], 1)
        inputs = inputs.to(self.decoder.head.weight.dtype, memory_format=torch.channels_last)
        return self.decoder(self.encoder(inputs))

    def predict_order(self, base: Tensor, item: Tensor) -> Tensor:
        """Run `forward` with horizontal-flip test-time augmentation, which reduces the network's noise."""
        return average_flipped(self(*(torch.cat([layer, layer.flip(3)]) for layer in (base, item))))


class DecompositionOutput(NamedTuple):
    label_logits: Tensor
    """(N, 3, H, W): background, base, item."""
    hidden_logits: Tensor
    """(N, 8, H, W): straight RGBA of the base where the item occludes it, then of the item likewise."""

    def compute_order_logits(self) -> Tensor:
        """Return logits (N, 1, H, W) that a pixel shows the item and not the base."""
        return self.label_logits[:, 2:] - self.label_logits[:, 1:2]

    def compute_layers(self, composite: Tensor) -> tuple[Tensor, Tensor]:
        """Return the amodal base and item: `composite` where each is visible, the prediction elsewhere."""
        item_mask = self.compute_order_logits().sigmoid()
        hidden_base, hidden_item = (
            to_premultiplied_rgba(logits) * composite[:, 3:] for logits in self.hidden_logits.chunk(2, 1)
        )
        return composite.lerp(hidden_base, item_mask), hidden_item.lerp(composite, item_mask)


class DecompositionNetwork(nn.Module):
    """G_dec and the mask decoder G_dec^M, on a shared encoder."""

    def __init__(self) -> None:
        super().__init__()
        self.encoder = ResNet(depth=3)
        widths = self.encoder.widths
        self.alpha_stem = nn.Conv2d(1, widths[0], 4, 2, 1)
        self.global_context = nn.Conv2d(widths[-1], widths[-1], 1)
        self.layer_decoder = UNetDecoder(widths, CONFIG.narrow_widths[:-1], out_channels=8)
        self.mask_decoder = UNetDecoder(widths, CONFIG.narrow_widths[:-1], out_channels=3)

    def forward(self, composite: Tensor) -> DecompositionOutput:
        alpha = composite[:, 3:]
        finest, *intermediate, coarsest = self.encoder(composite[:, :3] + (1 - alpha) / 2)  # over mid-gray
        context = functional.relu(self.global_context(coarsest.mean((2, 3), keepdim=True)))
        features = [finest + self.alpha_stem(alpha), *intermediate, coarsest + context]
        return DecompositionOutput(self.mask_decoder(features), self.layer_decoder(features))


class InpaintingNetwork(nn.Module):
    """G_f. It completes the color and alpha of `layer` within `mask` (N, 1, H, W)."""

    def forward(self, layer: Tensor, mask: Tensor) -> Tensor:
        masked_layer = layer * (1 - mask)
        return masked_layer + mask * to_premultiplied_rgba(self.predict_logits(masked_layer, mask))

    def predict_logits(self, masked_layer: Tensor, mask: Tensor) -> Tensor:
        """Return the logits (N, 4, H, W) of straight RGBA."""
        raise NotImplementedError


class UNetInpainter(InpaintingNetwork):
    def __init__(self) -> None:
        super().__init__()
        self.encoder = UNetEncoder(5, CONFIG.narrow_widths)
        self.decoder = UNetDecoder(CONFIG.narrow_widths, CONFIG.narrow_widths[:-1], out_channels=4)

    def predict_logits(self, masked_layer: Tensor, mask: Tensor) -> Tensor:
        return self.decoder(self.encoder(torch.cat([masked_layer, mask], 1)))


class LayerInpainters(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.base, self.item = UNetInpainter(), UNetInpainter()


def composite_layers(base: Tensor, item: Tensor, in_front: Tensor) -> Tensor:
    """Composite `item` over `base` where `in_front` (N, 1, H, W) is 1, and under it where it is 0."""
    base_transmittance, item_transmittance = compute_layer_transmittance(base[:, 3:], item[:, 3:], in_front)
    return item * item_transmittance + base * base_transmittance


def normalize_local_contrast(gray: Tensor) -> Tensor:
    """Map edges of any strength in `gray` (N, 1, H, W) to similar magnitudes, in (-1, 1).

    A basket's near wire has almost the color of its far wall, yet it determines the depth order.
    """
    detail = _apply_high_pass(gray.float())
    return detail / (detail.abs() + CONFIG.half_contrast_step)


def _apply_high_pass(planes: Tensor) -> Tensor:
    return planes - functional.avg_pool2d(planes, 3, 1, 1)
