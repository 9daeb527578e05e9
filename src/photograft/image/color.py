"""Conversion of any pixel layout, bit depth, ICC profile or nclx profile to 8-bit sRGB; alpha operations."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import lru_cache
from io import BytesIO
from typing import Any, Self

import cv2
import numpy as np
from PIL import Image, ImageCms

from photograft.arrays import primitive
from photograft.errors import PictureError

type Background = tuple[int, int, int] | np.ndarray
"""An RGB color, or an image that is scaled to cover the canvas."""
WHITE = (255, 255, 255)

_STRIP_PIXEL_COUNT = 400_000
# Resampling overshoots [0, 1] slightly; values beyond this range follow another convention, such as [-1, 1].
_MIN_FLOAT_VALUE, _MAX_FLOAT_VALUE = -0.25, 1.25


def convert_image_to_srgb(image: Image.Image) -> np.ndarray:
    """Return a new uint8 sRGB array: (H, W, 4) if any pixel is not opaque, else (H, W, 3)."""
    profile = image.info.get("icc_profile")
    if image.mode.startswith(("I", "F")):  # Pillow's own conversion clips these
        image = Image.fromarray(_convert_deep_gray_to_uint8(image))
    if image.mode in ("La", "RGBa"):
        image = image.convert(image.mode.upper())
    mode = "RGBA" if image.has_transparency_data else "RGB"
    stored_mode = {"1": "L", "L": "L", "LA": "L", "CMYK": "CMYK"}.get(image.mode, "RGB")
    transform = _build_icc_transform(profile, stored_mode) if isinstance(profile, bytes) else None
    nclx_profile = None if profile else image.info.get("nclx_profile")  # an ICC profile takes precedence
    nclx_transform = NclxTransform.from_profile(nclx_profile) if nclx_profile else None
    pixels = np.empty((image.height, image.width, len(mode)), np.uint8)
    for rows in split_rows(image.height, image.width):
        is_full_image = rows.stop - rows.start == image.height
        strip = image if is_full_image else image.crop((0, rows.start, image.width, rows.stop))
        converted = strip if strip.mode == mode else strip.convert(mode)
        if transform is None or mode == "RGBA":
            pixels[rows] = np.asarray(converted)
        if transform is not None:
            stored = (strip if stored_mode == "CMYK" else converted).convert(stored_mode)
            pixels[rows, :, :3] = np.asarray(transform.apply(stored))
        if nclx_transform is not None:
            pixels[rows, :, :3] = nclx_transform.convert_pixels(pixels[rows, :, :3])
    return _drop_opaque_alpha(pixels)


def convert_array_to_srgb(array: np.ndarray) -> np.ndarray:
    """Like `convert_image_to_srgb`, for an array (H, W) or (H, W, C) of gray, gray-alpha, RGB or RGBA."""
    if array.ndim not in (2, 3) or array.size == 0 or (array.ndim == 3 and array.shape[2] > 4):
        raise PictureError(
            f"An array of shape {array.shape} is not an image; give H x W, H x W x 3 or H x W x 4."
        )
    pixels = np.atleast_3d(_to_uint8(array))
    if pixels.shape[2] < 3:
        pixels = pixels[..., [0, 0, *range(pixels.shape[2])]]
    return _drop_opaque_alpha(np.array(pixels, order="C"))


def split_rows(height: int, width: int) -> list[slice]:
    """Split the rows into strips that fit the CPU cache, which is several times faster on a large image."""
    step = max(1, _STRIP_PIXEL_COUNT // width)
    return [slice(top, min(top + step, height)) for top in range(0, height, step)]


@primitive
def drop_alpha(pixels: np.ndarray) -> np.ndarray:
    """Return the RGB channels of RGB or RGBA `pixels`, contiguously: OpenCV copies a slice slowly."""
    return cv2.cvtColor(pixels, cv2.COLOR_RGBA2RGB) if pixels.shape[2] == 4 else pixels


def _drop_opaque_alpha(pixels: np.ndarray) -> np.ndarray:
    strips = split_rows(*pixels.shape[:2])
    if pixels.shape[2] == 4 and all(pixels[rows, :, 3].min() == 255 for rows in strips):
        return drop_alpha(pixels)
    return pixels


def _to_uint8(values: np.ndarray) -> np.ndarray:
    if values.dtype == np.uint8:
        return values
    if values.dtype == bool:
        return values.astype(np.uint8) * 255
    if values.dtype.kind == "u" and values.itemsize == 2:
        return ((values.astype(np.uint32) + 128) // 257).astype(np.uint8)
    if values.dtype.kind == "f" and values.min() > _MIN_FLOAT_VALUE and values.max() < _MAX_FLOAT_VALUE:
        return np.rint(values.clip(0, 1).astype(np.float32) * 255).astype(np.uint8)
    value_range = f" from {values.min():g} to {values.max():g}" if values.dtype.kind in "iuf" else ""
    raise PictureError(
        f"Pixels of type {values.dtype}{value_range} have no known scale; "
        "give uint8, uint16 or floats in [0, 1]."
    )


def _convert_deep_gray_to_uint8(image: Image.Image) -> np.ndarray:
    values = np.asarray(image)
    gray = _to_uint8(values.clip(0, 65535).astype(np.uint16) if image.mode == "I" else values)
    if "transparency" not in image.info:
        return gray
    return np.dstack([gray, _to_uint8(values != image.info["transparency"])])


@lru_cache(maxsize=16)
def _build_icc_transform(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """Return None if `profile` is equivalent to sRGB, or is invalid and thus ignored, as viewers do."""
    try:
        transform = ImageCms.buildTransform(BytesIO(profile), ImageCms.createProfile("sRGB"), mode, "RGB")
    except ImageCms.PyCMSError:
        return None
    # Most embedded profiles are sRGB under some name, and applying one costs more than decoding.
    probe = Image.frombytes(mode, (32, 32), np.random.default_rng(0).bytes(32 * 32 * len(mode)))
    difference = cv2.absdiff(np.asarray(transform.apply(probe)), np.asarray(probe.convert("RGB")))
    return transform if difference.max() > 1 else None


_SRGB_CHROMATICITIES = np.array([[0.64, 0.33], [0.30, 0.60], [0.15, 0.06], [0.3127, 0.3290]])
_BRADFORD = np.array([[0.8951, 0.2664, -0.1614], [-0.7502, 1.7135, 0.0367], [0.0389, -0.0685, 1.0296]])
_SRGB_PRIMARIES = (1, 2)  # BT.709 and unspecified
_HDR_REFERENCE_WHITE_NITS = 203  # ITU-R BT.2408
_LINEAR_MAX = 65535


def _decode_srgb(signal: np.ndarray) -> np.ndarray:
    return np.where(signal <= 0.04045, signal / 12.92, ((signal + 0.055) / 1.055) ** 2.4)


def _decode_pq(signal: np.ndarray) -> np.ndarray:
    """The EOTF of SMPTE ST 2084, relative to reference white."""
    power = signal ** (1 / 78.84375)
    nits = 10_000 * (np.maximum(power - 0.8359375, 0) / (18.8515625 - 18.6875 * power)) ** (16384 / 2610)
    return nits / _HDR_REFERENCE_WHITE_NITS


def _decode_hlg(signal: np.ndarray) -> np.ndarray:
    """The HLG EOTF of ITU-R BT.2100 at 1000 nits, relative to reference white, applied per channel."""
    scene = np.where(
        signal <= 0.5, signal**2 / 3, (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12
    )
    return 1000 * scene**1.2 / _HDR_REFERENCE_WHITE_NITS


# By `transfer_characteristics`. Other codes use the sRGB curve; those of SDR video describe the camera, not
# the display.
_EOTFS: dict[int, Callable[[np.ndarray], np.ndarray]] = {
    4: lambda signal: signal**2.2,
    5: lambda signal: signal**2.8,
    8: lambda signal: signal,
    16: _decode_pq,
    17: lambda signal: signal**2.6 * 52.37 / 48,
    18: _decode_hlg,
}


@dataclass(frozen=True)
class NclxTransform:
    """Converts 8-bit RGB with an nclx (ITU-T H.273) profile, as in HEIC and AVIF, to 8-bit sRGB.

    Colors outside the sRGB gamut or above white are clipped.
    """

    decoding_table: np.ndarray
    matrix: np.ndarray
    encoding_table: np.ndarray

    @classmethod
    def from_profile(cls, profile: Mapping[str, Any]) -> Self | None:
        """Build the transform for pillow-heif's `nclx_profile`, or return None if it describes sRGB."""
        eotf = _EOTFS.get(profile["transfer_characteristics"], _decode_srgb)
        colors = ("red", "green", "blue", "white")
        chromaticities = np.array(
            [[profile.get(f"color_primary_{color}_{axis}", 0) for axis in "xy"] for color in colors]
        )
        # libheif reports zeros for primaries that it does not know.
        if profile["color_primaries"] in _SRGB_PRIMARIES or not chromaticities.any():
            if eotf is _decode_srgb:
                return None
            chromaticities = _SRGB_CHROMATICITIES
        matrix = np.linalg.solve(
            _compute_cone_matrix(_SRGB_CHROMATICITIES), _compute_cone_matrix(chromaticities)
        )
        thresholds = _decode_srgb((np.arange(255) + 0.5) / 255) * _LINEAR_MAX
        encoding_table = np.searchsorted(thresholds, np.arange(_LINEAR_MAX + 1)).astype(np.uint8)
        return cls(eotf(np.arange(256) / 255).astype(np.float32), matrix * _LINEAR_MAX, encoding_table)

    def convert_pixels(self, rgb: np.ndarray) -> np.ndarray:
        """Convert `rgb`, (H, W, 3) uint8."""
        linear = cv2.transform(self.decoding_table[rgb], self.matrix)
        return self.encoding_table[np.rint(linear.clip(0, _LINEAR_MAX)).astype(np.uint16)]


def _compute_cone_matrix(chromaticities: np.ndarray) -> np.ndarray:
    """Map linear RGB to Bradford cone responses relative to white, which adapts between white points.

    `chromaticities` (4, 2) holds x and y of red, green, blue and white.
    """
    cones = _BRADFORD @ np.column_stack([chromaticities, 1 - chromaticities.sum(axis=1)]).T
    primaries, white = cones[:, :3], cones[:, 3]
    return primaries * np.linalg.solve(primaries, white) / white[:, None]


@primitive
def extract_alpha(rgba: np.ndarray) -> np.ndarray:
    return cv2.extractChannel(rgba, 3)


@primitive
def premultiply_alpha(image: np.ndarray) -> np.ndarray:
    """Convert uint8 RGB or straight RGBA to premultiplied RGBA."""
    return cv2.cvtColor(image, cv2.COLOR_RGBA2mRGBA if image.shape[2] == 4 else cv2.COLOR_RGB2RGBA)


def zero_transparent_pixels(rgba: np.ndarray) -> np.ndarray:
    """Copy `rgba` (H, W, 4) without the color under alpha 0, which would disclose the removed background."""
    # Rows outside the object are never written, so they take no memory: one image may have many instances.
    alpha, result = extract_alpha(rgba), np.zeros(rgba.shape, np.uint8)
    _, top, _, height = cv2.boundingRect(alpha)
    if height:
        rows = slice(top, top + height)
        cv2.copyTo(rgba[rows], alpha[rows], result[rows])
    return result


def flatten_alpha(rgba: np.ndarray, background: Background = WHITE) -> np.ndarray:
    """Composite uint8 `rgba` over `background` and return RGB. An RGB input is returned unchanged."""
    if rgba.shape[2] == 3:
        return rgba
    height, width = rgba.shape[:2]
    if isinstance(background, np.ndarray):
        result = _resize_to_cover(flatten_alpha(background), width, height)
    else:
        result = np.tile(np.array(background, np.uint8), (height, width, 1))
    for rows in split_rows(height, width):
        alpha = cv2.cvtColor(cv2.extractChannel(rgba[rows], 3), cv2.COLOR_GRAY2RGB)
        foreground = cv2.multiply(cv2.cvtColor(rgba[rows], cv2.COLOR_RGBA2RGB), alpha, scale=1 / 255)
        result[rows] = cv2.add(foreground, cv2.multiply(result[rows], cv2.bitwise_not(alpha), scale=1 / 255))
    return result


def _resize_to_cover(image: np.ndarray, width: int, height: int) -> np.ndarray:
    """Center-crop `image` to the aspect ratio of `width` and `height`, and resize it into a new array."""
    scale = max(width / image.shape[1], height / image.shape[0])
    crop_width, crop_height = max(1, round(width / scale)), max(1, round(height / scale))
    left, top = (image.shape[1] - crop_width) // 2, (image.shape[0] - crop_height) // 2
    crop = image[top : top + crop_height, left : left + crop_width]
    return cv2.resize(crop, (width, height), interpolation=cv2.INTER_AREA if scale < 1 else cv2.INTER_LINEAR)
