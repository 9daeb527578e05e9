"""Cutter training: distillation of a teacher's pseudo-labels (default), or SS-CPGAN from scratch (paper)."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from photograft.config import (
    CUTTER_PRESETS,
    AnyCutterSettings,
    CutterSettings,
    PaperCutterSettings,
    resolve_settings,
)
from photograft.data.segmentation import (
    STORAGE_SCALE,
    ImageCollection,
    SegmentationSampler,
    read_backgrounds,
    read_training_image,
    validate_image_count,
    validate_not_blank,
)
from photograft.distributed import broadcast_object, is_main_process, synchronize_ranks
from photograft.errors import UsageError
from photograft.image.geometry import get_image_size
from photograft.image.masks import compute_mask_iou
from photograft.image.resample import resize_image
from photograft.inference.cutter_model import (
    AnyCutterModel,
    CutterConfig,
    CutterModel,
    PaperCutterConfig,
    PaperCutterModel,
)
from photograft.inference.postprocessing import compute_confidence
from photograft.io.migrations import FORMER_CUTTER_DEFAULTS
from photograft.io.serialization import add_prefix, select_prefix
from photograft.models.backbones import Dino, load_dino
from photograft.models.blocks import prepare_for_inference
from photograft.models.discriminators import UNetDiscriminator
from photograft.models.pretrained import load_dino_weights
from photograft.models.segmentation import PaperMaskGenerator, PatchMaskHead, StudentNetwork
from photograft.models.tensor_ops import seed_rng, wrap_array
from photograft.parallel import map_parallel
from photograft.training.checkpoint import read_run_state
from photograft.training.loop import run_training
from photograft.training.optimization import TrainState, create_paper_train_state
from photograft.training.pseudo_labels import (
    MaskPrompt,
    PseudoLabel,
    label_images,
    load_prompts,
    pack_labels,
    run_grabcut,
    unpack_labels,
)
from photograft.training.run import TrainingOptions, TrainingRun
from photograft.training.stages.segmentation import CutAndPasteStage, DistillationStage


@dataclass(frozen=True)
class CutterTrainingConfig:
    min_images_for_holdout: int = 60
    """With fewer, no image is held out, so the student is never the default network."""
    holdout_divisor: int = 8
    max_holdout_count: int = 20
    discarded_fraction: float = 0.05
    """Of the pseudo-labels, lowest confidence first."""
    calibration_count: int = 100
    """The images on which the final model's confidence threshold is set. Snapshots use the held-out ones."""
    reserved_seconds: float = 2
    calibration_seconds: float = 3
    encoder_learning_rate_factor: float = 0.3
    discriminator_learning_rate: float = 2e-3
    discriminator_betas: tuple[float, float] = (0.5, 0.99)
    paper_labeling_budget_fraction: float = 0.3
    paper_min_read_resolution: int = 128
    paper_reserved_seconds: float = 1


CONFIG = CutterTrainingConfig()


def train_cutter(collection: ImageCollection, options: TrainingOptions) -> AnyCutterModel:
    """Train, or resume training, a cutter of the preset that `options` selects."""
    settings = resolve_settings(_load_presets(options), options.preset, options.config, options.size)
    run_config = {"kind": "cutter", "category": collection.category, **settings.model_dump()}
    run = TrainingRun(options, run_config, collection.compute_fingerprints())
    if isinstance(settings, CutterSettings):
        return _train_default_cutter(run, collection, settings)
    return _train_paper_cutter(run, collection, settings)


def _load_presets(options: TrainingOptions) -> dict[str, AnyCutterSettings]:
    """Return the presets, with the former defaults that the run in `options.out` began with."""
    stored_settings = {}
    with synchronize_ranks():
        if options.out is not None and not options.overwrite and is_main_process():
            state = read_run_state(Path(options.out))
            stored_settings = state.settings if state and state.steps else {}
    former_defaults = broadcast_object(
        {key: value for key, value in FORMER_CUTTER_DEFAULTS.items() if stored_settings.get(key) == value}
    )
    return CUTTER_PRESETS | {"default": CUTTER_PRESETS["default"].apply_overrides(former_defaults)}


def _train_default_cutter(
    run: TrainingRun, collection: ImageCollection, settings: CutterSettings
) -> CutterModel:
    dino_weights = load_dino_weights()
    dino = load_dino(dino_weights, run.device)
    prompts = load_prompts(collection, dino, settings.teacher_size)

    with run:
        if model_directory := run.find_finished_model():
            return CutterModel.load(model_directory)
        run.progress.say(f"{collection.describe_contents(len(prompts))} Training on {run.device}.")
        head, labels = _prepare_pseudo_labels(run, dino, collection.image_paths, prompts, settings)
        train_images, holdout_images = _load_splits(run, labels, prompts, settings)
        sampler = _make_sampler(run, collection, train_images, settings.size)
        student, discriminator = _create_train_states(run, settings)
        snapshots = []

        def save_snapshot() -> None:
            is_final = (
                run.state.steps >= run.budget.steps or run.state.finished_at_seconds >= run.budget.seconds
            )
            extra_images = train_images[: CONFIG.calibration_count - len(holdout_images)] if is_final else []
            config = _evaluate_student(run, student.ema_model, holdout_images, extra_images, settings)
            snapshots.append(CutterModel(config, student.ema_model, head, dino_weights))
            if run.model_directory:
                snapshots[-1].save(run.model_directory)

        stages = (
            DistillationStage(student, sampler, settings),
            CutAndPasteStage(student, discriminator, sampler, settings),
        )
        reserved_seconds = CONFIG.reserved_seconds + (CONFIG.calibration_seconds if holdout_images else 0)
        run_training(run, stages, save_snapshot, reserved_seconds)
        run.progress.say(_describe_default_network(snapshots[-1].config))
        return snapshots[-1]


def _prepare_pseudo_labels(
    run: TrainingRun,
    dino: Dino,
    paths: Sequence[Path],
    prompts: Mapping[Path, MaskPrompt],
    settings: CutterSettings,
) -> tuple[PatchMaskHead, dict[Path, PseudoLabel]]:
    """Return the teacher's head and its labels, from the run's cache if it has them."""
    with seed_rng(run.seed) as rng:
        shuffled_paths = [paths[index] for index in rng.permutation(len(paths))]
        head = PatchMaskHead()
    selected_paths = sorted(shuffled_paths, key=lambda path: path not in prompts)[: settings.most_photos]
    if cache := run.load_cache():
        head.load_state_dict(select_prefix("head", cache))
        return head, unpack_labels(cache, selected_paths)
    head, labels = label_images(run, dino, selected_paths, prompts, settings)
    run.save_cache(add_prefix("head", head.state_dict()) | pack_labels(labels, selected_paths))
    _report_subset(run, len(labels), len(paths))
    return head, labels


def _load_splits(
    run: TrainingRun,
    labels: Mapping[Path, PseudoLabel],
    prompts: Mapping[Path, MaskPrompt],
    settings: CutterSettings,
) -> tuple[list[np.ndarray], list[np.ndarray]]:
    """Return the training and held-out images, as uint8 (H, W, 4) with the pseudo-label as last channel."""

    def load_image(path: Path) -> np.ndarray:
        image = read_training_image(path, settings.size)
        return np.dstack([image, resize_image(labels[path].mask, get_image_size(image))])

    confidences = [label.confidence for label in labels.values()]
    min_confidence = np.quantile(confidences, CONFIG.discarded_fraction, method="lower")
    paths = [path for path, label in labels.items() if label.confidence >= min_confidence or path in prompts]
    images = []
    for _, image in map_parallel(load_image, paths, run.progress):
        run.report_preparation("Loading the images")
        images.append(image)
    train_count = len(images)
    if len(labels) >= CONFIG.min_images_for_holdout:
        train_count -= min(CONFIG.max_holdout_count, len(images) // CONFIG.holdout_divisor)
    return images[:train_count], images[train_count:]


def _create_train_states(
    run: TrainingRun, settings: CutterSettings
) -> tuple[TrainState[StudentNetwork], TrainState[UNetDiscriminator]]:
    with seed_rng(run.seed):
        network = StudentNetwork()
        network.encoder.load_pretrained()
        network.encoder.trains_early_layers = not settings.freeze_early_layers
        for module in network.encoder.get_submodule("layer4").modules():
            if isinstance(module, torch.nn.Conv2d):
                module.requires_grad_(not settings.freeze_last_stage)
        student = TrainState(
            network,
            run.device,
            settings.learning_rate,
            learning_rate_factors={network.encoder: CONFIG.encoder_learning_rate_factor},
        )
        discriminator = TrainState(
            UNetDiscriminator(),
            run.device,
            CONFIG.discriminator_learning_rate,
            betas=CONFIG.discriminator_betas,
        )
    return student, discriminator


def _evaluate_student(
    run: TrainingRun,
    student: StudentNetwork,
    holdout_images: Sequence[np.ndarray],
    train_images: Sequence[np.ndarray],
    settings: CutterSettings,
) -> CutterConfig:
    """Measure agreement on `holdout_images`, and set the confidence threshold on those and `train_images`."""
    if not holdout_images:
        return CutterConfig(settings=settings, agreement=None)
    network, ious, confidences = prepare_for_inference(student, run.device), [], []
    for image in [*holdout_images, *train_images]:
        logits = network.predict_logits(wrap_array(image[..., :3]), settings.size)
        mask = resize_image(logits.numpy(), get_image_size(image)) > 0
        ious.append(compute_mask_iou(mask, image[..., 3] > 127))
        confidences.append(compute_confidence(logits).item())
    threshold = np.quantile(confidences, settings.teacher_fraction) if settings.teacher_fraction else 0
    return CutterConfig(
        settings=settings,
        agreement=round(float(np.mean(ious[: len(holdout_images)])), 3),
        min_student_confidence=round(float(threshold), 3),
    )


def _describe_default_network(config: CutterConfig) -> str:
    if config.agreement is None:
        return (
            f"With under {CONFIG.min_images_for_holdout} labeled images, inference uses the slower teacher."
        )
    agreement = f"On held-out images the student matches its teacher with IoU {config.agreement:.2f}"
    if config.is_student_default:
        threshold = config.min_student_confidence
        fallback = f", and the teacher where the student's confidence is below {threshold:.2f}"
        return f"{agreement}, so inference uses the student{fallback if threshold else ''}."
    return f"{agreement}, so inference uses the slower teacher; more images or time may change that."


def _train_paper_cutter(
    run: TrainingRun, collection: ImageCollection, settings: PaperCutterSettings
) -> PaperCutterModel:
    if collection.masks or collection.boxes:
        raise UsageError("The paper preset trains with no labels; omit `masks` and `boxes`.")
    with run:
        if model_directory := run.find_finished_model():
            return PaperCutterModel.load(model_directory)
        run.progress.say(f"{collection.describe_contents(prompt_count=0)} Training on {run.device}.")
        # Without the decoder (plain CPGAN), pseudo-labels serve only to inpaint backgrounds.
        needs_masks = settings.has_decoder or not collection.background_paths
        images = _load_paper_images(run, collection.image_paths, settings, needs_masks)
        sampler = _make_sampler(run, collection, images, settings.size)
        with seed_rng(run.seed):
            generator = create_paper_train_state(PaperMaskGenerator(), run.device, settings.learning_rate)
            discriminator = create_paper_train_state(UNetDiscriminator(), run.device, settings.learning_rate)
        model = PaperCutterModel(PaperCutterConfig(settings=settings), generator.ema_model)
        run_training(
            run,
            [CutAndPasteStage(generator, discriminator, sampler, settings)],
            lambda: model.save(run.model_directory) if run.model_directory else None,
            reserved_seconds=CONFIG.paper_reserved_seconds,
        )
        return model


def _load_paper_images(
    run: TrainingRun, paths: Sequence[Path], settings: PaperCutterSettings, needs_masks: bool
) -> list[np.ndarray]:
    """Return square uint8 (S, S, 4) images. The last channel is GrabCut's mask if `needs_masks`, or zero."""
    with seed_rng(run.seed) as rng:
        indices = rng.permutation(len(paths))[: settings.most_photos].tolist()
    resolution = round(STORAGE_SCALE * settings.size)
    cache, size = run.load_cache(), (resolution, resolution)

    def load_image(index: int) -> np.ndarray:
        image = read_training_image(paths[index], max(settings.size, CONFIG.paper_min_read_resolution))
        validate_not_blank(image, paths[index])
        if cache:
            mask = cache[f"mask.{index}"].numpy()
        else:
            mask = resize_image(run_grabcut(image), size) if needs_masks else np.zeros(size, np.uint8)
        return np.dstack([resize_image(image, size), mask])

    images, indices = {}, [index for index in indices if not cache or f"mask.{index}" in cache]
    for index, image in map_parallel(load_image, indices, run.progress):
        run.report_preparation("Labeling the images")
        images[index] = image
        if not cache and run.has_used_budget(CONFIG.paper_labeling_budget_fraction):
            break
    validate_image_count(len(images))
    if not cache:
        run.save_cache({f"mask.{index}": torch.from_numpy(image[..., 3]) for index, image in images.items()})
    _report_subset(run, len(images), len(paths))
    return list(images.values())


def _make_sampler(
    run: TrainingRun, collection: ImageCollection, images: Sequence[np.ndarray], resolution: int
) -> SegmentationSampler:
    backgrounds = read_backgrounds(run, collection.background_paths, resolution)
    return SegmentationSampler(images, backgrounds, run.device.torch_device)


def _report_subset(run: TrainingRun, used_count: int, total_count: int) -> None:
    if used_count < total_count:
        run.progress.say(f"Learning from {used_count} of the {total_count} images.")
