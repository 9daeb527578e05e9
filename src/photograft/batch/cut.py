"""The `cut` job: image files in, cutouts, masks and annotations out."""

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from photograft.cutter import Cutter
from photograft.distributed import is_main_process
from photograft.errors import DataError, PictureError, UsageError
from photograft.image.codecs import read_image_size
from photograft.image.color import flatten_alpha
from photograft.image.geometry import compute_pixel_bounds, get_image_size
from photograft.inference.cut_session import MAX_CLICK_COUNT
from photograft.io.images import InputImage, collect_inputs, parse_background, read_image
from photograft.io.outputs import OutputPaths, OutputWriter
from photograft.parallel import map_distributed
from photograft.progress import Progress
from photograft.structures import Cutout

if TYPE_CHECKING:
    from photograft.io.coco import CocoAnnotation

_MAX_LISTED_COUNT = 20
_RESULTS_PER_LISTED = 5  # the summary lists the least confident fifth of the results


class CutResult(NamedTuple):
    path: str
    confidence: float
    annotation_id: int | None = None
    rle: dict[str, Any] | None = None


@dataclass(frozen=True)
class CutPrompts:
    """The prompts of `Cutter.cut`, which apply to every image of a job."""

    box: Sequence[float] | None = None
    points: Sequence[Sequence[float]] = ()
    exclude: Sequence[Sequence[float]] = ()

    def __post_init__(self) -> None:
        if self.box and min(self.box[2] - self.box[0], self.box[3] - self.box[1]) < 1:
            raise UsageError(f"`box` must have x1 >= x0 + 1 and y1 >= y0 + 1, got {self.box}.")
        if (count := len(self.points) + len(self.exclude)) > MAX_CLICK_COUNT:
            raise UsageError(
                f"`points` and `exclude` may be given at most {MAX_CLICK_COUNT} times together, got {count}."
            )

    def cut_file(self, cutter: Cutter, path: Path) -> Cutout:
        """Raise `UsageError` if a prompt lies outside the image at `path`."""
        if self.box:
            width, height = read_image_size(path)
            x0, y0, x1, y1 = self.box
            if compute_pixel_bounds((x0, y0, x1, y1), (width, height)) is None:
                raise UsageError(f"`box` must overlap the {width} x {height} image, got {self.box}.")
        return cutter.cut(path, self.box, points=self.points, exclude=self.exclude)


def _apply_mask(image: np.ndarray, mask: np.ndarray) -> Cutout:
    """Cut `image` (RGB or RGBA) with an annotated `mask` (H, W) of 0 and 255."""
    alpha = np.minimum(mask, image[..., 3]) if image.shape[2] == 4 else mask
    return Cutout(np.dstack([image[..., :3], alpha]), float(alpha.any()))


class CutJob:
    """The constructor validates the arguments and collects the inputs; `run` cuts them."""

    def __init__(
        self,
        inputs: Sequence[Path],
        output_path: Path,
        mask_directory: Path | None,
        boxes: Path | None,
        crop: bool,
        background: str | None,
        prompts: CutPrompts | None = None,
        is_numbered: bool = False,
    ) -> None:
        is_single = len(inputs) == 1 and not inputs[0].is_dir() and boxes is None and not is_numbered
        self._prompts, self._instances_path = prompts or CutPrompts(), output_path / "instances.json"
        self._paths, self._crop = OutputPaths(output_path, mask_directory, is_single), crop
        self._background = None if background is None else parse_background(background)
        self.sources = collect_inputs(inputs, self._paths.directories)
        self._protected_paths = [
            *(source.path for source in self.sources),
            *(Path(path) for path in (boxes, background) if path),
        ]
        self._coco = None
        if boxes:
            from photograft.io.coco import read_coco

            self._coco = read_coco(boxes, inputs[0] if len(inputs) == 1 and inputs[0].is_dir() else None)
            self._coco_images = self._coco.require_matches([source.path for source in self.sources])
            self.sources = [source for source in self.sources if self._list_annotations(source)]
            if not self.sources:
                raise DataError(
                    f"{boxes} has no single object on the {len(self._coco_images)} matched images, only "
                    "crowd regions (iscrowd=1) or no annotations; annotate each object with its own box."
                )

    def run(self, cutter: Cutter, overwrite: bool, progress: Progress) -> None:
        planned = [
            (source.path, path)
            for source in self.sources
            for tag in self._list_tags(source)
            for path in self._paths.list_paths(source.name, tag)
        ]
        planned += [(self._protected_paths[0], self._instances_path)] * bool(self._coco)
        with OutputWriter(planned, self._paths.directories, self._protected_paths, overwrite) as writer:
            cut_source = partial(self._cut_boxes if self._coco else self._cut_image, cutter, writer)
            results = []
            for source, source_results in map_distributed("Cutting", cut_source, self.sources, progress):
                for result in map(CutResult._make, source_results):
                    results.append(result)
                    if result.confidence == 0:
                        progress.say(f"No object found in {source.path}; {result.path} is empty.")
            if self._coco and is_main_process():
                from photograft.io.coco import replace_segmentations

                rles = {
                    result.annotation_id: result.rle
                    for result in results
                    if result.annotation_id is not None and result.rle
                }
                writer.write_bytes(
                    self._instances_path, json.dumps(replace_segmentations(self._coco, rles)).encode()
                )
        self._report_uncut_annotations(results, progress)
        self._report_summary(results, progress)

    def _report_uncut_annotations(self, results: Sequence[CutResult], progress: Progress) -> None:
        if self._coco is None:
            return
        matched = [annotation for image in self._coco_images.values() for annotation in image.annotations]
        located_count = sum(len(image.annotations) for image in self._coco.images)
        counts = {
            "already have a mask, which was used for the cutout": sum(not result.rle for result in results),
            "are crowd regions and have no cutout": sum(annotation.is_crowd for annotation in matched),
            "are on images that are not among the inputs": located_count - len(matched),
            "have neither a bbox nor a segmentation": self._coco.unlocated_count,
        }
        for reason, count in counts.items():
            if count:
                progress.say(f"Copied unchanged: {count} annotations that {reason}.")

    def _list_tags(self, source: InputImage) -> list[str]:
        return [f"-{annotation.id}" for annotation in self._list_annotations(source)] if self._coco else [""]

    def _list_annotations(self, source: InputImage) -> list[CocoAnnotation]:
        """Exclude crowd regions, which are not single objects and keep their segmentation."""
        entry = self._coco_images.get(source.path)
        return [annotation for annotation in entry.annotations if not annotation.is_crowd] if entry else []

    def _cut_image(self, cutter: Cutter, writer: OutputWriter, source: InputImage) -> list[CutResult]:
        try:
            cutout = self._prompts.cut_file(cutter, source.path)
        except UsageError as error:  # a prompt that is outside this image may be valid for the others
            raise (UsageError if self._paths.is_single else PictureError)(
                f"{source.path}: {error}"
            ) from error
        return [CutResult(self._write_cutout(writer, cutout, source), cutout.confidence)]

    def _cut_boxes(self, cutter: Cutter, writer: OutputWriter, source: InputImage) -> list[CutResult]:
        from photograft.io.coco_masks import encode_mask

        image, results = read_image(source.path), []
        self._coco_images[source.path].validate_size(get_image_size(image))
        annotations = self._list_annotations(source)
        # The boxes of masked objects are included, because they help to separate overlapping objects.
        needs_prediction = any(
            annotation.decode_mask(get_image_size(image)) is None for annotation in annotations
        )
        boxes = [annotation.box_xyxy for annotation in annotations]
        predictions = cutter.cut_boxes(image, boxes) if needs_prediction else iter(())
        for annotation in annotations:
            prediction, mask = next(predictions, None), annotation.decode_mask(get_image_size(image))
            if mask is not None:
                cutout, rle = _apply_mask(image, mask), None
            else:
                assert prediction is not None
                cutout, rle = prediction, encode_mask(prediction.mask)
            path = self._write_cutout(writer, cutout, source, f"-{annotation.id}")
            results.append(CutResult(path, cutout.confidence, annotation.id, rle))
        return results

    def _write_cutout(self, writer: OutputWriter, cutout: Cutout, source: InputImage, tag: str = "") -> str:
        cutout = cutout.cropped() if self._crop else cutout
        path = self._paths.get_image_path(source.name, tag)
        writer.write_image(
            path,
            cutout.pixels if self._background is None else flatten_alpha(cutout.pixels, self._background),
        )
        if mask_path := self._paths.get_mask_path(source.name, tag):
            writer.write_image(mask_path, cutout.mask)
        return str(path)

    def _report_summary(self, results: Sequence[CutResult], progress: Progress) -> None:
        if len(results) == 1:
            progress.say(f"Wrote {results[0].path}, with confidence {results[0].confidence:.2f}.")
            return
        progress.say(
            f"Wrote {len(results)} cutouts to {self._paths.output_path}."
            + " The least certain:" * bool(results)
        )
        listed_count = min(_MAX_LISTED_COUNT, math.ceil(len(results) / _RESULTS_PER_LISTED))
        for result in sorted(results, key=lambda result: result.confidence)[:listed_count]:
            progress.say(f"  {result.confidence:.2f}  {result.path}")
