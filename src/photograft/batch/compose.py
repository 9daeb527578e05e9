"""The `compose` and `decompose` jobs: image files in, image files out."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from photograft.composer import Composer
from photograft.errors import PictureError, UsageError
from photograft.image.color import flatten_alpha
from photograft.image.masks import ITEM_LABEL
from photograft.inference.pairing import (
    MAX_PLACEMENT_COUNT,
    BoxOrPlacement,
    CompositionSession,
    EmptyPlacementError,
    can_rotate,
    validate_count,
    validate_placement_box,
)
from photograft.io.images import InputImage, collect_inputs, parse_background
from photograft.io.outputs import OutputPaths, OutputWriter
from photograft.parallel import map_with_progress
from photograft.progress import Progress

_MIN_GOOD_SCORE = 0.3
_HEATMAP_TAG = ".heatmap"


class InputPair(NamedTuple):
    base: Path
    item: Path
    name_source: InputImage
    """The input after which the outputs are named."""


class ComposeJob:
    """The constructor validates the arguments and pairs the inputs; `run` composes them."""

    def __init__(
        self,
        base: Path,
        item: Path,
        output_path: Path,
        mask_directory: Path | None,
        at: Sequence[float] | None,
        variants: int,
        heatmap: bool,
        background: str | None,
    ) -> None:
        validate_count("`variants`", variants, MAX_PLACEMENT_COUNT)
        self._paths = OutputPaths(output_path, mask_directory, is_single=not (base.is_dir() or item.is_dir()))
        self._box, self._writes_heatmap = at and validate_placement_box(at), heatmap
        self._tags = [f"-{number}" for number in range(1, variants + 1)] if variants > 1 else [""]
        self._background = None if background is None else parse_background(background)
        bases, items = (collect_inputs([path], self._paths.directories) for path in (base, item))
        self._protected_paths = [source.path for source in bases + items]
        if background:
            self._protected_paths.append(Path(background))
        self._single_base, self._single_item = (None if path.is_dir() else path for path in (base, item))
        self._unpaired: list[InputImage] = []
        if self._single_item:
            self.pairs = [InputPair(source.path, item, source) for source in _drop_same_file(bases, item)]
        elif self._single_base:
            self.pairs = [InputPair(base, source.path, source) for source in _drop_same_file(items, base)]
        else:
            self.pairs = _match_by_name(bases, items)
            paired_names = {pair.name_source.name for pair in self.pairs}
            self._unpaired = [source for source in bases + items if source.name not in paired_names]
            if not self.pairs:
                raise UsageError(
                    f"No image in {base} has the same name as one in {item}; "
                    "name pairs alike, or give one file."
                )

    def run(
        self,
        composer: Composer,
        overwrite: bool,
        progress: Progress,
        turn: bool,
        mirror: bool = False,
        **compose_options: Any,
    ) -> None:
        """Compose every pair. `compose_options` are passed to `CompositionSession.compose`."""
        if mirror:
            composer.validate_mirror(turn, self._box)
        planned = [
            (pair.name_source.path, path)
            for pair in self.pairs
            for path in self._list_output_paths(pair.name_source.name)
        ]
        with OutputWriter(planned, self._paths.directories, self._protected_paths, overwrite) as writer:
            for source in self._unpaired:
                progress.skip(f"{source.path} has no image of the same name in the other directory.")
            shared_item = self._single_item and composer.cut_item(self._single_item)
            shared_base = self._single_base and composer.read_base(self._single_base)

            def compose_pair(pair: InputPair) -> list[float | None]:
                base, item = shared_base or pair.base, shared_item or pair.item
                session = composer.pair(base, item, turn=turn and can_rotate(self._box), mirror=mirror)
                return self._write_variants(writer, session, pair, compose_options)

            written_count = 0
            for pair, scores in map_with_progress("Composing", compose_pair, self.pairs, progress):
                written_count += len(scores)
                if not self._box and (best_score := scores[0] or 0) < _MIN_GOOD_SCORE:
                    progress.say(
                        f"{pair.item} fits nowhere well on {pair.base}: the best score is {best_score:.2f}."
                    )
                elif len(scores) < len(self._tags):
                    count = _format_count(len(scores), "distinct good placement")
                    progress.say(f"{pair.base} has only {count}.")
        progress.say(f"Wrote {_format_count(written_count, 'composite')} to {self._paths.output_path}.")

    def _write_variants(
        self, writer: OutputWriter, session: CompositionSession, pair: InputPair, options: dict[str, Any]
    ) -> list[float | None]:
        """Write the composites of one pair, and return the score of each."""
        name, scores = pair.name_source.name, []
        placements: Sequence[BoxOrPlacement] = (
            [self._box] if self._box else session.placements(len(self._tags))
        )
        for tag, placement in zip(self._tags, placements, strict=False):
            try:
                composite = session.compose(placement, **options)
            except EmptyPlacementError as error:
                if self._single_base:
                    raise
                # Bases differ in size, so the box may still be valid for the others.
                raise PictureError(f"{pair.base}: {error}") from error
            pixels = composite.pixels
            if self._background is not None:
                pixels = flatten_alpha(pixels, self._background)
            writer.write_image(self._paths.get_image_path(name, tag), pixels)
            if mask_path := self._paths.get_mask_path(name, tag):
                writer.write_image(mask_path, composite.labels)
            scores.append(composite.placement.score)
        if self._writes_heatmap:
            writer.write_image(self._paths.get_image_path(name, _HEATMAP_TAG), np.asarray(session.heatmap()))
        return scores

    def _list_output_paths(self, name: str) -> list[Path]:
        paths = [path for tag in self._tags for path in self._paths.list_paths(name, tag)]
        return [*paths, self._paths.get_image_path(name, _HEATMAP_TAG)] if self._writes_heatmap else paths


def _drop_same_file(sources: list[InputImage], path: Path) -> list[InputImage]:
    """Exclude `path`, so that it is not paired with itself, unless it is the only source."""
    return [source for source in sources if len(sources) == 1 or not source.path.samefile(path)]


def _match_by_name(bases: list[InputImage], items: list[InputImage]) -> list[InputPair]:
    item_paths: dict[str, list[Path]] = {}
    for item in items:
        item_paths.setdefault(item.name, []).append(item.path)
    return [InputPair(base.path, path, base) for base in bases for path in item_paths.get(base.name, [])]


def decompose_files(
    composer: Composer, input_path: Path, output_directory: Path, overwrite: bool, progress: Progress
) -> None:
    """Write a file's parts into `output_directory`, or those of a directory's files into subdirectories."""
    sources = collect_inputs([input_path], [output_directory])

    def list_output_paths(source: InputImage) -> list[Path]:
        directory = output_directory / source.name if input_path.is_dir() else output_directory
        return [directory / f"{part}.png" for part in ("base", "item", "labels")]

    planned = [(source.path, path) for source in sources for path in list_output_paths(source)]
    with OutputWriter(planned, [output_directory], [], overwrite) as writer:

        def decompose_file(source: InputImage) -> bool:
            parts = composer.decompose(source.path)
            images = parts.base, parts.item, parts.labels
            for path, image in zip(list_output_paths(source), images, strict=True):
                writer.write_image(path, image)
            return bool((parts.labels == ITEM_LABEL).any())

        written_count = 0
        for source, has_item in map_with_progress("Decomposing", decompose_file, sources, progress):
            written_count += 1
            if not has_item:
                progress.say(f"No item was found in {source.path}; its item.png is empty.")
    count = _format_count(written_count, "composite")
    progress.say(f"Wrote the base, item and labels of {count} to {output_directory}.")


def _format_count(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"
