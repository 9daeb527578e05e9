"""Scene generation: each image is a deterministic function of the inputs, the settings and its index."""

import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from photograft.device import validate_device
from photograft.errors import UsageError
from photograft.generation.assets import BaseAsset, ItemAsset, ItemLoader, validate_bases
from photograft.generation.options import format_option
from photograft.generation.patches import PatchStack
from photograft.generation.placement import ComposerPatchSampler, propose_random_patches
from photograft.generation.settings import SceneSettings
from photograft.generation.sources import CategoryTable, SourceFiles, read_cut_index
from photograft.generation.split import TRAIN, VAL, assign_source_ids, assign_splits, get_split
from photograft.image.geometry import get_image_size
from photograft.io.coco import read_coco
from photograft.io.coco_writer import CocoEntry
from photograft.io.fingerprints import HashedFile
from photograft.progress import Progress
from photograft.structures import Label

if TYPE_CHECKING:
    from photograft.composer import Composer

_COMPOSER_LOCK = threading.Lock()


@dataclass(frozen=True, eq=False)
class GeneratedScene:
    pixels: np.ndarray = field(repr=False)
    """(H, W, 3) uint8."""
    labels: list[Label]
    base_name: str


@dataclass(frozen=True)
class _SplitAssets:
    bases: list[BaseAsset]
    items_by_category: dict[int, list[ItemAsset]]

    @cached_property
    def category_ids_by_item(self) -> dict[str, int]:
        return {
            item.file.name: category_id
            for category_id, items in self.items_by_category.items()
            for item in items
        }


class SceneGenerator:
    """Validates every input on construction. Thread-safe, and picklable for worker processes."""

    def __init__(
        self,
        sources: SourceFiles,
        settings: SceneSettings,
        device: str,
        progress: Progress,
        cutter_quality: str | None = None,
    ) -> None:
        self.settings, self._device = settings, device
        self._composers: dict[Path, Composer] = {}
        validate_device(device)
        coco = read_coco(sources.annotations, sources.bases_directory) if sources.annotations else None
        model_categories = {model: self._get_composer(model).category for model in sources.models}
        cut_index = read_cut_index(sources, progress)
        self.source_ids = assign_source_ids(sources, cut_index)
        self.categories = CategoryTable.from_sources(sources, cut_index, coco, model_categories, progress)
        bases = validate_bases(sources.bases, coco, settings.size, progress)
        max_side = max(max(base.output_wh) for base in bases)
        loader = ItemLoader(sources.cutter, cutter_quality, device, settings.min_confidence, max_side)
        items = loader.load_items(sources.items, progress)
        self._splits = self._split_assets(bases, items)
        self._report_assets(progress)
        self._report_unused_options(sources.cutter, any(item.used_cutter for item in items), progress)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_composers": {}}

    def group_by_base(self, indices: Iterable[int], max_group_size: int) -> list[list[int]]:
        """Partition `indices` into groups that `generate_scenes` accepts."""
        indices_by_base: dict[BaseAsset, list[int]] = {}
        for index in indices:
            indices_by_base.setdefault(self.get_base(index), []).append(index)
        # Sorting gives round-robin order, so that an interrupted run has used its bases evenly.
        return sorted(
            group[start : start + max_group_size]
            for group in indices_by_base.values()
            for start in range(0, len(group), max_group_size)
        )

    def generate_scenes(self, indices: Sequence[int]) -> Iterator[GeneratedScene]:
        """Yield the scenes of `indices`, which share a base. It is loaded, and encoded, only once."""
        settings, (assets, base_asset) = self.settings, self._get_assets(indices[0])
        base, category_ids = base_asset.load(), list(assets.items_by_category)
        size_wh = get_image_size(base.pixels)

        @cache
        def get_sampler(model: Path) -> ComposerPatchSampler:
            return ComposerPatchSampler(self._get_composer(model), base, settings)

        for index in indices:
            (rng, item_count), stack = self._seed_scene(index), PatchStack(settings.min_visible)
            for category_index in rng.integers(len(category_ids), size=item_count):
                category_id = category_ids[category_index]
                items = assets.items_by_category[category_id]
                if model := self.categories.models_by_id.get(category_id):
                    candidates = get_sampler(model).propose_patches(items, category_id, stack.patches, rng)
                else:
                    candidates = propose_random_patches(items, category_id, size_wh, settings, rng)
                for patch in candidates:
                    if stack.add_patch(patch):
                        break
            pixels = stack.render_image(base.rgb, rng if settings.blend == "varied" else None)
            yield GeneratedScene(pixels, stack.compute_labels(base.labels), base_asset.file.name)

    def get_base(self, index: int) -> BaseAsset:
        return self._get_assets(index)[1]

    def count_requested_items(self, index: int) -> int:
        return self._seed_scene(index)[1]

    def is_consistent(self, index: int, base_name: str, annotations: Sequence[CocoEntry]) -> bool:
        """Return whether a stored image has the base, the items and the categories that `index` may have."""
        assets, base = self._get_assets(index)
        base_kinds = {(annotation.category_id, annotation.is_crowd) for annotation in base.annotations}
        return base_name == base.file.name and all(
            assets.category_ids_by_item.get(entry["item"]) == entry["category_id"]
            if "item" in entry
            else (entry["category_id"], bool(entry["iscrowd"])) in base_kinds
            for entry in annotations
        )

    def _seed_scene(self, index: int) -> tuple[np.random.Generator, int]:
        """Return the image's random generator and its first draw, the item count."""
        rng = np.random.default_rng([self.settings.seed % 2**64, index])
        return rng, int(rng.integers(*self.settings.per_picture, endpoint=True))

    def _get_assets(self, index: int) -> tuple[_SplitAssets, BaseAsset]:
        split, index_in_split = get_split(index, self.settings.val)
        assets = self._splits[split]
        return assets, assets.bases[index_in_split % len(assets.bases)]

    def _get_composer(self, model: Path) -> Composer:
        from photograft.composer import Composer

        with _COMPOSER_LOCK:
            if model not in self._composers:
                self._composers[model] = Composer.load(model, device=self._device)
            return self._composers[model]

    def _split_assets(
        self, bases: Sequence[BaseAsset], items: Sequence[ItemAsset]
    ) -> dict[str, _SplitAssets]:
        val_fraction, seed = self.settings.val, self.settings.seed
        splits_by_file: Mapping[HashedFile, str] = {}
        if val_fraction:
            groups: list[Sequence[BaseAsset | ItemAsset]] = [bases, *self._group_by_category(items).values()]
            file_groups = [[asset.file for asset in group] for group in groups]
            splits_by_file = assign_splits(self.source_ids, file_groups, val_fraction, seed)
        order = np.random.default_rng(seed % 2**64).permutation(len(bases)).tolist()
        bases = [bases[index] for index in order]
        splits = {}
        for split in (TRAIN, VAL) if val_fraction else (TRAIN,):
            split_bases = [base for base in bases if splits_by_file.get(base.file, TRAIN) == split]
            split_items = [item for item in items if splits_by_file.get(item.file, TRAIN) == split]
            if not (split_bases and split_items):
                raise UsageError(
                    f"`val={val_fraction}` leaves the {split} split empty: there are too few "
                    f"{'items of a category' if split_bases else 'bases'} from distinct source images."
                )
            splits[split] = _SplitAssets(split_bases, self._group_by_category(split_items))
        return splits

    def _group_by_category(self, items: Iterable[ItemAsset]) -> dict[int, list[ItemAsset]]:
        """Group `items` by ascending category id, omitting empty categories."""
        groups: dict[int, list[ItemAsset]] = {}
        for item in items:
            groups.setdefault(self.categories.ids_by_item[item.file], []).append(item)
        return dict(sorted(groups.items()))

    def _report_assets(self, progress: Progress) -> None:
        def format_counts(counts: list[int]) -> str:
            return " + ".join(map(str, counts)) + " (train + val)" * (len(counts) > 1)

        splits = self._splits.values()
        progress.say(f"Bases: {format_counts([len(assets.bases) for assets in splits])}.")
        for category_id in self.categories.item_category_ids:
            model = self.categories.models_by_id.get(category_id)
            counts = [len(assets.items_by_category.get(category_id, ())) for assets in splits]
            progress.say(
                f"Items of '{self.categories.names[category_id]}': {format_counts(counts)}, "
                f"placed {f'by {model}' if model else 'at random'}."
            )

    def _report_unused_options(self, cutter: Path | None, used_cutter: bool, progress: Progress) -> None:
        models_by_id = self.categories.models_by_id
        causes: dict[str, str] = {}
        if not models_by_id:
            causes |= dict.fromkeys(("relight", "shadow"), "no composer places an item")
        if models_by_id.keys() >= set(self.categories.item_category_ids):
            causes |= dict.fromkeys(("scale", "rotate"), "a composer places every item")
        if not used_cutter:
            causes |= dict.fromkeys(("cutter", "min_confidence"), "every usable item has an alpha channel")
        for name, value in (self.settings.model_dump(exclude_defaults=True) | {"cutter": cutter}).items():
            if name in causes and value is not None:
                progress.say(f"{format_option(name, value)} has no effect, since {causes[name]}.")
