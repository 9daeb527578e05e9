"""The exported backend of each primitive must match its eager backend."""

import cv2
import numpy as np
import pytest
import torch
from torch import nn

from photograft.export.tracing import export_module
from photograft.inference.matting import matte_image
from photograft.inference.postprocessing import compute_confidence, suppress_uncertain_regions
from photograft.models.tensor_ops import get_spatial_size, resize_tensor
from tests.export.onnx_runtime import create_session

pytestmark = pytest.mark.slow

IMAGE = np.random.default_rng(0).integers(0, 256, (41, 61, 3), np.uint8)


class Postprocessing(nn.Module):
    def forward(self, image, logits):
        resized = resize_tensor(image, get_spatial_size(logits))
        return (
            resized,
            matte_image(image, logits),
            suppress_uncertain_regions(logits),
            compute_confidence(logits),
        )


@pytest.fixture(scope="module")
def run_backends():
    """Return a function from logits to a pair of exported and eager results for each output."""
    inputs = {"image": ["H", "W", 3], "logits": ["h", "w"]}
    outputs = {"resized": ["h", "w", 3], "rgba": ["H", "W", 4], "cleaned": ["h", "w"], "confidence": []}
    model = export_module(Postprocessing(), [torch.tensor(IMAGE), torch.zeros(9, 13)], inputs, outputs)
    session = create_session(model.SerializeToString())

    def run(logits):
        exported = session.run(None, {"image": IMAGE, "logits": logits})
        eager = Postprocessing()(torch.tensor(IMAGE), torch.tensor(logits))
        return {
            name: (actual.astype(float), expected.numpy())
            for name, actual, expected in zip(outputs, exported, eager, strict=True)
        }

    return run


@pytest.mark.parametrize("size", [(61, 41), (9, 7), (50, 41), (140, 90), (23, 97), (1, 1)])
def test_resize_image_matches_within_one_level(run_backends, size):
    actual, expected = run_backends(np.zeros(size[::-1], np.float32))["resized"]
    assert np.abs(actual - expected).max() <= 1


@pytest.mark.parametrize("size", [(20, 13), (61, 41), (96, 64)])
def test_matte_image_matches_for_coarser_and_finer_logits(run_backends, size):
    logits = cv2.resize(np.random.default_rng(2).normal(0, 3, (4, 6)).astype(np.float32), size)
    actual, expected = run_backends(logits)["rgba"]
    assert np.abs(actual - expected).mean() < 0.1


def test_connected_components_match_on_nonconvex_regions(run_backends):
    logits = 5 * cv2.GaussianBlur(
        np.random.default_rng(1).normal(0, 1, (41, 61)).astype(np.float32), (0, 0), 1
    )
    results = run_backends(logits)
    assert (results["cleaned"][1] != logits).any()
    assert np.array_equal(*results["cleaned"])
    np.testing.assert_allclose(*results["confidence"], rtol=1e-6)
