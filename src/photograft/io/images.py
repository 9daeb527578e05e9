"""Reading images, masks and label maps, and finding input images. Masks ignore color profiles."""

import os
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image, ImageColor

from photograft.errors import DataError, PictureError, UsageError
from photograft.image.codecs import NamedFile, decode_image, validate_pixel_count
from photograft.image.color import Background, convert_array_to_srgb, convert_image_to_srgb, flatten_alpha
from photograft.image.masks import BASE_LABEL, ITEM_LABEL
from photograft.io.outputs import OutputManifest
from photograft.structures import Cutout

type ImageLike = str | Path | NamedFile | Image.Image | np.ndarray | Cutout
IMAGE_SUFFIXES = frozenset(
    {".jpg", ".jpeg", ".jfif", ".png", ".webp", ".tif", ".tiff", ".heic", ".heif", ".avif", ".bmp"}
)


@dataclass(frozen=True)
class InputImage:
    """An input image. Its outputs are named after `name`, a relative posix path without a suffix."""

    path: Path
    name: str


def read_image(source: ImageLike, min_side: int | None = None) -> np.ndarray:
    """Read `source` with EXIF orientation and color profile applied.

    Args:
        source: A path, an open file, a PIL image, an array or a `Cutout`.
        min_side: If set, a JPEG may be decoded at reduced scale, with a short side of at least this length.

    Returns:
        A new uint8 sRGB array: (H, W, 4) if any pixel is not opaque, else (H, W, 3).

    Raises:
        PictureError: `source` cannot be decoded.
    """
    if isinstance(source, Cutout):
        source = source.pixels
    if isinstance(source, np.ndarray):
        if source.ndim >= 2:
            validate_pixel_count((source.shape[1], source.shape[0]), "The array")
        return convert_array_to_srgb(source)
    if isinstance(source, str | Path | NamedFile | Image.Image):
        return convert_image_to_srgb(decode_image(source, min_side))
    raise UsageError(f"Expected a path, a PIL image, a NumPy array or a Cutout, got {type(source).__name__}.")


def read_mask(path: str | Path) -> np.ndarray:
    """Return a uint8 mask (H, W) in [0, 255] from a gray, 0/1 or palette image, or from a cutout's alpha."""
    image = decode_image(path)
    if image.has_transparency_data:
        alpha = np.array(image.convert("RGBA").getchannel("A"))
        if alpha.min() < 255:
            return alpha
    values = _extract_gray_levels(image)
    if values is None:
        values = _extract_colored_regions(image, path)
    return values * np.uint8(255) if values.max() == 1 else values


def read_label_map(path: str | Path) -> np.ndarray:
    """Return a uint8 label map (H, W). In a black-and-white file, white is the item and black the base."""
    image = decode_image(path)
    values = _extract_gray_levels(image)
    if image.mode == "P" and (
        values is None or not (_is_black_and_white(values) or values.max() <= ITEM_LABEL)
    ):
        values = np.array(image)  # the palette is only for display
    if values is None:
        colors = np.unique(np.asarray(image.convert("RGB")).reshape(-1, 3), axis=0)
        raise _make_label_error(path, [f"#{bytes(color).hex()}" for color in colors[:9]])
    if values.max() <= ITEM_LABEL:
        return values
    if _is_black_and_white(values):
        return np.where(values == 255, np.uint8(ITEM_LABEL), np.uint8(BASE_LABEL))
    raise _make_label_error(path, [str(value) for value in np.unique(values)])


def parse_background(text: str) -> Background:
    """Parse `text` as a CSS color, such as `white` or `#20a0ff`, or else read the image at that path."""
    with suppress(ValueError):
        red, green, blue = (min(max(value, 0), 255) for value in ImageColor.getrgb(text)[:3])
        return red, green, blue
    try:
        return flatten_alpha(convert_image_to_srgb(decode_image(text)))
    except PictureError as error:
        raise UsageError(
            f"The background is neither a color, such as white or '#20a0ff', nor an image: {error}"
        ) from error


def find_images(directory: str | Path, exclude: Iterable[Path] = ()) -> list[Path]:
    """List the images under `directory` recursively, sorted, except hidden ones and those in `exclude`."""
    directory = Path(directory)
    if not directory.is_dir():
        raise UsageError(f"{directory} is not a directory; check the path.")
    # Resolved paths, so that symlinks to directories are followed without cycles.
    visited = {path.resolve() for path in (directory, *exclude)}
    image_paths = []
    for parent, subdirectories, files in os.walk(directory, onerror=_raise_listing_error, followlinks=True):
        parent_path = Path(parent)
        visited.add(parent_path.resolve())
        subdirectories[:] = sorted(
            name
            for name in subdirectories
            if not name.startswith(".") and (parent_path / name).resolve() not in visited
        )
        paths = (parent_path / name for name in files if not name.startswith("."))
        image_paths += [path for path in paths if path.suffix.lower() in IMAGE_SUFFIXES]
    return sorted(image_paths, key=lambda path: path.parts)  # the same order on every system


def get_relative_stem(path: Path, directory: Path) -> str:
    """Return `a/b.base` for the `path` `directory/a/b.base.png`."""
    return path.relative_to(directory).with_suffix("").as_posix()


def index_images_by_stem(directory: str | Path) -> dict[str, Path]:
    """Map relative stems to the images under `directory`. A missing directory gives an empty mapping."""
    directory = Path(directory)
    paths_by_stem: dict[str, Path] = {}
    for path in find_images(directory) if directory.exists() else []:
        existing_path = paths_by_stem.setdefault(get_relative_stem(path, directory), path)
        if existing_path != path:
            raise DataError(f"{existing_path} and {path} have the same stem; rename or remove one.")
    return paths_by_stem


def collect_inputs(inputs: Sequence[Path], outputs: Sequence[Path]) -> list[InputImage]:
    """Expand the files and directories in `inputs`, excluding earlier results in `outputs`."""
    sources = []
    for input_path in inputs:
        if input_path.is_dir():
            sources += [
                InputImage(path, get_relative_stem(path, input_path))
                for path in _find_original_images(input_path, outputs)
            ]
        elif input_path.exists():
            sources.append(InputImage(input_path, input_path.stem))
        else:
            raise UsageError(f"{input_path} does not exist; check the path.")
    if not sources:
        locations = ", ".join(map(str, inputs))
        raise UsageError(f"There are no images in {locations}; give JPEG, PNG, WebP, TIFF or HEIC files.")
    return list(dict.fromkeys(sources))


def _extract_gray_levels(image: Image.Image) -> np.ndarray | None:
    """Return `image` as uint8 gray (H, W), or None if it has color."""
    if image.mode.startswith(("I", "F")):
        values = np.nan_to_num(np.asarray(image, np.float32))
        # Annotation tools store small labels unscaled in 16- and 32-bit files.
        scale = 255 if image.mode == "F" and values.max() <= 1 else 1 if values.max() <= 255 else 1 / 257
        return np.rint(values * scale).clip(0, 255).astype(np.uint8)
    if image.mode in ("1", "L", "LA"):
        return np.array(image.convert("L"))
    rgb = np.asarray(image.convert("RGBA"))[..., :3]
    return rgb[..., 0].copy() if (rgb == rgb[..., :1]).all() else None


def _extract_colored_regions(image: Image.Image, path: str | Path) -> np.ndarray:
    """Return uint8 (H, W) that is 1 where an annotation tool painted an object."""
    rgb = image.convert("RGBA").convert("RGB")
    is_painted = np.asarray(rgb).any(axis=2)
    if image.mode == "P":
        indices = np.asarray(image)
        if is_painted.all():  # no black, so the background has a color too
            is_painted = indices > 0
        if (is_painted & (indices < 255)).any():  # 255 is Pascal VOC's void label
            is_painted &= indices < 255
    elif rgb.getcolors(256) is None or is_painted.all():
        raise PictureError(f"{path} is a color image, not a mask; save the object as white on black.")
    return np.asarray(is_painted, np.uint8)


def _is_black_and_white(values: np.ndarray) -> bool:
    return bool(values.max() == 255 and ((values == 0) | (values == 255)).all())


def _make_label_error(path: str | Path, values: list[str]) -> PictureError:
    summary = ", ".join(values[:8]) + (" and more" if len(values) > 8 else "")
    return PictureError(
        f"The label map {path} has the values {summary}; save it as a PNG with 0 for nothing, "
        "1 for the base and 2 for the item, or with a white item on black."
    )


def _raise_listing_error(error: OSError) -> None:
    raise DataError(f"Cannot list {error.filename} ({error.strerror}); make it readable or move it away.")


def _find_original_images(directory: Path, outputs: Sequence[Path]) -> list[Path]:
    paths = find_images(directory, exclude=outputs)
    if not any(output.is_dir() and output.samefile(directory) for output in outputs):
        return paths
    manifest = OutputManifest(directory)
    return [path for path in paths if not manifest.has_file(path.relative_to(directory).as_posix())]
