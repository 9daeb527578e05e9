"""Reads COCO instance files, including the variants that annotation tools export."""

import json
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path, PurePath, PurePosixPath
from typing import Annotated, Any

import numpy as np
from pydantic import (
    BaseModel,
    ConfigDict,
    Discriminator,
    Field,
    FiniteFloat,
    Tag,
    ValidationError,
    field_validator,
)

from photograft.errors import DataError, PictureError, UsageError
from photograft.io.coco_masks import (
    Polygons,
    Rle,
    Segmentation,
    compute_rle_area,
    compute_segmentation_box,
    decode_mask,
    filter_polygons,
)

_AnySegmentation = Annotated[
    Annotated[Polygons, Tag("polygons")] | Annotated[Rle, Tag("rle")],
    Discriminator(lambda value: "rle" if isinstance(value, dict) else "polygons"),
]


class CategoryEntry(BaseModel):
    model_config = ConfigDict(coerce_numbers_to_str=True, str_strip_whitespace=True)

    id: int
    name: str
    supercategory: str | None = None

    @field_validator("supercategory", mode="before")
    @classmethod
    def _discard_non_string(cls, value: Any) -> str | None:
        return value if isinstance(value, str) else None


class ImageEntry(BaseModel):
    id: int
    file_name: str = Field(min_length=1)
    width: FiniteFloat | None = None
    height: FiniteFloat | None = None


class AnnotationEntry(BaseModel):
    id: int
    image_id: int
    category_id: int | None = None
    bbox: tuple[FiniteFloat, FiniteFloat, FiniteFloat, FiniteFloat] | None = None
    segmentation: _AnySegmentation | None = None
    iscrowd: bool | None = None
    attributes: Any = None

    @field_validator("bbox", "segmentation", mode="before")
    @classmethod
    def _convert_empty_to_none(cls, value: Any) -> Any:
        return value or None

    @field_validator("segmentation", mode="before")
    @classmethod
    def _wrap_single_polygon(cls, value: Any) -> Any:
        return [value] if isinstance(value, list) and value and isinstance(value[0], int | float) else value


class CocoFile(BaseModel):
    """The fields of a COCO file that are read, in every form that they may take."""

    images: list[ImageEntry]
    annotations: list[AnnotationEntry]
    categories: list[CategoryEntry] = []


@dataclass(frozen=True)
class CocoAnnotation:
    """One object. `box_xyxy` is not clipped: it may extend beyond the image, or have no area."""

    id: int
    category_id: int
    box_xyxy: tuple[float, float, float, float]
    is_crowd: bool
    segmentation: Segmentation | None = field(default=None, repr=False)

    def decode_mask(self, size_wh: tuple[int, int]) -> np.ndarray | None:
        """Return uint8 (H, W) of 0 and 255, or None if the segmentation is missing or covers no pixel."""
        if self.segmentation is None:
            return None
        try:
            mask = decode_mask(self.segmentation, size_wh)
        except ValueError as error:
            raise PictureError(
                f"The mask of annotation {self.id} does not match its image ({error}); export it again."
            ) from error
        return mask if mask.any() else None


@dataclass(frozen=True)
class CocoImage:
    """One image entry, with its annotations that have a bbox or a segmentation."""

    id: int
    file_name: str
    size_wh: tuple[int, int] | None
    annotations: list[CocoAnnotation]

    def list_instances(self, category_id: int | None) -> list[CocoAnnotation]:
        """Return the annotations of `category_id` that are not crowd regions."""
        return [
            entry for entry in self.annotations if entry.category_id == category_id and not entry.is_crowd
        ]

    def validate_size(self, size_wh: tuple[int, int]) -> None:
        """Raise `PictureError` unless the annotated size equals `size_wh`, the size of the upright image."""
        width, height = size_wh
        if self.size_wh is None or self.size_wh == (width, height):
            return
        advice = (
            ", so it was probably annotated without its EXIF rotation; annotate an upright copy"
            if self.size_wh == (height, width)
            else "; use the image at its annotated size"
        )
        raise PictureError(
            f"{self.file_name} is {width} x {height} but the COCO file says "
            f"{self.size_wh[0]} x {self.size_wh[1]}{advice}."
        )


@dataclass(frozen=True)
class CocoDataset:
    """A validated COCO file. `document` is its unmodified JSON.

    `categories` excludes unused parent categories. `supercategories` has the ids that name a supercategory.
    """

    categories: dict[int, str]
    images: list[CocoImage]
    document: dict[str, Any] = field(repr=False)
    image_directory: Path | None = None
    supercategories: dict[int, str] = field(default_factory=dict)

    @property
    def unlocated_count(self) -> int:
        """The number of annotations that `images` omits because they have no bbox and no segmentation."""
        return len(self.document["annotations"]) - sum(len(image.annotations) for image in self.images)

    def find_category_id(self, name: str | None) -> int:
        """Return the id of category `name`. None selects the only category, or the only annotated one."""
        ids = [key for key, category in self.categories.items() if name is None or category == name]
        if len(ids) > 1:
            used_ids = {annotation.category_id for image in self.images for annotation in image.annotations}
            ids = [key for key in ids if key in used_ids] or ids
        if len(ids) == 1:
            return ids[0]
        if ids and name is not None:
            raise DataError(f"The COCO file has several categories called '{name}'; merge or rename them.")
        problem = "several categories" if name is None else f"no category '{name}'"
        names = ", ".join(sorted(set(self.categories.values())))
        raise UsageError(f"The COCO file has {problem}; set `category` to one of: {names}.")

    def match_images(self, paths: Sequence[Path]) -> dict[Path, CocoImage]:
        """Map each path to the entry with the longest common path suffix, omitting paths that have none."""
        names = [image.file_name for image in self.images]
        if self.image_directory is not None:
            # A name that resolves to a file in the directory excludes other files with the same basename.
            directory = self.image_directory.absolute()
            names = [str(directory / name) if (directory / name).is_file() else name for name in names]
        return {path: self.images[index] for path, index in _match_paths(paths, names).items()}

    def require_matches(self, paths: Sequence[Path]) -> dict[Path, CocoImage]:
        """As `match_images`, but raise `DataError` with one name from each side if no path has an entry."""
        if matches := self.match_images(paths):
            return matches
        if not self.images:
            raise DataError("The COCO file has an empty 'images' list; export it again.")
        input_example = f"the image files include '{paths[0]}'" if paths else "no image files were found"
        raise DataError(
            f"No file_name in the COCO file matches an image file: it lists '{self.images[0].file_name}', "
            f"but {input_example}. Correct the file names, or use the COCO file of these images."
        )


def read_coco(path: str | Path, image_directory: Path | None = None) -> CocoDataset:
    """Read and validate a COCO file whose file names are relative to `image_directory`, if that is known."""
    document = _read_json(Path(path))
    try:
        file = CocoFile.model_validate(document)
    except ValidationError as error:
        first_error = error.errors()[0]
        location = "".join(f"[{key}]" if isinstance(key, int) else f".{key}" for key in first_error["loc"])
        reason = (
            "Input should be a JSON object" if first_error["type"] == "model_type" else first_error["msg"]
        )
        raise _make_format_error(
            path, f"is not valid at {location[1:] or 'the top level'} ({reason})"
        ) from error

    for kind in ("images", "annotations", "categories"):
        for entry_id, count in Counter(entry.id for entry in getattr(file, kind)).most_common(1):
            if count > 1:
                raise _make_format_error(path, f"has {count} {kind} with the id {entry_id}")

    parent_ids = _find_unused_parent_ids(file)
    class_entries = [entry for entry in file.categories if entry.id not in parent_ids]
    categories = {entry.id: entry.name for entry in class_entries} or _infer_categories(file)
    supercategories = {entry.id: entry.supercategory for entry in class_entries if entry.supercategory}
    crowd_ids = _find_crowd_ids(file.annotations)
    default_category_id = next(iter(categories)) if len(categories) == 1 else None
    images = {entry.id: _parse_image(entry) for entry in file.images}
    for entry in file.annotations:
        category_id = default_category_id if entry.category_id is None else entry.category_id
        if entry.image_id not in images:
            raise _make_format_error(
                path, f"puts annotation {entry.id} on the unlisted image {entry.image_id}"
            )
        if category_id is None or category_id not in categories:
            raise _make_format_error(path, f"gives annotation {entry.id} the unlisted category {category_id}")
        try:
            annotation = _parse_annotation(entry, category_id, entry.id in crowd_ids)
        except ValueError as error:
            raise _make_format_error(
                path, f"has a damaged mask in annotation {entry.id} ({error})"
            ) from error
        if annotation:
            images[entry.image_id].annotations.append(annotation)
    if file.annotations and not any(image.annotations for image in images.values()):
        raise _make_format_error(path, "has no annotation with a bbox or a segmentation")
    return CocoDataset(categories, list(images.values()), document, image_directory, supercategories)


def replace_segmentations(coco: CocoDataset, rles: Mapping[int, dict[str, Any]]) -> dict[str, Any]:
    """Return a copy of the document with `rles` (`encode_mask` results by annotation id) and areas."""
    annotations = []
    for annotation in coco.document["annotations"]:
        rle = rles.get(AnnotationEntry.model_validate(annotation).id)  # the document may store 7 as "7"
        annotations.append(
            annotation | {"segmentation": rle, "area": compute_rle_area(rle)} if rle else annotation
        )
    return coco.document | {"annotations": annotations}


def _read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except OSError as error:
        raise DataError(
            f"The COCO file {path} cannot be opened ({error.strerror}); check the path."
        ) from error
    except ValueError as error:
        raise _make_format_error(path, f"is not JSON in UTF-8 ({error})") from error


def _make_format_error(path: str | Path, problem: str) -> DataError:
    return DataError(f"The COCO file {path} {problem}; correct it or export it again.")


def _find_unused_parent_ids(file: CocoFile) -> set[int]:
    """Return the ids of categories that have no annotations and only group others, as Roboflow's id 0."""
    used_ids = {entry.category_id for entry in file.annotations}
    parent_names = {entry.supercategory for entry in file.categories}
    return {
        entry.id
        for entry in file.categories
        # A category that is its own supercategory, such as COCO's "person", is a class.
        if entry.id not in used_ids and entry.name in parent_names and entry.supercategory != entry.name
    }


def _find_crowd_ids(entries: Sequence[AnnotationEntry]) -> set[int]:
    """Return the ids of the annotations whose `iscrowd` denotes a group of objects.

    CVAT's exporter, Datumaro, sets `iscrowd` on every RLE mask. CVAT adds `attributes.occluded` to every
    shape. Without attributes, such an export is recognized only if it consists entirely of flagged masks.
    """
    has_only_flagged_masks = all(entry.iscrowd and isinstance(entry.segmentation, Rle) for entry in entries)

    def is_single_object(entry: AnnotationEntry) -> bool:
        attributes = entry.attributes if isinstance(entry.attributes, dict) else {}
        if attributes.get("iscrowd") is True:  # a checkbox attribute that the annotator set
            return False
        return has_only_flagged_masks or ("occluded" in attributes and isinstance(entry.segmentation, Rle))

    return {entry.id for entry in entries if entry.iscrowd and not is_single_object(entry)}


def _infer_categories(file: CocoFile) -> dict[int, str]:
    """Return categories named by their ids, for a file that lists none."""
    ids = {entry.category_id for entry in file.annotations if entry.category_id is not None}
    return {key: str(key) for key in sorted(ids or {1})}


def _parse_image(entry: ImageEntry) -> CocoImage:
    file_name = PurePosixPath(entry.file_name.replace("\\", "/")).as_posix()
    size_wh = (round(entry.width), round(entry.height)) if entry.width and entry.height else None
    return CocoImage(entry.id, file_name, size_wh, [])


def _parse_annotation(entry: AnnotationEntry, category_id: int, is_crowd: bool) -> CocoAnnotation | None:
    """Return None for an entry with no location, such as a caption or an unfinished polygon."""
    segmentation = entry.segmentation
    if isinstance(segmentation, list):
        segmentation = filter_polygons(segmentation) or None
    if segmentation is not None and not (entry.bbox and entry.bbox[2] and entry.bbox[3]):
        box = compute_segmentation_box(segmentation)
    elif entry.bbox:
        x, y, width, height = entry.bbox  # negative for a box dragged up or to the left
        box = min(x, x + width), min(y, y + height), max(x, x + width), max(y, y + height)
    else:
        return None
    return CocoAnnotation(entry.id, category_id, box, is_crowd, segmentation)


def _match_paths(paths: Sequence[Path], names: Sequence[str]) -> dict[Path, int]:
    """Map each path to the index of the name with the longest common suffix of path components."""
    name_parts = [_split_path(PurePath(name)) for name in names]
    indices_by_suffix = defaultdict(list)
    for index, parts in enumerate(name_parts):
        for suffix in _list_suffixes(parts):
            indices_by_suffix[suffix].append(index)

    candidates = []
    max_lengths: dict[int, int] = defaultdict(int)
    for path in dict.fromkeys(paths):
        suffixes = _list_suffixes(_split_path(path.absolute()))
        if suffix := next((suffix for suffix in suffixes if suffix in indices_by_suffix), ()):
            exact_indices = [index for index in indices_by_suffix[suffix] if name_parts[index] == suffix]
            indices = exact_indices or indices_by_suffix[suffix]
            candidates.append((path, len(suffix), indices))
            for index in indices:
                max_lengths[index] = max(max_lengths[index], len(suffix))

    paths_by_index: dict[int, Path] = {}
    for path, length, indices in candidates:
        if any(max_lengths[index] > length for index in indices):
            continue  # the same basename in a directory that was not annotated
        if len(indices) > 1:
            raise DataError(
                f"{path} could be the annotated image {names[indices[0]]} or {names[indices[1]]}; "
                "list each image once, with its directory in file_name."
            )
        if (other_path := paths_by_index.setdefault(indices[0], path)) != path:
            raise DataError(
                f"The annotated image {names[indices[0]]} could be {other_path} or {path}; "
                "include its directory in file_name."
            )
    return {path: index for index, path in paths_by_index.items()}


def _split_path(path: PurePath) -> tuple[str, ...]:
    # macOS may store file names in decomposed Unicode form (NFD).
    return tuple(unicodedata.normalize("NFC", part) for part in path.parts)


def _list_suffixes(parts: tuple[str, ...]) -> list[tuple[str, ...]]:
    """Return every suffix of `parts`, longest first."""
    return [parts[start:] for start in range(len(parts))]
