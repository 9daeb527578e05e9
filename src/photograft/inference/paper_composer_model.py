"""A trained composer of the preset `paper`: its stored form, and inference with it."""

import copy
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from photograft.arrays import xp
from photograft.base_kind import BaseKind
from photograft.config import BaseSettings, DatasetStatistics, PaperComposerSettings
from photograft.device import Device
from photograft.image.compositing import AffineMap, CompositingParams
from photograft.image.geometry import Size, compose_transforms, invert_transform, make_similarity
from photograft.image.pose import ItemGeometry
from photograft.inference.composer_protocol import ComposeOptions, RotatedItem
from photograft.inference.composition import compute_visibility
from photograft.inference.decomposition import decompose_in_window
from photograft.inference.placement import PlacementDistribution, score_aspect_ratio
from photograft.inference.test_time_optimization import BatchSampler, optimize_paper_networks
from photograft.inference.view_synthesis import apply_flow
from photograft.inference.windows import (
    compute_centering_transform,
    compute_composite_frame,
    crop_object_window,
    to_pixel_matrix,
    warp_to_window,
)
from photograft.io.serialization import StoredModel, load_network
from photograft.models.blocks import move_to_device
from photograft.models.composition import composite_layers
from photograft.models.compositional_gan import CompositionalGAN, run_generators
from photograft.models.tensor_ops import to_array, to_batch
from photograft.models.view_synthesis import VIEW_MARGIN
from photograft.structures import Decomposed, Layer

_IMPULSE_HEATMAP = np.pad(np.ones((1, 1), np.float32), 2)
_HEATMAP_CELLS_PER_ITEM = 3


@dataclass(frozen=True)
class AffinePlacement(PlacementDistribution):
    """The spatial transformer's single prediction, as a distribution with one pose."""

    affine: np.ndarray
    """(2, 3), from the item's pixels to the base's. Unlike a pose, it may stretch and shear."""

    @classmethod
    @torch.no_grad()
    def from_transformer(
        cls,
        transformer: Callable[[Tensor, Tensor], Tensor],
        base: Layer,
        item: np.ndarray,
        geometry: ItemGeometry,
        size: Size,
        base_kind: BaseKind,
        device: torch.device,
    ) -> AffinePlacement:
        """Place `item` relative to `base`, which must stay fixed although `transformer` moves both."""
        centerings = (
            compute_centering_transform(base.pixels, size, base_kind.base_margin),
            compute_centering_transform(item, size),
        )
        inputs = [
            warp_to_window(Layer(image), matrix, size)
            for image, matrix in zip((base.pixels, item), centerings, strict=True)
        ]
        affines = to_array(transformer(*to_batch(inputs, device).chunk(2))[0])
        base_to_frame, item_to_frame = (
            compose_transforms(centering, to_pixel_matrix(affine, size))
            for centering, affine in zip(centerings, affines, strict=True)
        )
        affine = compose_transforms(item_to_frame, invert_transform(base_to_frame), base.matrix)
        pose = geometry.to_pose(affine)
        heatmap_matrix = make_similarity((2, 2), pose[:2], xp.exp(pose[2]) / _HEATMAP_CELLS_PER_ITEM)
        return cls(geometry, pose[None], xp.ones(1), 1, AffineMap(_IMPULSE_HEATMAP, heatmap_matrix), affine)

    def get_matrix(self, pose: np.ndarray) -> np.ndarray:
        return self.affine


class PaperComposerConfig(BaseSettings):
    category: str | None
    settings: PaperComposerSettings
    statistics: DatasetStatistics
    inpainted: list[str]
    """The layers that have an inpainter: "base", "item", both or neither."""


@dataclass(frozen=True)
class PaperComposerModel(StoredModel[PaperComposerConfig]):
    """Implements `ComposerModelProtocol` with Compositional GAN."""

    kind, config_type = "composer", PaperComposerConfig

    config: PaperComposerConfig
    networks: CompositionalGAN
    device: Device = Device(torch.device("cpu"), torch.float32)  # noqa: RUF009 - Device is frozen
    real_sampler: BatchSampler | None = None
    """Real composites, on which ESMR trains the discriminators."""

    def to_state_dict(self) -> dict[str, Tensor]:
        return self.networks.state_dict()

    @classmethod
    def from_state_dict(
        cls, config: PaperComposerConfig, tensors: Mapping[str, Tensor], origin: Path
    ) -> PaperComposerModel:
        networks = load_network(
            lambda: CompositionalGAN(config.settings, config.statistics, config.inpainted), tensors, origin
        )
        return cls(config, networks)

    def prepare_inference(self, device: Device) -> PaperComposerModel:
        # Batch norms are not fused, so that ESMR optimizes the same parameters as training.
        networks = move_to_device(copy.deepcopy(self.networks).eval().requires_grad_(False), device)
        return replace(self, networks=networks, device=device)

    @torch.no_grad()
    def rotate_item(self, item: np.ndarray, base: np.ndarray | None) -> RotatedItem:
        if self.networks.viewpoint is None or base is None:
            return RotatedItem(item)
        item_window, to_window = crop_object_window(item, VIEW_MARGIN, self.config.settings.size)
        base_window, _ = crop_object_window(base, VIEW_MARGIN, self.config.settings.size)
        item_input, base_input = to_batch([item_window, base_window], self.device.torch_device).chunk(2)
        flow = self.networks.viewpoint(item_input, base_input[:, 3:])
        pixels, to_rotated = apply_flow(item, item_window, to_window, flow)
        return RotatedItem(pixels, to_rotated) if pixels[..., 3].any() else RotatedItem(item)

    def predict_placements(self, base: Layer, item: np.ndarray, geometry: ItemGeometry) -> AffinePlacement:
        size, statistics = self.config.settings.frame_size, self.config.statistics
        transformer = self.networks.generators.transformer
        distribution = AffinePlacement.from_transformer(
            transformer, base, item, geometry, size, statistics.base_kind, self.device.torch_device
        )
        return replace(distribution, confidence=score_aspect_ratio(geometry, statistics))

    @torch.no_grad()
    def predict_compositing(
        self, base: Layer, item: Layer, has_background: bool, options: ComposeOptions
    ) -> CompositingParams:
        settings, statistics = self.config.settings, self.config.statistics
        matrix = compute_composite_frame(base, item, statistics.base_kind, settings.frame_size)
        windows = [warp_to_window(layer, matrix, settings.frame_size) for layer in (base, item)]
        base_input, item_input = to_batch(windows, self.device.torch_device).chunk(2)
        generators = self.networks.generators
        if options.refine:
            generators, _ = optimize_paper_networks(
                self.networks, base_input, item_input, settings, self.device, self.real_sampler
            )
        with self.device.autocast():
            fake, output = run_generators(generators, base_input, item_input)
        is_masked, visibility, in_front = options.output == "masked", None, torch.ones_like(base_input[:, 3:])
        if is_masked or statistics.has_occlusion:
            visibility = compute_visibility(output.compute_order_logits(), windows, matrix, has_background)
            in_front = torch.from_numpy(visibility.values > 0).to(base_input)
        if is_masked:
            return CompositingParams(item.matrix, visibility)
        pasted = composite_layers(base_input, item_input, in_front)
        residual = compute_residual_map(fake.composite, pasted, matrix)
        return CompositingParams(item.matrix, visibility, residual=residual)

    def decompose(self, composite: np.ndarray) -> Decomposed:
        statistics, size = self.config.statistics, self.config.settings.frame_size
        matrix = compute_centering_transform(composite, size, statistics.base_kind.base_margin)
        network = self.networks.generators.decomposition
        return decompose_in_window(network, statistics, matrix, size, composite)


def compute_residual_map(generated: Tensor, pasted: Tensor, matrix: np.ndarray) -> AffineMap:
    """Return `generated - pasted`, both (1, 4, H, W) in the frame `matrix`, in int16 8-bit levels.

    Added to the full-resolution composite, it reproduces the generator's output and preserves finer detail.
    """
    residual = (255 * (generated - pasted)[0]).round().permute(1, 2, 0).short().contiguous().cpu().numpy()
    return AffineMap(residual, invert_transform(matrix))
