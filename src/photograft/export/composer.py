"""Export of a composer: the library's own placement and visibility code, traced on tensors."""

from dataclasses import replace
from typing import Any

import onnx
import torch
from torch import Tensor, nn
from torch.nn import functional

from photograft.arrays import to_size, use_backend, xp
from photograft.errors import UsageError
from photograft.export import tensor_backend
from photograft.export.tracing import EXPORT_DEVICE, Axes, export_module
from photograft.image.compositing import (
    VisibilityMap,
    compute_footprint,
    compute_padding,
    upsample_visibility,
)
from photograft.image.geometry import (
    compose_transforms,
    compute_mask_box,
    get_image_size,
    make_box_transform,
    make_translation,
    transform_box,
)
from photograft.image.pose import ItemGeometry
from photograft.inference.composer_model import ComposerModel
from photograft.inference.composition import compute_visibility
from photograft.inference.paper_composer_model import PaperComposerModel
from photograft.inference.view_synthesis import estimate_azimuth
from photograft.inference.windows import compute_composite_frame, compute_pair_window, warp_to_window
from photograft.models.compositional_gan import run_generators
from photograft.models.tensor_ops import to_batch
from photograft.structures import Layer

_INPUTS: dict[str, Axes] = {
    "base": ["height", "width", "channels"],
    "item": ["item_height", "item_width", 4],
    "at_or_zeros": [4],
}
_OUTPUTS: dict[str, Axes] = {"matrix": [2, 3], "box": [4], "score": [], "visibility": ["height", "width"]}
# torch cannot export an optional input, so these nodes are prepended to the traced graph.
_OPTIONAL_AT = """optional_at (optional(float[4]) at) => (float[4] at_or_zeros) {
    has_at = OptionalHasElement(at)
    at_or_zeros = If(has_at) <
        then_branch = present () => (float[4] at_value) { at_value = OptionalGetElement(at) },
        else_branch = absent () => (float[4] no_at) { no_at = Constant<value = float[4] {0, 0, 0, 0}>() }
    >
}"""

type Traced = Any
"""A tensor, passed to library code that is annotated with NumPy's types."""


def export_composer(model: ComposerModel | PaperComposerModel) -> onnx.ModelProto:
    """Return the ONNX model of `model`, with the inputs and outputs that docs/export.md lists."""
    if isinstance(model, ComposerModel) and model.config.statistics.has_only_erased_bases:
        raise UsageError(
            "This composer was trained with no clean base, so it places items by a randomized search over "
            "erased regions, which cannot be exported. Add images without the item to bases/ and train again."
        )
    base, item = torch.zeros(48, 64, 3, dtype=torch.uint8), torch.zeros(24, 40, 4, dtype=torch.uint8)
    with use_backend(tensor_backend):
        exported = export_module(ComposerGraph(model), (base, item, torch.zeros(4)), _INPUTS, _OUTPUTS)
    default = onnx.parser.parse_graph(_OPTIONAL_AT)
    exported.graph.input[-1].CopyFrom(default.input[0])
    for index, node in enumerate(default.node):
        exported.graph.node.insert(index, node)
    return exported


class ComposerGraph(nn.Module):
    """Places the item, at the box `at` unless that is empty, and predicts its visibility."""

    def __init__(self, model: ComposerModel | PaperComposerModel) -> None:
        super().__init__()
        self.model = model.prepare_inference(EXPORT_DEVICE)
        self.networks = self.model.networks  # registers the weights with the tracer

    def forward(self, base: Traced, item: Traced, at: Traced) -> tuple[Traced, ...]:
        statistics = self.model.config.statistics
        base = functional.pad(base, (0, 1), value=255).index_select(2, torch.arange(4))
        geometry = ItemGeometry.from_rgba(item, statistics.has_rotation, self._estimate_azimuth(item))
        distribution = self.model.predict_placements(Layer(base), item, geometry)
        best_matrix = distribution.get_matrix(distribution.select_poses(1)[0][0])
        matrix = xp.where((at[2:] - at[:2]).min() > 0, make_box_transform(geometry.box, at), best_matrix)
        if statistics.has_occlusion:
            visibility = self._predict_visibility(Layer(base), Layer(item, matrix))
            mask = _render_visibility(base, item, matrix, visibility)
        else:
            mask = torch.full_like(base[..., 0], 255)
        box = xp.array(transform_box(matrix, geometry.box))
        return matrix, box, distribution.score_matrix(matrix), mask

    def _estimate_azimuth(self, item: Traced) -> float | None:
        if not isinstance(self.model, ComposerModel):
            return None
        config, network = self.model.config, self.model.networks.viewpoint
        if not (network and config.statistics.turntable and config.statistics.is_azimuth_conditioned):
            return None
        return estimate_azimuth(
            network, config.statistics.turntable, config.settings.layer_size, item
        ).azimuth

    def _predict_visibility(self, base: Layer, item: Layer) -> VisibilityMap:
        model, base_kind = self.model, self.model.config.statistics.base_kind
        if isinstance(model, ComposerModel):
            resolution = model.config.settings.layer_size
            size, matrix = (resolution, resolution), compute_pair_window(base, item, base_kind, resolution)
        else:
            size = model.config.settings.frame_size
            matrix = compute_composite_frame(base, item, base_kind, size)
        layers = [warp_to_window(layer, matrix, size) for layer in (base, item)]
        batches = to_batch(layers).chunk(2)
        if isinstance(model, ComposerModel):
            order = model.networks.composition.predict_order(*batches)
        else:
            _, decomposition = run_generators(model.networks.generators, *batches)
            order = decomposition.compute_order_logits()
        return compute_visibility(order, layers, matrix)


def _render_visibility(base: Traced, item: Traced, matrix: Traced, visibility: VisibilityMap) -> Tensor:
    """Return uint8 (H, W): the matted `visibility` within the item's footprint, and 255 elsewhere."""
    item_box: Traced = compute_mask_box(item[..., 3], 0)
    footprint, base_size = xp.array(compute_footprint(matrix, item_box)), xp.array(get_image_size(base))
    is_cutout = base[..., 3].float().min() < 255
    padding = compute_padding(get_image_size(base), transform_box(matrix, item_box)) * is_cutout
    canvas_end = base_size + padding[2:]
    low = xp.minimum(xp.maximum(xp.floor(footprint[:2]), -padding[:2]), canvas_end - 1)
    high = xp.maximum(xp.minimum(xp.ceil(footprint[2:]), canvas_end), low + 1)
    to_region = compose_transforms(visibility.matrix, make_translation(*-low))
    region = _crop_with_padding(base, low, to_size(high - low), 0)
    matted = upsample_visibility(region, replace(visibility, matrix=to_region))
    return _crop_with_padding(matted[..., None], -low, get_image_size(base), 255)[..., 0]


def _crop_with_padding(image: Traced, origin: Traced, size_wh: tuple[int, int], fill: int) -> Traced:
    """Crop `image` (H, W, C) from `origin` (x, y), with `fill` wherever the crop lies outside it."""
    limits = xp.array(get_image_size(image)) + 1
    cropped = functional.pad(image, (0, 0, 1, 1, 1, 1), value=fill)
    for axis in (0, 1):
        indices = (torch.arange(size_wh[axis]) + origin[axis] + 1).clamp(min=0).minimum(limits[axis])
        cropped = cropped.index_select(1 - axis, indices.long())
    return cropped
