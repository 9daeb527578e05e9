"""Throughput of `generate`, at 480 x 360 with three items per image, against its floor.

Start-up is excluded by subtracting a short run from a long run. The floor is the time to decode and encode a
base on a single core. Flat-colored items on a uniform base also measure how well labels match the pixels.
"""

import json
import shutil
import time

import cv2
import numpy as np
from common import create_parser, report_metrics, reset_directory, run_photograft
from pycocotools import mask as coco_mask

from photograft.image.codecs import encode_image, write_image
from photograft.image.masks import compute_mask_iou
from photograft.io.images import read_image

SHORT_RUN_COUNT = 20
TARGET_FLOOR_RATIO = 3.5
# Indexed by category ID; 0 is the base.
PALETTE = np.array([(128, 128, 128), (230, 20, 20), (20, 230, 20), (20, 20, 230), (230, 230, 20)], np.uint8)


def measure_floor_milliseconds(base_paths):
    cv2.setNumThreads(1)
    timings = []
    for _ in range(3):
        start_time = time.process_time()
        for path in base_paths:
            encode_image(read_image(path), ".jpg")
        timings.append((time.process_time() - start_time) / len(base_paths) * 1000)
    return min(timings)


def measure_label_accuracy(item_paths, directory):
    """Fill each item with its category's color, and compare the masks with each pixel's nearest color."""
    reset_directory(directory)
    base_directory, item_directory, dataset_directory = (
        directory / name for name in ("bases", "items", "set")
    )
    write_image(base_directory / "plain.png", np.tile(PALETTE[0], (360, 480, 1)))
    for index, path in enumerate(item_paths):
        pixels, category = read_image(path), 1 + index % (len(PALETTE) - 1)
        pixels[..., :3] = PALETTE[category]
        write_image(item_directory / str(category) / path.name, pixels)
    run_photograft(
        "generate", "--bases", base_directory, "--items", item_directory, "-n", 100, "-o", dataset_directory
    )
    coco, ious, overlap_count = json.loads((dataset_directory / "instances.json").read_bytes()), [], 0
    for entry in coco["images"]:
        image = read_image(dataset_directory / "images" / entry["file_name"]).astype(np.int32)
        color_labels = ((image[:, :, None] - PALETTE) ** 2).sum(3).argmin(2)
        annotated_labels = np.zeros(image.shape[:2], int)
        masks = [
            (annotation["category_id"], coco_mask.decode(annotation["segmentation"]) > 0)
            for annotation in coco["annotations"]
            if annotation["image_id"] == entry["id"]
        ]
        for category, mask in masks:
            overlap_count += np.count_nonzero(annotated_labels[mask])
            annotated_labels[mask] = category
        ious += [compute_mask_iou(annotated_labels == label, color_labels == label) for label in dict(masks)]
    return {"mean_iou": float(np.mean(ious)), "pixels_with_two_owners": int(overlap_count)}


def main():
    parser = create_parser(__doc__)
    parser.add_argument("--composer", required=True, help="a model trained on streets")
    parser.add_argument("--share", dest="fraction", type=float, default=1, help="scales the image counts")
    parser.add_argument("--only", help="one of: random, random-yolo, random-long, composer")
    args = parser.parse_args()
    base_directory, item_directory = args.data / "streets/train/images", args.data / "streets/test/items"
    output_directory = args.out / "generate-speed"
    floor_ms = measure_floor_milliseconds(sorted(base_directory.iterdir()))
    report_metrics("floor", milliseconds=floor_ms, goal_per_second=1000 / (TARGET_FLOOR_RATIO * floor_ms))

    def measure_throughput(name, count, *flags):
        if args.only not in (None, name):
            return
        count = max(2 * SHORT_RUN_COUNT, round(count * args.fraction))
        short_run, long_run = (
            run_photograft(
                "generate", "--bases", base_directory, "--items", item_directory, "-n", image_count,
                "-o", reset_directory(output_directory), "--per-picture", 3, *flags,
            )
            for image_count in (SHORT_RUN_COUNT, count)
        )  # fmt: skip
        image_ms = (long_run.seconds - short_run.seconds) / (count - SHORT_RUN_COUNT) * 1000
        metrics = {
            "pictures": count,
            "per_second": 1000 / image_ms,
            "floors": image_ms / floor_ms,
            "whole_seconds": long_run.seconds,
        }
        if (coco_path := output_directory / "instances.json").exists():
            metrics["items_each"] = len(json.loads(coco_path.read_bytes())["annotations"]) / count
        report_metrics(name, **metrics, gigabytes=long_run.gigabytes, short_gigabytes=short_run.gigabytes)

    measure_throughput("random", 2000)
    measure_throughput("random-yolo", 2000, "--format", "yolo")
    measure_throughput("random-long", 20_000)
    measure_throughput("composer", 1500, "--model", args.composer)
    report_metrics("labels", **measure_label_accuracy(sorted(item_directory.iterdir()), output_directory))
    shutil.rmtree(output_directory)


if __name__ == "__main__":
    main()
