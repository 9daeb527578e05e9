import numpy as np
import pytest

from photograft.errors import UsageError
from photograft.io.images import read_image
from photograft.structures import Cutout


def test_cropped_keeps_soft_edge(tmp_path):
    pixels = np.zeros((6, 8, 4), np.uint8)
    pixels[1:5, 2:7] = 20
    pixels[2:4, 3:5] = 255
    cutout = Cutout(pixels, 0.5)
    assert (cutout.box, cutout.image.mode, cutout.image.size) == ((3, 2, 5, 4), "RGBA", (8, 6))
    cropped = cutout.cropped()
    assert (cropped.box, cropped.mask.shape, cropped.confidence) == ((1, 1, 3, 3), (4, 5), 0.5)
    cropped.save(tmp_path / "a.png")
    np.testing.assert_array_equal(read_image(tmp_path / "a.png"), pixels[1:5, 2:7])
    assert cropped._repr_png_() == (tmp_path / "a.png").read_bytes()


def test_empty_cutout_has_no_box():
    cutout = Cutout(np.zeros((2, 3, 4), np.uint8), 0.0)
    assert cutout.box is None and cutout.cropped() is cutout


@pytest.mark.parametrize(
    ("shape", "dtype", "confidence"),
    [
        ((2, 2, 3), np.uint8, 1),
        ((2, 2, 4), float, 1),
        ((0, 2, 4), np.uint8, 1),
        ((2, 2, 4), np.uint8, np.nan),
    ],
)
def test_cutout_rejects_invalid_arguments(shape, dtype, confidence):
    with pytest.raises(UsageError):
        Cutout(np.zeros(shape, dtype), confidence)


@pytest.mark.parametrize("index", [np.s_[:], np.s_[::-1, ::2], np.s_[:1, :1], np.s_[:, :1]])
def test_cutout_zeroes_color_under_alpha_zero_without_mutating_input(index):
    source = np.random.default_rng(0).integers(1, 256, (6, 8, 4), np.uint8)
    source[::2, ::2, 3] = 0
    source.flags.writeable = False
    original = source.copy()
    expected = np.where(source[..., 3:] > 0, source, 0)[index]
    cutout = Cutout(source[index], 1)
    np.testing.assert_array_equal(cutout.pixels, expected)
    np.testing.assert_array_equal(cutout.image, expected)
    cropped = cutout.cropped().pixels
    assert not cropped[cropped[..., 3] == 0].any()
    np.testing.assert_array_equal(source, original)
