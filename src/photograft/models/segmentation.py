"""The cutter's networks: the teacher's head, the student, and SS-CPGAN's generator."""

from torch import Tensor, nn
from torch.nn import functional

from photograft.image.geometry import Size
from photograft.image.resample import compute_size_for_area
from photograft.models.backbones import DINO_WIDTH, ResNet
from photograft.models.blocks import UNetDecoder, UNetEncoder, predict_mask_logits
from photograft.models.tensor_ops import get_spatial_size, resize_tensor

SUB_PATCHES = 4
"""The head's outputs along each side of a patch."""
STUDENT_STRIDE = 32
"""The student's input height and width are multiples of this."""
_GENERATOR_WIDTHS = (32, 64, 96, 128, 128)


class PatchMaskHead(nn.Module):
    """The trainable part of the teacher: an MLP from a patch's DINO tokens to its sub-patches' logits."""

    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(3 * DINO_WIDTH, 128), nn.GELU(), nn.Linear(128, SUB_PATCHES**2))

    def forward(self, tokens: Tensor) -> Tensor:
        """Map `tokens` (N, 3, DINO_WIDTH) to logits (N, SUB_PATCHES**2)."""
        return self.layers(functional.layer_norm(tokens.float(), (DINO_WIDTH,)).flatten(1))

    def predict_logit_map(self, tokens: Tensor, rows: int, columns: int) -> Tensor:
        """Return logits (1, 1, SUB_PATCHES * `rows`, SUB_PATCHES * `columns`)."""
        return functional.pixel_shuffle(self(tokens).T.reshape(1, SUB_PATCHES**2, rows, columns), SUB_PATCHES)


class StudentNetwork(nn.Module):
    """The default preset's mask generator: a U-Net on a pretrained ResNet-18 encoder."""

    def __init__(self) -> None:
        super().__init__()
        self.encoder = ResNet()
        self.decoder = UNetDecoder(self.encoder.widths, (16, 32, 64, 96), out_channels=1)

    def forward(self, rgb: Tensor) -> Tensor:
        """Map `rgb` (N, 3, H, W) in [0, 1] to the logits (N, 1, H, W) of the mask m_g."""
        return self.decoder(self.encoder(rgb))

    def predict_logits(self, image: Tensor, resolution: int) -> Tensor:
        """Return logits of about `resolution` squared pixels that cover the uint8 RGB `image` (H, W, 3)."""
        size = compute_student_input_size(get_spatial_size(image), resolution)
        return predict_mask_logits(self, resize_tensor(image, size))


def compute_student_input_size(size_wh: Size, resolution: int) -> Size:
    """Return a valid input size of about `resolution` squared pixels, with the shape of `size_wh`."""
    return compute_size_for_area(size_wh, resolution, STUDENT_STRIDE)


class PaperMaskGenerator(nn.Module):
    """SS-CPGAN's generator G: a U-Net trained from scratch."""

    def __init__(self) -> None:
        super().__init__()
        self.encoder = UNetEncoder(3, _GENERATOR_WIDTHS)
        self.decoder = UNetDecoder(_GENERATOR_WIDTHS, _GENERATOR_WIDTHS[:-1], out_channels=1)

    def forward(self, rgb: Tensor) -> Tensor:
        """Map `rgb` (N, 3, H, W) in [0, 1] to the logits (N, 1, H, W) of the mask m_g."""
        return self.decoder(self.encoder((2 * rgb - 1).to(self.decoder.head.weight.dtype)))
