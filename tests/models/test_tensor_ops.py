import cv2
import numpy as np
import pytest
import torch

from photograft.models.tensor_ops import convert_to_lab, to_batch, to_images


def test_convert_to_lab_matches_opencv():
    image = np.random.default_rng(0).integers(0, 256, (256, 256, 3), np.uint8)
    image[0] = np.arange(256)[:, None]
    error = np.abs(convert_to_lab(torch.tensor(image)).numpy() - cv2.cvtColor(image, cv2.COLOR_RGB2LAB))
    assert error.max() <= 1 and error.mean() < 1e-4


@pytest.mark.parametrize("shape", [(5, 7), (5, 7, 3), (1, 1, 4)])
def test_to_batch_and_to_images_round_trip(shape):
    images = np.random.default_rng(0).integers(256, size=(2, *shape), dtype=np.uint8)
    batch = to_batch(list(images))
    assert batch[1, 0, -1, 0].item() == pytest.approx(images[1, -1, 0].flat[0] / 255)
    assert np.array_equal(to_images(batch), images)
