"""The contact sheet and HTML report of a generated dataset: annotated samples and per-category statistics."""

import colorsys
import math
from array import array
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import cv2
import numpy as np

from photograft.generation.journal import CONTACT_SHEET, REPORT, GenerationJournal, OutputLayout
from photograft.generation.scenes import SceneGenerator
from photograft.image.geometry import get_image_size
from photograft.image.resample import resize_image, scale_size
from photograft.io.coco_masks import Rle, decode_mask
from photograft.io.coco_writer import CocoEntry
from photograft.io.html import Figure, Section, encode_page
from photograft.io.images import read_image
from photograft.io.outputs import OutputWriter
from photograft.parallel import map_parallel
from photograft.progress import Progress


@dataclass(frozen=True)
class ContactSheetConfig:
    column_count: int = 4
    row_count: int = 4
    tile_size: int = 480
    gap: int = 6
    background_gray: int = 32
    font: int = cv2.FONT_HERSHEY_SIMPLEX
    font_scale: float = 0.4
    hue_step: float = 0.381966
    """The golden angle in turns, which keeps the hues of many categories distinct."""
    saturation: float = 0.75


_SHEET = ContactSheetConfig()


class AnnotationStatistics:
    """Counts and sizes by category id. An object's size is the square root of its box area."""

    def __init__(self) -> None:
        self.image_count = self.empty_image_count = self.base_label_count = 0
        self.crowd_counts: Counter[int] = Counter()
        self.pasted_counts: Counter[int] = Counter()
        self._sizes: dict[int, array[float]] = defaultdict(lambda: array("f"))

    @property
    def category_ids(self) -> list[int]:
        return sorted(self._sizes.keys() | self.crowd_counts.keys())

    def add_image(self, annotations: Sequence[CocoEntry]) -> None:
        self.image_count += 1
        self.empty_image_count += not any("item" in annotation for annotation in annotations)
        for annotation in annotations:
            self.base_label_count += "item" not in annotation
            category_id = annotation["category_id"]
            if annotation["iscrowd"]:
                self.crowd_counts[category_id] += 1
            else:
                self._sizes[category_id].append(math.sqrt(math.prod(annotation["bbox"][2:])))
                self.pasted_counts[category_id] += "item" in annotation

    def describe_category(self, category_id: int) -> str:
        sizes, pasted_count = self._sizes.get(category_id, ()), self.pasted_counts[category_id]
        counts = {
            "pasted": pasted_count,
            "from the bases": len(sizes) - pasted_count,
            "crowds": self.crowd_counts[category_id],
        }
        text = ", ".join(f"{count} {kind}" for kind, count in counts.items() if count)
        if not sizes:
            return text
        minimum, median, maximum = np.quantile(sizes, (0, 0.5, 1))
        return f"{text}; {minimum:.0f} to {maximum:.0f} px, median {median:.0f}"


def write_generation_report(
    journal: GenerationJournal,
    generator: SceneGenerator,
    layout: OutputLayout,
    outputs: OutputWriter,
    progress: Progress,
) -> None:
    """Write the contact sheet and the HTML report, and send a summary to `progress`."""
    statistics, names = AnnotationStatistics(), generator.categories.names
    for _, annotations in journal.iter_records():
        statistics.add_image(annotations)

    def draw_figure(record: tuple[CocoEntry, list[CocoEntry]]) -> Figure:
        name = record[0]["file_name"]
        return Figure([draw_annotations(layout.images_directory / name, *record, names)], name)

    records = islice(journal.iter_records(), _SHEET.column_count * _SHEET.row_count)
    figures = [figure for _, figure in map_parallel(draw_figure, records, progress)]
    sheet_path = layout.directory / CONTACT_SHEET
    if figures:
        outputs.write_image(sheet_path, make_contact_sheet([figure.images[0] for figure in figures]))

    warnings = _list_warnings(statistics, journal, generator, layout)
    introduction = f"{statistics.image_count} images. An object's size is the square root of its box area."
    table = {
        f"{names[category_id]} (#{category_id})": statistics.describe_category(category_id)
        for category_id in statistics.category_ids
    }
    sections = [
        Section("Categories", " ".join([introduction, *warnings]), table),
        Section("The first images", figures=figures),
    ]
    outputs.write_bytes(layout.directory / REPORT, encode_page("Generated training set", sections))

    progress.say(f"Wrote {statistics.image_count} images to {layout.directory}; inspect {sheet_path} first.")
    for category_id in sorted(+statistics.pasted_counts):
        progress.say(f"  {names[category_id]}: {statistics.describe_category(category_id)}")
    for warning in warnings:
        progress.say(warning)


def _list_warnings(
    statistics: AnnotationStatistics,
    journal: GenerationJournal,
    generator: SceneGenerator,
    layout: OutputLayout,
) -> list[str]:
    warnings = []
    pasted_count = statistics.pasted_counts.total()
    requested_count = sum(map(generator.count_requested_items, journal))
    if pasted_count < requested_count:
        warnings.append(
            f"Only {pasted_count} of {requested_count} requested items were pasted; the other "
            f"{requested_count - pasted_count} found no valid placement. Lower `per_picture`, `scale` "
            "or `min_visible`; with a composer, raise `max_zoom`."
        )
    base_label_count = sum(len(generator.get_base(index).annotations) for index in journal)
    if dropped_count := base_label_count - statistics.base_label_count:
        warnings.append(
            f"{dropped_count} of the bases' {base_label_count} labels were dropped: items occlude them below "
            "`min_visible`, or they cover no pixel of the image."
        )
    if statistics.empty_image_count:
        warnings.append(
            f"{statistics.empty_image_count} images contain no item; if that is unintended, "
            "use larger items or a smaller `size`, or check `per_picture` and `max_zoom`."
        )
    if statistics.crowd_counts and layout.format == "yolo":
        crowd_count = statistics.crowd_counts.total()
        warnings.append(f"{crowd_count} crowd regions are unlabeled, since the YOLO format has none.")
    return warnings


def draw_annotations(
    path: Path, image: CocoEntry, annotations: Sequence[CocoEntry], names: Mapping[int, str]
) -> np.ndarray:
    """Return a tile (h, w, 3) drawn from the written file and its entries, which are what a trainer reads."""
    image_wh = image["width"], image["height"]
    scale = _SHEET.tile_size / max(image_wh)
    tile = resize_image(read_image(path, min_side=_SHEET.tile_size), scale_size(image_wh, scale))
    for annotation in annotations:
        category_id, segmentation = annotation["category_id"], annotation["segmentation"]
        hue = category_id * _SHEET.hue_step % 1
        color = [round(255 * channel) for channel in colorsys.hsv_to_rgb(hue, _SHEET.saturation, 1)]
        x, y, width, height = (round(value * scale) for value in annotation["bbox"])
        if segmentation:
            mask = decode_mask(
                Rle(**segmentation) if isinstance(segmentation, dict) else segmentation, image_wh
            )
            tile_mask = (resize_image(mask, get_image_size(tile)) > 127).view(np.uint8)
            contours = cv2.findContours(tile_mask, cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE)[0]
            cv2.drawContours(tile, contours, -1, color)
        else:
            cv2.rectangle(tile, (x, y), (x + width - 1, y + height - 1), color)
        name = names[category_id] if names[category_id].isascii() else f"#{category_id}"  # the font is ASCII
        _draw_caption(tile, name + " (crowd)" * annotation["iscrowd"], x, y, color)
    return tile


def _draw_caption(tile: np.ndarray, text: str, x: int, y: int, color: Sequence[int]) -> None:
    """Draw `text` on a filled rectangle above (x, y), shifted to stay inside `tile`."""
    (width, height), descent = cv2.getTextSize(text, _SHEET.font, _SHEET.font_scale, 1)
    x, y = max(0, min(x, tile.shape[1] - width)), max(y - descent - 1, height)
    cv2.rectangle(tile, (x, y - height), (x + width, y + descent - 1), color, cv2.FILLED)
    cv2.putText(tile, text, (x, y), _SHEET.font, _SHEET.font_scale, (0, 0, 0), 1, cv2.LINE_AA)


def make_contact_sheet(tiles: Sequence[np.ndarray]) -> np.ndarray:
    """Arrange `tiles` (h, w, 3) in a grid, in row-major order."""
    gap = _SHEET.gap
    width, height = np.max([get_image_size(tile) for tile in tiles], 0) + gap
    row_count, column_count = (
        math.ceil(len(tiles) / _SHEET.column_count),
        min(len(tiles), _SHEET.column_count),
    )
    sheet = np.full(
        (row_count * height + gap, column_count * width + gap, 3), _SHEET.background_gray, np.uint8
    )
    for index, tile in enumerate(tiles):
        top, left = np.multiply(divmod(index, column_count), (height, width)) + gap
        sheet[top : top + tile.shape[0], left : left + tile.shape[1]] = tile
    return sheet
