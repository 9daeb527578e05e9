"""Process-wide effects of the command, which need a new interpreter."""

import os
import subprocess
import sys

import pytest

pytestmark = pytest.mark.slow

RUN_CLI = """
import contextlib, io, os
os.process_cpu_count = lambda: 32
from photograft.cli import main
with contextlib.suppress(SystemExit), contextlib.redirect_stdout(io.StringIO()):
    main(["--help"])
"""


def run_after_cli(code, **variables):
    environment = {name: value for name, value in os.environ.items() if "THREADS" not in name}
    command = [sys.executable, "-c", RUN_CLI + code]
    return subprocess.run(command, env=environment | variables, capture_output=True, text=True, check=True)


@pytest.mark.parametrize(
    ("limit", "expected"), [("1", "1 1"), ("4,2", "4 1"), ("16", "8 2"), ("99", "8 4"), ("", "8 4")]
)
def test_workers_and_their_threads_fit_omp_num_threads(limit, expected):
    code = """
from photograft.cli.console import configure_worker_threads, get_worker_count
configure_worker_threads()
import cv2
print(get_worker_count(), cv2.getNumThreads())
"""
    assert run_after_cli(code, OMP_NUM_THREADS=limit).stdout.strip() == expected


def test_opencv_respects_omp_num_threads_in_every_command():
    assert run_after_cli("import cv2; print(cv2.getNumThreads())", OMP_NUM_THREADS="1").stdout == "1\n"


def test_exit_after_optimizer_step_prints_nothing():
    code = "import torch; torch.optim.Adam([torch.zeros(1, requires_grad=True)], fused=True).step()"
    assert run_after_cli(code).stderr == ""
