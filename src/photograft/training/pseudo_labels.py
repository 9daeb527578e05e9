"""Pseudo-labels for cutter training: from the user's prompts, a teacher fitted to the images, or GrabCut."""

import math
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from pathlib import Path

import cv2
import numpy as np
import torch
from torch import Tensor

from photograft.config import CutterSettings
from photograft.data.segmentation import (
    ImageCollection,
    read_downscaled_image,
    validate_image_count,
    validate_not_blank,
)
from photograft.distributed import broadcast_object, get_shard, get_world_size, is_main_process
from photograft.errors import DataError, PictureError
from photograft.image.codecs import read_image_size
from photograft.image.geometry import get_image_size, make_box_slices, make_resize_transform, transform_box
from photograft.image.masks import compute_mask_iou
from photograft.image.resample import limit_area, resize_channels, resize_image
from photograft.inference.box_masks import predict_box_masks
from photograft.inference.linear_probe import CropFeatures
from photograft.inference.postprocessing import compute_confidence, suppress_uncertain_regions
from photograft.inference.sam_predictor import EncodedRegion, SamPredictor
from photograft.inference.teacher import (
    BACKGROUND_LOGIT,
    apply_head,
    apply_probe,
    find_crop_box,
    paste_logits,
)
from photograft.io.coco import CocoImage, read_coco
from photograft.io.images import get_relative_stem, index_images_by_stem, read_mask
from photograft.models.backbones import Dino
from photograft.models.segmentation import PatchMaskHead
from photograft.models.tensor_ops import get_size_tensor, get_spatial_size, seed_rng, wrap_array
from photograft.parallel import get_worker_count, map_parallel
from photograft.training.label_refinement import encode_subject_region, refine_logits
from photograft.training.optimization import broadcast_tensors
from photograft.training.run import TrainingRun
from photograft.training.teacher_fitting import (
    HeadExample,
    fit_collection_probe,
    fit_head,
    fit_prompted_probe,
)

type MaskPrompt = Callable[[np.ndarray], np.ndarray]
"""Maps a uint8 RGB image to the uint8 mask, of any size, that the user specified for it."""


@dataclass(frozen=True)
class LabelingConfig:
    """A `*_budget_fraction` is the fraction of a time budget at which that phase ends."""

    encoding_budget_fraction: float = 0.15
    second_pass_budget_fraction: float = 0.25
    sam_budget_fraction: float = 0.35
    labeling_budget_fraction: float = 0.47
    min_label_count: int = 80
    """With fewer labels, labeling goes on until `max_budget_fraction`, so that a student can be evaluated."""
    max_budget_fraction: float = 0.65
    seed_image_count: int = 40
    """The probe and the first head are fitted on this many images, at the teacher's full resolution."""
    labeling_scale: float = 0.7
    """Of the teacher's resolution, for the other images."""
    max_fitting_images: int = 200
    """Their tokens are held in memory, and more do not improve so small a head."""
    read_scale: int = 2
    """Of the teacher's resolution, which leaves detail for the second pass."""
    prompt_sample_weight: int = 4


@dataclass(frozen=True)
class GrabCutConfig:
    resolution: int = 96
    margin: int = 3
    """The paper specifies no initial box; this one leaves a border of this many pixels."""
    iteration_count: int = 3


CONFIG, GRABCUT = LabelingConfig(), GrabCutConfig()
_GRABCUT_MODEL_SHAPE = (1, 65)  # required by OpenCV


@dataclass(frozen=True)
class PseudoLabel:
    mask: np.ndarray
    """uint8 (h, w). It covers the image, at a size of its own."""
    confidence: float


_EMPTY_LABEL = PseudoLabel(np.zeros((1, 1), np.uint8), 0.0)


@dataclass(frozen=True)
class _Sample:
    """An image with its encodings: DINO's of all of it and perhaps of a crop, and SAM's of its subject."""

    path: Path
    image: np.ndarray
    prompt_mask: np.ndarray | None
    crops: tuple[CropFeatures, ...]
    region: EncodedRegion | None = None
    label: PseudoLabel = _EMPTY_LABEL


def load_prompts(collection: ImageCollection, dino: Dino, resolution: int) -> dict[Path, MaskPrompt]:
    """Return the prompt of each image that has one. A mask takes precedence over boxes."""
    directory, paths = collection.directory, collection.image_paths
    prompts: dict[Path, MaskPrompt] = {}
    if collection.boxes:
        prompts |= load_box_prompts(collection.boxes, collection.category, directory, paths, dino, resolution)
    if collection.masks:
        prompts |= load_mask_prompts(collection.masks, directory, paths)
    return prompts


def load_mask_prompts(
    mask_directory: Path, image_directory: Path, image_paths: Sequence[Path]
) -> dict[Path, MaskPrompt]:
    """Match the masks in `mask_directory` to `image_paths` by relative stem."""
    mask_paths = index_images_by_stem(mask_directory)
    prompts: dict[Path, MaskPrompt] = {
        path: partial(_read_prompt_mask, mask_paths[stem], path)
        for path in image_paths
        if (stem := get_relative_stem(path, image_directory)) in mask_paths
    }
    if not prompts:
        mask_example = f"'{next(iter(mask_paths.values()))}'" if mask_paths else "none"
        raise DataError(
            f"No mask in {mask_directory} has the name of an image (first mask: {mask_example}, first image: "
            f"'{image_paths[0]}'); the mask of a.jpg must be named a.png."
        )
    return prompts


def load_box_prompts(
    coco_path: Path,
    category: str | None,
    image_directory: Path,
    image_paths: Sequence[Path],
    dino: Dino,
    resolution: int,
) -> dict[Path, MaskPrompt]:
    """Return a prompt for each image that has a non-crowd box of `category` in `coco_path`."""
    coco = read_coco(coco_path, image_directory)
    category_id = coco.find_category_id(category)
    prompts: dict[Path, MaskPrompt] = {
        path: partial(_predict_prompt_mask, dino, resolution, entry, category_id, path)
        for path, entry in coco.require_matches(image_paths).items()
        if any(box.category_id == category_id and not box.is_crowd for box in entry.annotations)
    }
    if not prompts:
        raise DataError(
            f"{coco_path} has no box of a single '{coco.categories[category_id]}' on any image in "
            f"{image_directory}, only crowd regions (iscrowd=1) or other categories; annotate each object, "
            "or change `category`."
        )
    return prompts


def _read_prompt_mask(mask_path: Path, image_path: Path, image: np.ndarray) -> np.ndarray:
    mask, (width, height) = read_mask(mask_path), read_image_size(image_path)
    if get_image_size(mask) != (width, height):
        raise PictureError(
            f"{mask_path} is not the size of its image after EXIF rotation: expected {width} x {height}, "
            f"got {mask.shape[1]} x {mask.shape[0]}."
        )
    return mask


def _predict_prompt_mask(
    dino: Dino, resolution: int, entry: CocoImage, category_id: int, path: Path, image: np.ndarray
) -> np.ndarray:
    """Return the union of the masks in the boxes of `category_id`, at the size of the downscaled `image`."""
    entry.validate_size(full_size := read_image_size(path))
    to_image = make_resize_transform(full_size, get_image_size(image))
    boxes = [
        transform_box(to_image, annotation.box_xyxy)
        for annotation in entry.annotations
        if annotation.category_id == category_id
    ]
    mask = np.zeros(image.shape[:2], np.uint8)
    for (x0, y0, x1, y1), logits, _ in filter(None, predict_box_masks(dino, image, boxes, resolution)):
        mask[y0:y1, x0:x1][resize_channels(logits, (x1 - x0, y1 - y0)) > 0] = 255
    return mask


def label_images(
    run: TrainingRun,
    dino: Dino,
    paths: Sequence[Path],
    prompts: Mapping[Path, MaskPrompt],
    settings: CutterSettings,
) -> tuple[PatchMaskHead, dict[Path, PseudoLabel]]:
    """Fit the teacher's head and label `paths`, in which the images with `prompts` must come first.

    A first head, fitted on the first images, prompts SAM on the others. The final head is fitted on both.
    Under a time budget later images are labeled without SAM, and the last may stay unlabeled. Under
    `torchrun` the main process labels the images that heads are fitted on, and the rest are sharded.
    """
    labeler = _Labeler(run, dino, prompts, settings)
    with seed_rng(run.seed):
        head = PatchMaskHead().requires_grad_(False)
    labels: dict[Path, PseudoLabel] = {}
    if is_main_process():
        head, labels = labeler.fit_teacher(paths)
    head.load_state_dict(broadcast_tensors(0, head.state_dict()))
    start_index = broadcast_object(max(map(paths.index, labels), default=0)) + 1
    samples = labeler.label_with_head(head, get_shard(paths[start_index:]), CONFIG.max_budget_fraction)
    with closing(samples):
        for sample in samples:
            labels[sample.path] = sample.label
            if len(labels) >= CONFIG.min_label_count and run.has_used_budget(CONFIG.labeling_budget_fraction):
                break
    local_tensors = pack_labels(labels, paths)
    for rank in range(get_world_size()):
        labels |= unpack_labels(broadcast_tensors(rank, local_tensors), paths)
    return head, {path: labels[path] for path in paths if path in labels}


def pack_labels(labels: Mapping[Path, PseudoLabel], paths: Sequence[Path]) -> dict[str, Tensor]:
    """Convert `labels` to tensors, each keyed by its image's index in `paths`."""
    tensors = {}
    for index, path in enumerate(paths):
        if path in labels:
            tensors[f"mask.{index}"] = torch.from_numpy(labels[path].mask)
            tensors[f"confidence.{index}"] = torch.tensor(labels[path].confidence, dtype=torch.float64)
    return tensors


def unpack_labels(tensors: Mapping[str, Tensor], paths: Sequence[Path]) -> dict[Path, PseudoLabel]:
    """Invert `pack_labels`."""
    return {
        path: PseudoLabel(tensors[f"mask.{index}"].numpy(), tensors[f"confidence.{index}"].item())
        for index, path in enumerate(paths)
        if f"mask.{index}" in tensors
    }


class _Labeler:
    """Labels images on all cores, within the phases of `run`'s budget."""

    def __init__(
        self, run: TrainingRun, dino: Dino, prompts: Mapping[Path, MaskPrompt], settings: CutterSettings
    ) -> None:
        self._run, self._dino, self._prompts, self._settings = run, dino, prompts, settings
        self._sam = SamPredictor(run.device)

    def fit_teacher(self, paths: Sequence[Path]) -> tuple[PatchMaskHead, dict[Path, PseudoLabel]]:
        """Return the head, fitted on the first of `paths`, and the labels of those."""
        encode = partial(self._encode_sample, resolution=self._settings.teacher_size)
        seed_count = max(CONFIG.seed_image_count, min(len(self._prompts), CONFIG.max_fitting_images))
        samples = list(
            self._map_images(
                "Encoding the images", encode, paths, CONFIG.encoding_budget_fraction, seed_count
            )
        )
        validate_image_count(len(samples))
        if masks := [sample.prompt_mask for sample in samples if sample.prompt_mask is not None]:
            probe = fit_prompted_probe([sample.crops[0] for sample in samples[: len(masks)]], masks)
        else:
            probe = fit_collection_probe([sample.crops[0] for sample in samples])
        samples = list(
            self._map_images("Finding the objects", partial(self._label_with_probe, probe), samples)
        )
        head = fit_head(self._run, _list_head_examples(samples))
        relabel = partial(self._label_sample, partial(apply_head, head))
        samples = list(self._map_images("Labeling the images", relabel, samples))
        start_index = paths.index(samples[-1].path) + 1
        later_paths = paths[start_index : CONFIG.max_fitting_images]
        if later_samples := list(self.label_with_head(head, later_paths, CONFIG.sam_budget_fraction)):
            samples += later_samples
            head = fit_head(self._run, _list_head_examples(samples))
        return head, {sample.path: sample.label for sample in samples}

    def label_with_head(
        self, head: PatchMaskHead, paths: Sequence[Path], budget_fraction: float
    ) -> Generator[_Sample]:
        """Label `paths` in order, until `budget_fraction` of a time budget is used."""
        resolution = round(CONFIG.labeling_scale * self._settings.teacher_size)

        def label_image(path: Path) -> _Sample:
            sample = self._label_sample(partial(apply_head, head), self._encode_sample(path, resolution))
            return replace(sample, region=None)

        if paths and not self._run.has_used_budget(budget_fraction):
            yield from self._map_images("Labeling the images", label_image, paths, budget_fraction)

    def _map_images[Job](
        self,
        activity: str,
        work: Callable[[Job], _Sample],
        jobs: Sequence[Job],
        budget_fraction: float = math.inf,
        max_count: int | None = None,
    ) -> Iterator[_Sample]:
        """Yield the results of `work` in order. Unusable images are reported as skipped."""
        thread_count = torch.get_num_threads()
        # Whole images in parallel scale better than the operators of one image.
        torch.set_num_threads(max(1, thread_count // get_worker_count()))
        try:
            with closing(map_parallel(work, jobs, self._run.progress)) as results:
                for _, sample in islice(results, max_count):
                    self._run.report_preparation(activity)
                    yield sample
                    if self._run.has_used_budget(budget_fraction):
                        break
        finally:
            torch.set_num_threads(thread_count)

    def _encode_sample(self, path: Path, resolution: int) -> _Sample:
        image = read_downscaled_image(path, CONFIG.read_scale * self._settings.teacher_size)
        validate_not_blank(image, path)
        mask = (
            resize_image(self._prompts[path](image), get_image_size(image)) if path in self._prompts else None
        )
        return _Sample(
            path, image, mask, (CropFeatures.encode_crop(self._dino, wrap_array(image), resolution),)
        )

    def _label_with_probe(self, probe: Tensor, sample: _Sample) -> _Sample:
        """Label `sample`, with the teacher's second pass if its subject is small."""
        image = wrap_array(sample.image)
        if sample.prompt_mask is None:
            logits = apply_probe(probe, sample.crops[0])
        else:
            mask = resize_image(sample.prompt_mask, get_spatial_size(sample.crops[0].pixels))
            logits = torch.where(wrap_array(mask) > 127, 1.0, BACKGROUND_LOGIT)
        crop_box, is_useful = find_crop_box(logits, get_size_tensor(image))
        if is_useful and not self._run.has_used_budget(CONFIG.second_pass_budget_fraction):
            crop = CropFeatures.encode_crop(self._dino, image, self._settings.teacher_size, crop_box)
            sample = replace(sample, crops=(*sample.crops, crop))
        return self._label_sample(partial(apply_probe, probe), sample)

    def _label_sample(self, predict: Callable[[CropFeatures], Tensor], sample: _Sample) -> _Sample:
        """Label `sample` with its prompt, or with the logits of `predict` after SAM has refined them."""
        if sample.prompt_mask is not None:
            return replace(sample, label=PseudoLabel(sample.prompt_mask, 1.0))
        crop, size, region = sample.crops[-1], get_image_size(sample.image), sample.region
        coarse = paste_logits(predict(crop), crop.bounds, get_size_tensor(wrap_array(sample.image)))
        confidence, logits = compute_confidence(coarse).item(), suppress_uncertain_regions(coarse).numpy()
        resolution = self._settings.sam_size
        if not region and resolution and not self._run.has_used_budget(CONFIG.sam_budget_fraction):
            region = encode_subject_region(self._sam, sample.image, logits, resolution)
        if region:
            region_logits = region.crop_logits(logits, size)
            refined = refine_logits(region, region_logits)
            confidence = min(confidence, compute_mask_iou(refined > 0, region_logits > 0))
            logits = region.paste_logits(refined, get_image_size(limit_area(sample.image, resolution)), size)
        mask = np.rint(127.5 + 127.5 * np.tanh(logits)).astype(np.uint8)
        return replace(sample, region=region, label=PseudoLabel(mask, confidence))


def _list_head_examples(samples: Sequence[_Sample]) -> list[HeadExample]:
    examples = []
    for sample in samples:
        mask = resize_image(sample.label.mask, get_image_size(sample.image))
        weight = 1 if sample.prompt_mask is None else CONFIG.prompt_sample_weight
        examples += [
            HeadExample(crop, mask[make_box_slices(crop.box)].copy(), weight) for crop in sample.crops
        ]
    return examples


def run_grabcut(image: np.ndarray) -> np.ndarray:
    """Return SS-CPGAN's pseudo mask m_US, uint8 (H, W), of the uint8 RGB `image` (H, W, 3)."""
    size, box_length = (GRABCUT.resolution, GRABCUT.resolution), GRABCUT.resolution - 2 * GRABCUT.margin
    box, states = (GRABCUT.margin, GRABCUT.margin, box_length, box_length), np.zeros(size, np.uint8)
    background_model, foreground_model = np.zeros(_GRABCUT_MODEL_SHAPE), np.zeros(_GRABCUT_MODEL_SHAPE)
    cv2.setRNGSeed(0)  # thread-local; k-means initializes the color models
    cv2.grabCut(
        resize_image(image, size), states, box, background_model, foreground_model,
        GRABCUT.iteration_count, cv2.GC_INIT_WITH_RECT,
    )  # fmt: skip
    return resize_image(np.isin(states, (cv2.GC_FGD, cv2.GC_PR_FGD)) * np.uint8(255), get_image_size(image))
