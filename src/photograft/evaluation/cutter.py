"""Evaluates a cutter against ground-truth masks, and writes an HTML report."""

import heapq
from pathlib import Path

import numpy as np

from photograft.cutter import Cutter
from photograft.errors import DataError, PictureError
from photograft.evaluation.metrics import compute_mask_metrics, get_known_region
from photograft.image.color import flatten_alpha
from photograft.image.masks import find_nonzero_pixels
from photograft.image.resample import limit_longest_side
from photograft.io.html import Figure, Section, write_page
from photograft.io.images import index_images_by_stem, read_image, read_mask
from photograft.parallel import map_with_progress
from photograft.progress import Progress

_FIGURE_COUNT, _FIGURE_MAX_SIDE = 12, 360
_FALSE_POSITIVE_COLOR, _FALSE_NEGATIVE_COLOR = (255, 40, 40), (40, 110, 255)


def evaluate_cutter(
    cutter: Cutter, directory: Path, report_path: Path, progress: Progress
) -> dict[str, float]:
    """Return mean metrics of `directory/test` against `directory/truth`. The report shows the lowest IoUs."""
    image_paths, mask_paths = (index_images_by_stem(directory / name) for name in ("test", "truth"))
    rows: list[dict[str, float]] = []
    worst_cases: list[tuple[float, str, Figure]] = []

    def evaluate_image(stem: str) -> tuple[dict[str, float], Figure | None]:
        if stem not in mask_paths:
            raise PictureError(
                f"{image_paths[stem]} has no mask in {directory / 'truth'}; add one with its name."
            )
        image, ground_truth = read_image(image_paths[stem]), read_mask(mask_paths[stem])
        if ground_truth.shape != image.shape[:2]:
            raise PictureError(
                f"{mask_paths[stem]} is not the size of its upright image; "
                f"save it at {image.shape[1]} x {image.shape[0]}."
            )
        cutout = cutter.cut(image)
        metrics = compute_mask_metrics(cutout.mask, ground_truth)
        if len(worst_cases) == _FIGURE_COUNT and metrics["iou"] > worst_cases[-1][0]:
            return metrics, None
        caption = f"{stem}: IoU {metrics['iou']:.2f}, confidence {cutout.confidence:.2f}"
        panels = cutout.pixels, _draw_errors(image, cutout.mask, ground_truth)
        return metrics, Figure([limit_longest_side(panel, _FIGURE_MAX_SIDE) for panel in panels], caption)

    for stem, (metrics, figure) in map_with_progress(
        "Evaluating", evaluate_image, list(image_paths), progress
    ):
        rows.append(metrics)
        if figure:
            worst_cases = heapq.nsmallest(_FIGURE_COUNT, [*worst_cases, (metrics["iou"], stem, figure)])
    if not rows:
        raise DataError(
            f"{directory} has no usable image in test/ with a mask in truth/; name each mask like its image."
        )
    means = {name: round(float(np.mean([row[name] for row in rows])), 4) for name in rows[0]}
    means["count"] = len(rows)
    legend = "Red is background that was cut out (false positive); blue is missed object (false negative)."
    figures = [figure for _, _, figure in worst_cases]
    sections = Section("Means", table=means), Section("The worst cases", legend, figures=figures)
    write_page(report_path, "Evaluation of a cutter", sections)
    return means


def _draw_errors(image: np.ndarray, mask: np.ndarray, ground_truth: np.ndarray) -> np.ndarray:
    overlay, prediction = flatten_alpha(image), mask > 127
    errors = get_known_region(ground_truth) & (prediction != (ground_truth > 127))
    overlay[find_nonzero_pixels(errors & prediction)] = _FALSE_POSITIVE_COLOR
    overlay[find_nonzero_pixels(errors & ~prediction)] = _FALSE_NEGATIVE_COLOR
    return overlay
