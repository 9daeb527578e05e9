"""The spatial transformer's differentiable warp."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from photograft.image.geometry import make_similarity
from photograft.image.resample import warp_image
from photograft.inference.windows import to_normalized_affine, to_pixel_matrix
from photograft.models.compositional_gan import apply_affine
from photograft.models.tensor_ops import to_batch, to_images
from tests.helpers.scenes import draw_background

SIZES = st.sampled_from([(32, 32), (64, 32)])


@settings(derandomize=True, deadline=None, max_examples=25)
@given(SIZES, st.floats(0.8, 2), st.floats(-3, 3), st.floats(-8, 8), st.booleans())
def test_apply_affine_matches_warp_image(size, scale, angle, offset, is_mirrored):
    matrix = make_similarity((16, 16), (16 + offset, 16 - offset), scale, angle, is_mirrored)
    image, affine = draw_background(size=size), to_normalized_affine(matrix, size)
    (result,) = to_images(apply_affine(to_batch([image]), torch.from_numpy(affine).float()[None]))
    assert np.abs(result.astype(int) - warp_image(image, matrix, size)).max() <= 5
    assert to_pixel_matrix(affine, size) == pytest.approx(matrix)
