"""The composer of the preset `default`: its networks, storage and inference."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from photograft.config import BaseSettings, ComposerSettings, DatasetStatistics
from photograft.device import Device
from photograft.image.compositing import CompositingParams, VisibilityMap
from photograft.image.pose import ItemGeometry
from photograft.inference.composer_protocol import ComposeOptions, ComposerModelProtocol, RotatedItem
from photograft.inference.composition import compute_visibility
from photograft.inference.decomposition import decompose_composite
from photograft.inference.harmonization import (
    RelightingStatistics,
    limit_refined_tone,
    relight_pixels,
    sample_colors,
    shrink_tone,
)
from photograft.inference.placement import PlacementDistribution, predict_distribution
from photograft.inference.shadow import predict_shadow
from photograft.inference.test_time_optimization import CompositionPipeline, optimize_pipeline
from photograft.inference.view_synthesis import rotate_item
from photograft.inference.windows import compute_pair_window, warp_to_window
from photograft.io.serialization import StoredModel, load_network, read_preset_name
from photograft.models.blocks import prepare_for_inference
from photograft.models.composition import CompositionNetwork, DecompositionNetwork
from photograft.models.harmonization import AppearanceNetworks, ColorSamples
from photograft.models.placement import PlacementNetwork
from photograft.models.tensor_ops import to_batch
from photograft.models.view_synthesis import ViewSynthesisNetwork
from photograft.structures import Decomposed, Layer


class ComposerConfig(BaseSettings):
    category: str | None
    settings: ComposerSettings
    statistics: DatasetStatistics
    relighting: RelightingStatistics | None = None
    """None in a model that was trained before format 3."""


class ComposerNetworks(nn.Module):
    def __init__(self, statistics: DatasetStatistics) -> None:
        super().__init__()
        self.viewpoint = ViewSynthesisNetwork() if statistics.turntable else None
        self.placement, self.appearance = PlacementNetwork(statistics), AppearanceNetworks()
        self.composition, self.decomposition = CompositionNetwork(), DecompositionNetwork()


@dataclass(frozen=True)
class ComposerModel(StoredModel[ComposerConfig]):
    kind, config_type = "composer", ComposerConfig

    config: ComposerConfig
    networks: ComposerNetworks

    def to_state_dict(self) -> dict[str, Tensor]:
        return self.networks.state_dict()

    @classmethod
    def from_state_dict(
        cls, config: ComposerConfig, tensors: Mapping[str, Tensor], origin: Path
    ) -> ComposerModel:
        return cls(config, load_network(lambda: ComposerNetworks(config.statistics), tensors, origin))

    def prepare_inference(self, device: Device) -> ComposerModel:
        # Poses and colors need float32, and these networks are too small to gain from lower precision.
        networks = prepare_for_inference(self.networks, device.to_float32())
        networks.appearance.lighting.cpu()
        return ComposerModel(self.config, networks)

    def rotate_item(self, item: np.ndarray, base: np.ndarray | None, mirror: bool = False) -> RotatedItem:
        if self.networks.viewpoint and (turntable := self.config.statistics.turntable):
            return rotate_item(self.networks.viewpoint, turntable, self.config.settings, item, base, mirror)
        return RotatedItem(item)

    def predict_placements(
        self, base: Layer, item: np.ndarray, geometry: ItemGeometry
    ) -> PlacementDistribution:
        return predict_distribution(self.networks.placement, base, geometry, self.config.settings.size)

    @torch.no_grad()
    def predict_compositing(
        self, base: Layer, item: Layer, has_background: bool, options: ComposeOptions
    ) -> CompositingParams:
        is_masked, visibility = options.output == "masked", None
        tone = self._predict_tone(base, item) if options.relight else None
        if self.config.statistics.has_occlusion or options.refine or is_masked:
            visibility, tone = self._predict_visibility(base, item, tone, has_background, options)
        if is_masked:
            return CompositingParams(item.matrix, visibility)
        has_shadow = options.shadow and self.config.statistics.has_shadow
        shadow = predict_shadow(self.networks.appearance.shading, item) if has_shadow else None
        relight = partial(relight_pixels, tone.detach().cpu()) if tone is not None and tone.any() else None
        return CompositingParams(item.matrix, visibility, shadow, relight)

    def decompose(self, composite: np.ndarray) -> Decomposed:
        return decompose_composite(
            self.networks.decomposition, self.config.statistics, self.config.settings.layer_size, composite
        )

    def _predict_tone(self, base: Layer, item: Layer) -> Tensor:
        colors = ColorSamples(*(samples[None] for samples in sample_colors(base, item)))
        return shrink_tone(self.networks.appearance.lighting(colors), colors, self.config.relighting)

    def _predict_visibility(
        self, base: Layer, item: Layer, tone: Tensor | None, has_background: bool, options: ComposeOptions
    ) -> tuple[VisibilityMap | None, Tensor | None]:
        """Return the visibility map, and `tone` (1, 6), which `options.refine` optimizes jointly with it."""
        statistics, settings, networks = self.config.statistics, self.config.settings, self.networks
        device, resolution = networks.placement.head.weight.device, settings.layer_size
        matrix = compute_pair_window(base, item, statistics.base_kind, resolution)
        layers = [warp_to_window(layer, matrix, resolution) for layer in (base, item)]
        base_batch, item_batch = to_batch(layers, device).chunk(2)
        composition = networks.composition if statistics.has_occlusion else None
        pipeline = CompositionPipeline(
            composition, None if tone is None else tone.to(device), networks.decomposition
        )
        if options.refine:
            pipeline = optimize_pipeline(
                pipeline, base_batch, item_batch, settings.refine_steps, settings.refine_rate
            )
            if tone is not None and pipeline.tone is not None:
                colors = sample_colors(base, item).item[None]
                tone = limit_refined_tone(pipeline.tone.cpu(), tone, colors, self.config.relighting)
        if options.output == "masked":
            composite = pipeline.render_composite(base_batch, item_batch)
            order = pipeline.decomposition(composite).compute_order_logits()
        elif composition:
            order = pipeline.predict_order(base_batch, item_batch)
        else:
            return None, tone
        return compute_visibility(order, layers, matrix, has_background), tone


def load_composer_model(directory: Path) -> ComposerModelProtocol:
    """Load a composer of either preset."""
    if read_preset_name(directory, "composer") == "default":
        return ComposerModel.load(directory)
    from photograft.inference.paper_composer_model import PaperComposerModel

    return PaperComposerModel.load(directory)
