"""Promptable masks with SAM 2.1: encode a region of an image once, then decode any number of prompts."""

import threading
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import batched, groupby
from typing import NamedTuple

import cv2
import numpy as np
import torch

from photograft.device import Device
from photograft.image.geometry import Box, FloatBox, Size, compute_mask_box, get_image_size, make_box_slices
from photograft.image.masks import remove_small_regions
from photograft.image.resample import compute_size_for_area, resize_channels, resize_image
from photograft.inference.teacher import BACKGROUND_LOGIT
from photograft.models.hiera import INPUT_MULTIPLE
from photograft.models.pretrained import SAM2, load_pretrained_weights
from photograft.models.sam import ImageEmbedding, PointLabel, Sam
from photograft.models.tensor_ops import to_batch

type PointXY = tuple[float, float]


@dataclass(frozen=True)
class DecodingConfig:
    """Lengths are in pixels of SAM's logits."""

    batch_size: int = 8
    blur_sigma: float = 0.7
    """Removes the checkerboard that the decoder's transposed convolutions leave in uncertain regions."""
    stability_margin: float = 1.0
    min_region_fraction: float = 0.03
    min_area: int = 4
    preferred_depth: float = 4.0
    excess_depth_weight: float = 0.3


CONFIG = DecodingConfig()


class Prompt(NamedTuple):
    """Coordinates are in pixels of the logits, along pixel edges."""

    box: FloatBox | None = None
    foreground: Sequence[PointXY] = ()
    background: Sequence[PointXY] = ()

    def list_points(self) -> list[tuple[float, float, int]]:
        """Return x, y and `PointLabel` of each point token."""
        corners = self.box and [
            (*self.box[:2], PointLabel.BOX_TOP_LEFT),
            (*self.box[2:], PointLabel.BOX_BOTTOM_RIGHT),
        ]
        return [
            *(corners or ()),
            *((*point, PointLabel.FOREGROUND) for point in self.foreground),
            *((*point, PointLabel.BACKGROUND) for point in self.background),
        ]


class Proposal(NamedTuple):
    """One non-empty mask of an `EncodedRegion`."""

    logits: np.ndarray
    """(h, w) float32."""
    predicted_iou: float
    stability: float
    """The IoU between the masks at a higher and a lower threshold."""

    @property
    def mask(self) -> np.ndarray:
        return self.logits > 0


@dataclass(frozen=True)
class EncodedRegion:
    """SAM's embedding of `box`, a region of an image."""

    model: Sam
    device: Device
    embedding: ImageEmbedding
    box: Box

    @property
    def size(self) -> Size:
        """Width and height of the logits."""
        return self.embedding.stride_4.shape[3], self.embedding.stride_4.shape[2]

    @property
    def stride(self) -> float:
        """Image pixels along the side of a logit pixel."""
        return float(np.sqrt(np.prod(np.subtract(self.box[2:], self.box[:2]) / self.size)))

    def to_logit_coordinates(self, coordinates: Sequence[float]) -> tuple[float, ...]:
        """Convert alternating x and y `coordinates` from image pixels."""
        scale = np.divide(self.size, np.subtract(self.box[2:], self.box[:2]))
        return tuple(((np.reshape(coordinates, (-1, 2)) - self.box[:2]) * scale).ravel().tolist())

    def crop_logits(self, canvas: np.ndarray, image_size: Size) -> np.ndarray:
        """Resample the part of `canvas`, logits that cover the whole image, that this region covers."""
        return resize_channels(canvas[self._locate_region(get_image_size(canvas), image_size)], self.size)

    def paste_logits(self, logits: np.ndarray, canvas_size: Size, image_size: Size) -> np.ndarray:
        """Return logits of `canvas_size` that cover the whole image, with background outside this region."""
        canvas = np.full(canvas_size[::-1], BACKGROUND_LOGIT, np.float32)
        target = canvas[self._locate_region(canvas_size, image_size)]
        target[:] = cv2.resize(logits, get_image_size(target), interpolation=cv2.INTER_CUBIC)
        return canvas

    def decode_prompts(self, prompts: Sequence[Prompt]) -> list[Proposal]:
        """Return up to four proposals for each prompt, smoothed and without small regions."""
        proposals = []
        for _, group in groupby(sorted((prompt.list_points() for prompt in prompts), key=len), key=len):
            for batch in batched(group, CONFIG.batch_size, strict=False):
                with self.device.serialize_access(), torch.no_grad():
                    tokens = torch.tensor(batch, dtype=torch.float32, device=self.device.torch_device)
                    points = tokens[..., :2] / tokens.new_tensor(self.size)
                    output = self.model(self.embedding, points, tokens[..., 2].long())
                    logits, scores = (values.flatten(0, 1).cpu().numpy() for values in output)
                proposals += [*map(_make_proposal, logits, scores, strict=True)]
        return [proposal for proposal in proposals if np.count_nonzero(proposal.mask) >= CONFIG.min_area]

    def _locate_region(self, canvas_size: Size, image_size: Size) -> tuple[slice, slice]:
        corners = np.rint(np.reshape(self.box, (2, 2)) * np.divide(canvas_size, image_size)).astype(int)
        x0, y0 = np.minimum(corners[0], np.subtract(canvas_size, 1))
        return make_box_slices((x0, y0, max(corners[1, 0], x0 + 1), max(corners[1, 1], y0 + 1)))


class SamPredictor:
    """Loads SAM on first use. It is thread-safe."""

    def __init__(self, device: Device) -> None:
        self._device, self._load_lock = device, threading.Lock()
        self._model: Sam | None = None

    def encode_region(self, image: np.ndarray, resolution: int, box: Box | None = None) -> EncodedRegion:
        """Encode `box` of the uint8 RGB `image`, or all of it, at about `resolution` squared pixels."""
        box, model = box or (0, 0, *get_image_size(image)), self._load_model()
        crop = image[make_box_slices(box)]
        pixels = resize_image(crop, compute_size_for_area(get_image_size(crop), resolution, INPUT_MULTIPLE))
        with self._device.serialize_access(), torch.no_grad():
            embedding = model.encode_images(to_batch([pixels], self._device.torch_device))
        return EncodedRegion(model, self._device, embedding, box)

    def _load_model(self) -> Sam:
        with self._load_lock:
            if self._model is None:
                model = Sam.from_checkpoint(load_pretrained_weights(SAM2))
                with self._device.serialize_access():
                    self._model = model.to(self._device.torch_device, self._device.dtype)
            return self._model


def sample_interior_points(mask: np.ndarray, count: int) -> list[PointXY]:
    """Return `count` points of the non-empty bool `mask`, far from its boundary and from each other."""
    rows, columns = np.nonzero(mask)
    depth = compute_depth(mask)[rows, columns]
    weight = np.minimum(depth, CONFIG.preferred_depth + CONFIG.excess_depth_weight * depth)
    points, distance = [], np.full(len(rows), float(sum(mask.shape)))
    for _ in range(count):
        index = np.argmax(weight * distance)
        points.append((columns[index].item() + 0.5, rows[index].item() + 0.5))
        distance = np.minimum(distance, np.hypot(columns - columns[index], rows - rows[index]))
    return points


def compute_depth(mask: np.ndarray) -> np.ndarray:
    """Return each pixel's distance to the outside of the bool `mask` or of the image."""
    return cv2.distanceTransform(np.pad(mask.view(np.uint8), 1), cv2.DIST_L2, 3)[1:-1, 1:-1]


def compute_prompt_box(mask: np.ndarray) -> Box:
    """Return the box of the bool `mask`, or of the whole array if it is empty."""
    return compute_mask_box(mask.view(np.uint8), 0) or (0, 0, *get_image_size(mask))


def _make_proposal(logits: np.ndarray, predicted_iou: float) -> Proposal:
    margin = CONFIG.stability_margin
    stability = np.count_nonzero(logits > margin) / (np.count_nonzero(logits > -margin) + 1)
    logits = cv2.GaussianBlur(logits, (0, 0), CONFIG.blur_sigma)
    mask = logits > 0
    is_removed = mask & ~remove_small_regions(mask, CONFIG.min_region_fraction)
    return Proposal(np.where(is_removed, -logits, logits), float(predicted_iou), stability)


def list_components(mask: np.ndarray, min_area_fraction: float) -> list[np.ndarray]:
    """Return the components of `mask` with `min_area_fraction` of the largest's area, largest first."""
    _, labels, statistics, _ = cv2.connectedComponentsWithStats(mask.view(np.uint8))
    areas = statistics[1:, cv2.CC_STAT_AREA]
    order = np.argsort(-areas, kind="stable")
    return [labels == index + 1 for index in order if areas[index] >= min_area_fraction * areas.max()]
