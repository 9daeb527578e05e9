"""Loads as much of an indexed dataset as the budget allows, and adds amodal layers to its examples."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import cv2
import numpy as np
import torch

from photograft.base_kind import OBJECT_BASE, SCENE_BASE, BaseKind
from photograft.data.alignment import Alignment, AlignmentTarget, ShapeRetriever, normalize_item_rotations
from photograft.data.examples import Example, Instance, TrainingSet
from photograft.data.index import DatasetIndex, ExampleFiles
from photograft.data.labeling import ExampleLabeler, has_object_base
from photograft.data.protocols import PreparationContext
from photograft.distributed import gather_objects
from photograft.errors import DataError, PictureError
from photograft.image.color import flatten_alpha
from photograft.image.geometry import get_image_size
from photograft.image.masks import BASE_LABEL, ITEM_LABEL, dilate_mask
from photograft.image.resample import resize_image
from photograft.io.images import read_label_map
from photograft.models.tensor_ops import seed_rng
from photograft.parallel import map_parallel
from photograft.progress import Progress
from photograft.structures import Layer


@dataclass(frozen=True)
class _LoadingConfig:
    min_job_count: int = 8
    """Loaded even if the time budget is spent."""
    max_unpaired_count: int = 1000
    # Cumulative fractions of a time budget at which each part stops loading.
    items_budget_fraction: float = 0.15
    bases_budget_fraction: float = 0.18
    examples_budget_fraction: float = 0.35
    base_kind_sample_count: int = 15


@dataclass(frozen=True)
class _CompletionConfig:
    min_iou: float = 0.7
    """An alignment below it is rejected."""
    same_view_iou: float = 0.85
    """Above it, a reference image shows the same view as the composite, with no occlusion."""
    scene_occluder_opacity: int = 235
    """Below 255, so that extending an item behind the scene has a small cost."""
    max_occluded_cost_ratio: float = 0.5
    opening_radius: int = 2
    min_occluded_fraction: float = 0.15


_CONFIG, _COMPLETION_CONFIG = _LoadingConfig(), _CompletionConfig()


class BudgetedLoader:
    """Loads a random subset of a large collection within a time budget. A resumed run loads the same subset.

    Under `torchrun`, every rank keeps only what the slowest one has loaded.
    """

    def __init__(self, context: PreparationContext) -> None:
        self.context = context
        self.job_counts = context.load_cache()

    def load_subset[Job, Result](
        self,
        name: str,
        load_job: Callable[[Job], Result],
        jobs: Sequence[Job],
        max_count: int,
        budget_fraction: float,
    ) -> list[Result]:
        """Run shuffled `jobs` until `max_count` are done or `budget_fraction` of the budget is spent.

        `name` is shown as progress, and is the key of the job count in the stored cache.
        """
        context = self.context
        with seed_rng(context.seed) as rng:
            order = rng.permutation(len(jobs))
        is_cached, count = name in self.job_counts, 0

        def iter_indices() -> Iterator[int]:
            nonlocal count
            for index in range(min(len(jobs), int(self.job_counts[name]) if is_cached else max_count)):
                if (
                    not is_cached
                    and count >= _CONFIG.min_job_count
                    and context.has_used_budget(budget_fraction)
                ):
                    break
                context.report_preparation(f"Preparing the {name}")
                count += 1
                yield index

        results = dict(
            map_parallel(lambda index: load_job(jobs[order[index]]), iter_indices(), context.progress)
        )
        count = min(gather_objects(count))
        self.job_counts[name] = torch.tensor(count)
        return [result for index, result in results.items() if index < count]


def load_training_set(
    loader: BudgetedLoader,
    index: DatasetIndex,
    labeler: ExampleLabeler,
    max_example_count: int,
    retrieve_shapes: bool = True,
) -> TrainingSet:
    """Load the files of `index`. With `retrieve_shapes`, unpaired images stand in for occluded objects."""
    context, base_kind = loader.context, _detect_base_kind(index.entries)
    read_item = partial(labeler.read_cropped_object, label=ITEM_LABEL)
    read_base = partial(_read_base, labeler, base_kind)
    max_count = _CONFIG.max_unpaired_count
    items = loader.load_subset(
        "items", read_item, index.unpaired_items, max_count, _CONFIG.items_budget_fraction
    )
    bases = loader.load_subset(
        "bases", read_base, index.unpaired_bases, max_count, _CONFIG.bases_budget_fraction
    )
    references = (
        {BASE_LABEL: bases, ITEM_LABEL: items} if retrieve_shapes and base_kind.retrieves_shapes else {}
    )
    # Items that rotate in depth stand upright: their change of view must not be read as in-plane rotation.
    allow_rotation = index.views is None
    completer = AmodalCompleter(labeler, base_kind, references, allow_rotation)
    loaded = loader.load_subset(
        "composites",
        lambda files: (files, completer.load_example(files)),
        index.entries,
        max_example_count,
        _CONFIG.examples_budget_fraction,
    )
    examples = [example for _, example in loaded if example.instances]
    dropped_count = sum(
        len(files.coco_image.list_instances(index.category_id)) - len(example.instances)
        for files, example in loaded
        if files.coco_image
    )
    if dropped_count:
        context.progress.say(
            f"{dropped_count} annotations are left out: their masks are empty or too small "
            "at the training resolution."
        )
    if not examples:
        raise DataError(
            "None of the composites can be used; see any reasons above, and check that the masks or boxes "
            "lie inside the images and cover more than a few pixels."
        )
    context.save_cache(loader.job_counts)
    if int(loader.job_counts["composites"]) < len(index.entries):
        context.progress.say(f"Learning from {len(examples)} of the {len(index.entries)} composites.")
    if allow_rotation:
        normalize_item_rotations(examples, items, base_kind, context.report_preparation)
    return TrainingSet(examples, base_kind is OBJECT_BASE, bases, items)


def _detect_base_kind(entries: Sequence[ExampleFiles]) -> BaseKind:
    """Take a majority vote over a sample of the label maps, since no other input identifies object bases."""
    paths = [files.mask for files in entries if files.mask]
    sample = paths[:: len(paths) // _CONFIG.base_kind_sample_count + 1]
    votes = [has_object_base(labels) for _, labels in map_parallel(read_label_map, sample, Progress())]
    return OBJECT_BASE if 2 * sum(votes) > len(votes) else SCENE_BASE


def _read_base(labeler: ExampleLabeler, base_kind: BaseKind, path: Path) -> np.ndarray:
    if base_kind.is_cutout:
        return labeler.read_cropped_object(path, BASE_LABEL)
    return cv2.cvtColor(flatten_alpha(labeler.read_nonempty_image(path)), cv2.COLOR_RGB2RGBA)


class AmodalCompleter:
    """Adds amodal layers to an example: from its layer files, its reference images, or shape retrieval.

    `references` maps a label to the RGBA images that may be retrieved for it.
    """

    def __init__(
        self,
        labeler: ExampleLabeler,
        base_kind: BaseKind,
        references: dict[int, list[np.ndarray]],
        allow_rotation: bool,
    ) -> None:
        self._labeler, self._base_kind, self._allow_rotation = labeler, base_kind, allow_rotation
        self._retrievers = {label: ShapeRetriever(images) for label, images in references.items() if images}

    def load_example(self, files: ExampleFiles) -> Example:
        example = self._labeler.label_example(files)
        example.azimuth = files.azimuth
        if not example.instances:
            return example
        if self._base_kind.is_cutout:
            example.base, is_original = self._find_amodal_layer(
                example, BASE_LABEL, files.base_layer, files.base
            )
            example.is_base_retrieved = example.base is not None and not is_original
        elif files.base_layer and example.base is None:
            example.base = self._read_layer(example, BASE_LABEL, files.base_layer)
        item, is_original = self._find_amodal_layer(example, ITEM_LABEL, files.item_layer, files.item)
        if item is not None:
            visible = example.crop_visible_item()
            example.instances = [Instance(visible, item, is_amodal=True, is_original=is_original)]
            if files.mask is None and files.base:  # the item's alpha is more accurate than change detection
                _update_labels_from_item(example, item)
        return example

    def _read_layer(self, example: Example, label: int, path: Path) -> Layer:
        pixels = resize_image(self._labeler.read_nonempty_image(path), get_image_size(example.labels))
        if label == ITEM_LABEL and (pixels.shape[2] == 3 or not pixels[..., 3].any()):
            raise PictureError(
                f"{path} is not a cutout; save the item with alpha, positioned as in the composite."
            )
        pixels = cv2.cvtColor(pixels, cv2.COLOR_RGB2RGBA) if pixels.shape[2] == 3 else pixels
        return Layer.from_alpha(pixels, pixels[..., 3])

    def _find_amodal_layer(
        self, example: Example, label: int, layer_path: Path | None, reference_path: Path | None
    ) -> tuple[Layer | None, bool]:
        """Return the aligned amodal layer, if there is one, and whether it shows the original object."""
        config, allow_rotation = _COMPLETION_CONFIG, label == ITEM_LABEL and self._allow_rotation
        if layer_path:
            layer = self._read_layer(example, label, layer_path)
            if reference_path and allow_rotation:  # a reference that shows the same view defines upright
                reference = self._labeler.read_cropped_object(reference_path, label)
                alignment = AlignmentTarget(layer).align_reference(reference, use_color=True)
                return alignment.layer if alignment.iou >= config.same_view_iou else layer, True
            return layer, True
        if not (reference_path or label in self._retrievers):
            return None, False
        visible = example.crop_visible_base() if label == BASE_LABEL else example.crop_visible_item()
        other_label = ITEM_LABEL if label == BASE_LABEL else BASE_LABEL
        occluder_mask = example.get_label_mask(other_label) if self._base_kind.occludes_item else None
        target = AlignmentTarget(visible, occluder_mask)
        if reference_path:
            reference = self._labeler.read_cropped_object(reference_path, label)
            alignment = target.align_reference(reference, use_color=True, allow_rotation=allow_rotation)
            if occluder_mask is None and alignment.iou < config.same_view_iou:
                alignment = _refine_with_scene_occlusion(example, reference, alignment)
            if alignment.iou >= config.min_iou:
                return alignment.layer, True
        if label in self._retrievers:
            alignment = self._retrievers[label].find_best_alignment(target, allow_rotation)
            if alignment.iou >= config.min_iou:
                return alignment.layer, False
        return None, False


def _refine_with_scene_occlusion(example: Example, item: np.ndarray, unoccluded: Alignment) -> Alignment:
    """Align `item` as if the scene may occlude any part. Keep `unoccluded` unless it fits far worse."""
    config = _COMPLETION_CONFIG
    occluder_mask = example.get_label_mask(BASE_LABEL) // 255 * np.uint8(config.scene_occluder_opacity)
    occluded = AlignmentTarget(example.crop_visible_item(), occluder_mask).align_reference(
        item, use_color=True
    )
    return occluded if occluded.cost < unoccluded.cost * config.max_occluded_cost_ratio else unoccluded


def _update_labels_from_item(example: Example, item: Layer) -> None:
    config, amodal = _COMPLETION_CONFIG, item.render_alpha(example.labels) > 127
    undetected = (amodal & (example.labels != ITEM_LABEL)).view(np.uint8)
    # In thin or small gaps the item's color matches the base; only a large gap counts as occlusion.
    occluded = dilate_mask(dilate_mask(undetected, -config.opening_radius), config.opening_radius).view(bool)
    visible = amodal & ~occluded if occluded.sum() > config.min_occluded_fraction * amodal.sum() else amodal
    example.labels = np.where(visible, np.uint8(ITEM_LABEL), np.uint8(BASE_LABEL))
    example.instances[0].visible = example.crop_visible_item()
