"""The PatchGAN discriminator of Compositional GAN, and the U-Net discriminator of SS-CPGAN."""

from itertools import pairwise

from torch import Tensor, nn

from photograft.models.blocks import UNetDecoder, UNetEncoder, concatenate_inputs

_UNET_WIDTHS = (16, 32, 64, 96)
_LEAKY_RELU_SLOPE = 0.2


class PatchDiscriminator(nn.Module):
    """The three-layer PatchGAN, of 2.8 M parameters at a `width` of 64.

    It has no batch norm, which would couple the samples that the gradient penalty treats independently.
    """

    def __init__(self, in_channels: int, width: int = 64) -> None:
        super().__init__()
        self.layers = nn.Sequential()
        widths = pairwise([in_channels, width, 2 * width, 4 * width, 8 * width])
        for (in_width, out_width), stride in zip(widths, (2, 2, 2, 1), strict=True):
            self.layers.extend(
                [nn.Conv2d(in_width, out_width, 4, stride, 1), nn.LeakyReLU(_LEAKY_RELU_SLOPE)]
            )
        self.layers.append(nn.Conv2d(8 * width, 1, 4, 1, 1))

    def forward(self, images: Tensor) -> Tensor:
        """Map `images` (N, C, H, W) in [0, 1] to float32 logits (N, 1, h, w) that each patch is real."""
        return self.layers(concatenate_inputs(images)).float()


class UNetDiscriminator(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.encoder = UNetEncoder(3, _UNET_WIDTHS)
        self.classifier = nn.Linear(_UNET_WIDTHS[-1], 1)
        self.decoder = UNetDecoder(_UNET_WIDTHS, _UNET_WIDTHS[:-1], out_channels=1)

    def forward(self, rgb: Tensor, per_pixel: bool = True) -> tuple[Tensor, Tensor | None]:
        """Return logits that an image is real (N, 1), and that a pixel is background (N, 1, H, W): m_w."""
        levels = self.encoder(2 * rgb - 1)
        return self.classifier(levels[-1].mean((2, 3))), self.decoder(levels) if per_pixel else None
