"""Conversion of a torch module to an ONNX model."""

import logging
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

import onnx
import onnxscript.optimizer
import torch
from onnx_ir.passes.common import ClearMetadataAndDocStringPass
from torch import Tensor, nn

from photograft.device import Device

OPSET = 18
EXPORT_DEVICE = Device(torch.device("cpu"), torch.float32)

type Axes = Sequence[str | int]
"""A name for each dynamic axis, and a length for each static one."""


def export_module(
    module: nn.Module, examples: Sequence[Tensor], inputs: Mapping[str, Axes], outputs: Mapping[str, Axes]
) -> onnx.ModelProto:
    """Trace `module(*examples)`. `inputs` and `outputs` name the tensors and their axes, in order.

    The dynamic axes of `examples` must have distinct lengths above 1, or the tracer specializes on them.
    """
    dynamic_shapes = [
        {index: torch.export.Dim.DYNAMIC for index, axis in enumerate(axes) if isinstance(axis, str)}
        for axes in inputs.values()
    ]
    with _suppress_exporter_logs(), torch.no_grad():
        exported = torch.export.export(
            module.eval().to(memory_format=torch.contiguous_format),
            tuple(examples),
            dynamic_shapes=tuple(dynamic_shapes),
        )
        program = torch.onnx.export(
            exported,
            input_names=list(inputs),
            output_names=list(outputs),
            opset_version=OPSET,
            optimize=False,
            verbose=False,
        )
        assert program is not None
        # The full optimizer would double the export time, and ONNX Runtime optimizes at load anyway.
        # Constant folding is cheap, and removes the CastLike nodes that ONNX Runtime warns about.
        onnxscript.optimizer.fold_constants(program.model)
        onnxscript.optimizer.remove_unused_nodes(program.model)
    ClearMetadataAndDocStringPass()(program.model)  # stack traces contain local paths
    model = program.model_proto
    values = [*model.graph.input, *model.graph.output]
    for value, axes in zip(values, [*inputs.values(), *outputs.values()], strict=True):
        value.type.CopyFrom(onnx.helper.make_tensor_type_proto(value.type.tensor_type.elem_type, axes))
    return model


@contextmanager
def _suppress_exporter_logs() -> Iterator[None]:
    """The exporter and its optimizer warn about their own internals."""
    previous_level = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(previous_level)
