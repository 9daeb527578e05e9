"""Reading COCO files: encodings, masks, categories, crowds and file name matching."""

import copy
import json
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis.extra.numpy import array_shapes, arrays

from photograft.errors import DataError, PictureError, UsageError
from photograft.io.coco import read_coco, replace_segmentations
from photograft.io.coco_masks import Rle, compute_rle_area, encode_mask

pytestmark = pytest.mark.filterwarnings("error")

IMAGE = {"id": 0, "file_name": "sub\\café.jpg", "width": 4.0, "height": 3.0}
ANNOTATION = {"id": 7, "image_id": 0, "category_id": 5, "bbox": [1, 0, 1, 3]}
DOCUMENT = {
    "info": {},
    "images": [IMAGE],
    "annotations": [ANNOTATION],
    "categories": [{"id": 5, "name": "car"}],
}
COLUMN = [[0, 255, 0, 0]] * 3


@pytest.fixture
def read_document(tmp_path):
    def read_with_overrides(images_dir=None, **overrides):
        (tmp_path / "instances.json").write_text(json.dumps(DOCUMENT | overrides))
        return read_coco(tmp_path / "instances.json", images_dir)

    return read_with_overrides


def make_image_entries(*names):
    return [{"id": index, "file_name": name} for index, name in enumerate(names)]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_read_coco_accepts_windows_encodings(tmp_path, encoding):
    path = tmp_path / "instances.json"
    path.write_text(json.dumps(DOCUMENT, indent=1, ensure_ascii=False), encoding, newline="\r\n")
    coco = read_coco(path)
    [image] = coco.images
    [annotation] = image.annotations
    assert (coco.document, coco.categories) == (DOCUMENT, {5: "car"})
    assert (image.id, image.file_name, image.size_wh) == (0, "sub/café.jpg", (4, 3))
    assert (annotation.id, annotation.box_xyxy, annotation.is_crowd) == (7, (1, 0, 2, 3), False)


@pytest.mark.parametrize(
    "segmentation",
    [
        [[1, 0, 2, 0, 2, 3, 1, 3]],
        [1, 0, 2, 0, 2, 3, 1, 3],
        [[], [0, 0, 4, 3], [1, 0, 2, 0, 2, 3, 1, 3]],
        {"size": [3, 4], "counts": [3, 3, 6]},
        {"size": [3, 4], "counts": "336"},
    ],
)
def test_segmentation_provides_mask_and_missing_box(read_document, segmentation):
    [annotation] = (
        read_document(annotations=[ANNOTATION | {"segmentation": segmentation, "bbox": []}])
        .images[0]
        .annotations
    )
    assert annotation.decode_mask((4, 3)).tolist() == COLUMN
    assert annotation.box_xyxy == (1, 0, 2, 3)


@pytest.mark.parametrize("segmentation", [None, [], [[]], {}, [[0, 0, 4, 3]], [[9, 9, 1e12, 9, 9, 20]]])
def test_unusable_segmentation_decodes_to_none(read_document, segmentation):
    [annotation] = (
        read_document(annotations=[ANNOTATION | {"segmentation": segmentation}]).images[0].annotations
    )
    assert annotation.decode_mask((4, 3)) is None


@pytest.mark.parametrize(
    ("size", "counts"), [([3, 4], "33"), ([3, 4], [9, 9]), ([3, 4], ""), ([4, 3], [6, 6])]
)
def test_decode_mask_rejects_mismatched_run_lengths(read_document, size, counts):
    coco = read_document(annotations=[ANNOTATION | {"segmentation": {"size": size, "counts": counts}}])
    with pytest.raises(PictureError, match="annotation 7"):
        coco.images[0].annotations[0].decode_mask((4, 3))


@pytest.mark.parametrize(
    ("bbox", "box"), [([-1, 1, 9, 9.5], (-1, 1, 8, 10.5)), ([3, 2, -2, -1], (1, 1, 3, 2))]
)
def test_boxes_are_ordered_but_not_clipped(read_document, bbox, box):
    assert read_document(annotations=[ANNOTATION | {"bbox": bbox}]).images[0].annotations[0].box_xyxy == box


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"images": [IMAGE, IMAGE]}, "2 images with the id 0"),
        ({"annotations": [ANNOTATION] * 2}, "2 annotations with the id 7"),
        ({"annotations": [ANNOTATION | {"image_id": 3}]}, "unlisted image 3"),
        ({"annotations": [ANNOTATION | {"category_id": 3}]}, "unlisted category 3"),
        ({"annotations": [ANNOTATION | {"bbox": [1, 2, 3]}]}, r"annotations\[0\]\.bbox"),
        ({"annotations": [ANNOTATION | {"bbox": None}]}, "no annotation with a bbox"),
        ({"images": None}, "at images"),
    ],
)
def test_read_coco_reports_invalid_structure(read_document, overrides, message):
    with pytest.raises(DataError, match=rf"^The COCO file .*instances\.json .*{message}.*\.$"):
        read_document(**overrides)


@pytest.mark.parametrize("data", [None, b"", b"[]", b'{"images": [', b"\xe9"])
def test_read_coco_rejects_unreadable_file(tmp_path, data):
    if data is not None:
        (tmp_path / "a.json").write_bytes(data)
    with pytest.raises(DataError, match=r"a\.json"):
        read_coco(tmp_path / "a.json")


def test_find_category_id(read_document):
    assert read_document().find_category_id(None) == read_document(categories=[]).find_category_id(None) == 5
    with_unused_parent = read_document(categories=[{"id": 0, "name": "car"}, {"id": 5, "name": "car"}])
    assert with_unused_parent.find_category_id("car") == with_unused_parent.find_category_id(None) == 5
    coco = read_document(
        categories=[{"id": 0, "name": " bus "}, {"id": 5, "name": "car"}],
        annotations=[ANNOTATION, ANNOTATION | {"id": 0, "category_id": 0}],
    )
    assert coco.find_category_id("bus") == 0
    for name in (None, "van"):
        with pytest.raises(UsageError, match="bus, car"):
            coco.find_category_id(name)


def test_validate_size_explains_mismatch(read_document):
    [image] = read_document().images
    image.validate_size((4, 3))
    read_document(images=make_image_entries("a.jpg")).images[0].validate_size((9, 9))
    with pytest.raises(PictureError, match="EXIF rotation"):
        image.validate_size((3, 4))
    with pytest.raises(PictureError, match="is 8 x 6 but the COCO file says 4 x 3;"):
        image.validate_size((8, 6))


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (["a.jpg", "sub/a.jpg"], {"p/a.jpg": 0, "p/sub/a.jpg": 1, "p/b.jpg": None}),
        (["C:\\Users\\me\\a.jpg", "./café.jpg"], {"p/a.jpg": 0, "p/cafe\u0301.jpg": 1}),
        (["train/a.jpg", "test/a.jpg"], {"train/a.jpg": 0, "val/a.jpg": None}),
    ],
)
def test_match_images_uses_longest_path_suffix(read_document, names, expected):
    matches = read_document(images=make_image_entries(*names)).match_images([Path(name) for name in expected])
    assert {path.as_posix(): image.id for path, image in matches.items()} == {
        name: index for name, index in expected.items() if index is not None
    }


def test_match_images_rejects_ambiguous_names(read_document, tmp_path):
    with pytest.raises(DataError, match=r"x/a\.jpg or y/a\.jpg"):
        read_document(images=make_image_entries("x/a.jpg", "y/a.jpg")).match_images([Path("a.jpg")])
    paths = [tmp_path / "a.jpg", tmp_path / "sub/a.jpg"]
    with pytest.raises(DataError, match="could be"):
        read_document(images=make_image_entries("a.jpg")).match_images(paths)
    paths[0].touch()
    assert list(read_document(tmp_path, images=make_image_entries("a.jpg")).match_images(paths)) == paths[:1]


@settings(derandomize=True, deadline=None, max_examples=60, database=None)
@given(arrays(bool, array_shapes(min_dims=2, max_dims=2, max_side=70)))
@pytest.mark.slow
def test_run_length_round_trip(binary_mask):
    mask = np.where(binary_mask, 128, 127).astype(np.uint8)
    rle = json.loads(json.dumps(encode_mask(mask)))
    np.testing.assert_array_equal(Rle(**rle).decode(), binary_mask * 255)
    assert compute_rle_area(rle) == binary_mask.sum()


def test_replace_segmentations_changes_only_masks_and_areas(read_document):
    coco = read_document(annotations=[ANNOTATION | {"id": "7"}, ANNOTATION | {"id": 8}])
    before = copy.deepcopy(coco.document)
    result = replace_segmentations(coco, {7: encode_mask(np.array(COLUMN, np.uint8))})
    assert coco.document == before
    before["annotations"][0] |= {"segmentation": {"size": [3, 4], "counts": "336"}, "area": 3}
    assert result == before


FLAGGED_MASK = ANNOTATION | {"iscrowd": 1, "segmentation": {"size": [3, 4], "counts": [3, 3, 6]}}
POLYGON = ANNOTATION | {"iscrowd": 0, "segmentation": [[1, 0, 2, 0, 2, 3]]}
CVAT_ATTRIBUTES = {"attributes": {"occluded": False}}


@pytest.mark.parametrize(
    ("annotations", "expected"),
    [
        ([FLAGGED_MASK | CVAT_ATTRIBUTES, POLYGON | CVAT_ATTRIBUTES], [False, False]),
        ([FLAGGED_MASK, FLAGGED_MASK], [False, False]),
        ([FLAGGED_MASK, POLYGON], [True, False]),
        ([FLAGGED_MASK, FLAGGED_MASK | {"iscrowd": 0}], [True, False]),
        ([FLAGGED_MASK | {"attributes": {"occluded": False, "iscrowd": True}}], [True]),
        ([ANNOTATION | {"iscrowd": 1}], [True]),
    ],
)
def test_cvat_masks_are_objects_and_crowds_stay_crowds(read_document, annotations, expected):
    coco = read_document(annotations=[entry | {"id": index} for index, entry in enumerate(annotations)])
    assert [annotation.is_crowd for annotation in coco.images[0].annotations] == expected


def test_categories_exclude_only_unused_parents(read_document):
    categories = [
        {"id": 0, "name": "vehicles", "supercategory": "none"},
        {"id": 5.0, "name": "car", "supercategory": "vehicles"},
        {"id": "6", "name": "bus", "supercategory": "vehicles"},
        {"id": 7, "name": "person", "supercategory": "person"},
        {"id": 8, "name": "rider", "supercategory": "person"},
        {"id": 9, "name": "sign", "supercategory": ""},
    ]
    coco = read_document(categories=categories)
    assert coco.categories == {5: "car", 6: "bus", 7: "person", 8: "rider", 9: "sign"}
    assert coco.supercategories == {5: "vehicles", 6: "vehicles", 7: "person", 8: "person"}
    with pytest.raises(UsageError, match=r"one of: bus, car, person, rider, sign\."):
        coco.find_category_id("vehicles")
    assert (
        read_document(categories=categories, annotations=[ANNOTATION | {"category_id": 0}]).categories[0]
        == "vehicles"
    )


def test_require_matches_shows_one_name_from_each_side(read_document):
    with pytest.raises(DataError, match=r"lists 'a\.jpg'.*include 'b\.png'"):
        read_document(images=make_image_entries("a.jpg")).require_matches([Path("b.png")])
