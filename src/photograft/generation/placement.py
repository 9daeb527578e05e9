"""Item placement: at random, or by a composer, which adds harmonization, shadow and occlusion."""

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING

import cv2
import numpy as np

from photograft.errors import PictureError
from photograft.generation.assets import ItemAsset, LoadedBase
from photograft.generation.patches import ItemPatch, compute_seam_margin
from photograft.generation.settings import SceneSettings
from photograft.image.color import flatten_alpha
from photograft.image.geometry import (
    FloatBox,
    Size,
    compute_transform_scale,
    get_image_size,
    intersect_boxes,
    make_box_slices,
    make_similarity,
)
from photograft.image.masks import ITEM_LABEL
from photograft.image.resample import warp_rgba
from photograft.structures import Composite, Cutout, Label, Placement

if TYPE_CHECKING:  # these import torch, which random placement does not need
    from photograft.composer import Composer
    from photograft.inference.pairing import CompositionSession


@dataclass(frozen=True)
class RandomPlacementConfig:
    max_attempts: int = 12
    max_truncation: float = 0.15
    """Fraction of an item's width or height that may lie outside the image when `min_visible` is 0."""
    min_item_size: int = 8
    """In pixels."""
    min_size_ratio: float = 0.7
    """Lower size bound relative to the upper one, when `max_zoom` caps the requested size range."""


@dataclass(frozen=True)
class ComposerSamplingConfig:
    max_attempts: int = 3
    sample_counts: tuple[int, ...] = (4, 12, 32)
    """The next count is used only if all placements sampled so far collide."""
    min_relative_score: float = 0.1
    """Relative to the best sample."""
    max_overlap: float = 0.5
    """Intersection over the smaller box, for objects at different depths."""
    max_overlap_at_equal_depth: float = 0.1
    min_depth_gap: float = 0.12
    """Distance between bottom edges, in item heights, below which two objects have equal depth."""


_RANDOM, _SAMPLING = RandomPlacementConfig(), ComposerSamplingConfig()
_FLIP_PROBABILITY = 0.5


def propose_random_patches(
    items: Sequence[ItemAsset],
    category_id: int,
    size_wh: Size,
    settings: SceneSettings,
    rng: np.random.Generator,
) -> Iterator[ItemPatch]:
    """Yield candidates lazily for an image of `size_wh`. Size correlates with y, as in perspective."""
    for _ in range(_RANDOM.max_attempts):
        item = items[int(rng.integers(len(items)))]
        x_draw, y_draw, size_draw, angle_draw, flip_draw = rng.random(5).tolist()
        scale = _interpolate_item_size(item, size_wh, settings, (y_draw + size_draw) / 2) / item.longest_side
        angle = math.radians(settings.rotate) * (2 * angle_draw - 1)
        layer = _warp_item(item, scale, angle, settings.flip and flip_draw < _FLIP_PROBABILITY)
        alpha = cv2.extractChannel(layer, 3)
        mask = alpha > item.alpha_threshold

        left, top, width, height = cv2.boundingRect(mask.view(np.uint8))
        truncation = _RANDOM.max_truncation * (1 - settings.min_visible)
        x = _interpolate_offset(width, size_wh[0], truncation, x_draw) - left
        y = _interpolate_offset(height, size_wh[1], truncation, y_draw) - top
        if region := intersect_boxes((x, y, x + layer.shape[1], y + layer.shape[0]), (0, 0, *size_wh)):
            slices = make_box_slices(region, (x, y))
            label = Label(category_id, region[:2], mask[slices], item_path=item.file.name)
            rgb = cv2.cvtColor(layer[slices], cv2.COLOR_RGBA2RGB)
            yield ItemPatch(label, int(np.count_nonzero(mask)), y + top + height, rgb, alpha[slices])


def _warp_item(item: ItemAsset, scale: float, angle: float, flip: bool) -> np.ndarray:
    """Return the transformed item (h, w, 4), centered and padded for its seam. `angle` is in radians."""
    pixels = item.pixels
    height, width = (scale * length for length in pixels.shape[:2])
    cos, sin = abs(math.cos(angle)), abs(math.sin(angle))
    margin = compute_seam_margin(scale * item.longest_side)
    extent = width * cos + height * sin, width * sin + height * cos
    layer_wh = math.ceil(extent[0]) + 2 * margin, math.ceil(extent[1]) + 2 * margin
    item_center, layer_center = (((w - 1) / 2, (h - 1) / 2) for w, h in (get_image_size(pixels), layer_wh))
    return warp_rgba(pixels, make_similarity(item_center, layer_center, scale, angle, flip), layer_wh)


def _interpolate_item_size(item: ItemAsset, size_wh: Size, settings: SceneSettings, weight: float) -> float:
    """Return the item's longer side, log-linear between its minimum at `weight` 0 and its maximum at 1."""
    shorter_side, zoom_limit = min(size_wh), settings.max_zoom * item.longest_side
    lower_bound = min(_RANDOM.min_item_size, shorter_side)
    min_size, max_size = (max(fraction * shorter_side, lower_bound) for fraction in settings.scale)
    if max_size > zoom_limit:
        min_size, max_size = min(min_size, _RANDOM.min_size_ratio * zoom_limit), zoom_limit
    return min_size * (max_size / min_size) ** weight


def _interpolate_offset(item_length: int, image_length: int, truncation: float, weight: float) -> int:
    """Return the item's start along one axis, with at most the fraction `truncation` outside the image."""
    overflow = int(truncation * item_length)
    return round(weight * (image_length - item_length + 2 * overflow)) - overflow


class ComposerPatchSampler:
    """Samples patches from one composer on one base, which is encoded once."""

    def __init__(self, composer: Composer, base: LoadedBase, settings: SceneSettings) -> None:
        self._composer, self._base, self._settings = composer, base, settings
        self._prepared_base = None
        with suppress(PictureError):  # the composer expects an object base, and the image shows no object
            self._prepared_base = composer.read_base(base.pixels)

    def propose_patches(
        self,
        items: Sequence[ItemAsset],
        category_id: int,
        pasted_patches: Sequence[ItemPatch],
        rng: np.random.Generator,
    ) -> Iterator[ItemPatch]:
        """Yield candidates lazily. The composer sees only the base, so collisions are tested here."""
        if self._prepared_base is None:
            return
        settings, max_zoom = self._settings, self._settings.max_zoom
        pasted_boxes = [patch.label.box_xyxy for patch in pasted_patches]
        base_boxes = [label.box_xyxy for label in self._base.labels if label.category_id == category_id]
        for _ in range(_SAMPLING.max_attempts):
            item = items[int(rng.integers(len(items)))]
            should_flip = settings.flip and rng.random() < _FLIP_PROBABILITY
            cutout = Cutout(cv2.flip(item.pixels, 1) if should_flip else item.pixels, 1)
            session = self._composer.pair(self._prepared_base, cutout, mirror=settings.flip)
            placements = _sample_collision_free(session, pasted_boxes, base_boxes, rng)
            if not placements:
                return
            zooms = [compute_transform_scale(placement.item) for placement in placements]
            if zooms[0] > max_zoom:  # later attempts draw from the items that have enough resolution
                target_area = item.area * zooms[0] ** 2
                items = [other for other in items if other.area * max_zoom**2 >= target_area] or items
            index = next((index for index, zoom in enumerate(zooms) if zoom <= max_zoom), None)
            if index is None:
                continue
            composite = session.compose(placements[index], relight=settings.relight, shadow=settings.shadow)
            if patch := _extract_patch(composite, item, category_id, self._base):
                yield patch


def _sample_collision_free(
    session: CompositionSession,
    pasted_boxes: Sequence[FloatBox],
    base_boxes: Sequence[FloatBox],
    rng: np.random.Generator,
) -> list[Placement]:
    """Rejection-sample placements that score well and collide with no box."""
    best_score = 0.0
    for count in _SAMPLING.sample_counts:
        samples = session.sample(count, int(rng.integers(2**62)))
        best_score = max(best_score, *(sample.score or 0 for sample in samples))
        min_score = _SAMPLING.min_relative_score * best_score
        if accepted := [
            sample
            for sample in samples
            if (sample.score or 0) >= min_score and not _has_collision(sample.box, pasted_boxes, base_boxes)
        ]:
            return accepted
    return []


def _has_collision(box: FloatBox, pasted_boxes: Sequence[FloatBox], base_boxes: Sequence[FloatBox]) -> bool:
    """An item may lie behind a pasted item, but never behind a base object of the same category."""
    for other_boxes, can_occlude in (pasted_boxes, True), (base_boxes, False):
        for other in other_boxes:
            depth_gap = (box[3] - other[3]) / max(box[3] - box[1], other[3] - other[1])
            is_separated = (abs(depth_gap) if can_occlude else depth_gap) > _SAMPLING.min_depth_gap
            max_overlap = _SAMPLING.max_overlap if is_separated else _SAMPLING.max_overlap_at_equal_depth
            if _compute_overlap(box, other) > max_overlap:
                return True
    return False


def _compute_overlap(first: FloatBox, second: FloatBox) -> float:
    """Return the intersection over the area of the smaller box."""
    width = min(first[2], second[2]) - max(first[0], second[0])
    height = min(first[3], second[3]) - max(first[1], second[1])
    return max(width, 0) * max(height, 0) / min((x1 - x0) * (y1 - y0) for x0, y0, x1, y1 in (first, second))


def _extract_patch(
    composite: Composite, item: ItemAsset, category_id: int, base: LoadedBase
) -> ItemPatch | None:
    """Crop the region that differs from `base`: the item, with any shadow or regenerated pixels."""
    image_box, item_box = (0, 0, *get_image_size(base.pixels)), composite.placement.box
    left, top = composite.placement.base[:, 2].round().astype(int).tolist()  # an object base may be padded
    base_slices = make_box_slices(image_box, (-left, -top))
    rgb, mask = flatten_alpha(composite.pixels[base_slices]), composite.labels[base_slices] == ITEM_LABEL
    difference = cv2.cvtColor(cv2.absdiff(rgb, base.rgb), cv2.COLOR_RGB2GRAY)
    x, y, width, height = cv2.boundingRect(difference | mask)
    margin = compute_seam_margin(item_box[3] - item_box[1])
    region = intersect_boxes((x - margin, y - margin, x + width + margin, y + height + margin), image_box)
    if not (region and (fraction_in_image := _compute_overlap(item_box, image_box))):
        return None
    slices = make_box_slices(region)
    label = Label(category_id, region[:2], mask[slices].copy(), item_path=item.file.name)
    amodal_area = label.area / fraction_in_image
    return ItemPatch(label, amodal_area, item_box[3], rgb[slices].copy(), base_rgb=base.rgb[slices])
