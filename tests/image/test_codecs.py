import io

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from PIL import ExifTags, Image

from photograft.errors import OutputError, UsageError
from photograft.image.codecs import encode_image, write_image
from photograft.image.color import flatten_alpha
from photograft.io.images import read_image

deterministic = settings(derandomize=True, deadline=None, max_examples=40, database=None)
sides = st.integers(1, 6)


@deterministic
@given(
    arrays(np.uint8, st.tuples(sides, sides) | st.tuples(sides, sides, st.integers(3, 4))),
    st.sampled_from([".png", ".PNG", ".webp", ".tiff"]),
)
def test_lossless_round_trip(pixels, suffix):
    original, expected = pixels.copy(), read_image(pixels)
    image = Image.open(io.BytesIO(encode_image(pixels, suffix)))
    actual = read_image(image)
    if expected.shape[2] == 4:
        expected[expected[..., 3] == 0] = 0
        if suffix == ".webp":  # its encoder fills hidden pixels from their neighbours
            actual[actual[..., 3] == 0] = 0
    np.testing.assert_array_equal(actual, expected)
    np.testing.assert_array_equal(pixels, original)
    assert "exif" not in image.info


@deterministic
@given(arrays(np.uint8, st.tuples(sides, sides, st.just(4))), st.tuples(*[st.integers(0, 255)] * 3))
def test_flatten_alpha_matches_over_operator(rgba, color):
    alpha = rgba[..., 3:] / 255
    error = np.abs(flatten_alpha(rgba, color) - (rgba[..., :3] * alpha + np.array(color) * (1 - alpha)))
    assert error.max() < 1
    assert not error[np.isin(rgba[..., 3], (0, 255))].any()


def test_background_image_is_centered_and_not_mutated():
    background = np.zeros((200, 600, 3), np.uint8)
    background[:, 200:400] = (10, 20, 30)
    original = background.copy()
    for side in (1, 200, 700):
        rgba = np.zeros((side, side, 4), np.uint8)
        assert (flatten_alpha(rgba, background) == (10, 20, 30)).all()
        assert (flatten_alpha(rgba + 255, background) == 255).all()
    np.testing.assert_array_equal(background, original)


def test_jpeg_is_flattened(tmp_path):
    transparent = np.zeros((8, 8, 4), np.uint8)
    write_image(tmp_path / "white.jpg", transparent)
    write_image(tmp_path / "red.jpg", transparent, (200, 0, 0))
    assert (read_image(tmp_path / "white.jpg") == 255).all()
    np.testing.assert_allclose(read_image(tmp_path / "red.jpg")[0, 0], (200, 0, 0), atol=2)


def test_tiff_declares_straight_alpha():
    image = Image.open(io.BytesIO(encode_image(np.zeros((1, 1, 4), np.uint8), ".tif")))
    assert image.tag_v2[ExifTags.Base.ExtraSamples] == (2,)


def test_encode_image_rejects_unsupported_suffix_and_size():
    with pytest.raises(UsageError, match=r"\.xyz"):
        encode_image(np.zeros((1, 1), np.uint8), ".xyz")
    with pytest.raises(OutputError, match="16383"):
        encode_image(np.zeros((1, 20_000), np.uint8), ".webp")
