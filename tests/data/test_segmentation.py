import numpy as np
import pytest
import torch

from photograft.data.segmentation import SegmentationSampler, erase_foreground
from photograft.device import Device
from photograft.image.masks import compute_mask_iou
from photograft.models.tensor_ops import seed_rng
from tests.helpers.images import draw_ball_image, draw_grass_background

CPU = Device(torch.device("cpu"), torch.float32)


def make_labeled_image(seed):
    image, mask = draw_ball_image(seed)
    return np.dstack([image, mask * np.uint8(255)])[::3, ::3].copy()


@pytest.fixture
def rng():
    with seed_rng(0) as generator:
        yield generator


def test_augmentation_keeps_masks_aligned(rng):
    images = [make_labeled_image(seed) for seed in range(6)]
    rgb, masks = SegmentationSampler(images, [], CPU.torch_device).augment_foregrounds(rng, images, (64, 48))
    assert rgb.shape == (6, 3, 48, 64)
    assert compute_mask_iou((rgb[:, 0] > 1.2 * rgb[:, 1]).numpy(), (masks[:, 0] > 0.5).numpy()) > 0.9


def test_sample_images_groups_similar_aspect_ratios(rng):
    sampler = SegmentationSampler(
        [draw_grass_background(0, (10 + index, 10)) for index in range(60)],
        [draw_grass_background(0)],
        CPU.torch_device,
    )
    widths = [[image.shape[1] for image in sampler.sample_images(rng, 4)] for _ in range(20)]
    assert np.ptp(widths, axis=1).max() < 30 < np.ptp(widths)


def test_erase_foreground_removes_object():
    image = make_labeled_image(0)
    background = erase_foreground(image)
    assert (background[..., 1] > background[..., 0]).all()
    assert np.array_equal(background[:4], image[:4, :, :3])
