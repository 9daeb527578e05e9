"""The input files of a generated dataset, and the category and composer of each item."""

import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any, Self

from photograft.errors import DataError, UsageError
from photograft.io.coco import CocoDataset, read_coco
from photograft.io.coco_writer import UNLABELED_CATEGORY
from photograft.io.fingerprints import HashedFile, compute_model_digest
from photograft.io.images import find_images
from photograft.progress import Progress

PathLike = str | Path


@dataclass(frozen=True)
class SourceFiles:
    bases_directory: Path
    items_directory: Path
    bases: list[HashedFile]
    items: list[HashedFile]
    annotations: Path | None
    models: list[Path]
    cutter: Path | None
    cut_index_paths: list[Path]
    """The COCO files that `cut --boxes` or `cut --instances` wrote beside the items."""

    @classmethod
    def from_paths(
        cls,
        bases: PathLike,
        items: PathLike,
        annotations: PathLike | None,
        models: PathLike | Sequence[PathLike],
        cutter: PathLike | None,
        exclude: Sequence[Path] = (),
    ) -> Self:
        """Find and hash the images in `bases` and `items`, skipping the directories in `exclude`."""
        bases, items = Path(bases), Path(items)
        item_files = _find_and_hash_images("items", items, [*exclude, bases])
        item_directories = {items, *(file.path.parent for file in item_files)}
        return cls(
            bases,
            items,
            _find_and_hash_images("bases", bases, [*exclude, items]),
            item_files,
            None if annotations is None else Path(annotations),
            [Path(models)] if isinstance(models, PathLike) else [Path(model) for model in models],
            None if cutter is None else Path(cutter),
            sorted(filter(Path.is_file, (directory / "instances.json" for directory in item_directories))),
        )

    @property
    def paths(self) -> list[Path]:
        image_paths = [file.path for file in (*self.bases, *self.items)]
        return [*image_paths, *self.cut_index_paths, *filter(None, [self.annotations])]

    def compute_digests(self) -> dict[str, str]:
        """Return the digest of each input. Messages quote the keys, and journals store them."""
        digests = {f"The base {file.name}": file.digest for file in self.bases}
        index_files = (HashedFile.from_path(path, self.items_directory) for path in self.cut_index_paths)
        digests |= {f"The item {file.name}": file.digest for file in (*self.items, *index_files)}
        if path := self.annotations:
            digests["The file of annotations"] = HashedFile.from_path(path, path.parent).digest
        if self.models:
            digests["A --model"] = " ".join(sorted(map(compute_model_digest, self.models)))
        if self.cutter:
            digests["The cutter"] = compute_model_digest(self.cutter)
        return digests


def _find_and_hash_images(parameter: str, directory: Path, exclude: Sequence[Path]) -> list[HashedFile]:
    paths = find_images(directory, exclude)
    if not paths:
        raise UsageError(
            f"`{parameter}` has no images in {directory}; expected JPEG, PNG, WebP, TIFF or HEIC."
        )
    return [HashedFile.from_path(path, directory) for path in paths]


@dataclass(frozen=True)
class CutIndex:
    """The content of the `instances.json` files that `cut` writes beside its cutouts."""

    image_names: list[str]
    """File names of the images that were cut."""
    category_names: dict[HashedFile, str]
    """The category of each item that is named `<image stem>-<annotation id>`."""


def read_cut_index(sources: SourceFiles, progress: Progress) -> CutIndex:
    cut_index = CutIndex([], {})
    # Deeper files are read last, so that the one nearest to an item takes precedence.
    for path in sorted(sources.cut_index_paths, key=lambda path: len(path.parts)):
        try:
            coco = read_coco(path)
        except DataError as error:
            progress.say(f"No item categories were read from {path}. {error}")
            continue
        cut_index.image_names.extend(image.file_name for image in coco.images)
        if _list_category_entries(coco) == [UNLABELED_CATEGORY]:  # as `cut --instances` writes it
            continue
        names_by_stem = {}
        for image in coco.images:
            for annotation in image.annotations:
                stem = _normalize_name(f"{PurePosixPath(image.file_name).stem}-{annotation.id}")
                names_by_stem[stem] = coco.categories[annotation.category_id]
        for file in sources.items:
            name = names_by_stem.get(_normalize_name(file.path.stem))
            if name and file.path.is_relative_to(path.parent):
                cut_index.category_names[file] = _normalize_name(name)
    return cut_index


@dataclass(frozen=True)
class CategoryTable:
    entries: list[dict[str, Any]]
    """COCO category entries, by ascending id."""
    ids_by_item: dict[HashedFile, int]
    models_by_id: dict[int, Path]
    """The composer directory of each category that is not placed at random."""

    @classmethod
    def from_sources(
        cls,
        sources: SourceFiles,
        cut_index: CutIndex,
        coco: CocoDataset | None,
        model_categories: Mapping[Path, str | None],
        progress: Progress,
    ) -> Self:
        """Assign a category to each item. The ids in `coco` are preserved, and new ids follow the highest."""
        model_categories = {model: name and _normalize_name(name) for model, name in model_categories.items()}
        names_by_item = _assign_category_names(sources, cut_index, model_categories)
        entries, ids_by_name = _list_category_entries(coco) if coco else [], {}
        existing_names = coco.categories.values() if coco else ()
        for name in sorted(set(names_by_item.values())):
            matches = [existing for existing in existing_names if _normalize_name(existing) == name]
            if coco and matches:
                ids_by_name[name] = coco.find_category_id(matches[0])
            else:
                ids_by_name[name] = max([0, *(entry["id"] for entry in entries)]) + 1
                entries.append({"id": ids_by_name[name], "name": name, "supercategory": name})
        models_by_name = _assign_models(model_categories, list(ids_by_name), progress)
        return cls(
            entries,
            {file: ids_by_name[name] for file, name in names_by_item.items()},
            {ids_by_name[name]: model for name, model in models_by_name.items()},
        )

    @property
    def names(self) -> dict[int, str]:
        return {entry["id"]: entry["name"] for entry in self.entries}

    @property
    def item_category_ids(self) -> list[int]:
        return sorted(set(self.ids_by_item.values()))


def _assign_category_names(
    sources: SourceFiles, cut_index: CutIndex, model_categories: Mapping[Path, str | None]
) -> dict[HashedFile, str]:
    """Name each item by `cut_index`, its subdirectory, the only unmatched model, or the items directory."""
    names = {file: _normalize_name(file.name.split("/")[0]) for file in sources.items if "/" in file.name}
    names |= cut_index.category_names
    unmatched_names = [name for name in model_categories.values() if name and name not in names.values()]
    directory_name = _normalize_name(sources.items_directory.resolve().name)
    default_name = unmatched_names[0] if len(unmatched_names) == 1 else directory_name
    return {file: names.get(file, default_name) for file in sources.items}


def _list_category_entries(coco: CocoDataset) -> list[dict[str, Any]]:
    return [
        {"id": category_id, "name": name, "supercategory": coco.supercategories.get(category_id) or name}
        for category_id, name in sorted(coco.categories.items())
    ]


def _assign_models(
    model_categories: Mapping[Path, str | None], item_categories: Sequence[str], progress: Progress
) -> dict[str, Path]:
    """Return the composer directory for each of `item_categories` that has a composer."""
    models_by_name: dict[str, Path] = {}
    for model, name in model_categories.items():
        if name is None and len(model_categories) > 1:
            raise UsageError(
                f"{model} has no category, so it would place all items; "
                "pass it as the only model, or train it with a category."
            )
        # Training on a single-class COCO file stores that class implicitly, so a match cannot be required.
        if name is None or (len(model_categories) == 1 and name not in item_categories):
            return dict.fromkeys(item_categories, model)
        if name in models_by_name:
            raise UsageError(
                f"{models_by_name[name]} and {model} both place '{name}'; pass only one of them."
            )
        if name in item_categories:
            models_by_name[name] = model
        else:
            progress.say(f"{model} is not used, since it places '{name}' and no item has that category.")
    return models_by_name


def _normalize_name(name: str) -> str:
    return unicodedata.normalize("NFC", name)  # macOS may store an accent as a combining character
