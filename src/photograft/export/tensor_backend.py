"""The backend of `photograft.arrays` under export: NumPy's names and the primitives, on float32 tensors.

A name that is not defined here resolves to torch's function of that name.
"""

from collections.abc import Callable, Sequence
from typing import Any

import cv2
import torch
from torch import Tensor
from torch.nn import functional

from photograft.image.geometry import Size
from photograft.inference.matting import matte_image
from photograft.models.tensor_ops import (
    blur_planes,
    crop_tensor,
    extract_integers,
    get_spatial_size,
    resize_tensor,
)

_PYRAMID_KERNEL = [weight / 16 for weight in (1, 4, 6, 4, 1)]  # of cv2.pyrDown


def __getattr__(name: str) -> Any:
    return getattr(torch, name)


def array(values: Any, dtype: object = None) -> Tensor:
    """Convert a tensor, a number, a symbolic size or nested sequences of them to float32."""
    if isinstance(values, list | tuple):
        return torch.stack([array(value) for value in values])
    return values.float() if isinstance(values, Tensor) else torch.scalar_tensor(values)


def _convert_arguments(function: Any) -> Callable[..., Tensor]:
    return lambda *arguments: function(*map(array, arguments))


asarray = ascontiguousarray = to_scalar = to_tensor = to_array = array
add, subtract, divide = map(_convert_arguments, (torch.add, torch.subtract, torch.divide))
minimum, maximum = map(_convert_arguments, (torch.minimum, torch.maximum))
cos, sin, log, sqrt = map(_convert_arguments, (torch.cos, torch.sin, torch.log, torch.sqrt))
matte_array = matte_image
resize_channels = reduce_image = upsample_bilinear = resize_tensor


def astype(values: Tensor, dtype: torch.dtype) -> Tensor:
    return values.to(dtype)


def take(values: Tensor, index: Tensor, axis: int) -> Tensor:
    return values.index_select(axis, index[None]).squeeze(axis)


def argsort(values: Tensor, stable: bool) -> Tensor:
    """ONNX sorts with TopK, which is always stable."""
    return values.argsort()


def diag(values: Tensor) -> Tensor:
    return torch.eye(len(values)) * values


def invert_transform(matrix: Tensor) -> Tensor:
    """ONNX has no matrix inverse."""
    (a, b, _), (c, d, _) = matrix
    linear = array([[d, -b], [-c, a]]) / (a * d - b * c)
    return torch.cat([linear, -linear @ matrix[:, 2:]], 1)


def to_size(size_wh: Tensor) -> Size:
    width, height = extract_integers(size_wh)
    return width, height


def to_batch(images: Sequence[Tensor], device: object = None) -> Tensor:
    return torch.stack([image.permute(2, 0, 1).float() for image in images]) / 255


def make_unit_ramp(length: int, device: object) -> Tensor:
    return 2 * torch.arange(length) / array(length - 1).clamp(min=1) - 1


def compute_mask_box(mask: Tensor, threshold: Tensor | float) -> tuple[Tensor, ...]:
    """Return the box of the first pixel if `mask` has none above `threshold`."""
    is_set = (mask.float() > threshold).float()
    profiles = is_set.amax(0), is_set.amax(1)
    ends = [((torch.arange(profile.shape[0]) + 1) * profile).max().clamp(min=1) for profile in profiles]
    return *(profile.argmax().float() for profile in profiles), *ends


def extract_alpha(rgba: Tensor) -> Tensor:
    return rgba[..., 3]


def drop_alpha(pixels: Tensor) -> Tensor:
    return pixels[..., :3]


def premultiply_alpha(rgba: Tensor) -> Tensor:
    colors = rgba[..., :3].float() * rgba[..., 3:].float() / 255
    return torch.cat([colors.round().byte(), rgba[..., 3:]], 2)


def fill_background(view: Tensor, level: int) -> Tensor:
    colors = view[..., :3].float() + ((255 - view[..., 3:].float()) * level / 255).round()
    return torch.cat([colors.clamp(max=255).byte(), view[..., 3:]], 2)


def warp_bilinear(image: Tensor, matrix: Tensor, size_wh: Size, border: int) -> Tensor:
    to_source = invert_transform(matrix)
    xs, ys = (torch.arange(length).float() for length in size_wh)
    points = xs[None, :, None] * to_source[:, 0] + ys[:, None, None] * to_source[:, 1] + to_source[:, 2]
    grid = (2 * points + 1) / array(get_spatial_size(image)) - 1
    planes = (image.permute(2, 0, 1) if image.ndim == 3 else image[None]).float()
    padding = "border" if border == cv2.BORDER_REPLICATE else "zeros"
    planes = functional.grid_sample(planes[None], grid[None], padding_mode=padding, align_corners=False)[0]
    planes = planes.round().byte() if image.dtype == torch.uint8 else planes
    return planes.permute(1, 2, 0) if image.ndim == 3 else planes[0]


def downsample_gaussian(image: Tensor) -> Tensor:
    return blur_planes(image[None], _PYRAMID_KERNEL)[0, ::2, ::2]


def crop_image(image: Tensor, box: Tensor | Sequence[Tensor]) -> Tensor:
    return crop_tensor(image, array(box))
