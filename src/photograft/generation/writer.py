"""`generate_dataset`: resumable, optionally distributed writing of a dataset in COCO or YOLO format."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from photograft.distributed import broadcast_object, is_main_process, require_equal_across_ranks
from photograft.errors import UsageError
from photograft.filesystem import remove_temporary_files, wrap_write_errors
from photograft.generation.journal import (
    DATA_YAML,
    IMAGE_LISTS,
    SUMMARY_FILES,
    GenerationJournal,
    JournalHeader,
    OutputLayout,
)
from photograft.generation.migration import VERSION_1_CUTTER_QUALITY, migrate_journal_records
from photograft.generation.report import write_generation_report
from photograft.generation.scenes import GeneratedScene, SceneGenerator
from photograft.generation.settings import SceneSettings, validate_image_count
from photograft.generation.sources import PathLike, SourceFiles
from photograft.generation.split import TRAIN, VAL, count_val_images, get_split, select_val_sources
from photograft.image.geometry import get_image_size
from photograft.io.coco_writer import CocoEntry, encode_coco, make_annotation_entry
from photograft.io.outputs import OutputManifest, OutputWriter
from photograft.io.yolo import encode_data_yaml, encode_image_list, encode_labels
from photograft.parallel import map_distributed
from photograft.progress import Progress

_MAX_GROUP_SIZE = 16  # a killed run loses the groups in progress
_MIN_GROUP_COUNT = 16  # so that every core has work
_YOLO_VAL_FRACTION = 0.1  # of the bases, when `val` is 0


def generate_dataset(
    bases: PathLike,
    items: PathLike,
    count: int,
    out: PathLike,
    *,
    models: PathLike | Sequence[PathLike] = (),
    cutter: PathLike | None = None,
    annotations: PathLike | None = None,
    format: str = "coco",
    labels: str = "masks",
    png: bool = False,
    overwrite: bool = False,
    device: str = "auto",
    progress: Progress | None = None,
    **options: Any,
) -> None:
    """Write `count` labeled images to `out`, resuming an earlier run with the same inputs and options.

    Args:
        bases: Directory of base images.
        items: Directory of item images, with one subdirectory per category.
        count: Number of images, from 1 to 1,000,000.
        out: Output directory.
        models: Composer directories. Items of other categories are placed at random.
        cutter: Directory of the cutter for items without alpha. The default is the untrained cutter.
        annotations: COCO file with the existing labels of the bases.
        format: "coco" or "yolo".
        labels: "masks", "polygons" or "boxes".
        png: Write PNG instead of JPEG.
        overwrite: Delete the outputs of an earlier run instead of resuming it.
        device: For composers and cutters.
        progress: Receives progress, messages and skipped files.
        **options: The fields of `SceneSettings`.

    Raises:
        UsageError: An option is invalid, or an option or input differs from the run stored in `out`.
        DataError: No base or no item is usable, or `annotations` or the journal is invalid.
    """
    settings, progress = SceneSettings.from_options(**options), progress or Progress()
    layout = OutputLayout(Path(out), format, labels, png, settings.val)
    validate_image_count(count)
    if settings.val and not 0 < count_val_images(count, settings.val) < count:
        raise UsageError(f"`val={settings.val}` of {count} images leaves one split empty; raise `count`.")
    for input_directory in (bases, items):
        layout.validate_input_directory(Path(input_directory))
    sources = SourceFiles.from_paths(bases, items, annotations, models, cutter, exclude=[layout.directory])
    digests = sources.compute_digests()
    sample_paths = (path for index in range(count) for path in layout.list_sample_paths(index))
    planned_outputs = [(sources.bases_directory, path) for path in (*layout.summary_paths, *sample_paths)]

    with OutputWriter(planned_outputs, [layout.directory], sources.paths, overwrite) as outputs:
        journal = GenerationJournal(layout.directory)
        stored_header = journal.load(count) if is_main_process() and not overwrite else None
        is_version_1 = stored_header is not None and stored_header.version == 1
        # Version 1 flipped by default, so the call that started such a run does not pass `flip`.
        was_flipped = broadcast_object(stored_header and is_version_1 and stored_header.settings.get("flip"))
        if was_flipped and "flip" not in options:
            settings = settings.model_copy(update={"flip": True})
            progress.say(f"{layout.directory} was started with mirroring, so it resumes with `flip=True`.")
        header = JournalHeader(
            settings.model_dump() | {"format": format, "labels": labels, "png": png}, digests
        )
        if stored_header:
            stored_header.validate_unchanged(header, layout.directory)
        require_equal_across_ranks("their settings or inputs", vars(header))
        cutter_quality = broadcast_object(VERSION_1_CUTTER_QUALITY if is_version_1 else None)
        generator = SceneGenerator(sources, settings, device, progress, cutter_quality)
        if is_main_process() and not stored_header:  # after validation, so that bad inputs delete nothing
            journal.delete_file()
            _delete_previous_outputs(layout)
            journal.write_header(header)
        if is_version_1:
            migrate_journal_records(journal, generator, layout, outputs)
        missing_indices = broadcast_object(_list_missing_indices(count, journal, layout))
        if existing_count := count - len(missing_indices):
            progress.say(f"{existing_count} of the {count} images already exist.")
        _write_samples(missing_indices, journal, generator, layout, outputs, progress)
        if is_main_process():
            _write_dataset_files(journal, generator, layout, outputs, progress)
            write_generation_report(journal, generator, layout, outputs, progress)


def _list_missing_indices(count: int, journal: GenerationJournal, layout: OutputLayout) -> list[int]:
    return [
        index
        for index in range(count)
        if index not in journal or not all(path.exists() for path in layout.list_sample_paths(index))
    ]


def _delete_previous_outputs(layout: OutputLayout) -> None:
    """Delete the files that an earlier run wrote, which a trainer would read as part of the dataset."""
    manifest = OutputManifest(layout.directory)
    directories = [parent / split for parent in layout.subdirectories for split in (TRAIN, VAL, "")]
    with wrap_write_errors(layout.directory):
        summary_paths = [layout.directory / name for name in SUMMARY_FILES]
        for path in [*summary_paths, *(path for directory in directories for path in directory.glob("*"))]:
            if manifest.has_file(path.relative_to(layout.directory).as_posix()):
                path.unlink()
        for directory in filter(Path.is_dir, directories):
            remove_temporary_files(directory)
            if not (directory.is_symlink() or any(directory.iterdir())):
                directory.rmdir()


def _write_samples(
    indices: Sequence[int],
    journal: GenerationJournal,
    generator: SceneGenerator,
    layout: OutputLayout,
    outputs: OutputWriter,
    progress: Progress,
) -> None:
    """Generate and write the images of `indices` on all ranks, and journal them on the main process."""

    def write_group(group: list[int]) -> list[CocoEntry]:
        return [
            _write_sample(index, scene, generator.categories.names, layout, outputs)
            for index, scene in zip(group, generator.generate_scenes(group), strict=True)
        ]

    groups = generator.group_by_base(indices, min(_MAX_GROUP_SIZE, 1 + len(indices) // _MIN_GROUP_COUNT))
    for group, records in map_distributed("Generating", write_group, groups, progress):
        if is_main_process():
            for index, record in zip(group, records, strict=True):
                journal.append_record(index, record)


def _write_sample(
    index: int, scene: GeneratedScene, names: Mapping[int, str], layout: OutputLayout, outputs: OutputWriter
) -> CocoEntry:
    """Write the files of image `index` and return its journal record."""
    width, height = size_wh = get_image_size(scene.pixels)
    label_type, image_name = layout.label_type, layout.get_image_name(index)
    if layout.format == "yolo":  # labels first: a trainer reads an image without them as a negative sample
        text = encode_labels(scene.labels, size_wh, names, label_type == "boxes")
        outputs.write_bytes(layout.get_yolo_label_path(index), text)
        if label_type == "polygons":
            label_type = "masks"  # the journal's annotations are not exported, so they need no polygons
    outputs.write_image(layout.images_directory / image_name, scene.pixels)
    image = {"id": index + 1, "file_name": image_name, "width": width, "height": height}
    return {
        "image": image | {"base": scene.base_name},
        "annotations": [make_annotation_entry(label, size_wh, label_type) for label in scene.labels],
    }


def _write_dataset_files(
    journal: GenerationJournal,
    generator: SceneGenerator,
    layout: OutputLayout,
    outputs: OutputWriter,
    progress: Progress,
) -> None:
    """Write the COCO files, or YOLO's `data.yaml`."""
    for split, path in layout.coco_paths.items():
        records = (
            (image, annotations)
            for image, annotations in journal.iter_records()
            if split in (None, get_split(image["id"] - 1, layout.val_fraction)[0])
        )
        outputs.write_bytes(path, encode_coco(records, generator.categories.entries))
    if layout.format == "yolo":
        train, val = (
            (f"images/{TRAIN}", f"images/{VAL}")
            if layout.val_fraction
            else _write_image_lists(journal, generator, layout, outputs, progress)
        )
        data_yaml = encode_data_yaml(generator.categories.names, train, val)
        outputs.write_bytes(layout.directory / DATA_YAML, data_yaml)


def _write_image_lists(
    journal: GenerationJournal,
    generator: SceneGenerator,
    layout: OutputLayout,
    outputs: OutputWriter,
    progress: Progress,
) -> tuple[str, str | None]:
    """Split the flat `images/` by base, since Ultralytics requires `val`. Return `train` and `val`."""
    source_ids = {
        f"images/{layout.get_image_name(index)}": generator.source_ids[generator.get_base(index).file]
        for index in journal
    }
    val_sources = select_val_sources([source_ids.values()], _YOLO_VAL_FRACTION, generator.settings.seed)
    if not val_sources:
        progress.say(
            f"{DATA_YAML} has no 'val' key, which Ultralytics requires, since all images share one base; "
            "add 'val: DIR' with your validation images, or use more bases."
        )
        return "images", None
    paths: dict[str, list[str]] = {TRAIN: [], VAL: []}
    for path, source_id in source_ids.items():
        paths[VAL if source_id in val_sources else TRAIN].append(path)
    for split, name in IMAGE_LISTS.items():
        outputs.write_bytes(layout.directory / name, encode_image_list(paths[split]))
    progress.say(
        f"{DATA_YAML} validates on {len(paths[VAL])} images whose bases are not trained on. "
        "They share items with training; `val` holds out items too."
    )
    return IMAGE_LISTS[TRAIN], IMAGE_LISTS[VAL]
