"""ResNet-18 and DINOv2-S with registers. Both use timm's parameter names, without its slow import."""

import hashlib
from collections.abc import Mapping
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from photograft.device import Device
from photograft.io.serialization import skip_initialization
from photograft.models.pretrained import RESNET, load_pretrained_weights
from photograft.models.tensor_ops import normalize_imagenet

_RESNET_WIDTHS = (64, 64, 128, 256, 512)
DINO_PATCH_SIZE, DINO_WIDTH, _HEAD_COUNT, _BLOCK_COUNT = 14, 384, 6, 12
_PREFIX_TOKEN_COUNT = 5  # the class token and four registers
_OUTPUT_BLOCKS = (2, 5, 11)
_POSITION_GRID_SIZE = 37
_NORM_EPSILON = 1e-6
_LAYOUT_DIGEST = "6768ff419b22eb84"


class ResNet(nn.Module):
    """The stem and first `depth` stages. Maps RGB (N, 3, H, W) in [0, 1] to features at strides 2, 4, 8..."""

    def __init__(self, depth: int = 4) -> None:
        super().__init__()
        self.widths = _RESNET_WIDTHS[: depth + 1]
        self.trains_early_layers = True
        self.conv1 = nn.Conv2d(3, 64, 7, 2, 3, bias=False)
        self.bn1 = nn.BatchNorm2d(64)
        for stage in range(1, depth + 1):
            in_channels, out_channels = _RESNET_WIDTHS[stage - 1 : stage + 1]
            self.add_module(
                f"layer{stage}",
                nn.Sequential(
                    _BasicBlock(in_channels, out_channels), _BasicBlock(out_channels, out_channels)
                ),
            )

    def load_pretrained(self) -> None:
        weights = load_pretrained_weights(RESNET)
        self.load_state_dict({name: weights[name] for name in self.state_dict()})

    def forward(self, rgb: Tensor) -> list[Tensor]:
        with torch.set_grad_enabled(torch.is_grad_enabled() and self.trains_early_layers):
            stem = self.bn1(self.conv1(normalize_imagenet(rgb).to(self.conv1.weight.dtype))).relu_()
            levels = [stem, self.get_submodule("layer1")(functional.max_pool2d(stem, 3, 2, 1))]
        for stage in range(2, len(self.widths)):
            levels.append(self.get_submodule(f"layer{stage}")(levels[-1]))
        return levels


class _BasicBlock(nn.Module):
    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        stride = out_channels // in_channels
        self.conv1 = nn.Conv2d(in_channels, out_channels, 3, stride, 1, bias=False)
        self.bn1 = nn.BatchNorm2d(out_channels)
        self.conv2 = nn.Conv2d(out_channels, out_channels, 3, 1, 1, bias=False)
        self.bn2 = nn.BatchNorm2d(out_channels)
        self.downsample = nn.Sequential()
        if stride > 1:
            self.downsample.extend(
                [nn.Conv2d(in_channels, out_channels, 1, stride, bias=False), nn.BatchNorm2d(out_channels)]
            )

    def forward(self, features: Tensor) -> Tensor:
        residual = self.bn2(self.conv2(self.bn1(self.conv1(features)).relu_()))
        return residual.add_(self.downsample(features)).relu_()


class PatchFeatures(NamedTuple):
    tokens: Tensor
    """bfloat16 (N, patches, 3, `DINO_WIDTH`): early, middle and last block."""
    attention: Tensor
    """(N, patches): each patch's fraction of the class token's attention in the last block."""


class Dino(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.cls_token = nn.Parameter(torch.empty(1, 1, DINO_WIDTH))
        self.reg_token = nn.Parameter(torch.empty(1, _PREFIX_TOKEN_COUNT - 1, DINO_WIDTH))
        self.pos_embed = nn.Parameter(torch.empty(1, _POSITION_GRID_SIZE**2, DINO_WIDTH))
        self.patch_embed = nn.ModuleDict({"proj": nn.Conv2d(3, DINO_WIDTH, DINO_PATCH_SIZE, DINO_PATCH_SIZE)})
        self.blocks = nn.ModuleList(_TransformerBlock() for _ in range(_BLOCK_COUNT))
        self.norm = nn.LayerNorm(DINO_WIDTH, _NORM_EPSILON)
        self._get_cached_positions = lru_cache(maxsize=32)(self._resample_positions)

    def forward(self, rgb: Tensor) -> PatchFeatures:
        """`rgb` is (N, 3, H, W) in [0, 1], with sides that `DINO_PATCH_SIZE` divides."""
        patches = self.patch_embed["proj"](normalize_imagenet(rgb).to(self.pos_embed.dtype))
        # Symbolic sizes cannot be cache keys.
        get_positions = (
            self._resample_positions if torch.compiler.is_exporting() else self._get_cached_positions
        )
        prefix_tokens = torch.cat([self.cls_token, self.reg_token], 1).expand(rgb.shape[0], -1, -1)
        tokens = torch.cat([prefix_tokens, patches.flatten(2).mT + get_positions(*patches.shape[2:])], 1)
        outputs = []
        for index, block in enumerate(self.blocks):
            tokens, query, key = block(tokens)
            if index in _OUTPUT_BLOCKS:
                outputs.append(self.norm(tokens[:, _PREFIX_TOKEN_COUNT:]))
        logits = (
            query[:, :, :1].float()
            @ key[:, :, _PREFIX_TOKEN_COUNT:].float().mT
            / (DINO_WIDTH // _HEAD_COUNT) ** 0.5
        )
        return PatchFeatures(torch.stack(outputs, 2).bfloat16(), logits.softmax(3).mean(1)[:, 0])

    @torch.no_grad()
    def encode(self, rgb: Tensor) -> PatchFeatures:
        """Run `forward` on the module's device, with `rgb` and the results on the CPU."""
        device = Device(self.pos_embed.device, self.pos_embed.dtype)
        with device.serialize_access():
            return PatchFeatures(*(features.cpu() for features in self(rgb.to(device.torch_device))))

    def _resample_positions(self, rows: int, columns: int) -> Tensor:
        grid = self.pos_embed.float().cpu().view(1, _POSITION_GRID_SIZE, _POSITION_GRID_SIZE, DINO_WIDTH)
        grid = functional.interpolate(
            grid.permute(0, 3, 1, 2), (rows, columns), mode="bicubic", antialias=True
        )
        return grid.flatten(2).mT.contiguous().to(self.pos_embed.device, self.pos_embed.dtype)


class _TransformerBlock(nn.Module):
    """A pre-norm transformer block with LayerScale. It also returns its queries and keys."""

    def __init__(self) -> None:
        super().__init__()
        self.norm1, self.norm2 = (nn.LayerNorm(DINO_WIDTH, _NORM_EPSILON) for _ in range(2))
        self.attn = nn.ModuleDict(
            {"qkv": nn.Linear(DINO_WIDTH, 3 * DINO_WIDTH), "proj": nn.Linear(DINO_WIDTH, DINO_WIDTH)}
        )
        self.mlp = nn.ModuleDict(
            {"fc1": nn.Linear(DINO_WIDTH, 4 * DINO_WIDTH), "fc2": nn.Linear(4 * DINO_WIDTH, DINO_WIDTH)}
        )
        self.ls1, self.ls2 = (nn.ParameterDict({"gamma": torch.empty(DINO_WIDTH)}) for _ in range(2))

    def forward(self, tokens: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        projected = self.attn["qkv"](self.norm1(tokens)).unflatten(
            2, (3, _HEAD_COUNT, DINO_WIDTH // _HEAD_COUNT)
        )
        query, key, value = projected.permute(2, 0, 3, 1, 4)
        attended = self.attn["proj"](_compute_attention(query, key, value).transpose(1, 2).flatten(2))
        tokens = tokens.addcmul(attended, self.ls1["gamma"])
        hidden = self.mlp["fc2"](functional.gelu(self.mlp["fc1"](self.norm2(tokens))))
        return tokens.addcmul(hidden, self.ls2["gamma"]), query, key


def load_dino(weights: Mapping[str, Tensor], device: Device) -> Dino:
    """Return a frozen `Dino` on `device`."""
    with skip_initialization():
        dino = Dino().requires_grad_(False)
    dino.load_state_dict(weights, assign=True)
    with device.serialize_access():
        return dino.to(device.torch_device, device.dtype).eval()


def has_dino_layout(weights: Mapping[str, Tensor]) -> bool:
    """Return whether the names and shapes in `weights` match the published checkpoint."""
    layout = sorted((name, *tensor.shape) for name, tensor in weights.items())
    return hashlib.sha256(str(layout).encode()).hexdigest().startswith(_LAYOUT_DIGEST)


def _compute_attention(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    # On a CPU the fused kernel gains nothing from bfloat16, and plain products are over twice as fast.
    if query.is_cpu and query.dtype == torch.bfloat16:
        return (query / query.shape[-1] ** 0.5 @ key.mT).softmax(-1) @ value
    return functional.scaled_dot_product_attention(query, key, value)
