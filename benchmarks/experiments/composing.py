"""Compositional GAN: paired and unpaired, its ablations, ESMR, the baselines and the default preset."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from baselines import BASELINES
from common import reset_directory, score_predictions

from photograft import Composer, Cutter, Placement, Progress
from photograft.data.index import index_dataset
from photograft.device import select_device
from photograft.evaluation.composer import (
    aggregate_metrics,
    compute_pixel_metrics,
    compute_realism_metrics,
    evaluate_samples,
)
from photograft.image.codecs import write_image
from photograft.image.color import flatten_alpha
from photograft.image.geometry import get_image_size, make_translation
from photograft.image.resample import resize_image, scale_size
from photograft.inference.composer_model import load_composer_model
from photograft.io.images import index_images_by_stem, read_image
from photograft.render import render_dataset
from photograft.training.checkpoint import read_run_state
from photograft.training.composer import attach_training_examples

_RENDER_TASKS = {"bottles": "bottle-basket", "chairs": "chair-table"}
_SMALL_OVERRIDES = {"size": 64, "width": 32}
_TRAIN_EXAMPLE_COUNT, _REFINEMENT_EXAMPLE_COUNT, _PREVIEW_COUNT, _TILE_HEIGHT = 400, 4, 10, 128


class ComposerExperiment(NamedTuple):
    task: str
    is_paired: bool
    method: str = "paper"
    """A preset, or a key of `BASELINES`."""
    overrides: dict | None = None
    evaluates_refinement: bool = False

    def prepare_data(self, args):
        """Return the training and test directories. A synthetic task is rendered on first use."""
        if self.task in _RENDER_TASKS:
            root = args.out / "data" / (self.task + "-unpaired" * (not self.is_paired))
            if not (completion_marker := root / "whole").exists():
                render_dataset(
                    _RENDER_TASKS[self.task], root, _TRAIN_EXAMPLE_COUNT, unpaired=not self.is_paired
                )
                completion_marker.touch()
            return root / "train", root / "test"
        split = "train" if self.task == "streets" else "paired" if self.is_paired else "unpaired"
        return args.data / self.task / split, args.data / self.task / "test"

    def run(self, args, output_directory):
        train_directory, test_directory = self.prepare_data(args)
        is_small = args.small and self.method != "default"
        options = {
            "out": output_directory / "model",
            "time": args.seconds,
            "device": args.device,
            "config": (self.overrides or {}) | (_SMALL_OVERRIDES if is_small else {}),
            "category": "car" if self.task == "streets" else None,
        }
        if self.method in BASELINES:
            composer = BASELINES[self.method].train_composer(train_directory, **options)
        else:
            composer = Composer.train(train_directory, preset=self.method, **options)
        stages = read_run_state(output_directory / "model").stages
        gan_stage = stages.get("composition by decomposition")
        metrics = {
            "steps": gan_stage.steps if gan_stage else sum(stage.steps for stage in stages.values()),
            "seconds_a_step": gan_stage and gan_stage.seconds / gan_stage.steps,
        }
        evaluate = _evaluate_objects if self.task in _RENDER_TASKS else self._evaluate_scenes
        metrics |= evaluate(composer, test_directory, args, output_directory)
        if self.evaluates_refinement:
            metrics["refinement"] = _evaluate_refinement(
                train_directory, test_directory, args, output_directory
            )
        return metrics

    def _evaluate_scenes(self, composer, test_directory, args, output_directory):
        label_directory = reset_directory(output_directory / "labels")
        item_paths, bases, composites = index_images_by_stem(test_directory / "items"), [], []
        for stem, base_path in index_images_by_stem(test_directory / "bases").items():
            composite = composer.compose(base_path, item_paths[stem])
            write_image(label_directory / f"{stem}.png", composite.labels)
            bases.append(read_image(base_path))
            composites.append(composite.pixels)
        _write_previews(output_directory, [bases], [composites])
        return {"score": score_predictions(args.data, self.task, label_directory, test_directory / "truth")}


def _evaluate_objects(composer, test_directory, args, output_directory):
    samples = evaluate_samples(composer, test_directory, Progress(), select_device(args.device))
    input_rows = [
        [sample.inputs[0] for sample in samples],
        [sample.inputs[1] for sample in samples],
        [sample.ground_truth for sample in samples],
    ]
    _write_previews(output_directory, input_rows, [[sample.result for sample in samples]])
    return aggregate_metrics(samples) | compute_realism_metrics(samples)


def _evaluate_refinement(train_directory, test_directory, args, output_directory):
    """Return the L1 error before and after ESMR, with its discriminators updated on training data.

    The inputs are the ground-truth layers, since ESMR does not change the placement.
    """
    model = load_composer_model(output_directory / "model")
    settings = model.config.settings.apply_overrides({"refine_steps": args.refine_steps})
    model = replace(model, config=model.config.model_copy(update={"settings": settings}))
    model = attach_training_examples(model, train_directory, None, Cutter(device=args.device), args.device)
    composer = Composer(model, device=args.device)
    entries = index_dataset(test_directory, None, has_cutter=False).entries[:_REFINEMENT_EXAMPLE_COUNT]
    targets = [flatten_alpha(read_image(entry.composite)) for entry in entries]
    identity = Placement(make_translation(), make_translation(), (0, 0, 1, 1), None)
    errors, columns = {}, [targets]
    for output in ("generated", "masked"):
        for refine in (False, True):
            pairings = [composer.pair(entry.base_layer, entry.item_layer, turn=False) for entry in entries]
            composites = [pairing.compose(identity, refine=refine, output=output) for pairing in pairings]
            images = [flatten_alpha(composite.pixels) for composite in composites]
            l1_errors = [compute_pixel_metrics(*pair)["l1"] for pair in zip(images, targets, strict=True)]
            errors[f"{output} {'after' if refine else 'before'}"] = float(np.mean(l1_errors))
            columns.append(images)
    write_image(output_directory / "refinement.png", np.hstack([np.vstack(column) for column in columns]))
    return errors


def _write_previews(directory, input_rows, result_rows):
    def make_tile(image):
        size = scale_size(get_image_size(image), _TILE_HEIGHT / image.shape[0])
        return resize_image(flatten_alpha(image), size)

    for name, rows in ("inputs", input_rows), ("results", result_rows):
        grid = np.vstack([np.hstack([*map(make_tile, row[:_PREVIEW_COUNT])]) for row in rows])
        write_image(directory / f"{name}.png", grid)


EXPERIMENTS = {
    "faces-paired": ComposerExperiment("faces", True),
    "faces-unpaired": ComposerExperiment("faces", False),
    "faces-unpaired-st-gan": ComposerExperiment("faces", False, "st-gan"),
    "faces-unpaired-default": ComposerExperiment("faces", False, "default"),
    "streets-unpaired": ComposerExperiment("streets", False, overrides={"aspect": 2}),
    "streets-unpaired-st-gan": ComposerExperiment("streets", False, "st-gan", {"aspect": 2}),
    "streets-unpaired-default": ComposerExperiment("streets", False, "default"),
    "bottles-paired": ComposerExperiment("bottles", True, evaluates_refinement=True),
    "bottles-unpaired": ComposerExperiment("bottles", False, evaluates_refinement=True),
    "bottles-unpaired-no-inpainting": ComposerExperiment("bottles", False, overrides={"inpainting_share": 0}),
    "bottles-paired-no-pixel-loss": ComposerExperiment("bottles", True, overrides={"pixel_weight": 0}),
    "bottles-paired-no-mask-loss": ComposerExperiment("bottles", True, overrides={"mask_weight": 0}),
    "bottles-paired-no-gan-loss": ComposerExperiment("bottles", True, overrides={"adversarial_weight": 0}),
    "bottles-paired-no-decomposition": ComposerExperiment(
        "bottles", True, overrides={"decomposition_weight": 0}
    ),
    "bottles-paired-pix2pix": ComposerExperiment("bottles", True, "pix2pix"),
    "bottles-unpaired-cyclegan": ComposerExperiment("bottles", False, "cyclegan"),
    "bottles-paired-default": ComposerExperiment("bottles", True, "default"),
    "chairs-paired": ComposerExperiment("chairs", True),
}
