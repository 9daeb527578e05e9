"""The input files of cutter training, and augmented batches of images, pseudo-labels and backgrounds."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np
import torch
from torch import Tensor

from photograft.data.protocols import PreparationContext
from photograft.data.transforms import apply_color_jitter
from photograft.errors import DataError, PictureError
from photograft.image.color import flatten_alpha
from photograft.image.geometry import Size, get_image_size, make_similarity
from photograft.image.masks import dilate_mask, inpaint_region
from photograft.image.resample import limit_area, resize_image
from photograft.io.fingerprints import compute_fingerprints
from photograft.io.images import find_images, read_image
from photograft.models.tensor_ops import to_batch
from photograft.parallel import map_parallel

STORAGE_SCALE = 1.25
"""Training images are held at this multiple of the network's resolution, which leaves detail for zooming."""


@dataclass(frozen=True)
class BackgroundConfig:
    max_loaded_count: int = 500
    budget_fraction: float = 0.6
    """Loading backgrounds, the last phase of preparation, ends at this fraction of a time budget."""
    max_inpainted_count: int = 400
    foreground_threshold: int = 32
    dilation_divisor: int = 50
    """The erased region is dilated by the image's longer side divided by this."""
    inpainting_resolution: int = 96


@dataclass(frozen=True)
class AugmentationConfig:
    foreground_zoom_range: tuple[float, float] = (0.7, 1.3)
    background_zoom_range: tuple[float, float] = (1, 1.5)
    shift_divisor: int = 20
    """The output size divided by this is added to the range of translations."""
    rotation_sigma: float = 0.08
    flip_probability: float = 0.5
    aspect_window_divisor: int = 6
    """A batch comes from images whose rank by aspect ratio differs by at most their count divided by this."""


BACKGROUNDS, AUGMENTATION = BackgroundConfig(), AugmentationConfig()


@dataclass
class ImageCollection:
    """The input files of `Cutter.train`."""

    directory: Path
    backgrounds: Path | None = None
    masks: Path | None = None
    boxes: Path | None = None
    category: str | None = None

    def __post_init__(self) -> None:
        excluded_directories = [path for path in (self.backgrounds, self.masks) if path]
        self.image_paths = _require_images(self.directory, excluded_directories)
        self.background_paths = _require_images(self.backgrounds) if self.backgrounds else []

    def compute_fingerprints(self) -> dict[str, str]:
        """Return the digests by which a resumed run detects changed inputs."""
        digests = compute_fingerprints("photos", self.directory, self.image_paths)
        if self.backgrounds:
            digests |= compute_fingerprints("backgrounds", self.backgrounds, self.background_paths)
        if self.masks:
            digests |= compute_fingerprints("masks", self.masks, _require_images(self.masks))
        if self.boxes:
            digests |= compute_fingerprints("boxes", self.boxes.parent, [self.boxes])
        return digests

    def describe_contents(self, prompt_count: int) -> str:
        prompts = f"{prompt_count} with masks or boxes" if prompt_count else "no labels"
        background_count = len(self.background_paths)
        backgrounds = f"{background_count} backgrounds" if background_count else "backgrounds are inpainted"
        return f"Found {len(self.image_paths)} images; {prompts}; {backgrounds}."


def _require_images(directory: Path, excluded_directories: Sequence[Path] = ()) -> list[Path]:
    if paths := find_images(directory, excluded_directories):
        return paths
    raise DataError(f"There are no images in {directory}; expected JPEG, PNG, WebP, TIFF or HEIC files.")


def read_downscaled_image(path: Path, resolution: int) -> np.ndarray:
    """Return uint8 RGB with at most `resolution` squared pixels."""
    return flatten_alpha(limit_area(read_image(path, min_side=resolution), resolution))


def read_training_image(path: Path, resolution: int) -> np.ndarray:
    """Return uint8 RGB for a network that runs at `resolution`."""
    return read_downscaled_image(path, round(STORAGE_SCALE * resolution))


def read_backgrounds(context: PreparationContext, paths: Sequence[Path], resolution: int) -> list[np.ndarray]:
    """Read an evenly spaced subset of `paths`, until the time budget for preparation is spent."""
    images, subset = [], paths[:: len(paths) // BACKGROUNDS.max_loaded_count + 1]
    for _, image in map_parallel(
        lambda path: read_training_image(path, resolution), subset, context.progress
    ):
        context.report_preparation("Loading the backgrounds")
        images.append(image)
        if context.has_used_budget(BACKGROUNDS.budget_fraction):
            break
    return images


def validate_not_blank(image: np.ndarray, path: Path) -> None:
    if (image == image[0, 0]).all():
        raise PictureError(f"{path} is blank: all its pixels have the same color.")


def validate_image_count(usable_count: int) -> None:
    if usable_count == 0:
        raise DataError("None of the images can be used; see the reasons above.")


class SegmentationSampler:
    """Draws augmented batches from uint8 `images` (H, W, 4), whose last channel is the pseudo-label.

    If `backgrounds` is empty, they are inpainted from `images`.
    """

    def __init__(
        self, images: Sequence[np.ndarray], backgrounds: Sequence[np.ndarray], device: torch.device
    ) -> None:
        self.images = sorted(images, key=lambda image: image.shape[1] / image.shape[0])
        self._backgrounds = backgrounds or [*map(erase_foreground, images[: BACKGROUNDS.max_inpainted_count])]
        self._device = device

    def sample_images(self, rng: np.random.Generator, count: int) -> list[np.ndarray]:
        """Return `count` images of similar aspect ratios, so that batching crops them little."""
        center = int(rng.integers(len(self.images)))
        radius = max(count, len(self.images) // AUGMENTATION.aspect_window_divisor)
        window = self.images[max(0, center - radius) : center + radius]
        return [window[index] for index in rng.choice(len(window), count, replace=len(window) < count)]

    def augment_foregrounds(
        self, rng: np.random.Generator, images: Sequence[np.ndarray], size_wh: Size
    ) -> tuple[Tensor, Tensor]:
        """Return the augmented images I_f (N, 3, H, W) and their masks (N, 1, H, W), in [0, 1]."""
        batch = self._warp_batch(rng, images, size_wh, AUGMENTATION.foreground_zoom_range)
        return apply_color_jitter(batch[:, :3]), batch[:, 3:]

    def sample_backgrounds(self, rng: np.random.Generator, count: int, size_wh: Size) -> Tensor:
        """Return augmented backgrounds (`count`, 3, H, W) in [0, 1]."""
        images = [self._backgrounds[index] for index in rng.integers(len(self._backgrounds), size=count)]
        return apply_color_jitter(self._warp_batch(rng, images, size_wh, AUGMENTATION.background_zoom_range))

    def _warp_batch(
        self,
        rng: np.random.Generator,
        images: Sequence[np.ndarray],
        size_wh: Size,
        zoom_range: tuple[float, float],
    ) -> Tensor:
        return to_batch(
            [_apply_random_affine(rng, image, size_wh, zoom_range) for image in images], self._device
        )


def _apply_random_affine(
    rng: np.random.Generator, image: np.ndarray, size_wh: Size, zoom_range: tuple[float, float]
) -> np.ndarray:
    source_size, target_size = np.array(get_image_size(image)), np.array(size_wh)
    scale = np.sqrt(target_size.prod() / source_size.prod()) * np.exp(rng.uniform(*np.log(zoom_range)))
    max_shift = np.abs(source_size * scale - target_size) / 2 + target_size / AUGMENTATION.shift_divisor
    center = target_size / 2 + rng.uniform(-max_shift, max_shift)
    angle = rng.normal(0, AUGMENTATION.rotation_sigma)
    is_flipped = rng.random() < AUGMENTATION.flip_probability
    matrix = make_similarity(source_size / 2, center, scale, angle, mirrored=is_flipped)
    return cv2.warpAffine(image, matrix, size_wh, borderMode=cv2.BORDER_REFLECT)


def erase_foreground(image: np.ndarray) -> np.ndarray:
    """Return RGB with the mask `image[..., 3]` inpainted: by reflection where possible, else smoothly."""
    rgb = np.ascontiguousarray(image[..., :3])
    foreground = (image[..., 3] > BACKGROUNDS.foreground_threshold).view(np.uint8)
    region = dilate_mask(foreground, max(image.shape) // BACKGROUNDS.dilation_divisor + 1)
    for axis in (0, 1):
        rgb, region = _inpaint_by_reflection(rgb, region, axis)
    thumbnail = limit_area(rgb, BACKGROUNDS.inpainting_resolution)
    inpainted = inpaint_region(thumbnail, resize_image(region * np.uint8(255), get_image_size(thumbnail)))
    return cv2.copyTo(resize_image(inpainted, get_image_size(rgb)), region, rgb)


def _inpaint_by_reflection(rgb: np.ndarray, region: np.ndarray, axis: int) -> tuple[np.ndarray, np.ndarray]:
    """Reflect `rgb` along `axis` about the nearer edge of `region`. Also return the part left unfilled."""
    length = region.shape[axis]
    indices = np.indices(region.shape, np.int32)[axis]
    before = np.maximum.accumulate(np.where(region, -length, indices), axis)
    after = np.flip(np.minimum.accumulate(np.flip(np.where(region, 2 * length, indices), axis), axis), axis)
    source = (2 * np.where(indices - before < after - indices, before, after) - indices).clip(0, length - 1)
    return np.take_along_axis(rgb, source[..., None], axis), np.take_along_axis(region, source, axis)
