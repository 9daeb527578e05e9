"""Evaluates a composer against whatever ground truth a dataset has, and writes an HTML report."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import cycle
from pathlib import Path
from typing import Any

import numpy as np

from photograft.composer import Composer
from photograft.data.alignment import AlignmentTarget
from photograft.data.index import DatasetIndex, ExampleFiles, ViewIndex, index_dataset
from photograft.data.labeling import has_object_base, read_composite_labels
from photograft.device import Device
from photograft.errors import DataError, PictureError
from photograft.evaluation.metrics import (
    compute_fid,
    compute_kid,
    compute_pixel_metrics,
    load_inception_extractor,
    load_spatial_extractor,
)
from photograft.image.color import flatten_alpha
from photograft.image.geometry import (
    compose_transforms,
    get_image_size,
    invert_transform,
    make_resize_transform,
    make_translation,
)
from photograft.image.masks import BASE_LABEL, ITEM_LABEL, compute_mask_iou
from photograft.image.resample import limit_longest_side, warp_image, warp_rgba
from photograft.inference.windows import crop_object_window
from photograft.io.html import Figure, Section, write_page
from photograft.io.images import get_relative_stem, index_images_by_stem, read_image
from photograft.parallel import map_parallel, map_with_progress
from photograft.progress import Progress
from photograft.structures import Layer, Placement

METRIC_NAMES = (
    "item_iou", "overlap_accuracy", "overlap_accuracy_fixed_order", "view_iou", "view_iou_unturned",
    "view_l1", "view_l1_unturned", "l1", "l1_in_place", "ssim", "fid", "kid",
    "decompose_base_iou", "decompose_item_iou",
)  # fmt: skip
_VIEW_RESOLUTION, _VIEW_MARGIN = 128, 1.1
_FIGURE_COUNT, _THUMBNAIL_MAX_SIDE = 12, 299
_MAX_RETAINED_COUNT = 48  # samples whose images stay in memory


@dataclass
class SampleResult:
    """The metrics and images of one evaluated sample."""

    name: str
    inputs: list[np.ndarray] = field(default_factory=list)
    result: np.ndarray | None = None
    """RGB, in the frame of `ground_truth` if that frame is known."""
    ground_truth: np.ndarray | None = None
    metrics: dict[str, float] = field(default_factory=dict)
    overlap_counts: np.ndarray = field(default_factory=lambda: np.zeros(3))
    """Pixels that both layers cover: the total, those ordered correctly, and those with the item in front."""
    features: dict[str, np.ndarray] = field(default_factory=dict)
    """Inception features of "result" and "ground_truth", for FID and KID."""
    recompute: Callable[[], SampleResult] | None = None
    """Set if `result` was discarded to save memory."""

    @property
    def is_composed(self) -> bool:
        return self.result is not None or self.recompute is not None


def evaluate_composer(
    composer: Composer,
    directory: Path,
    train_data: Path | None,
    report_path: Path,
    device: Device,
    progress: Progress,
    **compose_options: Any,
) -> dict[str, float | None]:
    """Return each of `METRIC_NAMES`, or None where the ground truth is missing, and write the report."""
    training_entries = (
        [] if train_data is None else index_dataset(train_data, composer.category, has_cutter=True).entries
    )
    samples = evaluate_samples(composer, directory, progress, device, **compose_options)
    metrics = aggregate_metrics(samples) | compute_realism_metrics(samples)
    table = {name: None if (value := metrics.get(name)) is None else round(value, 5) for name in METRIC_NAMES}
    table["count"] = len(samples)

    examples = _select_report_samples(samples, progress)
    nearest_paths = _find_nearest_images(
        examples, [files.composite for files in training_entries], device, progress
    )
    legend = "From the worst to the best: base, item, result, and the ground truth if there is one."
    if nearest_paths:
        legend += " Last is the training composite nearest to the result; a copy would indicate memorization."
    figures = [_make_figure(sample, nearest_paths.get(sample.name)) for sample in examples]
    means = {name: "not measurable on this data" if value is None else value for name, value in table.items()}
    sections = [Section("Means", table=means), Section("Examples", legend, figures=figures)]
    write_page(report_path, "Evaluation of a composer", sections)
    return table


def evaluate_samples(
    composer: Composer,
    directory: Path,
    progress: Progress,
    device: Device | None = None,
    **compose_options: Any,
) -> list[SampleResult]:
    """Evaluate every sample; only the first few retain images. A `device` adds features for FID and KID."""
    index = index_dataset(directory, composer.category, has_cutter=True)
    jobs = _list_jobs(Evaluator(composer, index.views, compose_options), index, directory)
    has_results = len(jobs) > len(index.entries) or any(files.base and files.item for files in index.entries)
    extract_features = (
        load_inception_extractor(device) if device and has_results and len(index.entries) > 1 else None
    )

    def run_job(job: Callable[[], SampleResult]) -> SampleResult:
        sample = _run_with_thumbnails(job)
        for name, image in ("result", sample.result), ("ground_truth", sample.ground_truth):
            if extract_features and image is not None:
                sample.features[name] = extract_features(image)
        return sample

    samples: list[SampleResult] = []
    for job, sample in map_with_progress("Evaluating", run_job, jobs, progress):
        if len(samples) >= _MAX_RETAINED_COUNT:
            recompute = None if sample.result is None else partial(_run_with_thumbnails, job)
            sample = replace(sample, inputs=[], result=None, ground_truth=None, recompute=recompute)
        samples.append(sample)
    if not any(sample.is_composed or sample.metrics for sample in samples):
        raise DataError(
            f"{directory} has nothing to measure on; add bases/ and items/, or label maps in masks/."
        )
    return samples


def aggregate_metrics(samples: Sequence[SampleResult]) -> dict[str, float]:
    """Return means over samples, except for the overlap accuracies, which are means over pixels."""
    means = {
        name: float(np.mean(values))
        for name in METRIC_NAMES
        if (values := [sample.metrics[name] for sample in samples if name in sample.metrics])
    }
    total_count, correct_count, item_count = np.sum([sample.overlap_counts for sample in samples], 0).tolist()
    if total_count:
        means["overlap_accuracy"] = correct_count / total_count
        means["overlap_accuracy_fixed_order"] = max(item_count, total_count - item_count) / total_count
    return means


def compute_realism_metrics(samples: Sequence[SampleResult]) -> dict[str, float]:
    """Return FID and KID, or an empty dict if either set has fewer than two feature vectors."""
    feature_sets = [
        [sample.features[name] for sample in samples if name in sample.features]
        for name in ("result", "ground_truth")
    ]
    if min(map(len, feature_sets)) < 2:
        return {}
    generated, real = map(np.stack, feature_sets)
    return {"fid": compute_fid(generated, real), "kid": compute_kid(generated, real)}


@dataclass(frozen=True)
class Evaluator:
    """Runs a composer on one sample at a time."""

    composer: Composer
    views: ViewIndex | None
    compose_options: dict[str, Any]
    """Keyword arguments of `CompositionSession.compose`."""

    def compose_unpaired(self, base: Path, item: Path) -> SampleResult:
        """Return the composite of two images that have no ground truth."""
        result = self.composer.pair(base, item).compose(**self.compose_options)
        return SampleResult(
            f"{base.stem} and {item.stem}", [read_image(base), read_image(item)], flatten_alpha(result.pixels)
        )

    def evaluate_example(self, name: str, files: ExampleFiles) -> SampleResult:
        """Compute every metric for which `files` has the ground truth."""
        composite = read_image(files.composite)
        sample = SampleResult(name, ground_truth=flatten_alpha(composite))
        labels = read_composite_labels(files.mask, files.composite) if files.mask else None
        if files.base and files.item:
            sample.inputs = [read_image(files.base), read_image(files.item)]
            self._evaluate_end_to_end(sample, composite, labels, files.base_layer)
        if labels is not None:
            predicted_labels = self.composer.decompose(composite).labels
            for role, label in ("base", BASE_LABEL), ("item", ITEM_LABEL):
                sample.metrics[f"decompose_{role}_iou"] = compute_mask_iou(
                    predicted_labels == label, labels == label
                )
            if files.base_layer and files.item_layer:
                layers = read_image(files.base_layer), read_image(files.item_layer)
                self._evaluate_aligned_layers(sample, flatten_alpha(composite), labels, *layers)
        return sample

    def _evaluate_end_to_end(
        self,
        sample: SampleResult,
        composite: np.ndarray,
        labels: np.ndarray | None,
        base_layer_path: Path | None,
    ) -> None:
        """Compose `sample.inputs` with a predicted placement, and compare in the ground truth's frame."""
        base, item = sample.inputs
        session = self.composer.pair(base, item)
        result = session.compose(**self.compose_options)
        sample.result = flatten_alpha(result.pixels)
        if target_views := self._read_target_views(sample.name):
            for suffix, view in ("", session.item.pixels), ("_unturned", self.composer.cut_item(item).pixels):
                l1, iou = min(compute_view_metrics(view, target_view) for target_view in target_views)
                sample.metrics |= {f"view_l1{suffix}": l1, f"view_iou{suffix}": iou}
        if (base_matrix := _estimate_base_transform(base, composite, labels, base_layer_path)) is None:
            return
        matrix = compose_transforms(invert_transform(result.placement.base), base_matrix)
        sample.result = flatten_alpha(warp_rgba(result.pixels, matrix, get_image_size(composite)))
        sample.metrics |= compute_pixel_metrics(sample.result, flatten_alpha(composite))
        if labels is not None:
            sample.metrics["item_iou"] = _compute_item_iou(
                result.labels == ITEM_LABEL, matrix, labels == ITEM_LABEL
            )

    def _evaluate_aligned_layers(
        self,
        sample: SampleResult,
        ground_truth: np.ndarray,
        labels: np.ndarray,
        base: np.ndarray,
        item: np.ndarray,
    ) -> None:
        """Compose the ground-truth layers where they are, which isolates occlusion from placement."""
        if item.shape != (*labels.shape, 4) or get_image_size(base) != get_image_size(labels):
            raise PictureError(
                f"The layers of {sample.name} are not cutouts of their composite's size; "
                f"save them with alpha at {labels.shape[1]} x {labels.shape[0]}."
            )
        identity = Placement(make_translation(), make_translation(), (0, 0, *get_image_size(item)), None)
        result = self.composer.pair(base, item, turn=False).compose(identity, **self.compose_options)
        overlap = (item[..., 3] > 127) & (base.shape[2] == 3 or base[..., 3] > 127)
        sample.overlap_counts = np.array(
            [overlap.sum(), (result.labels == labels)[overlap].sum(), (labels == ITEM_LABEL)[overlap].sum()]
        )
        sample.metrics["l1_in_place"] = compute_pixel_metrics(flatten_alpha(result.pixels), ground_truth)[
            "l1"
        ]

    def _read_target_views(self, name: str) -> list[np.ndarray]:
        """Return RGBA views of the item at each azimuth that matches its base, given the base's symmetry."""
        entry = self.views and self.views.azimuths.get(name)
        if not (self.views and entry and entry.base is not None and entry.object in self.views.items):
            return []
        paths = self.views.items[entry.object]
        azimuths = [(entry.base + 360 * index / entry.symmetry) % 360 for index in range(entry.symmetry)]
        return [self.composer.cut_item(paths[azimuth]).pixels for azimuth in azimuths if azimuth in paths]


def compute_view_metrics(view: np.ndarray, ground_truth: np.ndarray) -> tuple[float, float]:
    """Return L1 over white and mask IoU of two RGBA views, each centered and scaled by its own box."""
    first, second = (
        crop_object_window(image, _VIEW_MARGIN, _VIEW_RESOLUTION)[0] / 255 for image in (view, ground_truth)
    )
    # Premultiplied color over white is color + 1 - alpha, and the 1 cancels.
    difference = (first[..., :3] - first[..., 3:]) - (second[..., :3] - second[..., 3:])
    return float(np.abs(difference).mean()), compute_mask_iou(first[..., 3] > 0.5, second[..., 3] > 0.5)


def _estimate_base_transform(
    base: np.ndarray, composite: np.ndarray, labels: np.ndarray | None, layer_path: Path | None
) -> np.ndarray | None:
    """Return the 2 x 3 matrix from the input `base` to the ground-truth `composite`, or None if unknown."""
    if labels is None or not has_object_base(labels):
        is_opaque = base.shape[2] == 3
        return make_resize_transform(get_image_size(base), get_image_size(composite)) if is_opaque else None
    if base.shape[2] == 3:
        return None
    if layer_path and (amodal := read_image(layer_path)).shape == (*labels.shape, 4):
        target = AlignmentTarget(Layer.from_alpha(amodal, amodal[..., 3]))
    else:
        visible = Layer.from_alpha(composite, (labels == BASE_LABEL) * np.uint8(255))
        target = AlignmentTarget(visible, (labels == ITEM_LABEL) * np.uint8(255))
    return target.align_reference(base, use_color=True, allow_rotation=False).layer.matrix


def _compute_item_iou(prediction: np.ndarray, matrix: np.ndarray, target: np.ndarray) -> float:
    """Pad `target` first, so that predicted pixels outside its frame count as errors."""
    margin = max(target.shape) // 2
    target = np.pad(target, margin)
    to_target = compose_transforms(matrix, make_translation(margin, margin))
    warped = warp_image(prediction * np.uint8(255), to_target, get_image_size(target))
    return compute_mask_iou(warped > 127, target)


def _list_jobs(
    evaluator: Evaluator, index: DatasetIndex, directory: Path
) -> list[Callable[[], SampleResult]]:
    """Return a job per composite and, if none has its own base and item, a job per unpaired base."""
    fallback_masks = index_images_by_stem(directory / "truth")  # as for a cutter
    jobs: list[Callable[[], SampleResult]] = []
    for files in index.entries:
        name = get_relative_stem(
            files.composite, directory / ("images" if files.coco_image else "composites")
        )
        mask = files.mask or fallback_masks.get(name)
        jobs.append(partial(_evaluate_named_example, evaluator, name, replace(files, mask=mask)))
    if not any(files.base and files.item for files in index.entries):
        pairs = zip(index.unpaired_bases, cycle(index.unpaired_items))
        jobs += [partial(evaluator.compose_unpaired, base, item) for base, item in pairs]
    return jobs


def _evaluate_named_example(evaluator: Evaluator, name: str, files: ExampleFiles) -> SampleResult:
    """Prefix errors with `name`: the composer receives arrays, so its errors contain no file name."""
    try:
        return evaluator.evaluate_example(name, files)
    except PictureError as error:
        raise PictureError(f"Example {name}: {error}") from error


def _run_with_thumbnails(job: Callable[[], SampleResult]) -> SampleResult:
    sample = job()
    sample.inputs = [limit_longest_side(image, _THUMBNAIL_MAX_SIDE) for image in sample.inputs]
    sample.result, sample.ground_truth = (
        None if image is None else limit_longest_side(image, _THUMBNAIL_MAX_SIDE)
        for image in (sample.result, sample.ground_truth)
    )
    return sample


def _select_report_samples(samples: Sequence[SampleResult], progress: Progress) -> list[SampleResult]:
    """Return composed samples at evenly spaced ranks of item IoU, recomputing discarded images."""
    ranked = sorted(
        (sample for sample in samples if sample.is_composed),
        key=lambda sample: sample.metrics.get("item_iou", 0),
    )
    indices = np.linspace(0, len(ranked) - 1, min(_FIGURE_COUNT, len(ranked))).astype(int)
    results = map_parallel(
        lambda sample: sample.recompute() if sample.recompute else sample,
        [ranked[index] for index in indices],
        progress,
    )
    return [sample for _, sample in results]


def _find_nearest_images(
    samples: Sequence[SampleResult], paths: Sequence[Path], device: Device, progress: Progress
) -> dict[str, Path]:
    """Map each sample's name to the one of `paths` with the highest cosine similarity to its result."""
    if not paths:
        return {}
    extract_features = load_spatial_extractor(device)
    features_by_path = dict(
        map_with_progress(
            "Reading the training data", lambda path: extract_features(_read_thumbnail(path)), paths, progress
        )
    )
    if not features_by_path:
        return {}
    readable_paths, features = [*features_by_path], np.stack([*features_by_path.values()])
    return {
        sample.name: readable_paths[int(np.argmax(features @ extract_features(sample.result)))]
        for sample in samples
        if sample.result is not None
    }


def _read_thumbnail(path: Path) -> np.ndarray:
    return flatten_alpha(
        limit_longest_side(read_image(path, min_side=_THUMBNAIL_MAX_SIDE), _THUMBNAIL_MAX_SIDE)
    )


def _make_figure(sample: SampleResult, nearest_path: Path | None) -> Figure:
    nearest = _read_thumbnail(nearest_path) if nearest_path else None
    images = [
        image for image in (*sample.inputs, sample.result, sample.ground_truth, nearest) if image is not None
    ]
    caption = [sample.name]
    if "item_iou" in sample.metrics:
        caption.append(f"item IoU {sample.metrics['item_iou']:.2f}")
    if nearest_path:
        caption.append(f"nearest: {nearest_path.name}")
    return Figure(images, ", ".join(caption))
