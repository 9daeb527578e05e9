"""What the commands share at run time: message translation, progress output and thread limits."""

import os
import re
import sys
import time
from collections.abc import Mapping
from contextvars import ContextVar
from itertools import chain
from typing import Any, Self

import typer
from typer.core import TyperCommand, TyperOption

from photograft.distributed import gather_objects, is_main_process
from photograft.errors import PhotograftError
from photograft.parallel import get_core_count, get_worker_count
from photograft.progress import Progress

_LOG_INTERVAL_SECONDS = 30.0
_PARAMETER_PATTERN = re.compile(r"`(\w+)(?:=([^`]+))?`")
_active_options: ContextVar[Mapping[str, TyperOption]] = ContextVar("active_options")


class TranslatingCommand(TyperCommand):
    """A command whose errors and progress lines name its flags, where the library names Python parameters."""

    def invoke(self, ctx: Any) -> Any:
        options = {str(option.name): option for option in self.params if isinstance(option, TyperOption)}
        with _active_options.set(options):
            try:
                return super().invoke(ctx)
            except PhotograftError as error:
                error.args = (translate_parameters(str(error), options),)
                raise


def translate_parameters(message: str, options: Mapping[str, TyperOption]) -> str:
    """Replace each backticked `name` or `name=value` with the flag of `options[name]`, if there is one."""

    def format_flag(match: re.Match[str]) -> str:
        name, value = match.groups()
        if name not in options:
            return match[0]
        option = options[name]
        flag = max(option.opts, key=len)
        if value == "False":
            return option.secondary_opts[0] if option.secondary_opts else f"no {flag}"
        return flag if value in (None, "True") else f"{flag} {value.strip('\'"')}"

    return _PARAMETER_PATTERN.sub(format_flag, message)


class ConsoleProgress(Progress):
    """Prints lines to standard output, and progress and skipped inputs to standard error.

    Leaving the context after a skip exits with status 1. Under `torchrun`, only the main process prints and
    exits with 1, for the skips of all ranks.
    """

    def __init__(self) -> None:
        self._options = _active_options.get({})  # worker threads do not inherit the context
        self._skip_reasons: set[str] = set()
        self._logged_at = time.monotonic()
        self._bar = None
        if is_main_process() and sys.stderr.isatty():
            from rich import console, progress

            self._bar = progress.Progress(
                "{task.description}",
                progress.BarColumn(),
                progress.TaskProgressColumn(),
                "{task.fields[remaining]}",
                console=console.Console(stderr=True),
                transient=True,
                redirect_stdout=sys.stdout.isatty(),
            )
            self._task = self._bar.add_task("Starting", total=1, remaining="")

    def __enter__(self) -> Self:
        if self._bar:
            self._bar.start()
        return self

    def __exit__(self, error_type: type | None, *_: object) -> None:
        if self._bar:
            self._bar.stop()
        if error_type is not None:
            return
        for reason in chain.from_iterable(gather_objects(sorted(self._skip_reasons))):
            self.skip(reason)
        if self._skip_reasons and is_main_process():
            print(f"{len(self._skip_reasons)} skipped; the rest is done.", file=sys.stderr)
            raise typer.Exit(1)

    def say(self, line: str) -> None:
        if is_main_process():
            print(translate_parameters(line, self._options), flush=True)

    def skip(self, reason: str) -> None:
        if is_main_process() and reason not in self._skip_reasons:
            print(f"Skipped: {translate_parameters(reason, self._options)}", file=sys.stderr)
        self._skip_reasons.add(reason)

    def advance(self, activity: str, share_done: float, seconds_left: float | None = None) -> None:
        remaining = "" if seconds_left is None else "{}:{:02} left".format(*divmod(round(seconds_left), 60))
        if self._bar:
            self._bar.update(self._task, description=activity, completed=share_done, remaining=remaining)
        elif is_main_process() and time.monotonic() - self._logged_at > _LOG_INTERVAL_SECONDS:
            self._logged_at = time.monotonic()
            print(f"{activity}: {share_done:.0%} {remaining}", file=sys.stderr)


# Thread counts are global to the process, so only the command line sets them, never the library.


def configure_worker_threads() -> None:
    """Divide the cores among the workers: images in parallel are faster than all cores on one image.

    A single image gets no more threads, since rounding depends on the thread count and the result must not.
    """
    set_thread_count(get_core_count() // get_worker_count())


def limit_opencv_threads() -> None:
    """Apply the core count to OpenCV, without importing it. Unlike torch, it ignores `OMP_NUM_THREADS`."""
    os.environ.setdefault("OPENCV_FOR_THREADS_NUM", str(get_core_count()))


def set_thread_count(count: int) -> None:
    """Call before the heavy imports: NumPy reads the environment once, and torch may never be imported."""
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(count)
    else:
        os.environ["OMP_NUM_THREADS"] = os.environ["MKL_NUM_THREADS"] = str(count)
    import cv2

    cv2.setNumThreads(count)
