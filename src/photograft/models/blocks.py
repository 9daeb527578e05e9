"""Shared network components (U-Net halves, a ResNet generator), and their preparation for inference."""

import copy
from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils.fusion import fuse_conv_bn_eval

from photograft.device import Device
from photograft.models.tensor_ops import normalize_image

_GENERATOR_BLOCK_COUNT = 6


def make_conv_block(in_channels: int, out_channels: int, stride: int = 1, dilation: int = 1) -> nn.Sequential:
    """Return a 3 x 3 convolution, batch norm and ReLU."""
    conv = nn.Conv2d(in_channels, out_channels, 3, stride, dilation, dilation, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(out_channels), nn.ReLU(inplace=True))


class UNetEncoder(nn.Module):
    """Maps (N, C, H, W) to a feature map for each of `widths`, at strides 2, 4, 8 and so on."""

    def __init__(self, in_channels: int, widths: Sequence[int]) -> None:
        super().__init__()
        self.levels = nn.ModuleList(
            nn.Sequential(
                make_conv_block(in_width, out_width, stride=2), make_conv_block(out_width, out_width)
            )
            for in_width, out_width in pairwise([in_channels, *widths])
        )

    def forward(self, images: Tensor) -> list[Tensor]:
        features = [images]
        for level in self.levels:
            features.append(level(features[-1]))
        return features[1:]


class UNetDecoder(nn.Module):
    """Maps encoder features to float32 (N, C, H, W), at `upscale_factor` times the finest resolution."""

    def __init__(
        self, skip_channels: Sequence[int], widths: Sequence[int], out_channels: int, upscale_factor: int = 2
    ) -> None:
        super().__init__()
        coarse_widths = [*widths[1:], skip_channels[-1]]
        self.narrow = nn.ModuleList(
            nn.Conv2d(*channels, 1) for channels in zip(coarse_widths, widths, strict=True)
        )
        self.lateral = nn.ModuleList(
            nn.Conv2d(*channels, 1) for channels in zip(skip_channels[:-1], widths, strict=True)
        )
        self.mix = nn.ModuleList(make_conv_block(width, width) for width in widths)
        self.head = nn.Conv2d(widths[0], out_channels * upscale_factor**2, 3, padding=1)
        self.upscale_factor = upscale_factor

    def forward(self, levels: Sequence[Tensor]) -> Tensor:
        features = levels[-1]
        for index in reversed(range(len(self.mix))):
            upsampled = functional.interpolate(self.narrow[index](features), levels[index].shape[2:])
            features = self.mix[index](upsampled + self.lateral[index](levels[index]))
        return functional.pixel_shuffle(self.head(features).float(), self.upscale_factor)


class ResidualBlock(nn.Module):
    def __init__(self, width: int, has_dropout: bool = False) -> None:
        super().__init__()
        self.first, self._has_dropout = make_conv_block(width, width), has_dropout
        self.conv, self.norm = nn.Conv2d(width, width, 3, padding=1, bias=False), nn.BatchNorm2d(width)

    def forward(self, features: Tensor) -> Tensor:
        hidden = self.first(features)
        return features + self.norm(
            self.conv(apply_half_dropout(hidden) if self._has_dropout and self.training else hidden)
        )


class ResNetGenerator(nn.Module):
    """A six-block ResNet generator, of about 8 M parameters at a `width` of 64. Dropout is its only noise.

    It has one shared encoder, and a decoder for each entry of `out_channels`.
    """

    def __init__(self, in_channels: int, *out_channels: int, width: int = 64) -> None:
        super().__init__()
        self.encoder = nn.Sequential(
            nn.Conv2d(in_channels, width, 7, padding=3, bias=False),
            nn.BatchNorm2d(width),
            nn.ReLU(inplace=True),
            make_conv_block(width, 2 * width, stride=2),
            make_conv_block(2 * width, 4 * width, stride=2),
            *(ResidualBlock(4 * width, has_dropout=True) for _ in range(_GENERATOR_BLOCK_COUNT)),
        )
        self.decoders = nn.ModuleList(
            nn.Sequential(
                _make_upsampling_block(4 * width),
                _make_upsampling_block(2 * width),
                nn.Conv2d(width, channel_count, 7, padding=3),
            )
            for channel_count in out_channels
        )

    def forward(self, *images: Tensor) -> list[Tensor]:
        """Map `images` (N, C, H, W) in [0, 1], concatenated, to each decoder's float32 logits."""
        features = self.encoder(concatenate_inputs(*images))
        return [decoder(features).float() for decoder in self.decoders]


def _make_upsampling_block(width: int) -> nn.Sequential:
    conv = nn.ConvTranspose2d(width, width // 2, 3, 2, 1, output_padding=1, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(width // 2), nn.ReLU(inplace=True))


def apply_half_dropout(features: Tensor) -> Tensor:
    """Apply dropout with p = 0.5. One random word masks eight values: four times faster on a CPU."""
    batch_size, channels, height, width = features.shape
    random_words = torch.empty(-(-features.numel() // 8), dtype=torch.int64, device=features.device).random_()
    scaled_mask = (random_words.view(torch.uint8)[: features.numel()] & 2).view(
        batch_size, height, width, channels
    )
    return features * scaled_mask.permute(0, 3, 1, 2).to(features.dtype)


def concatenate_inputs(*images: Tensor) -> Tensor:
    """Concatenate `images` (N, C, H, W) by channel, and map [0, 1] to [-1, 1]."""
    return (2 * torch.cat(images, 1) - 1).contiguous(memory_format=torch.channels_last)


def to_premultiplied_rgba(logits: Tensor) -> Tensor:
    """Convert the `logits` (N, 4, H, W) of straight RGBA to premultiplied RGBA in [0, 1]."""
    color, alpha = logits.sigmoid().split([3, 1], 1)
    return torch.cat([color * alpha, alpha], 1)


def prepare_for_inference[Network: nn.Module](network: Network, device: Device) -> Network:
    """Return a frozen copy on `device`, with each batch norm fused into the conv registered before it."""
    network = copy.deepcopy(network).eval().requires_grad_(False)
    for parent in list(network.modules()):
        for (conv_name, conv), (norm_name, norm) in pairwise(list(parent.named_children())):
            if isinstance(conv, nn.Conv2d) and isinstance(norm, nn.BatchNorm2d):
                setattr(parent, conv_name, fuse_conv_bn_eval(conv, norm))
                setattr(parent, norm_name, nn.Identity())
    return move_to_device(network, device).to(device.dtype)


@torch.no_grad()
def predict_mask_logits(network: nn.Module, image: Tensor) -> Tensor:
    """Run a mask `network` on its device. The uint8 `image` (H, W, 3) and logits (H, W) are on the CPU."""
    weight = next(network.parameters())
    with Device(weight.device, weight.dtype).serialize_access():
        return network(normalize_image(image.to(weight.device)))[0, 0].cpu()


def move_to_device[Network: nn.Module](network: Network, device: Device) -> Network:
    return network.to(device.torch_device, memory_format=torch.channels_last)  # type: ignore[call-overload]
