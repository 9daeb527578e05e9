"""Drafts: interactive compositing sessions with low-resolution previews, held in an LRU cache."""

import secrets
import threading
from dataclasses import dataclass, replace

import numpy as np
from cachetools import LRUCache

from photograft.composer import Composer
from photograft.errors import UsageError
from photograft.image.geometry import (
    FloatBox,
    compose_transforms,
    compute_box_center,
    compute_opaque_box,
    get_image_size,
    invert_transform,
    make_resize_transform,
    make_similarity,
    make_translation,
    transform_box,
)
from photograft.image.resample import limit_longest_side
from photograft.structures import Composite, Cutout, Placement
from photograft.web.schemas import DraftTransform


@dataclass(frozen=True)
class DraftConfig:
    scene_preview_size: int = 1024
    object_preview_size: int = 560
    """Smaller, since an object base is displayed with a margin."""
    object_margin: float = 0.12
    """Relative to the longer side of the box around base and item."""
    default_box_scale: float = 0.45
    """Without a trained composer: the item's box relative to the base's."""
    default_box_offset: float = 0.1
    """Downward, relative to the base's height, since objects mostly stand below the center."""
    min_item_size: float = 0.02
    """Relative to the longer side of the bounds."""


_CONFIG = DraftConfig()


class Draft:
    """A base and an item. The suggested `box` and the `bounds` for the item's center are in base pixels."""

    def __init__(self, composer: Composer, base: np.ndarray, item: Cutout, is_trained: bool) -> None:
        self._composer, self._base = composer, base
        preview_size = _CONFIG.object_preview_size if base.shape[2] == 4 else _CONFIG.scene_preview_size
        preview_base = limit_longest_side(base, preview_size)
        self._base_to_preview = make_resize_transform(get_image_size(base), get_image_size(preview_base))

        session = composer.pair(preview_base, item.cropped())
        # View synthesis runs once, here, so that previews and the download show the same view.
        self._item = session.item.pixels
        self.heatmap: np.ndarray | None = None
        if is_trained:
            suggestion, self.heatmap = session.placements()[0], np.asarray(session.heatmap())
        else:
            suggestion = session.compose(_compute_default_box(preview_base), keep_shape=True).placement
        preview_to_base = invert_transform(self._base_to_preview)
        self._item_to_base = compose_transforms(
            invert_transform(session.item.matrix),
            suggestion.item,
            invert_transform(suggestion.base),
            preview_to_base,
        )
        self.box = transform_box(preview_to_base, suggestion.box)
        self.bounds = _compute_bounds(base, self.box)
        item_size, bounds_size = (max(np.subtract(box[2:], box[:2])) for box in (self.box, self.bounds))
        relative_size = item_size / bounds_size
        self.zoom_range = (
            float(min(1, _CONFIG.min_item_size / relative_size)),
            float(max(1, 1 / relative_size)),
        )

        preview_item = limit_longest_side(self._item, preview_size)
        self._preview_to_item = make_resize_transform(
            get_image_size(preview_item), get_image_size(self._item)
        )
        self._preview_session = composer.pair(preview_base, preview_item, turn=False)
        self.nbytes = base.nbytes + self._item.nbytes

    def render_preview(self, transform: DraftTransform) -> tuple[Composite, FloatBox]:
        """Return the low-resolution composite and its extent in base pixels."""
        placement = self._compute_placement(transform)
        matrix = compose_transforms(self._preview_to_item, placement.item, self._base_to_preview)
        composite = self._preview_session.compose(replace(placement, item=matrix))
        composite_to_base = invert_transform(
            compose_transforms(self._base_to_preview, composite.placement.base)
        )
        return composite, transform_box(composite_to_base, (0, 0, *get_image_size(composite.pixels)))

    def render_full_size(self, transform: DraftTransform) -> Composite:
        return self._composer.compose(self._base, self._item, self._compute_placement(transform), turn=False)

    def _compute_placement(self, transform: DraftTransform) -> Placement:
        min_zoom, max_zoom = self.zoom_range
        if not min_zoom <= transform.zoom <= max_zoom:
            raise UsageError(f"`zoom` must be between {min_zoom:g} and {max_zoom:g}, got {transform.zoom:g}.")
        center = compute_box_center(self.box)
        target = center + np.array([transform.x, transform.y])
        # The suggestion itself may be out of bounds. One pixel of tolerance: the page measures pixel edges.
        lower, upper = np.minimum(self.bounds[:2], center) - 1, np.maximum(self.bounds[2:], center) + 1
        if (target < lower).any() or (target > upper).any():
            raise UsageError(
                "`x` and `y` must keep the item's center within `stage`, "
                f"got {transform.x:g} and {transform.y:g}."
            )
        similarity = make_similarity(center, target, transform.zoom, np.radians(transform.angle))
        matrix = compose_transforms(self._item_to_base, similarity)
        return Placement(make_translation(), matrix, transform_box(similarity, self.box), None)


class DraftCache:
    """A thread-safe LRU cache with unguessable keys. The newest draft may exceed `max_bytes`."""

    def __init__(self, max_count: int, max_bytes: int) -> None:
        self._max_count = max_count
        self._drafts: LRUCache[str, Draft] = LRUCache(max_bytes, lambda draft: min(draft.nbytes, max_bytes))
        self._lock = threading.Lock()

    def add_draft(self, draft: Draft) -> str:
        """Store `draft` and return its id."""
        draft_id = secrets.token_urlsafe(24)
        with self._lock:
            self._drafts[draft_id] = draft
            if len(self._drafts) > self._max_count:
                self._drafts.popitem()
        return draft_id

    def get_draft(self, draft_id: str) -> Draft | None:
        with self._lock:
            return self._drafts.get(draft_id)

    def remove_draft(self, draft_id: str) -> None:
        with self._lock:
            self._drafts.pop(draft_id, None)


def _compute_default_box(base: np.ndarray) -> FloatBox:
    box = compute_opaque_box(base) or (0, 0, *get_image_size(base))
    center = compute_box_center(box)
    target = center + np.array([0, (box[3] - box[1]) * _CONFIG.default_box_offset])
    return transform_box(make_similarity(center, target, _CONFIG.default_box_scale), box)


def _compute_bounds(base: np.ndarray, item_box: FloatBox) -> FloatBox:
    """Return the image box of an opaque `base`, or the padded union of an RGBA `base` and `item_box`."""
    width, height = get_image_size(base)
    if base.shape[2] == 3:
        return 0, 0, width, height
    lower, upper = np.minimum(item_box[:2], 0), np.maximum(item_box[2:], (width, height))
    margin = _CONFIG.object_margin * (upper - lower).max()
    (x0, y0), (x1, y1) = (lower - margin).tolist(), (upper + margin).tolist()
    return x0, y0, x1, y1
