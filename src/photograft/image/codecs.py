"""Decoding image files, with EXIF orientation applied and failures as `PictureError`, and encoding arrays."""

import os
import struct
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from io import BytesIO
from pathlib import Path
from typing import IO, Any, BinaryIO

import cv2
import numpy as np
from PIL import ExifTags, Image, ImageFile, PngImagePlugin, UnidentifiedImageError

from photograft.errors import OutputError, PictureError, UsageError
from photograft.filesystem import write_bytes
from photograft.image.color import WHITE, Background, flatten_alpha, zero_transparent_pixels

MAX_PIXELS = 120_000_000

_WARNING_FILTERS_LOCK = threading.Lock()  # the filters are global
_FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "PPM", "AVIF")
_PNG_SIGNATURE_LENGTH, _PNG_CRC_LENGTH = 8, 4
_DECODER_ERRORS = (OSError, ValueError, SyntaxError, EOFError, RuntimeError, TypeError, struct.error)
_TRANSPOSE_BY_ORIENTATION = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_JPEG_SUFFIXES = (".jpg", ".jpeg")
_MAX_SIDE_BY_SUFFIX = {
    ".png": 10**6,
    ".jpg": 65500,
    ".jpeg": 65500,
    ".webp": 16383,
    ".tif": 10**6,
    ".tiff": 10**6,
}
WRITABLE_SUFFIXES = tuple(_MAX_SIDE_BY_SUFFIX)


@dataclass(frozen=True)
class NamedFile:
    """An image file without a path, such as an upload. Error messages refer to it by `name`."""

    file: BinaryIO
    name: str

    def __str__(self) -> str:
        return self.name


def decode_image(source: str | Path | NamedFile | Image.Image, min_side: int | None = None) -> Image.Image:
    """Decode `source` upright, in its stored mode. A JPEG may be downscaled to a short side >= `min_side`."""
    if isinstance(source, Image.Image):
        name = getattr(source, "filename", "") or "The image"
        with _wrap_decoder_errors(name):
            validate_pixel_count(source.size, name)
            return _load_upright(source)
    with _open_image(source) as image:
        if min_side and image.format in ("JPEG", "MPO"):
            image.draft(None, (min_side, min_side))
        return _load_upright(image)


def read_image_size(path: str | Path) -> tuple[int, int]:
    """Return the width and height after EXIF orientation, without decoding the pixels."""
    with _open_image(path) as image:
        return (image.height, image.width) if _get_orientation(image) in (5, 6, 7, 8) else image.size


def validate_pixel_count(size_wh: tuple[int, int], name: object) -> None:
    """Raise `PictureError`, naming `name`, if `size_wh` is empty or exceeds `MAX_PIXELS`."""
    width, height = size_wh
    if width * height == 0:
        raise PictureError(f"{name} has no pixels; give an image of at least 1 x 1.")
    if width * height > MAX_PIXELS:
        raise PictureError(
            f"{name} is {width} x {height}, over the limit of {MAX_PIXELS // 10**6} megapixels; "
            "scale it down first."
        )


def write_image(path: str | Path, pixels: np.ndarray, background: Background = WHITE) -> None:
    """Encode `pixels` in the format of the suffix of `path`, and write the file atomically."""
    write_bytes(path, encode_image(pixels, Path(path).suffix, background))


def encode_image(pixels: np.ndarray, suffix: str, background: Background = WHITE) -> bytes:
    """Encode uint8 gray, RGB or RGBA `pixels` without metadata.

    Only JPEG is lossy, and only JPEG is flattened over `background`.
    """
    suffix = suffix.lower()
    if suffix not in WRITABLE_SUFFIXES:
        raise UsageError(f"Cannot write images as '{suffix}'; end the name in .png, .jpg, .webp or .tiff.")
    if max(pixels.shape[:2]) > _MAX_SIDE_BY_SUFFIX[suffix]:
        raise OutputError(
            f"{suffix} allows {_MAX_SIDE_BY_SUFFIX[suffix]} pixels a side, got {max(pixels.shape[:2])}; "
            "choose another format or a smaller image."
        )
    if pixels.ndim == 3 and pixels.shape[2] == 4 and suffix not in _JPEG_SUFFIXES:
        pixels = zero_transparent_pixels(pixels)
        if suffix.startswith(".tif"):  # OpenCV does not mark the fourth channel as alpha
            Image.fromarray(pixels).save(file := BytesIO(), "TIFF", compression="tiff_lzw")
            return file.getvalue()
        cv2.cvtColor(pixels, cv2.COLOR_RGBA2BGRA, dst=pixels)
    elif pixels.ndim == 3:
        pixels = cv2.cvtColor(flatten_alpha(pixels, background), cv2.COLOR_RGB2BGR)
    is_encoded, encoded = cv2.imencode(suffix, pixels)
    if not is_encoded:
        raise OutputError(f"The image cannot be encoded as {suffix}; choose another format.")
    return encoded.tobytes()


@contextmanager
def _wrap_decoder_errors(name: object) -> Iterator[None]:
    try:
        yield
    except Image.DecompressionBombError as error:
        raise PictureError(
            f"{name} has too many megapixels; scale it down to at most {MAX_PIXELS // 10**6} megapixels."
        ) from error
    except _DECODER_ERRORS as error:
        if isinstance(error, OSError) and error.strerror:
            raise PictureError(f"{name} cannot be opened ({error.strerror}); check the path.") from error
        reason = " ".join(str(error).split())
        raise PictureError(f"{name} is truncated or damaged ({reason}); copy or export it again.") from error


@contextmanager
def _suppress_size_warning() -> Iterator[None]:
    """Pillow warns from 89 megapixels on, and only a global setting raises that limit."""
    with (
        _WARNING_FILTERS_LOCK,
        warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning),
    ):
        yield


@contextmanager
def _open_image(source: str | Path | NamedFile) -> Iterator[Image.Image]:
    with (
        _wrap_decoder_errors(source),
        nullcontext(source.file) if isinstance(source, NamedFile) else Path(source).open("rb") as file,
    ):
        with _suppress_size_warning():
            image = _read_header(file, source)
        validate_pixel_count(image.size, source)
        if image.format == "PNG":
            image.info.update(_read_png_metadata(file))
        yield image


def _read_header(file: BinaryIO, name: object) -> Image.Image:
    try:
        return Image.open(file, formats=_FORMATS)
    except UnidentifiedImageError as error:
        import pillow_heif  # used directly: registering its plugin would change the caller's Pillow

        if file.seek(0, os.SEEK_END) == 0:
            raise PictureError(f"{name} is empty; copy or export it again.") from error
        file.seek(0)
        if pillow_heif.is_supported(file):
            return pillow_heif.HeifImageFile(file)
        raise PictureError(
            f"{name} is not an image, or its header is truncated or damaged; "
            "give a JPEG, PNG, WebP, TIFF, AVIF or HEIC file."
        ) from error


def _read_png_metadata(file: BinaryIO) -> dict[Any, Any]:
    """Parse the chunks that can hold an orientation, including those after IDAT, without decoding pixels."""
    stream = PngImagePlugin.PngStream(file)
    file.seek(_PNG_SIGNATURE_LENGTH)
    with suppress(*_DECODER_ERRORS):  # truncation is reported when the pixels are decoded
        while (chunk := stream.read())[0] != b"IEND":
            chunk_type, offset, length = chunk
            if chunk_type in (b"eXIf", b"tEXt", b"zTXt", b"iTXt"):
                stream.call(*chunk)
            file.seek(offset + length + _PNG_CRC_LENGTH)
    return stream.im_info


def _read_avif_nclx(file: IO[bytes]) -> dict[str, Any]:
    """Return the `nclx_profile` entry for `Image.info`, which Pillow's AVIF plugin does not expose."""
    import pillow_heif

    file.seek(0)
    with suppress(*_DECODER_ERRORS):  # libheif rejects some containers that Pillow decodes
        if profile := pillow_heif.open_heif(file).info.get("nclx_profile"):
            return {"nclx_profile": profile}
    return {}


def _get_orientation(image: Image.Image) -> int:
    if image.format == "TIFF":  # Pillow applies TIFF orientation itself
        return 1
    try:
        # PNG's own getexif decodes the whole image.
        return Image.Image.getexif(image).get(ExifTags.Base.Orientation, 1)
    except _DECODER_ERRORS:  # viewers show an image with broken EXIF as it is stored
        return 1


def _load_upright(image: Image.Image) -> Image.Image:
    if isinstance(image, ImageFile.ImageFile) and image.format == "AVIF" and image.fp:
        image.info.update(_read_avif_nclx(image.fp))
    if image.format == "TIFF" and image.width * image.height > (Image.MAX_IMAGE_PIXELS or MAX_PIXELS):
        with _suppress_size_warning():  # TIFF checks the size again while loading
            image.load()
    image.load()
    # After `load`, which reads a PNG's trailing EXIF.
    transpose = _TRANSPOSE_BY_ORIENTATION.get(_get_orientation(image))
    return image if transpose is None else image.transpose(transpose)
