"""`CutSession`: from one image and its prompts to full-resolution cutouts."""

import threading
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

import cv2
import numpy as np

from photograft.errors import UsageError
from photograft.image.closed_form_matting import find_matting_box, matte_region
from photograft.image.color import flatten_alpha
from photograft.image.geometry import Box, FloatBox, get_image_size, make_box_slices
from photograft.image.masks import dilate_mask
from photograft.image.resample import resize_channels
from photograft.inference.box_masks import BoxMaskPrediction, clip_box, make_box_prediction, resolve_overlaps
from photograft.inference.click_edits import Click
from photograft.inference.cutter_model import MaskPredictor, PaperMaskPredictor
from photograft.inference.instances import label_instances
from photograft.inference.matting import matte_array
from photograft.inference.postprocessing import compute_confidence, extract_cutout, has_boundary_edge
from photograft.inference.promptable_image import CanvasMask, PromptableImage
from photograft.inference.sam_predictor import SamPredictor
from photograft.models.tensor_ops import wrap_array
from photograft.structures import Cutout

MAX_CLICK_COUNT = 64
_EDIT_MARGIN = 2  # in cells: how far beyond the changed logits a click may change alpha
_LOGIT_UPSAMPLING = 4  # bicubic, since a bilinear contour of coarse logits is a polygon
_SATURATED_LOGIT = 4.0


class _Matte(NamedTuple):
    rgba: np.ndarray
    confidence: float


class CutSession:
    """One image, with the work on it that prompts share. `Cutter.open_session` creates it."""

    def __init__(
        self,
        source: np.ndarray,
        predictor: MaskPredictor | PaperMaskPredictor,
        sam: SamPredictor,
        uses_sam: bool,
    ) -> None:
        self._source, self._rgb = source, flatten_alpha(source)
        self._predictor, self._uses_sam = predictor, uses_sam
        self._image, self._size = PromptableImage(sam, self._rgb), get_image_size(source)
        self._may_encode, self._lock = True, threading.Lock()
        self._last_box: tuple[FloatBox, _Matte] | None = None

    def prepare_for_prompts(self) -> None:
        """Run the encoders now, and never again."""
        _ = self._subject, self._image.full_region
        self._may_encode = False

    def cut(
        self,
        box: Sequence[float] | None = None,
        *,
        points: Sequence[Sequence[float]] = (),
        exclude: Sequence[Sequence[float]] = (),
    ) -> Cutout:
        """Cut out the subject, or the object in `box`, corrected by the clicks.

        Args:
            box: x0, y0, x1, y1 in pixels.
            points: x, y of each part to keep. Give all prompts in each call; earlier calls have no effect.
            exclude: x, y of each part to remove.

        Returns:
            A uint8 RGBA cutout of the image's size. With no object, its mask is empty and confidence 0.
        """
        float_box, clicks = None if box is None else _parse_box(box), self._parse_clicks(points, exclude)
        with self._lock:
            if float_box is None:
                mask, matte = self._subject
                rgba = matte.rgba.copy() if clicks or not self._may_encode else matte.rgba
            else:
                if self._last_box is None or self._last_box[0] != float_box:
                    self._last_box = float_box, next(self._matte_boxes([float_box]))
                mask, matte = None, self._last_box[1]
                rgba = matte.rgba.copy()
            if not clicks:
                return self._make_cutout(rgba, matte.confidence)
            if mask is None:
                mask = self._image.convert_alpha(cv2.extractChannel(rgba, 3), matte.confidence)
            edited = self._image.apply_clicks(mask, clicks)
        self._matte_changes(rgba, mask, edited)
        return self._make_cutout(rgba, edited.confidence)

    def cut_boxes(self, boxes: Sequence[Sequence[float]]) -> Iterator[Cutout]:
        """Return a cutout for each of `boxes`, as `Cutter.cut_boxes` does."""
        with self._lock:
            mattes = self._matte_boxes([_parse_box(box) for box in boxes])
        return (self._make_cutout(*matte) for matte in mattes)

    def cut_instances(self) -> list[Cutout]:
        """Return a cutout for each separate object, as `Cutter.cut_instances` does."""
        subject = self.cut()
        if subject.confidence == 0:
            return []
        with self._lock:
            region = self._image.detailed_region
        slices = make_box_slices(region.box)
        alpha = subject.mask[slices]
        labels = label_instances(region, resize_channels(alpha, region.size) > 127)
        labels = cv2.resize(labels, get_image_size(alpha), interpolation=cv2.INTER_NEAREST_EXACT)
        areas, cutouts = np.bincount(labels[alpha > 127]), []
        for label in np.argsort(-areas, kind="stable")[: np.count_nonzero(areas)]:
            rgba = np.zeros(subject.pixels.shape, np.uint8)
            is_instance = (labels == label) & (alpha > 0)
            rgba[slices][is_instance] = subject.pixels[slices][is_instance]
            cutouts.append(Cutout(rgba, subject.confidence))
        return cutouts

    @cached_property
    def _subject(self) -> tuple[CanvasMask | None, _Matte]:
        image = wrap_array(self._rgb)
        if not (self._uses_sam and isinstance(self._predictor, MaskPredictor)):
            pixels, confidence = extract_cutout(image, self._predictor.predict_logits(image))
            return None, _Matte(pixels.numpy(), confidence.item())
        mask = self._image.segment_subject(*self._predictor.score_patches(image))
        size = self._image.full_region.size
        if not has_boundary_edge(
            *(wrap_array(resize_channels(values, size)) for values in (self._rgb, mask.logits))
        ):
            mask = self._image.make_empty_mask()
        rgba = self._make_transparent_image()
        if box := find_matting_box(mask.logits > 0, mask.cell_size, self._size):
            rgba[make_box_slices(box)] = matte_region(self._rgb, mask.logits, mask.cell_size, box)
        return mask, _Matte(rgba, mask.confidence)

    def _matte_boxes(self, boxes: Sequence[FloatBox]) -> Iterator[_Matte]:
        """Predict all masks now, and matte each when it is requested."""
        if self._uses_sam or not self._may_encode:
            predictions = resolve_overlaps([self._predict_box(box) for box in boxes])
        else:
            predictions = self._predictor.predict_box_masks(self._rgb, boxes)
        return map(self._matte_box, boxes, predictions, strict=True)

    def _predict_box(self, box: FloatBox) -> BoxMaskPrediction | None:
        clipped = clip_box(box, self._rgb)
        if clipped is None:
            return None
        region, logits = self._image.segment_box(clipped, self._may_encode)
        if logits is None:
            return None
        return make_box_prediction(region.box, logits, np.tanh(logits / _SATURATED_LOGIT))

    def _matte_box(self, box: FloatBox, prediction: BoxMaskPrediction | None) -> _Matte:
        rgba = self._make_transparent_image()
        if prediction is None:
            return _Matte(rgba, 0.0)
        region, logits, _ = prediction
        crop = self._rgb[make_box_slices(region)]
        if self._uses_sam or not self._may_encode:
            matted = np.zeros((*crop.shape[:2], 4), np.uint8)
            cell_size = np.sqrt(crop[..., 0].size / logits.size)
            if bounds := find_matting_box(logits > 0, cell_size, get_image_size(crop)):
                smooth = cv2.resize(
                    logits, None, fx=_LOGIT_UPSAMPLING, fy=_LOGIT_UPSAMPLING, interpolation=cv2.INTER_CUBIC
                )
                matted[make_box_slices(bounds)] = matte_region(crop, smooth, cell_size, bounds)
        else:
            matted = matte_array(crop, logits)
        inside: Box = tuple(np.rint(np.clip(box, region[:2] * 2, region[2:] * 2)).astype(int))
        rgba[make_box_slices(inside)] = matted[make_box_slices(inside, region[:2])]
        return _Matte(rgba, compute_confidence(wrap_array(logits)).item())

    def _matte_changes(self, rgba: np.ndarray, before: CanvasMask, after: CanvasMask) -> None:
        """Matte `rgba` again, in place, only around the pixels whose label changed."""
        changed = (before.logits > 0) != (after.logits > 0)
        radius = max(1, round(_EDIT_MARGIN * after.cell_size * changed.shape[1] / self._size[0]))
        area = dilate_mask(changed.view(np.uint8), radius)
        if box := find_matting_box(area > 0, after.cell_size, self._size):
            slices = make_box_slices(box)
            area = cv2.resize(area, self._size, interpolation=cv2.INTER_NEAREST_EXACT)[slices]
            cv2.copyTo(matte_region(self._rgb, after.logits, after.cell_size, box), area, rgba[slices])

    def _parse_clicks(
        self, points: Sequence[Sequence[float]], exclude: Sequence[Sequence[float]]
    ) -> list[Click]:
        if (count := len(points) + len(exclude)) > MAX_CLICK_COUNT:
            raise UsageError(
                f"`points` and `exclude` may hold at most {MAX_CLICK_COUNT} points together, got {count}."
            )
        (width, height), clicks = self._size, []
        for name, values in (("points", points), ("exclude", exclude)):
            for point in values:
                if np.shape(point) != (2,) or not (0 <= point[0] < width and 0 <= point[1] < height):
                    raise UsageError(
                        f"Each of `{name}` must be x, y within the {width} x {height} image, got {point}."
                    )
                clicks.append(Click((float(point[0]), float(point[1])), name == "points"))
        return clicks

    def _make_transparent_image(self) -> np.ndarray:
        return np.zeros((*self._rgb.shape[:2], 4), np.uint8)

    def _make_cutout(self, rgba: np.ndarray, confidence: float) -> Cutout:
        """Restore the source's own transparency in `rgba`, in place, and wrap the result."""
        if self._source.shape[2] == 4:
            np.copyto(rgba[..., :3], self._source[..., :3], where=self._source[..., 3:] < 255)
            np.minimum(rgba[..., 3], self._source[..., 3], out=rgba[..., 3])
        return Cutout(rgba, confidence if cv2.extractChannel(rgba, 3).any() else 0.0)


def _parse_box(box: Sequence[float]) -> FloatBox:
    if len(box) != 4 or not np.isfinite(box).all():
        raise UsageError(f"`box` must be four numbers (x0, y0, x1, y1), all finite, got {box}.")
    return box[0], box[1], box[2], box[3]
