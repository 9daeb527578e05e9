"""The mean IoU of `cut --boxes` on COCO objects over 32 x 32 pixels."""

import json

import numpy as np
from common import HELD_OUT, create_parser, report_metrics, reset_directory, run_photograft
from pycocotools import mask as coco_mask
from pycocotools.coco import COCO

_MIN_AREA = 32 * 32  # pixels


def main():
    args = create_parser(__doc__).parse_args()
    data_directory, output_directory = args.data / "coco", reset_directory(args.out / "boxes")
    boxes_path, cutout_directory = output_directory / "boxes.json", output_directory / "cutouts"
    document = json.loads((data_directory / "instances.json").read_bytes())
    for annotation in document["annotations"]:
        del annotation["segmentation"]
    boxes_path.write_text(json.dumps(document))
    usage = run_photograft(
        "cut", data_directory / "images", "--boxes", boxes_path, "-o", cutout_directory, "--crop"
    )
    truth, predictions = COCO(data_directory / "instances.json"), COCO(cutout_directory / "instances.json")
    ious = {
        key: coco_mask.iou(
            [predictions.annToRLE(predictions.anns[key])], [truth.annToRLE(annotation)], [0]
        ).item()
        for key, annotation in truth.anns.items()
        if not annotation["iscrowd"] and annotation["area"] > _MIN_AREA
    }
    held_out_images = sorted(truth.imgs)[HELD_OUT]
    held_out = [iou for key, iou in ious.items() if truth.anns[key]["image_id"] in held_out_images]
    report_metrics("boxes", iou=float(np.mean([*ious.values()])), objects=len(ious), seconds=usage.seconds)
    report_metrics("boxes-held-out", iou=float(np.mean(held_out)), objects=len(held_out))


if __name__ == "__main__":
    main()
