"""SS-CPGAN against CPGAN, and a sweep of the weight of its self-supervised loss."""

import io
from functools import partial
from typing import NamedTuple

import numpy as np

from photograft import Cutter
from photograft.device import select_device
from photograft.evaluation.composer import compute_pixel_metrics
from photograft.evaluation.metrics import compute_fid, compute_mask_metrics, load_inception_extractor
from photograft.filesystem import write_bytes
from photograft.image.codecs import write_image
from photograft.image.color import flatten_alpha
from photograft.image.geometry import get_image_size
from photograft.image.resample import resize_image
from photograft.inference.cutter_model import load_cutter_model
from photograft.io.images import find_images, index_images_by_stem, read_image, read_mask
from photograft.models.tensor_ops import wrap_array
from photograft.training.checkpoint import read_run_state

BACKGROUNDS = {"flowers": "forest", "birds": "forest", "airplanes": "sky"}
SIZES, LOSS_WEIGHTS = (64, 128, 256), (0.1, 0.5, 1, 10, 100)
METHODS = {"ss-cpgan": "scheduled", "cpgan": 0, "all-ones": None}
_COMPOSITE_COUNT, _REAL_IMAGE_COUNT, _PREVIEW_COUNT, _TILE_SIZE = 100, 200, 10, 96
_FID_BUDGET_FRACTIONS = (0.25, 0.5, 1)  # the points of the FID curve
_SATURATED_LOGIT = 99


class CutterExperiment(NamedTuple):
    dataset: str
    size: int
    loss_weight: float | str | None
    """The paper's lambda. None selects the all-ones mask, which needs no training."""

    def run(self, args, output_directory):
        data_directory, model_directory = args.data / "cut" / self.dataset, output_directory / "model"
        background_directory = args.data / "backgrounds" / BACKGROUNDS[self.dataset]
        device, paths = select_device(args.device), find_images(data_directory / "train")
        sources = self._read_square_images(paths[:_COMPOSITE_COUNT])
        backgrounds = self._read_square_images(find_images(background_directory)[:_COMPOSITE_COUNT])
        extractor = load_inception_extractor(device)

        def extract_features(images):
            with device.autocast():
                return np.stack([extractor(image) for image in images])

        real_features = _load_or_compute(
            output_directory.parent / f"real-{self.dataset}-{self.size}.npy",
            lambda: extract_features(self._read_square_images(paths[_COMPOSITE_COUNT:][:_REAL_IMAGE_COUNT])),
        )
        predictor, steps = None, 0
        for fraction in (1,) if self.loss_weight is None else _FID_BUDGET_FRACTIONS:
            if self.loss_weight is not None:
                Cutter.train(
                    data_directory / "train", backgrounds=background_directory, out=model_directory,
                    preset="paper", size=self.size, config={"self_supervised_weight": self.loss_weight},
                    time=fraction * args.seconds, device=args.device,
                )  # fmt: skip
                predictor = load_cutter_model(model_directory).make_predictor(device, "auto")
                steps = read_run_state(model_directory).steps
            masks = [
                np.uint8(127.5 + 127.5 * np.tanh(_predict_logits(predictor, image) / 2)) for image in sources
            ]
            composites = [
                flatten_alpha(np.dstack([image, mask]), backgrounds[index % len(backgrounds)])
                for index, (image, mask) in enumerate(zip(sources, masks, strict=True))
            ]
            features = _load_or_compute(
                output_directory / f"made-{steps}.npy", partial(extract_features, composites)
            )
        # The cached features of earlier attempts and smaller budgets add points too.
        fid_curve = sorted(
            (int(path.stem.removeprefix("made-")), compute_fid(np.load(path), real_features))
            for path in output_directory.glob("made-*.npy")
        )
        mask_row = _make_preview_row([np.dstack([mask] * 3) for mask in masks])
        write_image(output_directory / "inputs.png", _make_preview_row(sources))
        write_image(output_directory / "results.png", np.vstack([mask_row, _make_preview_row(composites)]))
        ssims = [compute_pixel_metrics(*pair)["ssim"] for pair in zip(composites, sources, strict=True)]
        return {
            "steps": steps,
            "iou": _compute_mean_iou(predictor, data_directory),
            "fid": compute_fid(features, real_features),
            "ssim": float(np.mean(ssims)),
            "curve": fid_curve,
        }

    def _read_square_images(self, paths):
        return [resize_image(flatten_alpha(read_image(path)), (self.size, self.size)) for path in paths]


def _predict_logits(predictor, image):
    """Return mask logits as an array. A `predictor` of None gives the all-ones mask."""
    if predictor is None:
        return np.full(image.shape[:2], _SATURATED_LOGIT, np.float32)
    return predictor.predict_logits(wrap_array(image)).numpy()


def _compute_mean_iou(predictor, data_directory):
    """Score the generator's own mask, without the edge refinement of `cut`. None with no ground truth."""
    truth_paths, ious = index_images_by_stem(data_directory / "truth"), []
    for stem, path in index_images_by_stem(data_directory / "test").items():
        image = flatten_alpha(read_image(path))
        mask = (resize_image(_predict_logits(predictor, image), get_image_size(image)) > 0) * np.uint8(255)
        ious.append(compute_mask_metrics(mask, read_mask(truth_paths[stem]))["iou"])
    return float(np.mean(ious)) if ious else None


def _make_preview_row(images):
    return np.hstack([resize_image(image, (_TILE_SIZE, _TILE_SIZE)) for image in images[:_PREVIEW_COUNT]])


def _load_or_compute(cache_path, compute):
    if not cache_path.exists():
        np.save(buffer := io.BytesIO(), compute())
        write_bytes(cache_path, buffer.getvalue())
    return np.load(cache_path)


EXPERIMENTS = {
    f"{dataset}-{size}-{method}": CutterExperiment(dataset, size, weight)
    for dataset in BACKGROUNDS
    for size in SIZES
    for method, weight in METHODS.items()
} | {f"flowers-64-weight-{weight}": CutterExperiment("flowers", 64, weight) for weight in LOSS_WEIGHTS}
