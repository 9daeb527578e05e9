"""Fixtures that every part of the suite shares."""

import contextlib
import io
import math
import os
import shutil
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import cv2
import pytest
import torch

from photograft import Cutter
from photograft.cli import main
from tests.helpers.images import TINY_CUTTER_CONFIG, save_ball_images

if "PYTEST_XDIST_WORKER" in os.environ:  # each worker has one core
    torch.set_num_threads(1)


class CommandResult(NamedTuple):
    status: int
    out: str
    err: str


@pytest.fixture(scope="session")
def run() -> Callable[..., CommandResult]:
    """Run the `photograft` command in this process. Arguments may be paths or numbers."""

    def run_command(*arguments: object) -> CommandResult:
        thread_counts = torch.get_num_threads(), cv2.getNumThreads()
        out, err, status = io.StringIO(), io.StringIO(), 0
        try:
            with (
                contextlib.redirect_stdout(out),
                contextlib.redirect_stderr(err),
                warnings.catch_warnings(),
                # Periodic progress lines would make standard error depend on the machine's load.
                mock.patch("photograft.cli.console._LOG_INTERVAL_SECONDS", math.inf),
            ):
                main([str(argument) for argument in arguments])
        except SystemExit as exit_signal:
            status = int(exit_signal.code or 0)
        finally:
            torch.set_num_threads(thread_counts[0])
            cv2.setNumThreads(thread_counts[1])
        return CommandResult(status, out.getvalue(), err.getvalue())

    return run_command


class TrainedCutter(NamedTuple):
    cutter: Cutter
    directory: Path
    image_directory: Path
    steps: int


@pytest.fixture(scope="session")
def ball_cutter(tmp_path_factory: pytest.TempPathFactory) -> Iterator[TrainedCutter]:
    """A cutter of red balls after a few steps. Tests must not modify its directory."""
    root, steps = tmp_path_factory.mktemp("ball-cutter"), 9
    photos = save_ball_images(root / "photos", 4)
    cutter = Cutter.train(photos, out=root / "model", steps=steps, config=TINY_CUTTER_CONFIG, device="cpu")
    yield TrainedCutter(cutter, root / "model", photos, steps)
    shutil.rmtree(root)  # hundreds of megabytes, which pytest would keep


class FakeClock:
    """A fake `time` module that advances only when a test sets `now`."""

    now = 0.0

    def monotonic(self) -> float:
        return self.now


@pytest.fixture
def clock(monkeypatch: pytest.MonkeyPatch) -> FakeClock:
    """Replace the training modules' clock. Pass `started=clock.now` to a run."""
    fake = FakeClock()
    for module in ("run", "loop"):
        monkeypatch.setattr(f"photograft.training.{module}.time", fake)
    return fake
