"""Migration of the records of a version 1 journal. `io.migrations` migrates its header."""

import numpy as np

from photograft.generation.journal import GenerationJournal, OutputLayout
from photograft.generation.scenes import SceneGenerator
from photograft.image.geometry import Size
from photograft.io.coco_masks import Rle, decode_mask
from photograft.io.coco_writer import CocoEntry
from photograft.io.outputs import OutputWriter
from photograft.io.yolo import encode_labels
from photograft.structures import Label

VERSION_1_CUTTER_QUALITY = "fast"
"""A resumed run must cut its items as it began, and version 1 had no other quality."""


def migrate_journal_records(
    journal: GenerationJournal, generator: SceneGenerator, layout: OutputLayout, outputs: OutputWriter
) -> None:
    """Discard records that contradict the current split or categories, and re-encode the others' YOLO labels.

    It is idempotent, so the header stays at version 1 and an interrupted migration is repeated.
    """
    for image, annotations in journal.iter_records():
        index, size_wh = image["id"] - 1, (image["width"], image["height"])
        if not generator.is_consistent(index, image["base"], annotations):
            journal.discard_record(index)
        elif layout.format == "yolo":
            labels = [_decode_journal_label(annotation, size_wh) for annotation in annotations]
            text = encode_labels(labels, size_wh, generator.categories.names, layout.label_type == "boxes")
            outputs.write_bytes(layout.get_yolo_label_path(index), text)


def _decode_journal_label(annotation: CocoEntry, size_wh: Size) -> Label:
    category_id, is_crowd = annotation["category_id"], bool(annotation["iscrowd"])
    if rle := annotation["segmentation"]:
        return Label(category_id, (0, 0), decode_mask(Rle(**rle), size_wh) > 0, is_crowd).crop_to_mask()
    x, y, width, height = annotation["bbox"]
    return Label(category_id, (0, 0), np.ones(size_wh[::-1], bool), is_crowd, (x, y, x + width, y + height))
