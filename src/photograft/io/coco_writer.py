"""Writes COCO instance files."""

import json
from collections.abc import Iterable, Mapping, Sequence
from io import BytesIO
from typing import Any

from photograft.image.geometry import Size
from photograft.image.polygons import trace_edge_polygons
from photograft.io.coco_masks import encode_mask
from photograft.structures import Label

CocoEntry = dict[str, Any]
UNLABELED_CATEGORY: CocoEntry = {"id": 1, "name": "object", "supercategory": "unlabeled"}
"""The placeholder for objects whose category is unknown."""


def make_annotation_entry(label: Label, size_wh: Size, shape: str) -> CocoEntry:
    """Return an annotation without ids. `shape` is masks, polygons or boxes; as in COCO, a crowd uses RLE."""
    x0, y0, x1, y1 = label.box_xyxy
    segmentation: Any
    if label.annotated_box or shape == "boxes":
        segmentation = []
    elif shape == "polygons" and not label.is_crowd:
        segmentation = [
            (polygon + label.origin_xy).ravel().tolist() for polygon in trace_edge_polygons(label.local_mask)
        ]
    else:
        segmentation = encode_mask(label.to_full_mask(size_wh))
    return {
        "category_id": label.category_id,
        "bbox": [round(value, 2) for value in (x0, y0, x1 - x0, y1 - y0)],
        "area": round((x1 - x0) * (y1 - y0), 2) if label.annotated_box else label.area,
        "iscrowd": int(label.is_crowd),
        "segmentation": segmentation,
        **({"item": label.item_path} if label.item_path else {}),
    }


def encode_coco(
    records: Iterable[tuple[CocoEntry, Sequence[CocoEntry]]], categories: Sequence[Mapping[str, Any]]
) -> bytes:
    """Serialize (image, annotations) `records`. Annotations are encoded one by one, to limit memory use."""
    images, buffer, separator = [], BytesIO(), b""
    buffer.write(
        b'{"info":{},"licenses":[],"categories":%b,"annotations":[' % encode_compact_json(categories)
    )
    for image, annotations in records:
        images.append(image)
        for annotation in annotations:
            buffer.write(separator + encode_compact_json(annotation))
            separator = b","
    buffer.write(b'],"images":%b}\n' % encode_compact_json(images))
    return buffer.getvalue()


def encode_compact_json(value: object) -> bytes:
    return json.dumps(value, separators=(",", ":")).encode()
