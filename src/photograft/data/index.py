"""Indexes a composer's dataset directory: which files exist, and which belong to one example."""

import re
from dataclasses import dataclass, field
from pathlib import Path

from pydantic import BaseModel, FiniteFloat, PositiveInt, TypeAdapter, ValidationError

from photograft.errors import DataError
from photograft.io.coco import CocoDataset, CocoImage, read_coco
from photograft.io.images import find_images, index_images_by_stem

COCO_FILE = "instances.json"
AZIMUTHS_FILE = "azimuths.json"
_MIN_VIEW_COUNT = 8

ViewFiles = dict[float, Path]
"""One object's images by azimuth, in degrees from 0 to 360."""


class AzimuthEntry(BaseModel):
    """The entry of `azimuths.json` for one file stem. Angles are in degrees."""

    base: FiniteFloat | None = None
    """Azimuth of the base, and therefore of the item in the composite."""
    item: FiniteFloat | None = None
    object: str | None = None
    """The item's directory in `views/items`."""
    symmetry: PositiveInt = 1
    """Order of the base's rotational symmetry."""


@dataclass(frozen=True)
class ViewIndex:
    """The images whose azimuth is known: `views/` by object name, and `azimuths.json` by file stem."""

    items: dict[str, ViewFiles]
    bases: dict[str, ViewFiles]
    azimuths: dict[str, AzimuthEntry]

    def list_files(self, directory: Path) -> list[Path]:
        paths = [path for files in (*self.items.values(), *self.bases.values()) for path in files.values()]
        return paths + [directory / AZIMUTHS_FILE] * bool(self.azimuths)


@dataclass(frozen=True)
class ExampleFiles:
    """The files and annotations of one composite."""

    composite: Path
    mask: Path | None = None
    base: Path | None = None
    item: Path | None = None
    base_layer: Path | None = None
    item_layer: Path | None = None
    coco_image: CocoImage | None = None
    azimuth: float | None = None


@dataclass(frozen=True)
class DatasetIndex:
    """The contents of a dataset directory. Unpaired images belong to no composite."""

    entries: list[ExampleFiles]
    unpaired_bases: list[Path]
    unpaired_items: list[Path]
    category: str | None
    category_id: int | None = None
    summary_lines: list[str] = field(default_factory=list)
    """Messages that tell the user what was found and how it will be used."""
    bases: dict[str, Path] = field(default_factory=dict)
    """Every image in `bases/`, by stem."""
    views: ViewIndex | None = None

    def list_files(self, directory: Path) -> list[Path]:
        """Return every file that training reads from `directory`."""
        paths = [value for files in self.entries for value in vars(files).values() if isinstance(value, Path)]
        return (
            paths
            + self.unpaired_bases
            + self.unpaired_items
            + (self.views.list_files(directory) if self.views else [])
            + [directory / COCO_FILE] * (self.category_id is not None)
        )


def index_dataset(directory: Path, category: str | None, has_cutter: bool) -> DatasetIndex:
    """Index a directory that has `composites/`, or `images/` with a COCO file. No image is decoded."""
    if (directory / "composites").is_dir():
        return _index_composites(directory, category, has_cutter)
    if (directory / COCO_FILE).is_file() and (directory / "images").is_dir():
        return _index_coco(directory, category)
    if (directory / "train" / "composites").is_dir():
        raise DataError(f"{directory} holds splits, not examples; use {directory / 'train'}.")
    raise DataError(
        f"{directory} has no composites/, nor images/ with {COCO_FILE}; put the images in one of them."
    )


def _index_composites(directory: Path, category: str | None, has_cutter: bool) -> DatasetIndex:
    composites, masks, bases, items, layers = (
        index_images_by_stem(directory / name) for name in ("composites", "masks", "bases", "items", "layers")
    )
    if not composites:
        raise DataError(
            f"There are no images in {directory / 'composites'}; add images that show base and item together."
        )
    views = index_views(directory)
    azimuths = {stem: entry.base for stem, entry in views.azimuths.items()} if views else {}
    entries = [
        ExampleFiles(
            path,
            masks.get(stem),
            bases.get(stem),
            items.get(stem),
            layers.get(f"{stem}.base"),
            layers.get(f"{stem}.item"),
            azimuth=azimuths.get(stem),
        )
        for stem, path in composites.items()
    ]
    label_map_count = sum(files.mask is not None for files in entries)
    difference_count = sum(files.mask is None and files.base is not None for files in entries)
    if not (label_map_count or difference_count or has_cutter):
        raise DataError(
            f"Nothing in {directory} locates the items; add label maps to masks/ or images without "
            "the item to bases/, named like the composites, or set `cutter`."
        )
    unpaired_bases, unpaired_items = (
        [path for stem, path in paths.items() if stem not in composites] for paths in (bases, items)
    )
    counts_by_source = {
        "label maps": label_map_count,
        "the difference from their bases": difference_count,
        "the cutter": (len(entries) - label_map_count - difference_count) * has_cutter,
    }
    mask_sources = ", ".join(f"{source} ({count})" for source, count in counts_by_source.items() if count)
    summary_lines = [
        f"Found {len(entries)} composites, {len(bases)} bases, {len(items)} items and {len(layers)} layers.",
        f"Masks come from {mask_sources}.",
        _describe_pairing(sum(bool(files.base or files.base_layer) for files in entries), len(entries)),
    ]
    if views:
        summary_lines.append(
            f"View synthesis trains on views of {len(views.items)} items and {len(views.bases)} bases."
        )
    return DatasetIndex(
        entries,
        unpaired_bases,
        unpaired_items,
        category,
        summary_lines=summary_lines,
        bases=bases,
        views=views,
    )


def _index_coco(directory: Path, category: str | None) -> DatasetIndex:
    coco = read_coco(directory / COCO_FILE, directory / "images")
    category_id = coco.find_category_id(category)
    name, matches = coco.categories[category_id], coco.require_matches(find_images(directory / "images"))
    entries, unpaired_bases, instances, crowd_count = [], [], [], 0
    for path, image in matches.items():
        annotations = [
            annotation for annotation in image.annotations if annotation.category_id == category_id
        ]
        crowd_count += sum(annotation.is_crowd for annotation in annotations)
        if image_instances := image.list_instances(category_id):
            entries.append(ExampleFiles(path, coco_image=image))
            instances += image_instances
        elif not annotations:
            unpaired_bases.append(path)
    if not entries:
        raise DataError(
            f"No image in {directory / 'images'} has a single '{name}': "
            f"{_describe_missing_instances(coco, category_id, crowd_count)}."
        )
    unpaired_bases += index_images_by_stem(directory / "bases").values()
    box_count = sum(annotation.segmentation is None for annotation in instances)
    summary_lines = [
        f"Found {len(instances)} of '{name}' in {len(entries)} images, and {len(unpaired_bases)} images "
        f"with none; {crowd_count} crowd regions are left out.",
        f"Masks come from the annotations ({len(instances) - box_count}) "
        f"and from boxes, by the cutter ({box_count}).",
        _describe_pairing(0, len(entries)),
    ]
    if missing_count := len(coco.images) - len(matches):
        summary_lines.append(f"{missing_count} images that {COCO_FILE} lists are not in images/.")
    if coco.unlocated_count:
        summary_lines.append(
            f"{coco.unlocated_count} annotations with no bbox and no segmentation are left out."
        )
    unpaired_items = list(index_images_by_stem(directory / "items").values())
    return DatasetIndex(entries, unpaired_bases, unpaired_items, name, category_id, summary_lines)


def _describe_missing_instances(coco: CocoDataset, category_id: int, matched_crowd_count: int) -> str:
    """Return the cause and the fix when no matched image has a single instance of `category_id`."""
    for image in coco.images:
        if image.list_instances(category_id):
            return (
                f"{COCO_FILE} has them only on missing images, such as '{image.file_name}'; add those images"
            )
    if matched_crowd_count:
        return (
            f"its {matched_crowd_count} annotations are all crowd regions (iscrowd=1); "
            "set iscrowd to 0 on those that mark one object"
        )
    return f"{COCO_FILE} has no instance of that category; annotate some, or change `category`"


def _describe_pairing(paired_count: int, total_count: int) -> str:
    if paired_count == total_count:
        return "Training is paired: each composite has its own base."
    method = "the item is cut out of its composite, and the region behind it is inpainted"
    if paired_count:
        return f"Training is paired for {paired_count} and unpaired for the rest: {method}."
    return f"Training is unpaired: {method}."


def index_views(directory: Path) -> ViewIndex | None:
    """Index `views/` and `azimuths.json`. Return None if `directory` has no `views/`."""
    if not (directory / "views").is_dir():
        return None
    items, bases = (_index_object_views(directory / "views" / role) for role in ("items", "bases"))
    for name, files in items.items():
        if len(files) < _MIN_VIEW_COUNT:
            raise DataError(
                f"{directory / 'views/items' / name} has {len(files)} views; "
                f"provide at least {_MIN_VIEW_COUNT}, spread over 360 degrees."
            )
    return ViewIndex(items, bases, _read_azimuths(directory / AZIMUTHS_FILE))


def _index_object_views(directory: Path) -> dict[str, ViewFiles]:
    files_by_object: dict[str, ViewFiles] = {}
    for stem, path in index_images_by_stem(directory).items():
        name, _, degrees = stem.rpartition("/")
        if not (name and re.fullmatch(r"-?\d+(\.\d+)?", degrees)):
            raise DataError(
                f"{path} is not named for its azimuth; use the form {directory / 'OBJECT/090.png'}."
            )
        files_by_object.setdefault(name, {})[float(degrees) % 360] = path
    if not files_by_object:
        raise DataError(
            f"There are no views in {directory}; add some, or remove views/ to train without view synthesis."
        )
    return files_by_object


def _read_azimuths(path: Path) -> dict[str, AzimuthEntry]:
    if not path.exists():
        return {}
    try:
        return TypeAdapter(dict[str, AzimuthEntry]).validate_json(path.read_text("utf-8-sig"))
    except ValidationError as error:
        first_error = error.errors()[0]
        location = ".".join(map(str, first_error["loc"])) or "the top level"
        raise DataError(f"{path} is not valid at {location} ({first_error['msg']}); correct it.") from error
    except (OSError, ValueError) as error:
        raise DataError(f"{path} cannot be read ({error}); save it again in UTF-8.") from error
