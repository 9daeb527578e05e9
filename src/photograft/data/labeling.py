"""Labels a composite from a label map, COCO annotations, change detection against its base, or a cutter."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np
from scipy.ndimage import binary_fill_holes

from photograft.data.examples import Example, Instance
from photograft.data.index import ExampleFiles
from photograft.data.protocols import CutterProtocol
from photograft.errors import PictureError
from photograft.image.codecs import read_image_size
from photograft.image.color import flatten_alpha
from photograft.image.geometry import compute_opaque_box, get_image_size, make_resize_transform, transform_box
from photograft.image.masks import BACKGROUND_LABEL, BASE_LABEL, ITEM_LABEL, dilate_mask, remove_small_regions
from photograft.image.resample import limit_area, resize_image
from photograft.io.coco import CocoImage
from photograft.io.images import read_image, read_label_map
from photograft.structures import Layer


@dataclass(frozen=True)
class _LabelingConfig:
    min_item_area: int = 9
    """In pixels at the training resolution."""
    min_background_fraction: float = 0.02
    """The base is an object if more than this fraction of the label map is background."""
    max_log_aspect_difference: float = 0.03
    """Between a scene and its composite."""
    max_changed_fraction: float = 0.6
    min_component_fraction: float = 0.05
    """Smaller connected components of the item label are noise, not instances."""
    merge_radius: float = 0.12
    """Dilation that joins the parts of one instance, relative to the square root of the items' area."""


@dataclass(frozen=True)
class _ChangeDetectionConfig:
    ecc_iterations: int = 40
    ecc_tolerance: float = 1e-4
    residual_quantile: float = 0.7
    max_residual_ratio: float = 0.9
    """Registration is accepted if it reduces `residual_quantile` of the color distance below this ratio."""
    ratio_offset: int = 8
    """Added to both intensities of a ratio, which is otherwise unstable in dark pixels."""
    min_color_distance: float = 12
    noise_factor: float = 4
    """The noise level, relative to the median color distance."""
    contrast_fraction: float = 0.25
    """The threshold, relative to the median of the distances that exceed twice the noise level."""
    min_region_fraction: float = 0.1
    max_hole_fraction: float = 0.1
    min_shadow_gain: float = 0.3
    max_shadow_gain_spread: float = 0.12
    """Between the color channels: a shadow darkens them all alike."""
    min_solid_fraction: float = 0.3
    """Of the change. If less remains without the shadow, the item itself is a dark shade of the base."""
    min_shadow_row: float = 0.85
    """Of a shadow's centroid, where 0 is the item's top and 1 its bottom."""


_CONFIG, _CHANGE_CONFIG = _LabelingConfig(), _ChangeDetectionConfig()


class ExampleLabeler:
    """Reads and labels images, downscaled to at most `resolution` ** 2 pixels.

    `cutter` is the user's cutter for items, if any. `default_cutter` is untrained and segments the rest.
    """

    def __init__(
        self,
        resolution: int,
        category_id: int | None,
        cutter: CutterProtocol | None,
        default_cutter: CutterProtocol,
    ) -> None:
        self._resolution, self._category_id = resolution, category_id
        self._composite_cutter = cutter
        self._item_cutter, self._base_cutter = cutter or default_cutter, default_cutter

    def read_nonempty_image(self, path: Path) -> np.ndarray:
        """Return RGB or RGBA (H, W, C). Raise `PictureError` if no pixel is visible."""
        image = limit_area(read_image(path, min_side=self._resolution), self._resolution)
        if image.shape[2] == 4 and not image[..., 3].any():
            raise PictureError(f"{path} is fully transparent; use an image with visible pixels.")
        return image

    def read_object(self, path: Path, label: int) -> np.ndarray:
        """Return RGBA (H, W, 4). An image without alpha is segmented by the cutter for `label`."""
        image = self.read_nonempty_image(path)
        if image.shape[2] == 3:
            image = (self._item_cutter if label == ITEM_LABEL else self._base_cutter).cut(image).pixels
        if compute_opaque_box(image) is None:
            raise PictureError(f"No object was found in {path}; save it as a cutout with alpha.")
        return image

    def read_cropped_object(self, path: Path, label: int) -> np.ndarray:
        """As `read_object`, without the transparent margin."""
        image = self.read_object(path, label)
        return Layer.from_alpha(image, image[..., 3]).pixels

    def label_example(self, files: ExampleFiles) -> Example:
        """Return the labeled composite, with its base if that is a scene. Objects are aligned later."""
        if files.coco_image:
            return self._label_from_annotations(files.composite, files.coco_image)
        image = self.read_nonempty_image(files.composite)
        labels, scene = None, None
        if files.mask:
            labels = read_composite_labels(files.mask, files.composite)
            labels = cv2.resize(labels, get_image_size(image), interpolation=cv2.INTER_NEAREST_EXACT)
        if files.base and (labels is None or not has_object_base(labels)):
            scene = self._read_registered_scene(files.base, flatten_alpha(image))
        if labels is None:
            labels = self._predict_labels(files.composite, image, scene)
        item_mask = labels == ITEM_LABEL
        if np.count_nonzero(item_mask) < _CONFIG.min_item_area or not (labels == BASE_LABEL).any():
            raise PictureError(
                f"The mask of {files.composite} does not contain both base and item; check it."
            )
        is_single_instance = bool(files.item or files.item_layer) or has_object_base(labels)
        example = _build_example(
            image, labels, [item_mask] if is_single_instance else _split_instances(item_mask)
        )
        if scene is not None and not has_object_base(labels):
            example.base = Layer(cv2.cvtColor(scene, cv2.COLOR_RGB2RGBA))
        return example

    def _read_registered_scene(self, path: Path, composite: np.ndarray) -> np.ndarray:
        base = flatten_alpha(self.read_nonempty_image(path))
        aspect_ratio_change = base.shape[1] / base.shape[0] * composite.shape[0] / composite.shape[1]
        if abs(np.log(aspect_ratio_change)) > _CONFIG.max_log_aspect_difference:
            raise PictureError(
                f"{path} and its composite differ in aspect ratio; crop both alike, or rename one."
            )
        return register_base(resize_image(base, get_image_size(composite)), composite)

    def _predict_labels(self, path: Path, image: np.ndarray, scene: np.ndarray | None) -> np.ndarray:
        if scene is not None:
            item_mask = detect_changed_region(scene, flatten_alpha(image))
            if item_mask.mean() > _CONFIG.max_changed_fraction:
                raise PictureError(
                    f"{path} differs from its base in {item_mask.mean():.0%} of its pixels; add a label map."
                )
        elif self._composite_cutter:
            item_mask = self._composite_cutter.cut(image).mask > 127
        else:
            raise PictureError(f"{path} has no label map and no base; add one, or set `cutter`.")
        return np.where(item_mask, np.uint8(ITEM_LABEL), np.uint8(BASE_LABEL))

    def _label_from_annotations(self, path: Path, coco_image: CocoImage) -> Example:
        coco_image.validate_size(full_size := read_image_size(path))
        large_image = flatten_alpha(read_image(path, min_side=2 * self._resolution))
        image = limit_area(large_image, self._resolution)
        size = get_image_size(image)
        to_large_image = make_resize_transform(full_size, get_image_size(large_image))
        instance_masks, ignore_mask = [], np.zeros(image.shape[:2], np.uint8)
        for annotation in coco_image.annotations:
            if annotation.category_id != self._category_id:
                continue
            large_mask = annotation.decode_mask(full_size)
            if large_mask is None and not annotation.is_crowd:
                large_mask = self._item_cutter.cut(
                    large_image, transform_box(to_large_image, annotation.box_xyxy)
                ).mask
            mask = None if large_mask is None else resize_image(large_mask, size) > 127
            if mask is not None and annotation.is_crowd:
                ignore_mask[mask] = 255
            elif mask is not None and np.count_nonzero(mask) >= _CONFIG.min_item_area:
                instance_masks.append(mask)
            else:
                box = transform_box(make_resize_transform(full_size, size), annotation.box_xyxy)
                x0, y0, x1, y1 = (max(0, round(value)) for value in box)
                ignore_mask[y0:y1, x0:x1] = 255
        labels = np.full(image.shape[:2], BASE_LABEL, np.uint8)
        for mask in instance_masks:
            labels[mask] = ITEM_LABEL
        example = _build_example(image, labels, instance_masks)
        example.ignore_mask = ignore_mask if ignore_mask.any() else None
        return example


def read_composite_labels(path: Path, composite_path: Path) -> np.ndarray:
    """Return the uint8 label map (H, W). If it marks only the item, all other pixels are base."""
    labels = read_label_map(path)
    if (size := get_image_size(labels)) != (composite_size := read_image_size(composite_path)):
        raise PictureError(
            f"{path} is {size}, not the size of its upright composite, {composite_size}; resize it."
        )
    if labels.max() == BASE_LABEL:
        raise PictureError(
            f"The label map {path} has the values {np.unique(labels).tolist()} and so no item; "
            "mark the item with 2, or in white on black."
        )
    has_base = (labels == BASE_LABEL).any()
    return labels if has_base else np.where(labels == ITEM_LABEL, labels, np.uint8(BASE_LABEL))


def has_object_base(labels: np.ndarray) -> bool:
    """Return whether the label map marks a base with background around it."""
    background_fraction = (labels == BACKGROUND_LABEL).mean()
    return bool(background_fraction > _CONFIG.min_background_fraction and (labels == BASE_LABEL).any())


def _build_example(image: np.ndarray, labels: np.ndarray, instance_masks: list[np.ndarray]) -> Example:
    composite = np.dstack([image[..., :3], (labels != BACKGROUND_LABEL) * np.uint8(255)])
    layers = [Layer.from_alpha(image, mask * np.uint8(255)) for mask in instance_masks]
    return Example(composite, labels, [Instance(layer, layer) for layer in layers])


def _split_instances(item_mask: np.ndarray) -> list[np.ndarray]:
    """Return a bool mask for each item. Components that nearly touch, such as two lenses, are one item."""
    item_mask = remove_small_regions(item_mask, _CONFIG.min_component_fraction)
    radius = round(_CONFIG.merge_radius * np.sqrt(np.count_nonzero(item_mask)))
    count, components = cv2.connectedComponents(dilate_mask(item_mask.view(np.uint8), radius))
    return [item_mask & (components == index) for index in range(1, count)]


def register_base(base: np.ndarray, composite: np.ndarray) -> np.ndarray:
    """Return RGB `base`, compensated for small camera motion and exposure changes relative to `composite`."""
    config, unchanged = _CHANGE_CONFIG, _select_unchanged_pixels(base, composite)
    gray_composite, gray_base = (cv2.cvtColor(image, cv2.COLOR_RGB2GRAY) for image in (composite, base))
    if np.median(cv2.absdiff(gray_composite, gray_base)) > 1:
        with suppress(cv2.error):  # ECC does not converge on images without texture, which need no alignment
            criteria = (
                cv2.TERM_CRITERIA_COUNT | cv2.TERM_CRITERIA_EPS,
                config.ecc_iterations,
                config.ecc_tolerance,
            )
            _, matrix = cv2.findTransformECC(
                gray_composite, gray_base, np.eye(2, 3, dtype=np.float32), criteria=criteria
            )
            flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
            warped = cv2.warpAffine(
                base, matrix, get_image_size(composite), flags=flags, borderMode=cv2.BORDER_REPLICATE
            )
            warped_residual, initial_residual = (
                np.quantile(_compute_color_distance(image, composite), config.residual_quantile)
                for image in (warped, base)
            )
            if warped_residual < config.max_residual_ratio * initial_residual:
                base, unchanged = warped, _select_unchanged_pixels(warped, composite)
    gain = (composite[unchanged].mean(0) + 1) / (base[unchanged].mean(0) + 1)
    return cv2.transform(base, np.diag(gain))


def detect_changed_region(base: np.ndarray, composite: np.ndarray) -> np.ndarray:
    """Return the bool mask (H, W) of what RGB `composite` adds to `base`, a result of `register_base`."""
    config, distance = _CHANGE_CONFIG, cv2.medianBlur(_compute_color_distance(base, composite), 3)
    noise_level = max(config.min_color_distance, config.noise_factor * float(np.median(distance)))
    if not (confident := distance > 2 * noise_level).any():
        return confident
    # A threshold well above the noise excludes JPEG ringing and soft shadows.
    changed = distance > max(noise_level, config.contrast_fraction * float(np.median(distance[confident])))
    changed &= ~_detect_contact_shadow(base, composite, changed)
    changed = cv2.morphologyEx(changed.view(np.uint8), cv2.MORPH_CLOSE, np.ones((3, 3), np.uint8)).view(bool)
    changed = remove_small_regions(changed, config.min_region_fraction)
    holes = binary_fill_holes(changed) & ~changed
    _, components, statistics, _ = cv2.connectedComponentsWithStats(holes.view(np.uint8))
    # A small hole is a part whose color matches the base; a large one is a gap in the item.
    is_small = statistics[:, cv2.CC_STAT_AREA] < config.max_hole_fraction * changed.sum()
    return changed | (holes & is_small[components])


def _detect_contact_shadow(base: np.ndarray, composite: np.ndarray, changed: np.ndarray) -> np.ndarray:
    """Return the components of `changed` that only darken the base and lie at the bottom of the rest."""
    config, gains = _CHANGE_CONFIG, cv2.blur(_compute_channel_gains(base, composite), (3, 3))
    is_neutral = np.ptp(gains, axis=2) < config.max_shadow_gain_spread
    darkened = changed & (gains.min(2) > config.min_shadow_gain) & (gains.max(2) < 1) & is_neutral
    solid = dilate_mask(dilate_mask((changed & ~darkened).view(np.uint8), -1), 1)
    if np.count_nonzero(solid) < config.min_solid_fraction * np.count_nonzero(changed):
        return np.zeros_like(changed)
    rows = np.nonzero(solid)[0]
    count, components, _, centroids = cv2.connectedComponentsWithStats(darkened.view(np.uint8))
    is_shadow = (centroids[:, 1] > rows.min() + config.min_shadow_row * np.ptp(rows)) & (np.arange(count) > 0)
    return dilate_mask(is_shadow[components].view(np.uint8), 1).view(bool) & ~solid.view(bool)


def _select_unchanged_pixels(base: np.ndarray, composite: np.ndarray) -> np.ndarray:
    """Return the bool mask of the half of the pixels whose gain is nearest to the median gain."""
    log_gains = np.log(_compute_channel_gains(base, composite))
    deviation = np.abs(log_gains - np.median(log_gains, (0, 1))).sum(2)
    return deviation <= np.median(deviation)


def _compute_channel_gains(base: np.ndarray, composite: np.ndarray) -> np.ndarray:
    offset = np.float32(_CHANGE_CONFIG.ratio_offset)
    return (composite + offset) / (base + offset)


def _compute_color_distance(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return np.linalg.norm(cv2.absdiff(first, second).astype(np.float32), axis=2)
