"""A trained model as one ONNX file, which takes uint8 images of any size.

The graph is traced from the library's own inference code with `torch.onnx.export`.
"""

import os

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # torch's exporter may import ONNX Runtime
