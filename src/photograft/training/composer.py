"""Composer training: load the data, compute its statistics, and divide the budget among the stages."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from photograft.config import (
    COMPOSER_PRESETS,
    AnyComposerSettings,
    ComposerSettings,
    DatasetStatistics,
    PaperComposerSettings,
    resolve_settings,
)
from photograft.data.composition import LayerSampler
from photograft.data.compositional_gan import PaperSampler
from photograft.data.examples import TrainingSet
from photograft.data.harmonization import has_consistent_shadow, measure_colors, measure_shadow
from photograft.data.index import DatasetIndex, index_dataset
from photograft.data.labeling import ExampleLabeler
from photograft.data.loading import BudgetedLoader, load_training_set
from photograft.data.placement import PlacementSampler
from photograft.data.protocols import CutterProtocol
from photograft.data.statistics import compute_dataset_statistics
from photograft.data.views import ViewSet, load_views
from photograft.device import select_device
from photograft.errors import UsageError
from photograft.inference.composer_model import ComposerConfig, ComposerModel, ComposerNetworks
from photograft.inference.composer_protocol import ComposerModelProtocol
from photograft.inference.harmonization import RelightingStatistics
from photograft.inference.paper_composer_model import PaperComposerModel
from photograft.io.fingerprints import compute_fingerprints
from photograft.models.composition import DecompositionNetwork, LayerInpainters
from photograft.models.placement import PlacementNetwork
from photograft.models.tensor_ops import seed_rng
from photograft.training.loop import Stage, run_training
from photograft.training.optimization import TrainState
from photograft.training.run import TrainingOptions, TrainingRun
from photograft.training.stages.composition import CompositionStage, DecompositionStage, InpaintingStage
from photograft.training.stages.compositional_gan import build_paper_stages
from photograft.training.stages.harmonization import HarmonizationStage
from photograft.training.stages.placement import PlacementStage
from photograft.training.stages.view_synthesis import ViewSynthesisStage


@dataclass(frozen=True)
class ComposerTrainingConfig:
    stored_resolution_factor: int = 2
    """Examples are loaded at this multiple of the `size` setting, for zoom augmentation."""
    encoder_learning_rate_factor: float = 0.5
    scratch_learning_rate_factor: float = 1.5
    """For networks without a pretrained encoder."""
    min_paired_fraction: float = 0.5

    # Budget weights. `BaseKind` holds those that depend on the kind of base.
    occluded_inpainting_weight: float = 0.3
    unoccluded_inpainting_weight: float = 0.02
    incomplete_fraction_gain: float = 2
    """Inpainting is weighted by this times the fraction of examples without amodal layers, at most 1."""
    composition_weight: float = 1.0
    view_synthesis_weight: float = 4


CONFIG = ComposerTrainingConfig()


@dataclass(frozen=True)
class TrainingMethod:
    """How to build and load one kind of composer. All kinds share data loading and the training loop."""

    build: Callable[
        [TrainingRun, TrainingSet, ViewSet | None, Any, str | None], tuple[ComposerModelProtocol, list[Stage]]
    ]
    """Maps (run, data, views, settings, category) to the model and the stages that train it."""
    load: Callable[[Path], ComposerModelProtocol]
    calibrate: Callable[[Any, list[Stage]], ComposerModelProtocol] = lambda model, stages: model
    """Maps (model, stages) to the model to save, with the statistics that depend on its current weights."""


def train_composer(
    data_directory: Path,
    category: str | None,
    cutter: CutterProtocol | None,
    default_cutter: CutterProtocol,
    options: TrainingOptions,
) -> ComposerModelProtocol:
    """Train or resume a composer of the preset that `options` selects."""
    settings = resolve_settings(COMPOSER_PRESETS, options.preset, options.config, options.size)
    return run_training_method(
        _METHODS[type(settings)], settings, data_directory, category, cutter, default_cutter, options
    )


def run_training_method(
    method: TrainingMethod,
    settings: AnyComposerSettings,
    data_directory: Path,
    category: str | None,
    cutter: CutterProtocol | None,
    default_cutter: CutterProtocol,
    options: TrainingOptions,
) -> ComposerModelProtocol:
    """Train or resume a model by `method`, or load it if its run has already finished."""
    index = index_dataset(data_directory, category, has_cutter=cutter is not None)
    run_settings = {"kind": "composer", "category": index.category, "cutter": cutter and cutter.fingerprint}
    with TrainingRun(
        options,
        run_settings | settings.model_dump(),
        compute_fingerprints("data", data_directory, index.list_files(data_directory)),
    ) as run:
        if model_directory := run.find_finished_model():
            return method.load(model_directory)
        for line in index.summary_lines:
            run.progress.say(line)
        loader, labeler = BudgetedLoader(run), _create_labeler(settings, index, cutter, default_cutter)
        views = load_views(loader, index, index.views, labeler, settings.layer_size) if index.views else None
        data = load_training_set(loader, index, labeler, settings.most_examples, settings.retrieves_shapes)
        model, stages = method.build(run, data, views, settings, index.category)
        run.progress.say(f"{_describe_statistics(model.config.statistics)} Training on {run.device}.")
        run_training(
            run,
            stages,
            lambda: (
                method.calibrate(model, stages).save(run.model_directory) if run.model_directory else None
            ),
            reserved_seconds=1,
        )
        return method.calibrate(model, stages)


def attach_training_examples(
    model: ComposerModelProtocol,
    data_directory: Path,
    cutter: CutterProtocol | None,
    default_cutter: CutterProtocol,
    device: str,
) -> ComposerModelProtocol:
    """Return `model` with real composites, on which test-time optimization trains the discriminators."""
    if not isinstance(model, PaperComposerModel):
        raise UsageError("Only the preset paper has discriminators to train; omit `train_data`.")
    settings = model.config.settings
    index = index_dataset(data_directory, model.config.category, has_cutter=cutter is not None)
    loader = BudgetedLoader(TrainingRun(TrainingOptions(steps=1, device=device), {}, {}))
    labeler = _create_labeler(settings, index, cutter, default_cutter)
    data = load_training_set(loader, index, labeler, settings.refine_steps, retrieve_shapes=False)
    torch_device, has_rotation = select_device(device).torch_device, model.config.statistics.has_rotation
    return replace(model, real_sampler=PaperSampler(data, settings.frame_size, torch_device, has_rotation))


def _create_labeler(
    settings: AnyComposerSettings,
    index: DatasetIndex,
    cutter: CutterProtocol | None,
    default_cutter: CutterProtocol,
) -> ExampleLabeler:
    return ExampleLabeler(
        CONFIG.stored_resolution_factor * settings.size, index.category_id, cutter, default_cutter
    )


def build_default_stages(
    run: TrainingRun,
    data: TrainingSet,
    views: ViewSet | None,
    settings: ComposerSettings,
    category: str | None,
) -> tuple[ComposerModel, list[Stage]]:
    """Return an untrained model of the preset `default`, made of EMA networks, and its stages."""
    colors, shadows = [], []
    for example in data.examples:
        run.report_preparation("Measuring light and shadow")
        colors += [measure_colors(example, instance) for instance in example.instances]
        shadows += [measure_shadow(example, instance) for instance in example.instances]
    statistics = compute_dataset_statistics(
        data, has_consistent_shadow(np.stack(shadows)), views.turntable if views else None
    )
    with seed_rng(run.seed):
        networks, untrained_inpainters = ComposerNetworks(statistics), LayerInpainters()
    learning_rate, device = settings.learning_rate, run.device

    def create_pretrained_state[Pretrained: (PlacementNetwork, DecompositionNetwork)](
        network: Pretrained,
    ) -> TrainState[Pretrained]:
        network.encoder.load_pretrained()
        factors: dict[nn.Module, float] = {network.encoder: CONFIG.encoder_learning_rate_factor}
        return TrainState(network, device, learning_rate, learning_rate_factors=factors)

    def create_state[Network: nn.Module](network: Network) -> TrainState[Network]:
        return TrainState(network, device, CONFIG.scratch_learning_rate_factor * learning_rate)

    networks.placement.encoder.trains_early_layers = not settings.freeze_early_layers
    placement = create_pretrained_state(networks.placement)
    decomposition = create_pretrained_state(networks.decomposition)
    composition, appearance = create_state(networks.composition), create_state(networks.appearance)
    inpainters = create_state(untrained_inpainters)
    sampler = LayerSampler(data, settings.layer_size, device.torch_device)
    is_paired = bool(np.mean([example.is_paired for example in data.examples]) > CONFIG.min_paired_fraction)
    weights = _compute_budget_weights(data, statistics)
    stages: list[Stage] = [
        PlacementStage(
            placement, PlacementSampler(data, statistics, settings), settings, weights["placement"]
        ),
        InpaintingStage(inpainters, sampler, settings.batch, weights["inpainting"]),
        DecompositionStage(
            decomposition,
            inpainters.ema_model,
            sampler,
            max(2, settings.batch // 2),
            weights["decomposition"],
        ),
        CompositionStage(
            composition,
            decomposition.ema_model,
            inpainters.ema_model,
            sampler,
            settings,
            weights["composition"],
        ),
        HarmonizationStage(
            appearance,
            colors,
            is_paired,
            np.stack(shadows) if statistics.has_shadow else None,
            weights["appearance"],
        ),
    ]
    networks.placement, networks.appearance = placement.ema_model, appearance.ema_model
    networks.composition, networks.decomposition = composition.ema_model, decomposition.ema_model
    if views and networks.viewpoint:
        viewpoint = create_state(networks.viewpoint)
        stages.append(ViewSynthesisStage(viewpoint, views, settings, weights["viewpoint"]))
        networks.viewpoint = viewpoint.ema_model
    relighting = RelightingStatistics.from_samples(torch.stack(colors))
    config = ComposerConfig(
        category=category, settings=settings, statistics=statistics, relighting=relighting
    )
    return ComposerModel(config, networks), stages


def _calibrate_relighting(model: ComposerModel, stages: list[Stage]) -> ComposerModel:
    stage = next(stage for stage in stages if isinstance(stage, HarmonizationStage))
    relighting = model.config.relighting and stage.calibrate_dead_zone(model.config.relighting)
    return replace(model, config=model.config.model_copy(update={"relighting": relighting}))


_METHODS = {
    ComposerSettings: TrainingMethod(build_default_stages, ComposerModel.load, _calibrate_relighting),
    PaperComposerSettings: TrainingMethod(build_paper_stages, PaperComposerModel.load),
}


def _compute_budget_weights(data: TrainingSet, statistics: DatasetStatistics) -> dict[str, float]:
    """Return each stage's relative weight in the training budget, by stage name."""
    base_kind, has_occlusion = data.base_kind, statistics.has_occlusion
    is_incomplete = [
        example.base is None or (base_kind.occludes_item and not example.instances[0].is_amodal)
        for example in data.examples
    ]
    incomplete_weight = float(min(1, CONFIG.incomplete_fraction_gain * np.mean(is_incomplete)))
    max_weight = CONFIG.occluded_inpainting_weight if has_occlusion else CONFIG.unoccluded_inpainting_weight
    return {
        "placement": base_kind.placement_stage_weight,
        "inpainting": incomplete_weight * max_weight,
        "decomposition": base_kind.decomposition_stage_weight,
        "composition": CONFIG.composition_weight if has_occlusion else 0,
        "appearance": base_kind.harmonization_stage_weight,
        "viewpoint": CONFIG.view_synthesis_weight,
    }


def _describe_statistics(statistics: DatasetStatistics) -> str:
    rotation = "tilt" if statistics.has_rotation else "stay upright"
    occlusion = "partly" if statistics.has_occlusion else "never"
    return (
        f"The bases are {statistics.base_kind.plural_name}; the items {rotation}, are {occlusion} hidden, "
        f"and cast {'a' if statistics.has_shadow else 'no'} contact shadow."
    )
