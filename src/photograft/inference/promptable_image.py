"""One image with its SAM encodings, and the masks that the subject search, boxes and clicks give on it."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from cachetools import LRUCache
from torch import Tensor

from photograft.image.geometry import Box, FloatBox, compute_pixel_bounds, get_image_size
from photograft.image.masks import compute_mask_iou, compute_signed_distance, dilate_mask
from photograft.image.resample import resize_channels, scale_size
from photograft.inference.click_edits import Click, predict_edit
from photograft.inference.linear_probe import CropFeatures
from photograft.inference.sam_predictor import (
    EncodedRegion,
    Prompt,
    SamPredictor,
    compute_prompt_box,
    list_components,
    sample_interior_points,
)
from photograft.inference.subject_selection import select_subject
from photograft.inference.teacher import BACKGROUND_LOGIT
from photograft.models.sam import MASK_STRIDE


@dataclass(frozen=True)
class EncodingConfig:
    """A resolution is the side of a square of the same area."""

    resolution: int = 512
    canvas_resolution: int = 768
    crop_resolution: int = 384
    crop_margin: float = 0.12
    max_crop_fraction: float = 0.3
    min_crop_stride: float = 3.5
    """A crop is encoded only if a logit of the whole image spans this many pixels."""
    min_crop_iou: float = 0.8
    certain_logit: float = 1.0
    max_shift: float = 2.0
    crop_point_count: int = 5
    tile_resolution: int = 256
    min_box_logit_side: float = 24.0
    """A box that spans fewer logits of the whole image is decoded on a tile."""
    min_tile_side: int = 64
    tile_cache_size: int = 64
    box_weight_exponent: int = 6
    box_bias: float = 0.7
    """A box means the whole object, so a part that only some of its proposals contain is kept."""


CONFIG = EncodingConfig()


class CanvasMask(NamedTuple):
    logits: np.ndarray
    """(h, w) float32 of the canvas size, which cover the whole image."""
    cell_size: float
    """Image pixels along the side of a network's output pixel."""
    confidence: float


class PromptableImage:
    """Encodes the uint8 RGB `image` (H, W, 3), and regions of it, when first needed."""

    def __init__(self, sam: SamPredictor, image: np.ndarray) -> None:
        self._sam, self._image, self.size = sam, image, get_image_size(image)
        self.canvas_size = scale_size(
            self.size, min(1, CONFIG.canvas_resolution / np.sqrt(np.prod(self.size)))
        )
        self._subject_crop: EncodedRegion | None = None
        self._tiles: LRUCache[Box, EncodedRegion] = LRUCache(CONFIG.tile_cache_size)

    @cached_property
    def full_region(self) -> EncodedRegion:
        return self._sam.encode_region(self._image, CONFIG.resolution)

    @property
    def detailed_region(self) -> EncodedRegion:
        """The finest encoding that contains the whole subject."""
        return self._subject_crop or self.full_region

    def segment_subject(self, features: CropFeatures, scores: Tensor) -> CanvasMask:
        """Select the subject by DINO's `features` of the whole image and their patch `scores`."""
        subject = select_subject(features, scores, self.full_region)
        if subject is None:
            return self.make_empty_mask()
        mask = self._to_canvas_mask(self.full_region, *subject)
        return self._refine_on_crop(mask) or mask

    def segment_box(
        self, box: FloatBox, may_encode_tile: bool = True
    ) -> tuple[EncodedRegion, np.ndarray | None]:
        """Return an encoded region, and its logits of the object in `box`, which is within the image."""
        side = max(box[2] - box[0], box[3] - box[1])
        is_small = (
            side < CONFIG.min_box_logit_side * MASK_STRIDE * np.sqrt(np.prod(self.size)) / CONFIG.resolution
        )
        region = self._encode_tile(box, side) if may_encode_tile and is_small else self.full_region
        x0, y0, x1, y1 = region.to_logit_coordinates(box)
        proposals = region.decode_prompts([Prompt((x0, y0, x1, y1))])
        if not proposals:
            return region, None
        weights = [proposal.predicted_iou**CONFIG.box_weight_exponent for proposal in proposals]
        logits = np.average([proposal.logits for proposal in proposals], 0, weights) + CONFIG.box_bias
        return region, logits.astype(np.float32)

    def apply_clicks(self, mask: CanvasMask, clicks: Sequence[Click]) -> CanvasMask:
        """Edit `mask` for each of `clicks`, in image pixels, that it contradicts."""
        logits, confidence = mask.logits, mask.confidence
        for index, click in enumerate(clicks):
            column, row = (np.array(click.point) * self.canvas_size / self.size).astype(int)
            if (logits[row, column] > 0) != click.is_foreground:
                logits, predicted_iou = self._apply_click(
                    logits, click, [*clicks[:index], *clicks[index + 1 :]]
                )
                confidence = confidence or predicted_iou
        return CanvasMask(logits, mask.cell_size, confidence)

    def make_empty_mask(self) -> CanvasMask:
        return CanvasMask(
            np.full(self.canvas_size[::-1], BACKGROUND_LOGIT, np.float32), self.full_region.stride, 0.0
        )

    def convert_alpha(self, alpha: np.ndarray, confidence: float) -> CanvasMask:
        """Return logits for the uint8 `alpha` (H, W) of a result that SAM's subject search did not make."""
        logits = (1 - resize_channels(alpha, self.canvas_size) / np.float32(127.5)) * BACKGROUND_LOGIT
        return CanvasMask(logits, self.full_region.stride, confidence)

    def _to_canvas_mask(self, region: EncodedRegion, logits: np.ndarray, confidence: float) -> CanvasMask:
        return CanvasMask(region.paste_logits(logits, self.canvas_size, self.size), region.stride, confidence)

    def _refine_on_crop(self, mask: CanvasMask) -> CanvasMask | None:
        """Segment a small subject again in a crop around it, unless SAM then finds something else."""
        box = np.multiply(
            compute_prompt_box(mask.logits > 0), np.tile(np.divide(self.size, self.canvas_size), 2)
        )
        margin = CONFIG.crop_margin * (box[2:] - box[:2]).max()
        bounds = compute_pixel_bounds(tuple(box + np.repeat([-margin, margin], 2)), self.size)
        if bounds is None or mask.cell_size < CONFIG.min_crop_stride:
            return None
        if np.prod(np.subtract(bounds[2:], bounds[:2]) / self.size) > CONFIG.max_crop_fraction:
            return None
        crop = self._subject_crop = self._sam.encode_region(self._image, CONFIG.crop_resolution, bounds)
        coarse_logits = crop.crop_logits(mask.logits, self.size)
        coarse = coarse_logits > 0
        if not coarse.any():
            return None
        crop_box, points = compute_prompt_box(coarse), sample_interior_points(coarse, CONFIG.crop_point_count)
        proposals = crop.decode_prompts([Prompt(crop_box), Prompt(crop_box, points), Prompt(None, points)])
        component_count = len(list_components(coarse, 0))
        matches = [
            proposal
            for proposal in proposals
            if compute_mask_iou(proposal.mask, coarse) > CONFIG.min_crop_iou
            and len(list_components(proposal.mask, 0)) >= component_count
        ]
        best = max(
            matches, key=lambda match: compute_mask_iou(match.mask, coarse) + match.stability, default=None
        )
        if best is None:
            return None
        # The crop may move the outline, but may not drop a part of which the whole image was certain.
        floor = np.minimum(
            coarse_logits - CONFIG.certain_logit, compute_signed_distance(coarse) - CONFIG.max_shift
        )
        return self._to_canvas_mask(crop, np.maximum(best.logits, floor), mask.confidence)

    def _encode_tile(self, box: FloatBox, side: float) -> EncodedRegion:
        """Tiles form a pyramid with half overlap, so that nearby boxes of one size share an encoding."""
        step = max(CONFIG.min_tile_side // 2, 2 ** int(np.ceil(np.log2(side))))
        low = np.rint(np.add(box[:2], box[2:]) / (2 * step) - 1) * step
        low = np.minimum(low, np.subtract(self.size, 2 * step)).clip(0).astype(int).tolist()
        bounds = low[0], low[1], min(low[0] + 2 * step, self.size[0]), min(low[1] + 2 * step, self.size[1])
        if bounds not in self._tiles:
            self._tiles[bounds] = self._sam.encode_region(self._image, CONFIG.tile_resolution, bounds)
        return self._tiles[bounds]

    def _apply_click(
        self, logits: np.ndarray, click: Click, others: Sequence[Click]
    ) -> tuple[np.ndarray, float]:
        def localize_clicks(region: EncodedRegion, clicks: Sequence[Click]) -> list[Click]:
            points = [region.to_logit_coordinates(point) for point, _ in clicks]
            return [
                Click((x, y), original.is_foreground)
                for (x, y), original in zip(points, clicks, strict=True)
                if 0 <= x < region.size[0] and 0 <= y < region.size[1]
            ]

        for region in filter(None, (self._subject_crop, self.full_region)):
            if local := localize_clicks(region, [click]):
                mask = region.crop_logits(logits, self.size) > 0
                edit = predict_edit(region, mask, local[0], localize_clicks(region, others))
                if edit.area.sum() == edit.area[1:-1, 1:-1].sum():  # otherwise it may go on beyond the crop
                    break
        sign = 1 if click.is_foreground else -1
        change = region.paste_logits(
            np.where(edit.area, edit.logits, BACKGROUND_LOGIT), self.canvas_size, self.size
        )
        area = region.paste_logits(np.where(edit.area, np.float32(1), -1), self.canvas_size, self.size) > 0
        # Closing removes the seam, or the sliver, that the two masks leave between them.
        radius = round(region.stride * self.canvas_size[0] / self.size[0])
        merged = np.maximum(sign * logits, change)
        merged = np.maximum(merged, dilate_mask(dilate_mask(merged, radius), -radius))
        return np.where(area, sign * merged, logits), edit.predicted_iou
