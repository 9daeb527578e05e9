"""Export of a model directory, of any kind and preset, to an ONNX file."""

from pathlib import Path

import onnx

from photograft.errors import UsageError
from photograft.export.composer import export_composer
from photograft.export.cutter import export_cutter
from photograft.filesystem import write_bytes
from photograft.inference.composer_model import ComposerModel
from photograft.inference.cutter_model import load_cutter_model
from photograft.inference.paper_composer_model import PaperComposerModel
from photograft.io.serialization import read_model_kind, read_preset_name


def export_model(model_directory: Path, output_path: Path) -> onnx.ModelProto:
    """Write the model in `model_directory` to `output_path`, and return its ONNX form."""
    if output_path.suffix.lower() != ".onnx" or output_path.is_dir():
        raise UsageError(f"{output_path} is not an ONNX file name; expected a file path that ends in .onnx.")
    kind = read_model_kind(model_directory)
    if kind == "cutter":
        model = export_cutter(load_cutter_model(model_directory))
    else:
        is_default = read_preset_name(model_directory, kind) == "default"
        model = export_composer((ComposerModel if is_default else PaperComposerModel).load(model_directory))
    model.graph.name = kind
    write_bytes(output_path, model.SerializeToString(), durable=True)
    return model
