"""Validation and loading of bases, with their existing labels, and of items, as RGBA cutouts."""

import threading
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from photograft.errors import DataError, PictureError
from photograft.image.codecs import read_image_size
from photograft.image.color import flatten_alpha
from photograft.image.geometry import Box, Size, compute_opaque_box, compute_pixel_bounds
from photograft.image.resample import limit_longest_side, resize_image, scale_size
from photograft.io.coco import CocoAnnotation, CocoDataset, CocoImage
from photograft.io.coco_masks import Rle
from photograft.io.fingerprints import HashedFile
from photograft.io.images import read_image
from photograft.parallel import map_with_progress
from photograft.progress import Progress
from photograft.structures import Cutout, Label

if TYPE_CHECKING:
    from photograft.cutter import Cutter

MAX_RESIDENT_BYTES = 500_000_000
_VALIDATION_RESOLUTION = 8  # decoding a JPEG at reduced scale still detects corruption
_CUTTER_LOCK = threading.Lock()


@dataclass(frozen=True)
class LoadedBase:
    """A base decoded at the output size. Scenes share it, so its arrays are never modified."""

    pixels: np.ndarray
    """(H, W, 3 or 4) uint8."""
    labels: list[Label]

    @cached_property
    def rgb(self) -> np.ndarray:
        return flatten_alpha(self.pixels)


@dataclass(frozen=True, eq=False)
class BaseAsset:
    file: HashedFile
    source_wh: Size
    output_wh: Size
    annotations: list[CocoAnnotation]

    def load(self) -> LoadedBase:
        """Decode the image and rasterize its annotations at `output_wh`."""
        pixels = resize_image(read_image(self.file.path, min_side=min(self.output_wh)), self.output_wh)
        labels = map(self._rasterize_annotation, self.annotations)
        return LoadedBase(pixels, [label for label in labels if label and label.area])

    def _rasterize_annotation(self, annotation: CocoAnnotation) -> Label | None:
        make_label = partial(Label, annotation.category_id, is_crowd=annotation.is_crowd)
        if (mask := annotation.decode_mask(self.source_wh)) is not None:
            return make_label((0, 0), resize_image(mask, self.output_wh) > 127).crop_to_mask()
        x0, y0, x1, y1 = (
            np.array(annotation.box_xyxy) * (self.output_wh * 2) / (self.source_wh * 2)
        ).tolist()
        region = compute_pixel_bounds((x0, y0, x1, y1), self.output_wh)
        if region is None or x0 == x1 or y0 == y1:
            return None
        box_mask = np.ones((region[3] - region[1], region[2] - region[0]), bool)
        return make_label(region[:2], box_mask, annotated_box=(x0, y0, x1, y1))


def validate_bases(
    files: Sequence[HashedFile], coco: CocoDataset | None, size: int | None, progress: Progress
) -> list[BaseAsset]:
    """Return the valid bases, with an output size whose longer side is `size`.

    Validation is eager, so that the base of an image does not depend on when a corrupt file is detected.
    """
    entries = _match_coco_images(files, coco, progress)

    def validate_base(file: HashedFile) -> BaseAsset:
        thumbnail = read_image(file.path, min_side=_VALIDATION_RESOLUTION)
        source_wh = read_image_size(file.path)
        if thumbnail.shape[2] == 4 and not thumbnail[..., 3].any():
            raise PictureError(f"The base {file.path} is fully transparent.")
        annotations = _validate_annotations(entries[file], source_wh) if file in entries else []
        output_wh = scale_size(source_wh, size / max(source_wh)) if size else source_wh
        return BaseAsset(file, source_wh, output_wh, annotations)

    bases = [base for _, base in map_with_progress("Checking bases", validate_base, files, progress)]
    if not bases:
        raise DataError("No file in `bases` is usable; expected intact JPEG, PNG, WebP, TIFF or HEIC files.")
    return bases


def _match_coco_images(
    files: Sequence[HashedFile], coco: CocoDataset | None, progress: Progress
) -> dict[HashedFile, CocoImage]:
    if coco is None:
        progress.say(
            "The bases must not already show the items, which would be unlabeled; "
            "if they do, pass their labels as `annotations`."
        )
        return {}
    matches = coco.require_matches([file.path for file in files])
    if unmatched_names := [file.name for file in files if file.path not in matches]:
        progress.say(
            f"{len(unmatched_names)} of the bases, such as {unmatched_names[0]}, are not in `annotations`, "
            "and must not already show the items."
        )
    return {file: matches[file.path] for file in files if file.path in matches}


def _validate_annotations(entry: CocoImage, size_wh: Size) -> list[CocoAnnotation]:
    entry.validate_size(size_wh)
    for annotation in entry.annotations:
        if isinstance(annotation.segmentation, Rle):
            annotation.decode_mask(size_wh)  # only an RLE mask has a size of its own that can mismatch
    return entry.annotations


@dataclass(frozen=True, eq=False)
class ItemAsset:
    file: HashedFile
    source: np.ndarray | ItemLoader = field(repr=False)
    """The pixels or, beyond `MAX_RESIDENT_BYTES`, the loader that reloads them on each access."""
    opaque_box: Box
    alpha_threshold: int
    """Pixels with a greater alpha belong to the item's mask. It is lower for translucent items."""
    area: int
    used_cutter: bool = False

    @property
    def pixels(self) -> np.ndarray:
        """(H, W, 4) uint8 with straight alpha, cropped to nonzero alpha."""
        return self.source if isinstance(self.source, np.ndarray) else self.source.load_item(self.file).pixels

    @property
    def longest_side(self) -> int:
        x0, y0, x1, y1 = self.opaque_box
        return max(x1 - x0, y1 - y0)


class ItemLoader:
    """Loads items, downscaled to `max_side`. Imports torch only for `cutter` or an item without alpha."""

    def __init__(
        self, cutter: Path | None, quality: str | None, device: str, min_confidence: float, max_side: int
    ) -> None:
        self._cutter_directory, self._quality, self._device = cutter, quality, device
        self._min_confidence, self._max_side = min_confidence, max_side
        self._cutter: Cutter | None = None
        if cutter:
            self._get_cutter()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_cutter": None}

    def load_items(self, files: Sequence[HashedFile], progress: Progress) -> list[ItemAsset]:
        """Return the usable items, and report the others to `progress`."""
        items, byte_count = [], 0
        for _, item in map_with_progress("Reading items", self.load_item, files, progress):
            byte_count += item.pixels.nbytes
            items.append(item if byte_count <= MAX_RESIDENT_BYTES else replace(item, source=self))
        if not items:
            raise DataError(
                "No file in `items` is usable; expected cutouts with alpha, or images of one salient object."
            )
        if uncached_count := sum(item.source is self for item in items):
            progress.say(
                f"{uncached_count} large items are reloaded for each use; a smaller `size` is faster."
            )
        return items

    def load_item(self, file: HashedFile) -> ItemAsset:
        image = read_image(file.path)
        has_alpha = image.shape[2] == 4
        cutout = Cutout(image, 1) if has_alpha else self._get_cutter().cut(image)
        if cutout.confidence == 0:
            raise PictureError(f"No object was found in {file.path}; supply it as a cutout with alpha.")
        if cutout.confidence < self._min_confidence:
            raise PictureError(
                f"The cutout of {file.path} has confidence {cutout.confidence:.2f}, below "
                f"`min_confidence={self._min_confidence:g}`; add alpha, or pass a trained `cutter`."
            )
        pixels = limit_longest_side(cutout.cropped().pixels, self._max_side)
        if (opaque_box := compute_opaque_box(pixels)) is None:
            raise PictureError(f"The item {file.path} is fully transparent.")
        alpha_threshold = int(pixels[..., 3].max()) // 2
        area = int(np.count_nonzero(pixels[..., 3] > alpha_threshold))
        return ItemAsset(file, pixels, opaque_box, alpha_threshold, area, used_cutter=not has_alpha)

    def _get_cutter(self) -> Cutter:
        from photograft.cutter import Cutter

        with _CUTTER_LOCK:
            if self._cutter is None:
                directory, device, quality = self._cutter_directory, self._device, self._quality
                self._cutter = (
                    Cutter.load(directory, device=device, quality=quality)
                    if directory
                    else Cutter(device=device, quality=quality)
                )
            return self._cutter
