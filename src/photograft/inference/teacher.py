"""The teacher: DINO, a linear probe or a fitted head, edge refinement, and a second pass on a crop."""

from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from photograft.inference.linear_probe import (
    MASK_PIXELS_PER_PATCH,
    CropFeatures,
    expand_box,
    fit_single_image_probe,
    score_patches,
)
from photograft.inference.mask_refinement import refine_mask, refine_scores
from photograft.models.backbones import Dino
from photograft.models.segmentation import PatchMaskHead
from photograft.models.tensor_ops import (
    extract_integers,
    get_size_tensor,
    get_spatial_size,
    is_known_true,
    resize_tensor,
)

BACKGROUND_LOGIT = -10.0


@dataclass(frozen=True)
class SecondPassConfig:
    candidate_logit: float = -1.0
    """The crop contains every pixel above this logit."""
    margin_fraction: float = 1 / 12
    max_area_fraction: float = 0.5
    """A larger crop would add too little resolution."""
    max_output_resolution: int = 1024


CONFIG = SecondPassConfig()


@torch.no_grad()
def predict_teacher_logits(
    dino: Dino, image: Tensor, resolution: int, head: PatchMaskHead | None = None
) -> Tensor:
    """Return float32 logits (h, w) that cover the uint8 RGB `image` (H, W, 3), at a size of their own."""
    image_size = get_size_tensor(image)
    crop = CropFeatures.encode_crop(dino, image, resolution)
    predict = partial(apply_head, head) if head else partial(apply_probe, fit_single_image_probe(crop))
    logits = predict(crop)
    crop_box, is_useful = find_crop_box(logits, image_size)
    if not is_known_true(~is_useful):  # an exported graph always runs the second pass
        crop = CropFeatures.encode_crop(
            dino, image, resolution, torch.where(is_useful, crop_box, crop.bounds)
        )
        logits = predict(crop)
    return paste_logits(logits, crop.bounds, image_size)


def apply_probe(probe: Tensor, crop: CropFeatures) -> Tensor:
    """Return the refined logits of `probe`, at the size of `crop.pixels`."""
    return refine_scores(crop, score_patches(probe, crop))


@torch.no_grad()
def apply_head(head: PatchMaskHead, crop: CropFeatures) -> Tensor:
    """Return the refined logits of `head`, at the size of `crop.pixels`."""
    prior = resize_tensor(
        head.predict_logit_map(crop.tokens, *crop.grid)[0, 0], get_spatial_size(crop.pixels)
    )
    return refine_mask(crop.pixels, prior, prior > 0, prior <= 0)


@torch.no_grad()
def score_head_patches(head: PatchMaskHead, crop: CropFeatures) -> Tensor:
    """Return the head's prediction for each patch (N,), from -1 to 1 like a probe's scores."""
    return 2 * head(crop.tokens).sigmoid().mean(1) - 1


def find_crop_box(logits: Tensor, image_size: Tensor) -> tuple[Tensor, Tensor]:
    """Return the box (4,) around the candidates in image pixels, and whether it merits a second pass."""
    candidates, logits_size = (logits > CONFIG.candidate_logit).float(), get_size_tensor(logits)
    profiles = candidates.amax(0), candidates.amax(1)
    low = torch.stack([profile.argmax() for profile in profiles]).double()
    high = logits_size - torch.stack([profile.flip(0).argmax() for profile in profiles])
    box = expand_box(
        torch.cat([low, high]), MASK_PIXELS_PER_PATCH + (high - low) * CONFIG.margin_fraction, logits_size
    )
    box = box * (image_size / logits_size).repeat(2)
    is_small = _compute_area(box[2:] - box[:2]) < CONFIG.max_area_fraction * _compute_area(image_size)
    return expand_box(box, torch.zeros(2), image_size), is_small & (candidates.max() > 0)


def paste_logits(logits: Tensor, box: Tensor, image_size: Tensor) -> Tensor:
    """Paste the `logits` of the crop `box` into a map of the whole image, at about their own resolution."""
    crop_scale = (_compute_area(get_size_tensor(logits)) / _compute_area(box[2:] - box[:2])).sqrt()
    scale = crop_scale.clamp(max=1).minimum(CONFIG.max_output_resolution / _compute_area(image_size).sqrt())
    output_size = (image_size * scale).round().clamp(min=1)
    low, high = (box.view(2, 2) * (output_size / image_size)).round()
    pasted = resize_tensor(logits, extract_integers((high - low).clamp(min=1)))
    for axis, length in enumerate(extract_integers(output_size)):
        offsets, extent = torch.arange(length) - low[axis].long(), (high - low)[axis].long()
        is_inside = (offsets >= 0) & (offsets < extent)
        pasted = pasted.index_select(1 - axis, offsets * is_inside)
        pasted = torch.where(is_inside.unsqueeze(axis), pasted, BACKGROUND_LOGIT)
    return pasted


def _compute_area(size: Tensor) -> Tensor:
    return size[0] * size[1]
