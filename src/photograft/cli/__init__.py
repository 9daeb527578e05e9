"""The `photograft` command: thin callers of the Python API. Heavy imports happen inside the commands."""

import atexit
import gc
import io
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import typer

from photograft.cli import inference, tools, train
from photograft.cli.console import TranslatingCommand, limit_opencv_threads
from photograft.distributed import get_local_rank, get_world_size, synchronize_ranks
from photograft.errors import PhotograftError, UsageError

app = typer.Typer(
    description="Learns from your own photos to cut objects out and put them together convincingly.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
_COMMANDS: dict[str, Callable[..., None]] = {
    "demo": tools.show_demo,
    "cut": inference.cut_images,
    "compose": inference.compose_images,
    "decompose": inference.decompose_images,
    "generate": tools.generate_images,
    "render": tools.render_examples,
    "evaluate": tools.evaluate_model,
    "export": tools.export_onnx,
    "serve": tools.serve_models,
}
for name, command in _COMMANDS.items():
    app.command(name, cls=TranslatingCommand)(command)
app.add_typer(train.app, name="train")

_DISTRIBUTED_COMMANDS = ("train", "cut", "generate")


@app.callback()
def _validate_world_size(context: typer.Context) -> None:
    if get_world_size() > 1 and context.invoked_subcommand not in _DISTRIBUTED_COMMANDS:
        raise UsageError(
            f"Only {', '.join(_DISTRIBUTED_COMMANDS)} share their work among processes; "
            f"run {context.invoked_subcommand} without torchrun."
        )


def main(arguments: list[str] | None = None) -> None:
    """Exit with 0 on success, 1 if inputs were skipped or the run failed, and 2 on a usage error."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # file names may be in any script
    warnings.filterwarnings("ignore", module="PIL")  # a file that matters is named in an error instead
    atexit.register(_skip_final_garbage_collection)
    limit_opencv_threads()
    try:
        with synchronize_ranks(), _wrap_system_errors():
            app(arguments, prog_name="photograft")
    except PhotograftError as error:
        if get_local_rank() == 0:  # once in each machine's log
            print(error, file=sys.stderr)
        sys.exit(2 if isinstance(error, UsageError) else 1)


def _skip_final_garbage_collection() -> None:
    """Collecting all of torch delays the exit. Triton needs it, or its bindings report objects as leaked.

    torch imports Triton for optimizers and for export, so only long commands pay for the collection.
    """
    if "triton" not in sys.modules:
        gc.freeze()


@contextmanager
def _wrap_system_errors() -> Iterator[None]:
    """Convert to `PhotograftError`. Even `Path.exists` can raise, as in another user's directory."""
    try:
        yield
    except OSError as error:
        raise PhotograftError(
            f"Cannot use {error.filename or 'a file'} ({error.strerror or error}); "
            "check its name, its permissions and the free space."
        ) from error
    except MemoryError as error:
        raise PhotograftError("Out of memory; use smaller images, or a smaller --size.") from error
