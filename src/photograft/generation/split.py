"""Group-wise train/val splitting: files that derive from the same source image share a split."""

import hashlib
import math
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import PurePosixPath

from photograft.generation.sources import CutIndex, SourceFiles
from photograft.io.fingerprints import HashedFile

TRAIN, VAL = "train", "val"
# Roboflow exports street.jpg and each of its augmented copies as street_jpg.rf.<hash>.jpg.
_ROBOFLOW_SUFFIX = re.compile(r"(_(jpe?g|png|bmp|webp|tiff?|heic|avif))?\.rf\..+", re.IGNORECASE)


def count_val_images(count: int, val_fraction: float) -> int:
    return math.floor(count * val_fraction + 0.5)


def get_split(index: int, val_fraction: float) -> tuple[str, int]:
    """Return the split of image `index` and its index within that split, independently of the image count."""
    val_index = count_val_images(index, val_fraction)
    is_val = count_val_images(index + 1, val_fraction) > val_index
    return (VAL, val_index) if is_val else (TRAIN, index - val_index)


def assign_source_ids(sources: SourceFiles, cut_index: CutIndex) -> dict[HashedFile, str]:
    """Give the same id to files with equal stem or content, and to their `cut --boxes` cutouts."""
    files = [*sources.bases, *sources.items]
    image_stems = set(map(_get_source_stem, [*(file.name for file in sources.bases), *cut_index.image_names]))

    # Union-find over stems and digests. Digests get a leading slash, which no stem contains.
    parents: dict[str, str] = {}

    def find_root(node: str) -> str:
        while (parent := parents.get(node, node)) != node:
            node = parent
        return node

    for file in files:
        stem = _get_source_stem(file.name)
        if (stem_without_id := re.sub(r"-\d+$", "", stem)) in image_stems:
            stem = stem_without_id
        root, child = sorted((find_root(stem), find_root(f"/{file.digest}")))
        parents[child] = root
    return {file: find_root(f"/{file.digest}") for file in files}


def select_val_sources(groups: Iterable[Collection[str]], val_fraction: float, seed: int) -> set[str]:
    """Select about `val_fraction` of the source ids in each group, leaving no split empty where possible."""
    is_val: dict[str, bool] = {}
    for group in sorted(map(set, groups), key=len):  # small groups are the most constrained
        target_count = min(max(1, round(val_fraction * len(group))), len(group) - 1)
        missing_count = target_count - sum(is_val.get(source_id, False) for source_id in group)
        for index, source_id in enumerate(_shuffle_by_hash(group - is_val.keys(), seed)):
            is_val[source_id] = index < missing_count
    return {source_id for source_id, is_selected in is_val.items() if is_selected}


def assign_splits(
    source_ids: Mapping[HashedFile, str],
    groups: Sequence[Sequence[HashedFile]],
    val_fraction: float,
    seed: int,
) -> Mapping[HashedFile, str]:
    """Return the split of each file, stratified by `groups`."""
    id_groups = ([source_ids[file] for file in group] for group in groups)
    val_sources = select_val_sources(id_groups, val_fraction, seed)
    return {file: VAL if source_id in val_sources else TRAIN for file, source_id in source_ids.items()}


def _shuffle_by_hash(names: Iterable[str], seed: int) -> list[str]:
    return sorted(names, key=lambda name: hashlib.sha256(ascii((seed, name)).encode()).digest())


def _get_source_stem(name: str) -> str:
    return _ROBOFLOW_SUFFIX.sub("", PurePosixPath(name).stem)
