"""Helpers that export models and run them in ONNX Runtime."""

import logging
import subprocess
import sys
from unittest import mock

import onnxruntime

from tests.test_manual import ROOT, extract_code_blocks


def create_session(model):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(model, options)


def export_and_load(run, directory, output_path):
    # torch emits slow structured traces if this logger has a handler, and pytest installs one.
    with mock.patch.object(logging.getLogger("torch.__trace"), "handlers", []):
        status, stdout, stderr = run("export", directory, "-o", output_path)
    assert (status, stderr) == (0, "")
    assert stdout.startswith(f"Wrote {output_path}, a ") and stdout.count("\n") == 1
    return create_session(output_path)


def run_documentation_example(index, directory):
    """Run code block `index` of docs/export.md in a subprocess, which must not import the library."""
    code = extract_code_blocks(ROOT / "docs/export.md", "python")[index]
    check = "\nimport sys; assert not {'torch', 'photograft', 'cv2'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code + check], cwd=directory, check=True)
