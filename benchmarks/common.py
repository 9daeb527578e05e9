"""Helpers shared by the benchmarks, which drive the command line as a user would."""

import argparse
import json
import os
import shutil
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

HELD_OUT = slice(1, None, 2)
"""Of a test set sorted by name. The cutter's defaults were tuned on the other half."""


class ResourceUsage(NamedTuple):
    seconds: float  # wall time
    gigabytes: float  # peak resident memory


def create_parser(description):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--data", type=Path, required=True, help="the benchmark data, beside tools/score.py")
    parser.add_argument("--out", type=Path, default=Path("runs"), help="the output directory")
    return parser


def build_command(*arguments):
    return [sys.executable, "-m", "photograft", *map(str, arguments)]


def run_photograft(*arguments):
    """Run the command line in a subprocess and return its `ResourceUsage`. Exit if it fails."""
    start_time = time.monotonic()
    process = subprocess.Popen(build_command(*arguments), stdout=sys.stderr)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"photograft {arguments[0]} failed")
    bytes_per_unit = 1 if sys.platform == "darwin" else 1024
    return ResourceUsage(time.monotonic() - start_time, usage.ru_maxrss * bytes_per_unit / 1e9)


@contextmanager
def start_server(*arguments):
    """Run `photograft serve` on a free port, and yield an HTTP client and the server's process ID."""
    import httpx

    command = build_command("serve", *arguments, "--port", 0)
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            url = server.stdout.readline().split()[1]
            with httpx.Client(base_url=url, trust_env=False, timeout=300) as client:
                yield client, server.pid
        finally:
            server.terminate()


def train_model(kind, data_directory, model_directory, time_budget, *arguments):
    """Train a "cutter" or "composer" from scratch, and return its cost as metrics."""
    usage = run_photograft(
        "train", kind, data_directory, "-o", model_directory, "--time", time_budget, "--overwrite", *arguments
    )
    return {"training_seconds": usage.seconds, "training_gigabytes": usage.gigabytes}


def score_predictions(data_root, task, prediction_directory, truth_directory):
    """Score with the benchmark data's own script, which shares no code with photograft."""
    script = data_root.parent / "tools" / "score.py"
    command = [sys.executable, script, task, prediction_directory, truth_directory]
    return float(subprocess.check_output(command))


def reset_directory(directory):
    """Replace `directory` with an empty directory, and return it."""
    shutil.rmtree(directory, ignore_errors=True)
    directory.mkdir(parents=True)
    return directory


def report_metrics(name, **metrics):
    """Print a JSON line."""
    rounded = {key: round(value, 4) if isinstance(value, float) else value for key, value in metrics.items()}
    print(json.dumps({"benchmark": name, **rounded}), flush=True)
