import numpy as np
import pytest
from PIL import Image

from photograft.errors import DataError, PictureError, UsageError
from photograft.io.images import (
    find_images,
    index_images_by_stem,
    parse_background,
    read_label_map,
    read_mask,
)

BLACK, WHITE, RED, GREEN = (0, 0, 0), (255, 255, 255), (128, 0, 0), (0, 128, 0)


def make_row_image(values, dtype=np.uint8):
    return Image.fromarray(np.array([values], dtype))


def make_palette_image(indices, colors):
    image = make_row_image(indices)
    image.putpalette(np.ravel(colors).tolist())
    return image


def save_labels(image, directory):
    image.save(directory / "labels.png")
    return directory / "labels.png"


@pytest.mark.parametrize(
    ("image", "expected"),
    [
        (make_row_image([0, 90, 255]), [0, 90, 255]),
        (make_row_image([0, 1]), [0, 255]),
        (make_row_image([0, 0]), [0, 0]),
        (make_row_image([False, True], bool), [0, 255]),
        (make_row_image([0, 1], np.uint16), [0, 255]),
        (make_row_image([0, 90 * 257, 65535], np.uint16), [0, 90, 255]),
        (make_row_image([BLACK, WHITE]), [0, 255]),
        (make_row_image([BLACK, RED]), [0, 255]),
        (make_row_image([(9, 9, 9, 0), (1, 2, 3, 90)]), [0, 90]),
        (make_row_image([(*BLACK, 255), (*WHITE, 255)]), [0, 255]),
        (make_palette_image([0, 1], [WHITE, BLACK]), [255, 0]),
        (make_palette_image([0, 1, 2], [BLACK, RED, GREEN]), [0, 255, 255]),
        (make_palette_image([0, 1], [RED, BLACK]), [255, 0]),
        (make_palette_image([0, 1], [GREEN, RED]), [0, 255]),
    ],
)
def test_read_mask_decodes_supported_encodings(tmp_path, image, expected):
    mask = read_mask(save_labels(image, tmp_path))
    assert mask.dtype == np.uint8 and mask.tolist() == [expected]


def test_read_mask_rejects_color_image(tmp_path):
    with pytest.raises(PictureError, match=r"labels\.png is a color image"):
        read_mask(save_labels(make_row_image([RED, GREEN]), tmp_path))


@pytest.mark.parametrize(
    ("image", "expected"),
    [
        (make_row_image([0, 1, 2]), [0, 1, 2]),
        (make_row_image([0, 1, 2], np.uint16), [0, 1, 2]),
        (make_row_image([BLACK, (1, 1, 1), (2, 2, 2)]), [0, 1, 2]),
        (make_row_image([0, 255]), [1, 2]),
        (make_row_image([False, True], bool), [1, 2]),
        (make_palette_image([0, 1, 2], [BLACK, RED, GREEN]), [0, 1, 2]),
        (make_palette_image([0, 1, 2], [BLACK, (128, 128, 128), WHITE]), [0, 1, 2]),
        (make_palette_image([0, 2], [BLACK, (128, 128, 128), WHITE]), [1, 2]),
        (make_palette_image([0, 1, 2], [(2, 2, 2), (1, 1, 1), BLACK]), [2, 1, 0]),
        (make_palette_image([0, 1], [WHITE, BLACK]), [2, 1]),
    ],
)
def test_read_label_map_decodes_supported_encodings(tmp_path, image, expected):
    labels = read_label_map(save_labels(image, tmp_path))
    assert labels.dtype == np.uint8 and labels.tolist() == [expected]


@pytest.mark.parametrize(
    ("image", "values"),
    [
        (make_row_image([0, 128, 255]), "0, 128, 255"),
        (make_row_image([1, 2, 3]), "1, 2, 3"),
        (make_row_image([RED, GREEN]), "#008000, #800000"),
        (make_palette_image([0, 3], [BLACK, RED, RED, GREEN]), "0, 3"),
    ],
)
def test_read_label_map_error_names_file_and_values(tmp_path, image, values):
    with pytest.raises(PictureError, match=rf"labels\.png has the values {values};"):
        read_label_map(save_labels(image, tmp_path))


def create_files(directory, *names):
    for name in names:
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).touch()
    return [directory / name for name in names]


def test_find_images_sorts_and_skips_hidden_and_excluded(tmp_path):
    directory = tmp_path / ".hidden-parent"
    expected = create_files(directory, "a/z.HEIC", "b.JPG", "c.jpg/写 真.png")
    create_files(directory, "._b.JPG", ".cache/a.png", "notes.txt", "out/a.png")
    assert find_images(directory, exclude=[directory / "out"]) == expected


def test_find_images_follows_symlinks_without_cycles(tmp_path):
    create_files(tmp_path, "images/a.png", "elsewhere/b.png")
    (tmp_path / "images/more").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "elsewhere/back").symlink_to(tmp_path / "images")
    assert list(index_images_by_stem(tmp_path / "images")) == ["a", "more/b"]


def test_missing_directory_is_empty_index_but_listing_error(tmp_path):
    assert index_images_by_stem(tmp_path / "none") == {}
    with pytest.raises(UsageError, match="none"):
        find_images(tmp_path / "none")


def test_index_images_by_stem_rejects_duplicate_stems(tmp_path):
    paths = create_files(tmp_path, "a.base.png", "a.jpg", "sub/a.png")
    assert index_images_by_stem(tmp_path) == dict(zip(["a.base", "a", "sub/a"], paths, strict=True))
    create_files(tmp_path, "a.png")
    with pytest.raises(DataError, match=r"a\.jpg and .*a\.png"):
        index_images_by_stem(tmp_path)


def test_parse_background_accepts_colors_and_paths(tmp_path):
    assert parse_background("Red") == (255, 0, 0)
    assert parse_background("#20a0ff") == (32, 160, 255)
    Image.new("RGB", (2, 1), (1, 2, 3)).save(tmp_path / "a.png")
    assert parse_background(str(tmp_path / "a.png")).tolist() == [[[1, 2, 3]] * 2]
    with pytest.raises(UsageError, match="whtie"):
        parse_background("whtie")
