"""Fitting the teacher to a collection: a linear probe that finds its subject, and the patch mask head."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from photograft.errors import DataError
from photograft.image.resample import resize_channels
from photograft.inference.linear_probe import (
    CropFeatures,
    compute_mask_seeds,
    fit_probe,
    fit_single_image_probe,
    score_patches,
    select_confident_seeds,
    threshold_seeds,
)
from photograft.losses.common import compute_bce_loss
from photograft.models.segmentation import SUB_PATCHES, PatchMaskHead
from photograft.models.tensor_ops import seed_rng
from photograft.training.run import TrainingRun


@dataclass(frozen=True)
class FittingConfig:
    probe_ridge: float = 0.003
    head_batch_size: int = 512
    head_epochs: int = 4
    head_step_range: tuple[int, int] = (100, 600)
    head_learning_rate: float = 3e-3
    head_weight_decay: float = 0.1


@dataclass(frozen=True)
class RecurrenceConfig:
    """A patch's recurrence is a low quantile, over images, of its similarity to their best matching seed."""

    min_image_count: int = 8
    image_quantile: float = 0.3
    peak_quantile: float = 0.95
    """Of an image's seeds: the recurrence of its subject."""
    min_peak: float = 0.45
    """With a lower median peak, the images share no kind of object."""
    thresholds: tuple[float, float] = (0.55, 0.65)
    """Relative to the peak: background below, foreground above."""


CONFIG, RECURRENCE = FittingConfig(), RecurrenceConfig()


class HeadExample(NamedTuple):
    crop: CropFeatures
    mask: np.ndarray
    """uint8 (h, w). It covers `crop`, at a size of its own."""
    weight: int


def fit_prompted_probe(crops: Sequence[CropFeatures], masks: Sequence[np.ndarray]) -> Tensor:
    """Fit one probe to the uint8 `masks`. A refit would drift from the prompted object to the salient one."""
    seeds = [*map(compute_mask_seeds, crops, masks, strict=True)]
    if not torch.cat(seeds).min() < 0 < torch.cat(seeds).max():
        raise DataError(
            "`masks` or `boxes` mark nothing, or everything; they must leave foreground and background."
        )
    return fit_probe(crops, seeds, CONFIG.probe_ridge)


def fit_collection_probe(crops: Sequence[CropFeatures]) -> Tensor:
    """Fit one probe to the salient object that recurs in `crops`, with one refit."""

    def fit_to_predictions(probes: Sequence[Tensor]) -> Tensor:
        seeds = [*map(select_confident_seeds, map(score_patches, probes, crops, strict=True))]
        semantic_tokens = [crop.tokens[:, -1] for crop in crops]
        return fit_probe(crops, select_recurring_seeds(semantic_tokens, seeds), CONFIG.probe_ridge)

    probe = fit_to_predictions([*map(fit_single_image_probe, crops)])
    return fit_to_predictions([probe] * len(crops))


def select_recurring_seeds(tokens: Sequence[Tensor], seeds: Sequence[Tensor]) -> list[Tensor]:
    """Turn foreground `seeds` (N,) into background where their `tokens` (N, D) match few other images'."""
    result = [image_seeds.clone() for image_seeds in seeds]
    indices = [index for index, image_seeds in enumerate(seeds) if image_seeds.max() > 0]
    if len(indices) < RECURRENCE.min_image_count:
        return result
    descriptors = [functional.normalize(tokens[index][seeds[index] > 0].float(), dim=1) for index in indices]
    all_descriptors = torch.cat(descriptors)
    similarities = torch.stack([(all_descriptors @ other.T).amax(1) for other in descriptors])
    recurrences = similarities.quantile(RECURRENCE.image_quantile, 0).split([*map(len, descriptors)])
    peaks = torch.stack([recurrence.quantile(RECURRENCE.peak_quantile) for recurrence in recurrences])
    if peaks.median() < RECURRENCE.min_peak:
        return result
    # An image of a rarer kind is compared with its own peak, and so keeps its subject.
    for index, recurrence, peak in zip(indices, recurrences, peaks.clamp(max=peaks.median()), strict=True):
        result[index][seeds[index] > 0] = threshold_seeds(recurrence / peak, *RECURRENCE.thresholds)
    return result


def fit_head(run: TrainingRun, examples: Sequence[HeadExample]) -> PatchMaskHead:
    """Fit a head to `examples`. It is too small to memorize their errors, so it denoises them."""
    crop_targets, repeat_counts = [], []
    for crop, mask, weight in examples:
        rows, columns = crop.grid
        coverage = resize_channels(mask, (columns * SUB_PATCHES, rows * SUB_PATCHES)) / np.float32(255)
        sub_patches = functional.pixel_unshuffle(torch.from_numpy(coverage)[None], SUB_PATCHES)
        crop_targets.append(sub_patches.flatten(1).T)
        repeat_counts.append(np.full(rows * columns, weight))
    tokens, targets = torch.cat([example.crop.tokens for example in examples]), torch.cat(crop_targets)
    index_pool = np.repeat(np.arange(len(tokens)), np.concatenate(repeat_counts))
    step_count = CONFIG.head_epochs * len(index_pool) // CONFIG.head_batch_size
    step_count = int(np.clip(step_count, *CONFIG.head_step_range))
    with seed_rng(run.seed) as rng, torch.enable_grad():
        head = PatchMaskHead()
        optimizer = torch.optim.AdamW(head.parameters(), weight_decay=CONFIG.head_weight_decay, fused=True)
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, CONFIG.head_learning_rate, step_count)
        for _ in range(step_count):
            run.report_preparation("Fitting the teacher")
            indices = torch.from_numpy(rng.choice(index_pool, CONFIG.head_batch_size))
            optimizer.zero_grad()
            compute_bce_loss(head(tokens[indices]), targets[indices]).backward()
            optimizer.step()
            scheduler.step()
    return head.requires_grad_(False)
