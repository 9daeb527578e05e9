"""Trains a car segmenter on 20 labeled street scenes, with and without generated copy-paste data.

Cars, bases and the composer come from those scenes only, and every budget is in steps. Other scenes of the
training split are the validation set, on which defaults are tuned; the test scenes are only scored.
"""

import json
import shlex
import shutil

import cv2
import numpy as np
import torch
from common import create_parser, report_metrics, reset_directory, run_photograft, score_predictions
from torch import nn

from photograft.data.transforms import apply_color_jitter
from photograft.image.codecs import write_image
from photograft.image.geometry import get_image_size, make_similarity
from photograft.image.resample import resize_image, warp_image
from photograft.io.coco import read_coco
from photograft.io.images import read_image
from photograft.losses.common import compute_bce_loss, compute_soft_iou
from photograft.models.backbones import ResNet
from photograft.models.blocks import UNetDecoder, prepare_for_inference
from photograft.models.tensor_ops import seed_rng, to_batch
from photograft.structures import Cutout
from photograft.training.loop import run_training
from photograft.training.optimization import TrainState
from photograft.training.run import TrainingOptions, TrainingRun

TRAIN_SCENE_COUNT, VALIDATION_SCENE_COUNT, GENERATED_IMAGE_COUNT = 20, 100, 400
IMAGE_SIZE, CROP_SIZE, BATCH_SIZE = (256, 192), (160, 128), 8
LEARNING_RATE, WARMUP_STEPS, ENCODER_LEARNING_RATE_FACTOR = 2e-3, 100, 0.25
MAX_LOG_ZOOM = 0.3
MIN_CENTER_MARGIN = 0.6  # from a crop's center to the image border, in half crops


def merge_instance_masks(entry):
    masks = [annotation.decode_mask(entry.size_wh) for annotation in entry.annotations]
    return np.max([np.zeros(entry.size_wh[::-1], np.uint8), *masks], 0)


def get_instances(entry):
    return [annotation for annotation in entry.annotations if not annotation.is_crowd]


def prepare_data(source, destination):
    """Write real/, validation/ and items/. Training scenes are drawn from those with a non-crowd car."""
    coco = read_coco(source / "instances.json")
    entries = [coco.images[index] for index in np.random.default_rng(0).permutation(len(coco.images))]
    train = [entry for entry in entries if get_instances(entry)][:TRAIN_SCENE_COUNT]
    validation = [entry for entry in entries if entry.annotations and entry not in train]
    for name, split in (("real", train), ("validation", validation[:VALIDATION_SCENE_COUNT])):
        image_directory = reset_directory(destination / name / "images")
        for entry in split:
            shutil.copyfile(source / "images" / entry.file_name, image_directory / entry.file_name)
            truth_path = (destination / name / "truth" / entry.file_name).with_suffix(".png")
            write_image(truth_path, merge_instance_masks(entry))
    train_ids, document = {entry.id for entry in train}, dict(coco.document)
    document["images"] = [record for record in document["images"] if record["id"] in train_ids]
    document["annotations"] = [
        record for record in document["annotations"] if record["image_id"] in train_ids
    ]
    (destination / "real" / "instances.json").write_text(json.dumps(document))
    for entry in train:
        image = read_image(source / "images" / entry.file_name)
        for car in get_instances(entry):
            cutout = Cutout(np.dstack([image, car.decode_mask(entry.size_wh)]), 1)
            cutout.cropped().save(destination / "items" / "car" / f"{car.id}.png")


class CarSegmenter(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = ResNet(depth=3)
        self.encoder.load_pretrained()
        self.decoder = UNetDecoder(self.encoder.widths, (16, 32, 64), out_channels=1)

    def forward(self, rgb):
        return self.decoder(self.encoder(rgb))


class CarSegmentationStage:
    """Every arm gets the same standard augmentation: crop, zoom, flip and color jitter."""

    name, budget_weight = "segmenter", 1

    def __init__(self, directory, run):
        self.examples = []
        for entry in read_coco(directory / "instances.json").images:
            arrays = read_image(directory / "images" / entry.file_name), merge_instance_masks(entry)
            self.examples.append(np.dstack([resize_image(array, IMAGE_SIZE) for array in arrays]))
        with seed_rng(run.seed):
            network = CarSegmenter()
        factors = {network.encoder: ENCODER_LEARNING_RATE_FACTOR}
        self.state = TrainState(
            network, run.device, LEARNING_RATE, WARMUP_STEPS, learning_rate_factors=factors
        )
        self.train_states, self.device = {self.name: self.state}, run.device.torch_device

    def step(self, rng):
        crops = []
        for index in rng.integers(len(self.examples), size=BATCH_SIZE):
            zoom, crop_center = np.exp(rng.uniform(-MAX_LOG_ZOOM, MAX_LOG_ZOOM)), np.divide(CROP_SIZE, 2)
            margin = MIN_CENTER_MARGIN * crop_center / zoom
            center = rng.uniform(margin, IMAGE_SIZE - margin)
            matrix = make_similarity(center, crop_center, zoom, mirrored=rng.random() < 0.5)
            crops.append(warp_image(self.examples[index], matrix, CROP_SIZE, cv2.BORDER_REFLECT))
        rgb, target = to_batch(crops, self.device).split([3, 1], 1)
        logits = self.state.network(apply_color_jitter(rgb))
        iou = compute_soft_iou(logits.sigmoid().transpose(0, 1), target.transpose(0, 1)).mean()
        yield self.state, {"mask": compute_bce_loss(logits, target), "overlap": 1 - iou}


def train_segmenter(directory, steps, seed):
    with TrainingRun(TrainingOptions(steps=steps, seed=seed), {}, {}) as run:
        stage = CarSegmentationStage(directory, run)
        run_training(run, [stage], lambda: None)
        return prepare_for_inference(stage.state.ema_model, run.device)


@torch.no_grad()
def evaluate_segmenter(network, data_root, scene_directory, output_directory):
    """Return the mean per-image IoU, from the data's scoring script, and the IoU pooled over all pixels."""
    intersection = union = 0
    for path in sorted((scene_directory / "images").iterdir()):
        image = read_image(path)
        logits = network(to_batch([resize_image(image, IMAGE_SIZE)], network.encoder.conv1.weight.device))
        prediction = resize_image(logits[0, 0].cpu().numpy(), get_image_size(image)) > 0
        write_image(output_directory / f"{path.stem}.png", prediction * np.uint8(255))
        truth = read_image(scene_directory / "truth" / f"{path.stem}.png")[..., 0] == 255
        intersection += (prediction & truth).sum()
        union += (prediction | truth).sum()
    mean_iou = score_predictions(data_root, "cut", output_directory, scene_directory / "truth")
    return mean_iou, float(intersection / union)


def main():
    parser = create_parser(__doc__)
    parser.add_argument("--arms", nargs="*", default=["alone", "random", "learned"])
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--steps", type=int, default=600, help="training steps per segmenter")
    parser.add_argument("--composer-steps", type=int, default=1000)
    parser.add_argument("--options", default="", help="extra options for `photograft generate`")
    args = parser.parse_args()
    root = args.out / "usefulness"
    real_directory, model_directory = root / "real", root / "composer"
    prepare_data(args.data / "streets" / "train", root)
    run_photograft(
        "train", "composer", real_directory, "-o", model_directory, "--category", "car",
        "--steps", args.composer_steps,
    )  # fmt: skip
    splits = {"validation": root / "validation", "test": args.data / "streets" / "scenes"}
    for arm in args.arms:
        runs = []
        for seed in args.seeds:
            train_directory = real_directory if arm == "alone" else reset_directory(root / arm)
            if arm != "alone":
                run_photograft(
                    "generate", "--bases", real_directory / "images", "--items", root / "items",
                    "--annotations", real_directory / "instances.json", "-n", GENERATED_IMAGE_COUNT,
                    "-o", train_directory, "--seed", seed, "--flip",
                    *(("--model", model_directory) if arm == "learned" else ()), *shlex.split(args.options),
                )  # fmt: skip
            network, metrics = train_segmenter(train_directory, args.steps, seed), {}
            for split, directory in splits.items():
                ious = evaluate_segmenter(
                    network, args.data, directory, reset_directory(root / "predictions")
                )
                metrics[f"{split}_iou"], metrics[f"{split}_pooled_iou"] = ious
            report_metrics(f"{arm}-{seed}", **metrics)
            runs.append(metrics)
        report_metrics(arm, **{key: float(np.mean([run[key] for run in runs])) for key in runs[0]})


if __name__ == "__main__":
    main()
