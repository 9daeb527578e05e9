"""SAM 2.1's image encoder, Hiera-T with its feature pyramid, under transformers' parameter names."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

STAGE_CHANNELS = (96, 192, 384, 768)
PYRAMID_CHANNELS = 256
INPUT_MULTIPLE = 32
_HEAD_CHANNELS = 96
_NORM_EPSILON = 1e-6
# The attention window of each block, by stage; 0 is global attention.
_WINDOW_SIZES = ((8,), (8, 4), (4, 14, 0, 14, 0, 14, 0), (14, 7))


class FeaturePyramid(NamedTuple):
    """Feature maps (N, 256, H / stride, W / stride)."""

    stride_4: Tensor
    stride_8: Tensor
    stride_16: Tensor


class FeedForward(nn.Module):
    """An MLP with `hidden_layer_count` layers between its input and output projections."""

    def __init__(
        self,
        channels: tuple[int, int, int],
        hidden_layer_count: int = 0,
        activation: type[nn.Module] = nn.ReLU,
    ) -> None:
        super().__init__()
        in_channels, hidden_channels, out_channels = channels
        self.proj_in = nn.Linear(in_channels, hidden_channels)
        self.layers = nn.ModuleList(
            nn.Linear(hidden_channels, hidden_channels) for _ in range(hidden_layer_count)
        )
        self.proj_out = nn.Linear(hidden_channels, out_channels)
        self.activation = activation()

    def forward(self, features: Tensor) -> Tensor:
        for layer in (self.proj_in, *self.layers):
            features = self.activation(layer(features))
        return self.proj_out(features)


class _WindowAttention(nn.Module):
    def __init__(self, in_channels: int, out_channels: int, window_size: int) -> None:
        super().__init__()
        self.qkv = nn.Linear(in_channels, 3 * out_channels)
        self.proj = nn.Linear(out_channels, out_channels)
        self.window_size, self.stride = window_size, out_channels // in_channels

    def forward(self, features: Tensor) -> Tensor:
        """Map (N, H, W, C) to (N, H / stride, W / stride, C * stride)."""
        batch_size, height, width, _ = features.shape
        window_height, window_width = self.window_size or height, self.window_size or width
        row_count, column_count = -(-height // window_height), -(-width // window_width)
        projected = self.qkv(features)
        if height % window_height or width % window_width:
            # Zero padding projects to the bias, so the padded tokens need no matrix product.
            padded_shape = batch_size, row_count * window_height, column_count * window_width, 1
            padded = self.qkv.bias.repeat(padded_shape)
            padded[:, :height, :width] = projected
            projected = padded

        def partition_windows(tokens: Tensor) -> Tensor:
            windows = tokens.unflatten(2, (column_count, -1)).unflatten(1, (row_count, -1)).transpose(2, 3)
            return windows.flatten(3, 4).flatten(0, 2).unflatten(2, (-1, _HEAD_CHANNELS)).transpose(1, 2)

        query, key, value = projected.chunk(3, -1)
        query = _pool_tokens(query, self.stride)
        attended = functional.scaled_dot_product_attention(
            partition_windows(query), partition_windows(key), partition_windows(value)
        )
        windows = attended.transpose(1, 2).reshape(
            batch_size, row_count, column_count, window_height // self.stride, window_width // self.stride, -1
        )
        merged = windows.transpose(2, 3).reshape(query.shape)
        return self.proj(merged[:, : height // self.stride, : width // self.stride])


class _Block(nn.Module):
    def __init__(self, in_channels: int, out_channels: int, window_size: int) -> None:
        super().__init__()
        self.layer_norm1 = nn.LayerNorm(in_channels, _NORM_EPSILON)
        self.attn = _WindowAttention(in_channels, out_channels, window_size)
        self.layer_norm2 = nn.LayerNorm(out_channels, _NORM_EPSILON)
        self.mlp = FeedForward((out_channels, 4 * out_channels, out_channels), activation=nn.GELU)
        self.proj = nn.Linear(in_channels, out_channels) if in_channels != out_channels else None

    def forward(self, features: Tensor) -> Tensor:
        normalized = self.layer_norm1(features)
        residual = features if self.proj is None else _pool_tokens(self.proj(normalized), self.attn.stride)
        features = self.attn(normalized).add_(residual)
        return self.mlp(self.layer_norm2(features)).add_(features)


class _Backbone(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        channels, window_size = STAGE_CHANNELS[0], _WINDOW_SIZES[0][0]
        self.patch_embed = nn.ModuleDict({"projection": nn.Conv2d(3, channels, 7, 4, 3)})
        self.pos_embed = nn.Parameter(torch.empty(1, channels, 7, 7))
        self.pos_embed_window = nn.Parameter(torch.empty(1, channels, window_size, window_size))
        self.blocks = nn.ModuleList()
        for out_channels, window_sizes in zip(STAGE_CHANNELS, _WINDOW_SIZES, strict=True):
            for window_size in window_sizes:
                self.blocks.append(_Block(channels, out_channels, window_size))
                channels = out_channels

    def forward(self, images: Tensor) -> list[Tensor]:
        features = self.patch_embed["projection"](images)
        height, width = features.shape[2:]
        window_size = self.pos_embed_window.shape[-1]
        positions = functional.interpolate(self.pos_embed, (height, width), mode="bicubic")
        positions += self.pos_embed_window.tile(height // window_size, width // window_size)
        features = features.add_(positions).permute(0, 2, 3, 1).contiguous()
        stage_outputs = {}
        for block in self.blocks:
            features = block(features)
            stage_outputs[features.shape[-1]] = features.permute(0, 3, 1, 2)
        return list(stage_outputs.values())


class HieraEncoder(nn.Module):
    """Encodes ImageNet-normalized images (N, 3, H, W) whose sides `INPUT_MULTIPLE` divides."""

    def __init__(self) -> None:
        super().__init__()
        self.backbone = _Backbone()
        self.lateral_convs = nn.ModuleList(
            nn.Conv2d(channels, PYRAMID_CHANNELS, 1) for channels in STAGE_CHANNELS[::-1]
        )

    def forward(self, images: Tensor) -> FeaturePyramid:
        stride_32, stride_16, stride_8, stride_4 = (
            conv(features)
            for conv, features in zip(self.lateral_convs, self.backbone(images)[::-1], strict=True)
        )
        return FeaturePyramid(
            stride_4, stride_8, stride_16 + functional.interpolate(stride_32, scale_factor=2)
        )


def _pool_tokens(tokens: Tensor, stride: int) -> Tensor:
    if stride == 1:
        return tokens
    return functional.max_pool2d(tokens.permute(0, 3, 1, 2), stride).permute(0, 2, 3, 1)
