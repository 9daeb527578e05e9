"""The output directory: its file layout, and the append-only journal from which a run resumes."""

import json
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from photograft.errors import DataError, UsageError
from photograft.filesystem import wrap_write_errors, write_bytes
from photograft.generation.options import format_option
from photograft.generation.split import TRAIN, VAL, get_split
from photograft.io.coco_writer import CocoEntry, encode_compact_json
from photograft.io.fingerprints import RESTART_ADVICE, describe_first_change
from photograft.io.migrations import migrate_journal_header

FORMATS, LABEL_TYPES = ("coco", "yolo"), ("masks", "polygons", "boxes")
CONTACT_SHEET, REPORT, DATA_YAML = "contact-sheet.jpg", "report.html", "data.yaml"
COCO_FILES = {None: "instances.json", TRAIN: "instances_train.json", VAL: "instances_val.json"}
IMAGE_LISTS = {TRAIN: "train.txt", VAL: "val.txt"}
SUMMARY_FILES = (CONTACT_SHEET, REPORT, DATA_YAML, *COCO_FILES.values(), *IMAGE_LISTS.values())
JOURNAL_FILENAME = ".photograft-journal"
JOURNAL_VERSION = 2


@dataclass(frozen=True)
class OutputLayout:
    """The path of each output file."""

    directory: Path
    format: str
    label_type: str
    png: bool
    val_fraction: float

    def __post_init__(self) -> None:
        for name, value, choices in (
            ("format", self.format, FORMATS),
            ("labels", self.label_type, LABEL_TYPES),
        ):
            if value not in choices:
                raise UsageError(f"`{name}` must be one of {', '.join(choices)}, got {value!r}.")

    @property
    def images_directory(self) -> Path:
        return self.directory / "images"

    @property
    def subdirectories(self) -> tuple[Path, Path]:
        return self.images_directory, self.directory / "labels"

    @property
    def coco_paths(self) -> dict[str | None, Path]:
        """By split. The key None is the entire dataset."""
        splits = () if self.format != "coco" else COCO_FILES if self.val_fraction else (None,)
        return {split: self.directory / COCO_FILES[split] for split in splits}

    @property
    def summary_paths(self) -> list[Path]:
        """The files that are written after all images."""
        yolo_names = DATA_YAML, *(() if self.val_fraction else IMAGE_LISTS.values())
        label_paths = self.coco_paths.values() or [self.directory / name for name in yolo_names]
        return [*label_paths, self.directory / CONTACT_SHEET, self.directory / REPORT]

    def get_image_name(self, index: int) -> str:
        """Return the path of image `index` relative to `images_directory`."""
        return self._get_stem(index) + (".png" if self.png else ".jpg")

    def get_yolo_label_path(self, index: int) -> Path:
        return self.directory / f"labels/{self._get_stem(index)}.txt"

    def list_sample_paths(self, index: int) -> list[Path]:
        """Return the path of image `index` and, for YOLO, of its labels."""
        image_path = self.directory / f"images/{self.get_image_name(index)}"
        return [image_path, self.get_yolo_label_path(index)] if self.format == "yolo" else [image_path]

    def validate_input_directory(self, input_directory: Path) -> None:
        """Reject an input directory that would receive outputs, which a later run or a trainer would read."""
        resolved = input_directory.resolve()
        is_nested = any(resolved.is_relative_to(directory.resolve()) for directory in self.subdirectories)
        if is_nested or resolved == self.directory.resolve():
            raise UsageError(
                f"`out={self.directory}` would mix outputs with the inputs in {input_directory}; "
                "choose another directory."
            )

    def _get_stem(self, index: int) -> str:
        return (f"{get_split(index, self.val_fraction)[0]}/" if self.val_fraction else "") + f"{index:06}"


@dataclass(frozen=True)
class JournalHeader:
    """The settings and input digests of a run. The field names are stored."""

    settings: dict[str, Any]
    digests: dict[str, str]
    version: int = JOURNAL_VERSION

    def validate_unchanged(self, requested: JournalHeader, directory: Path) -> None:
        """Raise `UsageError` for the first setting or input in which `requested` differs."""
        for name, value in requested.settings.items():
            stored_value = self.settings.get(name)
            if json.loads(encode_compact_json(value)) != stored_value:
                difference = f"{format_option(name, stored_value)}, not {format_option(name, value)}"
                raise UsageError(f"{directory} was started with {difference}; {RESTART_ADVICE}.")
        if change := describe_first_change(self.digests, requested.digests):
            raise UsageError(f"{change} since {directory} was started; {RESTART_ADVICE}.")


class GenerationJournal:
    """JSON Lines: the header, then one record per image, appended once its files are complete.

    Only the byte offset of each record is held in memory.
    """

    def __init__(self, directory: Path) -> None:
        self._path = directory / JOURNAL_FILENAME
        self._offsets: dict[int, int] = {}

    def __contains__(self, index: int) -> bool:
        return index in self._offsets

    def __iter__(self) -> Iterator[int]:
        return iter(sorted(self._offsets))

    def load(self, count: int) -> JournalHeader | None:
        """Return the header of the run to resume, if any. A run with more than `count` images is rejected."""
        if not self._path.exists():
            return None
        try:
            with self._path.open("rb") as file:
                fields = migrate_journal_header(json.loads(file.readline()))
                header = JournalHeader(dict(fields["settings"]), dict(fields["digests"]), fields["version"])
                if header.version > JOURNAL_VERSION:
                    raise DataError(f"{self._path} has version {header.version}; upgrade photograft.")
                offset = file.tell()
                for line in file:
                    # A killed process or a full disk can leave a truncated line.
                    with suppress(ValueError, TypeError, KeyError):
                        self._offsets[json.loads(line)["image"]["id"] - 1] = offset
                    offset += len(line)
        except (OSError, ValueError, TypeError, KeyError) as error:
            raise DataError(f"{self._path} is corrupt ({error}); pass `overwrite` to restart.") from error
        if (stored_count := max(self._offsets, default=-1) + 1) > count:
            raise UsageError(
                f"{self._path.parent} already has {stored_count} images, more than `count={count}`; "
                f"{RESTART_ADVICE}."
            )
        return header

    def delete_file(self) -> None:
        with wrap_write_errors(self._path):
            self._path.unlink(missing_ok=True)

    def write_header(self, header: JournalHeader) -> None:
        write_bytes(self._path, encode_compact_json(vars(header)))

    def append_record(self, index: int, record: CocoEntry) -> None:
        with wrap_write_errors(self._path), self._path.open("ab") as file:
            self._offsets[index] = file.tell() + 1
            file.write(b"\n" + encode_compact_json(record))  # a leading newline terminates a truncated line

    def discard_record(self, index: int) -> None:
        del self._offsets[index]

    def iter_records(self) -> Iterator[tuple[CocoEntry, list[CocoEntry]]]:
        """Yield each COCO image entry and its annotations by index, with annotation ids numbered from 1."""
        next_id = 1
        with wrap_write_errors(self._path), self._path.open("rb") as file:
            for index in self:
                file.seek(self._offsets[index])
                record = json.loads(file.readline())
                annotations = [
                    {"id": annotation_id, "image_id": record["image"]["id"], **annotation}
                    for annotation_id, annotation in enumerate(record["annotations"], next_id)
                ]
                yield record["image"], annotations
                next_id += len(annotations)
