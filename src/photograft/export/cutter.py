"""The ONNX interface of a cutter."""

import onnx
import torch
from torch import Tensor, nn

from photograft.arrays import use_backend
from photograft.export import tensor_backend
from photograft.export.tracing import EXPORT_DEVICE, Axes, export_module
from photograft.inference.cutter_model import AnyCutterModel, CutterModel
from photograft.inference.postprocessing import extract_cutout


class CutterGraph(nn.Module):
    """Runs the functions that `Cutter.cut` runs, on the default network alone, with no fallback."""

    def __init__(self, model: AnyCutterModel) -> None:
        super().__init__()
        uses_teacher = isinstance(model, CutterModel) and not model.config.is_student_default
        self.predictor = model.make_predictor(EXPORT_DEVICE, "teacher" if uses_teacher else "student")
        self.networks = nn.ModuleList(self.predictor.load_networks())

    def forward(self, image: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        rgba, confidence = extract_cutout(image, self.predictor.predict_logits(image))
        # The color under alpha 0 would disclose the removed background.
        return rgba[..., 3], torch.where(rgba[..., 3:] > 0, rgba, 0), confidence


def export_cutter(model: AnyCutterModel) -> onnx.ModelProto:
    """Return the ONNX model of `model`, with the inputs and outputs that docs/export.md lists."""
    size = ["height", "width"]
    example = torch.zeros(150, 200, 3, dtype=torch.uint8)
    outputs: dict[str, Axes] = {"mask": size, "cutout": [*size, 4], "confidence": []}
    with use_backend(tensor_backend):
        return export_module(CutterGraph(model), [example], {"photo": [*size, 3]}, outputs)
