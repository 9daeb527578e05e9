"""Conversions between arrays and tensors, and image primitives that also run under `torch.onnx.export`.

The primitives have two backends: OpenCV when eager, where torch's CPU kernels are several times slower or
missing, and traceable torch operators when exporting. Their tensors are on the CPU. Images are (H, W) or
(H, W, C), and sizes are (width, height), as in OpenCV.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager

import cv2
import numpy as np
import torch
from torch import Tensor
from torch.compiler import is_exporting
from torch.nn import functional

from photograft.arrays import primitive
from photograft.image.geometry import Size
from photograft.image.masks import dilate_mask, find_nonzero_pixels
from photograft.image.resample import resize_channels


@primitive
def to_tensor(array: np.ndarray, device: torch.device | None = None) -> Tensor:
    """Convert `array` to a float32 tensor on `device`."""
    return torch.from_numpy(array).float().to(device)


@primitive
def to_array(tensor: Tensor, dtype: type[np.floating] = np.float64) -> np.ndarray:
    return tensor.cpu().numpy().astype(dtype)


@primitive
def to_batch(images: Sequence[np.ndarray], device: torch.device | None = None) -> Tensor:
    """Stack same-sized uint8 `images` or masks into float32 (N, C, H, W) in [0, 1], channels last."""
    stacked = torch.from_numpy(np.stack(images)).to(device)
    return stacked.reshape(*stacked.shape[:3], -1).permute(0, 3, 1, 2).float().div_(255)


def to_images(batch: Tensor) -> list[np.ndarray]:
    """Convert `batch` (N, C, H, W) in [0, 1] to uint8 arrays: the inverse of `to_batch`."""
    pixels = batch.detach().float().clamp(0, 1).mul(255).round().byte().permute(0, 2, 3, 1)
    return list(pixels.squeeze(3).contiguous().cpu().numpy())


def normalize_imagenet(rgb: Tensor) -> Tensor:
    """Standardize `rgb` (N, 3, H, W) in [0, 1] with ImageNet's mean and standard deviation."""
    mean = rgb.new_tensor([0.485, 0.456, 0.406]).view(3, 1, 1)
    std = rgb.new_tensor([0.229, 0.224, 0.225]).view(3, 1, 1)
    return (rgb - mean) / std


def average_flipped(predictions: Tensor) -> Tensor:
    """Average `predictions` (2N, ..., W) for N images, then for their horizontal flips, into (N, ..., W)."""
    original, flipped = predictions.chunk(2)
    return (original + flipped.flip(-1)) / 2


def wrap_array(array: np.ndarray) -> Tensor:
    """Share the memory of `array`, or copy it if it is read-only or not contiguous."""
    return torch.from_numpy(np.require(array, requirements=["C", "W"]))


def normalize_image(image: Tensor) -> Tensor:
    """Convert uint8 `image` (H, W, C) to a float32 batch (1, C, H, W) in [0, 1]."""
    return image[None].permute(0, 3, 1, 2).float() / 255


def get_spatial_size(image: Tensor) -> Size:
    return image.shape[1], image.shape[0]


def get_size_tensor(image: Tensor) -> Tensor:
    """Return the width and height as float64 (2,), for arithmetic that the exported graph must repeat."""
    return torch.stack(
        [torch.scalar_tensor(length, dtype=torch.float64) for length in get_spatial_size(image)]
    )


def extract_integers(values: Tensor, minimum: int = 1) -> list[int]:
    """Convert whole-numbered `values` (N,), all at least `minimum`, to integers; symbolic when exporting."""
    integers: list[int] = values.long().tolist()
    if is_exporting():
        for integer in integers:
            torch._check(integer >= minimum)
    return integers


def is_known_true(condition: Tensor) -> bool:
    """Evaluate `condition` when eager; False when exporting. For shortcuts that do not change the result."""
    return not is_exporting() and bool(condition)


def split_chunks(values: Tensor, chunk_size: int) -> Sequence[Tensor]:
    """Split `values` along axis 0 to bound temporary memory. An exported graph processes one chunk."""
    return [values] if is_exporting() else values.split(chunk_size)


def run_while_loop(
    condition: Callable[..., Tensor],
    body: Callable[..., tuple[Tensor, ...]],
    state: tuple[Tensor, ...],
    constants: tuple[Tensor, ...] = (),
) -> tuple[Tensor, ...]:
    """Replace `state` by `body(*state, *constants)` while `condition(*state, *constants)` holds.

    Exports as one ONNX Loop. The callables must not capture tensors, and `body` must preserve shapes.
    """
    if is_exporting():
        return tuple(torch.ops.higher_order.while_loop(condition, body, state, constants))
    while condition(*state, *constants):
        state = body(*state, *constants)
    return state


def crop_tensor(image: Tensor, box: Tensor) -> Tensor:
    """Return the non-empty region `box` (x0, y0, x1, y1), whole-numbered and within `image`."""
    left, top = extract_integers(box[:2], minimum=0)
    width, height = extract_integers(box[2:] - box[:2])
    if is_exporting():
        return image.index_select(0, torch.arange(height) + top).index_select(1, torch.arange(width) + left)
    return image[top : top + height, left : left + width]


def resize_tensor(image: Tensor, size: Sequence[int]) -> Tensor:
    """Resize uint8 or float32 `image`: by area if either side shrinks, else bilinearly. Keeps the dtype."""
    width, height = size
    if not is_exporting():
        return torch.from_numpy(resize_channels(image.numpy(), (width, height)))
    growth = torch.stack(
        [torch.scalar_tensor(width - image.shape[1]), torch.scalar_tensor(height - image.shape[0])]
    )
    row_weights = _compute_resize_weights(image.shape[0], height, growth)
    column_weights = _compute_resize_weights(image.shape[1], width, growth)
    planes = (image.permute(2, 0, 1) if image.ndim == 3 else image).float()
    planes = row_weights @ planes @ column_weights.T
    planes = planes.round().byte() if image.dtype == torch.uint8 else planes
    return planes.permute(1, 2, 0) if image.ndim == 3 else planes


def _compute_resize_weights(source_length: int, target_length: int, growth: Tensor) -> Tensor:
    """Return OpenCV's (target_length, source_length) weights. ONNX's Resize has no area filter."""
    step = torch.scalar_tensor(source_length) / torch.scalar_tensor(target_length)
    sources, starts = torch.arange(source_length).float(), torch.arange(target_length)[:, None] * step
    area_weights = ((starts + step).minimum(sources + 1) - starts.maximum(sources)) / step
    # If one side shrinks and the other grows, OpenCV interpolates the first two pixels of each area.
    fraction = (1 - (starts.floor() + 1 - starts) / step).clamp(min=0)
    positions = torch.where(growth.min() < 0, starts.floor() + fraction, starts + step / 2 - 0.5)
    linear_weights = 1 - (positions.clamp(min=0).minimum(sources.max()) - sources).abs()
    return torch.where(growth.max() <= 0, area_weights, linear_weights).clamp(min=0)


def resize_nearest(mask: Tensor, size: Sequence[int]) -> Tensor:
    """Resize uint8 `mask` (H, W) by taking the source pixel under each target pixel's center."""
    if not is_exporting():
        return torch.from_numpy(cv2.resize(mask.numpy(), size, interpolation=cv2.INTER_NEAREST_EXACT))
    for axis, length in enumerate(reversed(size)):
        step = torch.scalar_tensor(mask.shape[axis]).double() / torch.scalar_tensor(length).double()
        mask = mask.index_select(axis, ((torch.arange(length).double() + 0.5) * step).long())
    return mask


def find_nonzero(mask: Tensor) -> Tensor:
    """Return the int64 rows and columns (N, 2) of the pixels that are 1 in the uint8 binary `mask`."""
    if is_exporting():
        return mask.nonzero()
    return torch.from_numpy(np.stack(find_nonzero_pixels(mask.numpy().view(bool)), 1))


def append_alpha(rgb: Tensor, alpha: Tensor) -> Tensor:
    """Concatenate uint8 `rgb` (H, W, 3) and `alpha` (H, W) into a new RGBA image."""
    if is_exporting():
        return torch.cat([rgb, alpha[..., None]], 2)
    rgba = cv2.cvtColor(rgb.numpy(), cv2.COLOR_RGB2RGBA)
    cv2.insertChannel(alpha.numpy(), rgba, 3)
    return torch.from_numpy(rgba)


def dilate_tensor(image: Tensor, radius: int) -> Tensor:
    """Dilate uint8 or float32 `image` with a square of side `2 * abs(radius) + 1`; erode if `radius` < 0."""
    if not is_exporting():
        return torch.from_numpy(dilate_mask(image.numpy(), radius))
    sign = 1 if radius >= 0 else -1
    planes = (image.permute(2, 0, 1) if image.ndim == 3 else image[None]).float()
    planes = sign * functional.max_pool2d(sign * planes[None], 2 * abs(radius) + 1, 1, abs(radius))[0]
    return (planes.permute(1, 2, 0) if image.ndim == 3 else planes[0]).to(image.dtype)


def blur_planes(planes: Tensor, kernel: Sequence[float]) -> Tensor:
    """Filter float32 `planes` (C, H, W) with the odd-length `kernel` along both axes, reflecting borders."""
    if not is_exporting():
        taps, blurred = np.array(kernel, np.float32), torch.empty(planes.shape)
        for source, target in zip(planes.numpy(), blurred.numpy(), strict=True):
            cv2.sepFilter2D(source, -1, taps, taps, target)
        return blurred
    radius, batch = len(kernel) // 2, planes[:, None]
    for axis, kernel_shape in ((2, (1, 1, -1, 1)), (3, (1, 1, 1, -1))):
        # Reflection padding cannot exceed the image's size, so gather the periodic extension instead.
        period = torch.scalar_tensor(2 * batch.shape[axis] - 2, dtype=torch.int64).clamp(min=1)
        indices = (torch.arange(batch.shape[axis] + 2 * radius) - radius).abs() % period
        padded = batch.index_select(axis, indices.minimum(period - indices))
        batch = functional.conv2d(padded, torch.tensor(kernel).view(kernel_shape))
    return batch[:, 0]


def label_components(mask: Tensor) -> tuple[Tensor, int]:
    """Label the 8-connected components of boolean `mask` (H, W).

    Returns:
        int64 labels (H, W), 0 on the background and not always consecutive, and a bound above them all.
    """
    if not is_exporting():
        label_count, components = cv2.connectedComponents(mask.byte().numpy())
        return torch.from_numpy(components).long(), label_count

    def propagate_labels(_: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        neighbors = dilate_tensor(labels, 1) * (labels > 0)
        # Pointer jumping: a label is a pixel's index, and adopting that pixel's label doubles the range.
        updated = functional.pad(neighbors.flatten(), (1, 0))[neighbors.long()]
        return (updated - labels).max() > 0, updated

    height, width = mask.shape
    initial = (torch.arange(height)[:, None] * width + torch.arange(width) + 1).float() * mask
    _, labels = run_while_loop(
        lambda changed, _: changed.clone(), propagate_labels, (initial.max() > 0, initial)
    )
    return labels.long(), height * width + 1


def gather_values(values: Tensor, indices: Tensor) -> Tensor:
    """Return `values[indices]` for one-dimensional `values`, faster than advanced indexing."""
    return values.index_select(0, indices.flatten()).view(indices.shape)


def sum_by_index(values: Tensor, indices: Tensor, length: int) -> Tensor:
    """Return (length,) sums of `values`, grouped by the int64 `indices` of the same shape."""
    return values.new_zeros(length).scatter_add(0, indices.flatten(), values.flatten())


# OpenCV's fixed-point scales. Mask refinement bins colors, so a difference of one level can move a boundary.
_LINEAR_SCALE, _MATRIX_SCALE, _COMPRESSED_SCALE = 255 * 8, 2**12, 2**15
_SRGB, _XYZ = np.arange(256) / 255, np.arange(_LINEAR_SCALE + 1) / _LINEAR_SCALE
_LINEAR_TABLE = _LINEAR_SCALE * np.where(_SRGB > 0.04045, ((_SRGB + 0.055) / 1.055) ** 2.4, _SRGB / 12.92)
_COMPRESSED_TABLE = _COMPRESSED_SCALE * np.where(
    _XYZ > 216 / 24389, np.cbrt(_XYZ), _XYZ * 841 / 108 + 16 / 116
)
_RGB_TO_XYZ = _MATRIX_SCALE * np.array(  # relative to the D65 white point
    [[0.433953, 0.212671, 0.017758], [0.376219, 0.715160, 0.109477], [0.189828, 0.072169, 0.872766]]
)
_XYZ_TO_LAB = np.array([[0, 500, 0], [116 * 2.55, -500, 200], [0, 0, -200]])
_LAB_OFFSET = _COMPRESSED_SCALE * np.array([-16 * 2.55, 128, 128])


def convert_to_lab(image: Tensor) -> Tensor:
    """Convert uint8 sRGB (H, W, 3) to whole-numbered float32 CIELAB in [0, 255], as `cv2.cvtColor` does."""
    linear = gather_values(_quantize(_LINEAR_TABLE), image.long())
    xyz = (linear @ _quantize(_RGB_TO_XYZ) / _MATRIX_SCALE + 0.5).long()
    lab = gather_values(_quantize(_COMPRESSED_TABLE), xyz) @ _quantize(_XYZ_TO_LAB) + _quantize(_LAB_OFFSET)
    return (lab / _COMPRESSED_SCALE + 0.5).floor()


def _quantize(values: np.ndarray) -> Tensor:
    return torch.from_numpy(np.rint(values).astype(np.float32))


@contextmanager
def seed_rng(*keys: int) -> Iterator[np.random.Generator]:
    """Random numbers that depend on `keys` alone, from NumPy and torch. The caller's state is put back."""
    random = np.random.default_rng([key % 2**64 for key in keys])
    seed = int(random.integers(2**62))
    with ExitStack() as restoring:
        # Unlike `fork_rng`, this starts no card: CUDA has no generators until something is placed on one.
        for generator in (torch.default_generator, *torch.cuda.default_generators):
            restoring.callback(generator.set_state, generator.get_state())
            generator.manual_seed(seed)
        if torch.backends.mps.is_available():  # torch keeps its generator private
            restoring.callback(torch.mps.set_rng_state, torch.mps.get_rng_state())
            torch.mps.manual_seed(seed)
        yield random
