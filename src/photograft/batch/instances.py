"""The `cut --instances` job: one numbered cutout and one COCO annotation for each separate object."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

from photograft.batch.cut import CutJob, CutResult
from photograft.cutter import Cutter
from photograft.distributed import is_main_process
from photograft.image.geometry import compute_mask_box, get_image_size
from photograft.io.coco_writer import UNLABELED_CATEGORY, CocoEntry, encode_coco, make_annotation_entry
from photograft.io.images import InputImage, read_image
from photograft.io.outputs import OutputWriter
from photograft.parallel import map_distributed
from photograft.progress import Progress
from photograft.structures import Label

_NUMBERED_NAME_PATTERN = re.compile(r"(.*)-([1-9][0-9]*)\.png", re.DOTALL)


class _ImageRecord(NamedTuple):
    image: CocoEntry
    annotations: list[CocoEntry]


class InstanceCutJob(CutJob):
    """Writes `<stem>-<n>.png`, where n counts from 1 in each image, and `instances.json`."""

    def __init__(
        self,
        inputs: Sequence[Path],
        output_path: Path,
        mask_directory: Path | None,
        crop: bool,
        background: str | None,
    ) -> None:
        super().__init__(inputs, output_path, mask_directory, None, crop, background, is_numbered=True)

    def run(self, cutter: Cutter, overwrite: bool, progress: Progress) -> None:
        # The object counts are unknown, so every existing file that a result could replace is validated.
        # Two sources share a numbered name only if they share the first.
        numbers = self._find_existing_numbers()
        planned = [
            (source.path, path)
            for source in self.sources
            for number in sorted({1, *numbers[source]})
            for path in self._paths.list_paths(source.name, f"-{number}")
        ]
        planned.append((self.sources[0].path, self._instances_path))
        records: list[_ImageRecord] = []
        results: list[CutResult] = []
        stale_paths: list[Path] = []
        with OutputWriter(planned, self._paths.directories, self._protected_paths, overwrite) as writer:
            cut_source = partial(self._cut_instances, cutter, writer)
            for source, (image, annotations) in map_distributed(
                "Cutting", cut_source, self.sources, progress
            ):
                if not annotations:
                    progress.say(f"No object found in {source.path}; it has no cutout.")
                image["id"] = len(records) + 1
                records.append(_ImageRecord(image, annotations))
                for annotation in annotations:
                    path = self._paths.output_path / annotation["cutout"]
                    results.append(CutResult(str(path), annotation["score"]))
                    annotation.update(id=len(results), image_id=image["id"])
                for number in numbers[source] - set(range(len(annotations) + 1)):
                    stale_paths += self._paths.list_paths(source.name, f"-{number}")
            if is_main_process():
                if deleted_count := sum(map(writer.delete_previous_output, stale_paths)):
                    progress.say(f"Deleted {deleted_count} files of an earlier run that found more objects.")
                writer.write_bytes(self._instances_path, encode_coco(records, [UNLABELED_CATEGORY]))
        self._report_summary(results, progress)

    def _find_existing_numbers(self) -> dict[InputImage, set[int]]:
        """Return for each source every n for which `<stem>-<n>.png` exists as a cutout or a mask."""
        index_directory = cache(_index_numbered_files)
        return {
            source: {
                number
                for path in self._paths.list_paths(source.name)
                for number in index_directory(path.parent)[_normalize_name(path.stem)]
            }
            for source in self.sources
        }

    def _cut_instances(self, cutter: Cutter, writer: OutputWriter, source: InputImage) -> _ImageRecord:
        image, annotations = read_image(source.path), []
        width, height = size_wh = get_image_size(image)
        for number, cutout in enumerate(cutter.cut_instances(image), 1):
            mask = cutout.mask
            path = Path(self._write_cutout(writer, cutout, source, f"-{number}"))
            x0, y0, x1, y1 = (self._crop and compute_mask_box(mask, threshold=0)) or (0, 0, width, height)
            label = Label(UNLABELED_CATEGORY["id"], (0, 0), mask > 127).crop_to_mask()
            annotations.append(
                make_annotation_entry(label, size_wh, "masks")
                | {
                    "score": round(cutout.confidence, 4),
                    "cutout": path.relative_to(self._paths.output_path).as_posix(),
                    "cutout_bbox": [x0, y0, x1 - x0, y1 - y0],
                }
            )
        entry = {"file_name": source.name + source.path.suffix, "width": width, "height": height}
        return _ImageRecord(entry, annotations)


def _index_numbered_files(directory: Path) -> defaultdict[str, list[int]]:
    """Return the numbers n of the files `<stem>-<n>.png` in `directory`, by normalized stem."""
    numbers = defaultdict(list)
    for path in directory.iterdir() if directory.is_dir() else ():
        if match := _NUMBERED_NAME_PATTERN.fullmatch(_normalize_name(path.name)):
            numbers[match[1]].append(int(match[2]))
    return numbers


def _normalize_name(name: str) -> str:
    """Some file systems ignore case and Unicode normalization form."""
    return unicodedata.normalize("NFC", name).casefold()
