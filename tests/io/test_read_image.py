import struct
import subprocess
import sys
import zlib
from io import BytesIO

import cv2
import numpy as np
import pillow_heif
import pytest
from PIL import Image, ImageCms

from photograft.errors import PictureError, UsageError
from photograft.image.codecs import NamedFile, read_image_size
from photograft.io.images import read_image
from photograft.structures import Cutout

pytestmark = pytest.mark.filterwarnings("error::PIL.Image.DecompressionBombWarning", "ignore::UserWarning")

RGB = cv2.resize(np.random.default_rng(0).integers(0, 256, (2, 3, 3), np.uint8), (49, 33))
GRAY = RGB[..., 0].copy()
RGBA = np.dstack([RGB, GRAY])
STORED_BY_ORIENTATION = {
    1: RGB,
    2: RGB[:, ::-1],
    3: RGB[::-1, ::-1],
    4: RGB[::-1],
    5: RGB.transpose(1, 0, 2),
    6: np.rot90(RGB),
    7: RGB[::-1, ::-1].transpose(1, 0, 2),
    8: np.rot90(RGB, -1),
}


def assert_close(actual, expected, tolerance=0):
    assert actual.dtype == np.uint8 and actual.shape == expected.shape
    assert actual.flags.writeable and actual.flags.c_contiguous
    assert np.abs(actual.astype(int) - expected).max() <= tolerance


def make_orientation_exif(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return exif.tobytes()


def make_srgb_profile():
    return ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()


def make_red_blue_swapped_profile():
    return make_srgb_profile().replace(b"rXYZ", b"????").replace(b"bXYZ", b"rXYZ").replace(b"????", b"bXYZ")


def write_png_header(path, width, height):
    def encode_chunk(body):
        return struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))

    header = encode_chunk(b"IHDR" + struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0))
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + header + encode_chunk(b"IDAT"))
    return path


@pytest.mark.parametrize("orientation", STORED_BY_ORIENTATION)
@pytest.mark.parametrize("suffix", [".JPG", ".png", ".webp", ".tiff"])
def test_read_image_applies_exif_orientation(tmp_path, suffix, orientation):
    path = tmp_path / f"写真 é{suffix}"
    options = {} if suffix == ".tiff" else {"quality": 100, "subsampling": 0, "lossless": True}
    Image.fromarray(STORED_BY_ORIENTATION[orientation]).save(
        path, exif=make_orientation_exif(orientation), **options
    )
    assert read_image_size(path) == (49, 33)
    assert_close(read_image(path), RGB, 4 if suffix == ".JPG" else 0)
    with path.open("rb") as file, Image.open(file) as image:
        for _ in range(2):  # the caller's image is not rotated twice
            assert_close(read_image(image), RGB, 4)


@pytest.mark.parametrize("name", ["a.heic", "renamed.jpg"])
def test_heic_is_rotated_once_without_registering_plugin(tmp_path, name):
    heif = pillow_heif.from_pillow(Image.fromarray(np.rot90(RGB)))
    heif.save(tmp_path / name, quality=-1, chroma=444, exif=make_orientation_exif(6))
    was_registered = "HEIF" in Image.OPEN  # imageio, which other tests use, registers it
    assert read_image_size(tmp_path / name) == (49, 33)
    assert_close(read_image(tmp_path / name), RGB, 3)
    assert ("HEIF" in Image.OPEN) == was_registered


@pytest.mark.slow
def test_jpeg_imports_neither_heif_nor_torch(tmp_path):
    Image.fromarray(RGB).save(tmp_path / "a.jpg")
    code = (
        "import sys; from photograft.io.images import read_image; read_image(sys.argv[1]);"
        "assert not {'pillow_heif', 'torch'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code, tmp_path / "a.jpg"], check=True)


@pytest.mark.parametrize(
    ("name", "image", "expected", "tolerance"),
    [
        ("cmyk.jpg", Image.fromarray(RGB).convert("CMYK"), RGB, 8),
        ("cmyk.tif", Image.fromarray(RGB).convert("CMYK"), RGB, 0),
        ("grey.png", Image.fromarray(GRAY), np.dstack([GRAY] * 3), 0),
        ("grey-alpha.png", Image.fromarray(np.dstack([GRAY, GRAY])), np.dstack([GRAY] * 4), 0),
        ("16.png", Image.fromarray(GRAY.astype(np.uint16) * 257), np.dstack([GRAY] * 3), 0),
        ("16.tif", Image.fromarray((GRAY.astype(np.uint16) * 257).astype(">u2")), np.dstack([GRAY] * 3), 0),
        ("float.tif", Image.fromarray(GRAY.astype(np.float32) / 255), np.dstack([GRAY] * 3), 0),
        ("bits.png", Image.fromarray(GRAY > 99), np.dstack([(GRAY > 99) * 255] * 3), 0),
        ("alpha.png", Image.fromarray(RGBA), RGBA, 0),
        ("opaque.png", Image.fromarray(RGB).convert("RGBA"), RGB, 0),
        ("clear.png", Image.new("RGBA", (1, 1)), np.zeros((1, 1, 4)), 0),
        ("thin.png", Image.new("RGB", (10_000, 30), (7, 7, 7)), np.full((30, 10_000, 3), 7), 0),
    ],
)
def test_read_image_converts_modes(tmp_path, name, image, expected, tolerance):
    image.save(tmp_path / name)
    assert_close(read_image(str(tmp_path / name)), expected, tolerance)


def test_read_image_scales_16_bit_color(tmp_path):
    cv2.imwrite(str(tmp_path / "a.png"), RGB[..., ::-1].astype(np.uint16) * 257)
    assert_close(read_image(tmp_path / "a.png"), RGB)


def test_read_image_converts_palette_with_transparency(tmp_path):
    image = Image.frombytes("P", (2, 1), bytes([0, 1]))
    image.putpalette([9, 8, 7, 200, 0, 0])
    image.save(tmp_path / "a.png", transparency=bytes([40, 255]), icc_profile=make_red_blue_swapped_profile())
    assert_close(read_image(tmp_path / "a.png"), np.array([[[7, 8, 9, 40], [0, 0, 200, 255]]]), 1)


@pytest.mark.parametrize("pixels", [RGB, RGBA])
def test_icc_profile_is_applied_after_rotation(tmp_path, pixels):
    stored = np.rot90(pixels[..., [2, 1, 0, 3][: pixels.shape[2]]])
    Image.fromarray(stored).save(
        tmp_path / "a.png", icc_profile=make_red_blue_swapped_profile(), exif=make_orientation_exif(6)
    )
    assert_close(read_image(tmp_path / "a.png"), pixels, 1)


@pytest.mark.parametrize("profile", [make_srgb_profile(), b"not a profile"], ids=["srgb", "broken"])
def test_srgb_and_invalid_profiles_are_ignored(tmp_path, profile):
    Image.fromarray(RGB).save(tmp_path / "a.png", icc_profile=profile)
    assert_close(read_image(tmp_path / "a.png"), RGB)


def test_reduced_decoding_respects_min_side(tmp_path):
    Image.new("RGB", (800, 400)).save(tmp_path / "a.jpg", exif=make_orientation_exif(6))
    assert read_image(tmp_path / "a.jpg", min_side=100).shape == (200, 100, 3)
    assert read_image(tmp_path / "a.jpg", min_side=101).shape == (400, 200, 3)
    assert read_image(tmp_path / "a.jpg", min_side=999).shape == (800, 400, 3)


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".webp", ".tiff", ".heic"])
@pytest.mark.parametrize("fraction", [0, 0.02, 0.5, 0.9])
def test_truncated_file_error_names_file(tmp_path, suffix, fraction):
    path, image = tmp_path / f"broken{suffix}", Image.fromarray(RGB)
    (pillow_heif.from_pillow(image) if suffix == ".heic" else image).save(path)
    path.write_bytes(path.read_bytes()[: int(path.stat().st_size * fraction)])
    with pytest.raises(PictureError, match=f"broken{suffix} is (empty|truncated|not an image)"):
        read_image(path)


def test_missing_and_non_image_files_are_rejected(tmp_path):
    with pytest.raises(PictureError, match=r"a\.jpg cannot be opened"):
        read_image(tmp_path / "a.jpg")
    (tmp_path / "a.jpg").write_text("<html>")
    with pytest.raises(PictureError, match=r"a\.jpg is not an image"):
        read_image(tmp_path / "a.jpg")


def test_pixel_limit_is_checked_from_header(tmp_path):
    assert read_image_size(write_png_header(tmp_path / "a.png", 12_000, 10_000)) == (12_000, 10_000)
    for width in (12_001, 90_000):
        with pytest.raises(PictureError, match="120 megapixels"):
            read_image(write_png_header(tmp_path / "a.png", width, 10_000))


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".tiff"])
def test_no_warning_above_pillow_pixel_limit(tmp_path, monkeypatch, suffix):
    Image.new("L", (1000, 600)).save(tmp_path / f"a{suffix}")
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 500_000)
    assert read_image(tmp_path / f"a{suffix}").shape == (600, 1000, 3)
    assert Image.MAX_IMAGE_PIXELS == 500_000


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        (RGB, RGB),
        (np.asfortranarray(RGBA), RGBA),
        (RGB.astype(np.uint16) * 257, RGB),
        (RGB / 255, RGB),
        (GRAY, np.dstack([GRAY] * 3)),
        (GRAY[..., None] > 99, np.dstack([(GRAY > 99) * 255] * 3)),
        (np.dstack([RGB, np.full_like(GRAY, 255)]), RGB),
        (Cutout(RGBA, 1.0), RGBA),
    ],
)
def test_arrays_are_converted_and_copied(source, expected):
    result = read_image(source)
    assert_close(result, expected)
    assert not np.shares_memory(result, getattr(source, "pixels", source))


@pytest.mark.parametrize(
    "array", [RGB.astype(float), RGB.astype(int), RGB * np.nan, RGB.transpose(2, 0, 1), RGB[:0], RGB[None]]
)
def test_ambiguous_arrays_are_rejected(array):
    with pytest.raises(PictureError):
        read_image(array)


def test_named_file_reads_like_path_and_is_named_in_errors(tmp_path):
    Image.fromarray(np.random.default_rng(0).integers(0, 255, (6, 9, 3), np.uint8)).save(tmp_path / "a.jpg")
    with (tmp_path / "a.jpg").open("rb") as file:
        assert np.array_equal(read_image(NamedFile(file, "The upload")), read_image(tmp_path / "a.jpg"))
        assert not file.closed
    with pytest.raises(PictureError, match=r"^The upload is not an image"):
        read_image(NamedFile(BytesIO(b"plain words"), "The upload"))


def test_unsupported_type_is_rejected():
    with pytest.raises(UsageError, match="list"):
        read_image([1, 2])


@pytest.mark.parametrize("suffix", [".heic", ".avif"])
@pytest.mark.parametrize(
    ("primaries", "transfer", "stored", "expected"),
    [
        (1, 13, (200, 100, 50), (200, 100, 50)),
        (2, 2, (200, 100, 50), (200, 100, 50)),
        (12, 13, (200, 100, 50), (215, 93, 31)),  # Display P3
        (9, 13, (150, 120, 100), (168, 116, 96)),  # BT.2020
        (11, 13, (128, 128, 128), (128, 128, 128)),  # DCI white is adapted to D65
        (1, 8, (128, 128, 128), (188, 188, 188)),  # linear
        (9, 16, (130, 130, 130), (187, 187, 187)),  # PQ, 101 nits
        (9, 18, (128, 128, 128), (137, 137, 137)),  # HLG, 51 nits
    ],
)
def test_nclx_profile_is_converted_to_srgb(tmp_path, suffix, primaries, transfer, stored, expected):
    path, image = tmp_path / f"a{suffix}", Image.new("RGB", (16, 16), stored)
    if suffix == ".heic":
        pillow_heif.from_pillow(image).save(
            path, quality=-1, chroma=444, color_primaries=primaries, transfer_characteristics=transfer
        )
    else:
        image.save(path, quality=100, subsampling="4:4:4")
        old_box, new_box = (
            struct.pack(">4sHH", b"nclx", *codes) for codes in [(1, 13), (primaries, transfer)]
        )
        path.write_bytes(path.read_bytes().replace(old_box, new_box))
    # The conversion amplifies the codec's YCbCr rounding error of one level.
    assert_close(read_image(path), np.full((16, 16, 3), expected, np.uint8), 3)


@pytest.mark.parametrize("suffix", [".heic", ".avif"])
def test_generic_mif1_brand_opens(tmp_path, suffix):
    path, image = tmp_path / f"a{suffix}", Image.fromarray(RGB)
    if suffix == ".heic":
        pillow_heif.from_pillow(image).save(path, quality=-1, chroma=444)
    else:
        image.save(path, quality=100, subsampling="4:4:4")
    content = path.read_bytes()
    path.write_bytes(content[:8] + b"mif1" + content[12:])
    assert_close(read_image(path), RGB, 3)


def test_png_exif_after_pixels_rotates(tmp_path, monkeypatch):
    path = tmp_path / "a.png"
    Image.fromarray(STORED_BY_ORIENTATION[6]).save(path, exif=make_orientation_exif(6))
    content = path.read_bytes()
    start = content.index(b"eXIf") - 4
    end = start + 12 + int.from_bytes(content[start : start + 4])
    path.write_bytes(content[:start] + content[end:-12] + content[start:end] + content[-12:])
    assert_close(read_image(path), RGB)
    with Image.open(path) as image:
        assert_close(read_image(image), RGB)
    monkeypatch.setattr("PIL.ImageFile.ImageFile.load", lambda _: pytest.fail("pixels were decoded"))
    assert read_image_size(path) == (49, 33)
