"""SAM 2.1's prompt encoder and mask decoder, under transformers' parameter names.

transformers takes seconds to import and accepts one square resolution; tests compare the two models.
"""

from collections.abc import Mapping
from enum import IntEnum
from typing import NamedTuple, Self

import torch
from torch import Tensor, nn
from torch.nn import functional

from photograft.io.serialization import skip_initialization
from photograft.models.hiera import PYRAMID_CHANNELS, FeedForward, HieraEncoder
from photograft.models.tensor_ops import normalize_imagenet

MASK_STRIDE = 4
_CHANNELS, _HEAD_COUNT, _MASK_COUNT = PYRAMID_CHANNELS, 8, 4
_CHECKPOINT_PREFIXES = {
    "vision_encoder.neck.convs.": "encoder.lateral_convs.",
    "vision_encoder.": "encoder.",
    "mask_decoder.transformer.": "",
    "mask_decoder.": "",
    "prompt_encoder.shared_embedding.": "",
    "prompt_encoder.": "",
}


class PointLabel(IntEnum):
    """The role of a prompt point. A box is its two corners."""

    PADDING = -1
    BACKGROUND = 0
    FOREGROUND = 1
    BOX_TOP_LEFT = 2
    BOX_BOTTOM_RIGHT = 3


class ImageEmbedding(NamedTuple):
    """All that the decoder needs of a batch of images, at strides 4, 8 and 16."""

    stride_4: Tensor
    stride_8: Tensor
    stride_16: Tensor


class MaskProposals(NamedTuple):
    """Four masks for each prompt: SAM's single answer, then its three answers to an ambiguous prompt."""

    logits: Tensor
    """(P, 4, H / 4, W / 4) float32."""
    predicted_iou: Tensor
    """(P, 4) float32 from 0 to 1."""


class _Attention(nn.Module):
    def __init__(self, inner_channels: int = _CHANNELS // 2) -> None:
        super().__init__()
        self.q_proj, self.k_proj, self.v_proj = (nn.Linear(_CHANNELS, inner_channels) for _ in range(3))
        self.o_proj = nn.Linear(inner_channels, _CHANNELS)

    def forward(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        # Image tokens have batch size 1 until a prompt changes them, so their projections are shared.
        batch_size = max(len(query), len(key))
        heads = (
            tokens.expand(batch_size, -1, -1).unflatten(2, (_HEAD_COUNT, -1)).transpose(1, 2)
            for tokens in (self.q_proj(query), self.k_proj(key), self.v_proj(value))
        )
        return self.o_proj(functional.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2))


class _TwoWayBlock(nn.Module):
    def __init__(self, is_first: bool) -> None:
        super().__init__()
        self.is_first = is_first
        self.self_attn = _Attention(_CHANNELS)
        self.cross_attn_token_to_image, self.cross_attn_image_to_token = _Attention(), _Attention()
        self.mlp = FeedForward((_CHANNELS, 8 * _CHANNELS, _CHANNELS))
        self.layer_norm1, self.layer_norm2, self.layer_norm3, self.layer_norm4 = (
            nn.LayerNorm(_CHANNELS) for _ in range(4)
        )

    def forward(
        self, tokens: Tensor, image: Tensor, prompt: Tensor, positions: Tensor
    ) -> tuple[Tensor, Tensor]:
        if self.is_first:
            tokens = self.layer_norm1(self.self_attn(tokens, tokens, tokens))
        else:
            tokens = self.layer_norm1(tokens + self.self_attn(tokens + prompt, tokens + prompt, tokens))
        image_keys = image + positions
        tokens = self.layer_norm2(tokens + self.cross_attn_token_to_image(tokens + prompt, image_keys, image))
        tokens = self.layer_norm3(tokens + self.mlp(tokens))
        update = self.cross_attn_image_to_token(image_keys, tokens + prompt, tokens)
        return tokens, self.layer_norm4(update.add_(image))


class Sam(nn.Module):
    """SAM 2.1 tiny for still images of any aspect ratio."""

    def __init__(self) -> None:
        super().__init__()
        self.encoder = HieraEncoder()
        self.no_memory_embedding = nn.Parameter(torch.empty(1, 1, _CHANNELS))
        self.positional_embedding = nn.Parameter(torch.empty(2, _CHANNELS // 2))
        self.point_embed = nn.Embedding(len(PointLabel) - 1, _CHANNELS)
        self.mask_tokens = nn.Embedding(_MASK_COUNT, _CHANNELS)
        self.not_a_point_embed, self.no_mask_embed, self.obj_score_token, self.iou_token = (
            nn.Embedding(1, _CHANNELS) for _ in range(4)
        )
        self.layers = nn.ModuleList([_TwoWayBlock(is_first=True), _TwoWayBlock(is_first=False)])
        self.final_attn_token_to_image, self.layer_norm_final_attn = _Attention(), nn.LayerNorm(_CHANNELS)
        self.conv_s0, self.conv_s1 = (
            nn.Conv2d(_CHANNELS, _CHANNELS // 8, 1),
            nn.Conv2d(_CHANNELS, _CHANNELS // 4, 1),
        )
        self.upscale_conv1 = nn.ConvTranspose2d(_CHANNELS, _CHANNELS // 4, 2, 2)
        self.upscale_layer_norm = nn.LayerNorm(_CHANNELS // 4, 1e-6)
        self.upscale_conv2 = nn.ConvTranspose2d(_CHANNELS // 4, _CHANNELS // 8, 2, 2)
        self.output_hypernetworks_mlps = nn.ModuleList(
            FeedForward((_CHANNELS, _CHANNELS, _CHANNELS // 8), 1) for _ in range(_MASK_COUNT)
        )
        self.iou_prediction_head = FeedForward((_CHANNELS, _CHANNELS, _MASK_COUNT), 1)

    @classmethod
    def from_checkpoint(cls, weights: Mapping[str, Tensor]) -> Self:
        """Build a frozen model from the published video model's `weights`, without its memory modules."""
        with skip_initialization():
            model = cls()
        renamed = {_rename_key(key): tensor for key, tensor in weights.items()}
        model.load_state_dict({key: renamed[key] for key in model.state_dict()}, assign=True)
        return model.eval().requires_grad_(False)

    def encode_images(self, images: Tensor) -> ImageEmbedding:
        """Encode RGB `images` (N, 3, H, W) from 0 to 1, whose sides are multiples of 32."""
        pyramid = self.encoder(normalize_imagenet(images).to(self.no_memory_embedding.dtype))
        offset = (self.no_memory_embedding + self.no_mask_embed.weight).view(1, -1, 1, 1)
        return ImageEmbedding(
            self.conv_s0(pyramid.stride_4), self.conv_s1(pyramid.stride_8), pyramid.stride_16 + offset
        )

    def forward(self, embedding: ImageEmbedding, points: Tensor, labels: Tensor) -> MaskProposals:
        """Decode P prompts on one image.

        Args:
            embedding: Of a batch of one image.
            points: (P, K, 2) float32 x and y, from 0 to 1 across the image.
            labels: (P, K) int64 values of `PointLabel`. One padding point is appended, as in training.
        """
        output_tokens = torch.cat(
            [self.obj_score_token.weight, self.iou_token.weight, self.mask_tokens.weight]
        )
        tokens = prompt = torch.cat(
            [output_tokens.expand(len(points), -1, -1), self._embed_points(points, labels)], 1
        )
        height, width = embedding.stride_16.shape[2:]
        y, x = ((torch.arange(length, device=points.device) + 0.5) / length for length in (height, width))
        positions = self._embed_positions(torch.cartesian_prod(y, x).flip(1))
        image = embedding.stride_16.flatten(2).mT
        for layer in self.layers:
            tokens, image = layer(tokens, image, prompt, positions)
        tokens = tokens + self.final_attn_token_to_image(tokens + prompt, image + positions, image)
        tokens = self.layer_norm_final_attn(tokens)

        features = self.upscale_conv1(image.unflatten(1, (height, width)).permute(0, 3, 1, 2)).add_(
            embedding.stride_8
        )
        features = functional.gelu(self.upscale_layer_norm(features.permute(0, 2, 3, 1))).permute(0, 3, 1, 2)
        features = functional.gelu(self.upscale_conv2(features).add_(embedding.stride_4))
        kernels = torch.stack(
            [mlp(tokens[:, 2 + index]) for index, mlp in enumerate(self.output_hypernetworks_mlps)], 1
        )
        logits = (kernels @ features.flatten(2)).unflatten(2, features.shape[2:])
        return MaskProposals(logits.float(), self.iou_prediction_head(tokens[:, 1]).float().sigmoid())

    def _embed_points(self, points: Tensor, labels: Tensor) -> Tensor:
        points, labels = (
            functional.pad(points, (0, 0, 0, 1)),
            functional.pad(labels, (0, 1), value=PointLabel.PADDING),
        )
        embedded = self._embed_positions(points) + self.point_embed(labels.clamp(min=0))
        return torch.where(labels[..., None] == PointLabel.PADDING, self.not_a_point_embed.weight, embedded)

    def _embed_positions(self, points: Tensor) -> Tensor:
        angles = 2 * torch.pi * (2 * points - 1) @ self.positional_embedding.float()
        return torch.cat([angles.sin(), angles.cos()], -1).to(self.positional_embedding.dtype)


def _rename_key(key: str) -> str:
    prefix = next((prefix for prefix in _CHECKPOINT_PREFIXES if key.startswith(prefix)), "")
    return _CHECKPOINT_PREFIXES.get(prefix, "") + key.removeprefix(prefix)
