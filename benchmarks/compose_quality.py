"""Trains a composer on a real dataset, and scores its placements."""

import json
import shutil

from common import (
    create_parser,
    report_metrics,
    reset_directory,
    run_photograft,
    score_predictions,
    train_model,
)

# By name: training directory, default time budget.
RUNS = {
    "faces-paired": ("faces/paired", "5m"),
    "faces-no-masks": ("faces/paired", "5m"),
    "faces-unpaired": ("faces/unpaired", "10m"),
    "streets": ("streets/train", "10m"),
    "streets-boxes": ("streets/train", "10m"),
}


def copy_without_masks(source, destination):
    """Copy a dataset without its label maps and COCO segmentations. Boxes remain."""
    for entry in source.iterdir():
        if entry.name == "instances.json":
            document = json.loads(entry.read_bytes())
            for annotation in document["annotations"]:
                del annotation["segmentation"]
            (destination / entry.name).write_text(json.dumps(document))
        elif entry.name != "masks":
            for path in entry.iterdir():
                (destination / entry.name).mkdir(exist_ok=True)
                shutil.copyfile(path, destination / entry.name / path.name)
    return destination


def main():
    parser = create_parser(__doc__)
    parser.add_argument("run", choices=RUNS)
    parser.add_argument("--time")
    args = parser.parse_args()
    subdirectory, default_budget = RUNS[args.run]
    task = subdirectory.split("/")[0]
    train_directory, test_directory = args.data / subdirectory, args.data / task / "test"
    output_directory = reset_directory(args.out / args.run)
    model_directory, label_directory = output_directory / "model", output_directory / "labels"
    if args.run in ("faces-no-masks", "streets-boxes"):
        train_directory = copy_without_masks(train_directory, reset_directory(output_directory / "data"))
    flags = ["--category", "car"] if task == "streets" else []
    metrics = train_model("composer", train_directory, model_directory, args.time or default_budget, *flags)
    run_photograft(
        "compose", test_directory / "bases", test_directory / "items", "--model", model_directory,
        "-o", output_directory / "composites", "--masks", label_directory,
    )  # fmt: skip
    score = score_predictions(args.data, task, label_directory, test_directory / "truth")
    report_metrics(args.run, score=score, **metrics)


if __name__ == "__main__":
    main()
