"""The `demo`, `render`, `generate`, `evaluate`, `export` and `serve` commands."""

import json
import shlex
import subprocess
import sys
from collections.abc import Mapping
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from photograft.cli import options
from photograft.cli.console import ConsoleProgress, configure_worker_threads, set_thread_count
from photograft.errors import UsageError
from photograft.generation.options import (
    DEFAULT_BLEND,
    DEFAULT_ITEMS_PER_IMAGE,
    DEFAULT_MAX_ZOOM,
    DEFAULT_MIN_CONFIDENCE,
    DEFAULT_MIN_VISIBLE,
    DEFAULT_SCALE,
    MAX_IMAGE_COUNT,
    MAX_ITEMS_PER_IMAGE,
    format_value,
)

EXTRAS = {"web": ("fastapi", "python-multipart", "uvicorn"), "onnx": ("onnx", "onnxruntime", "onnxscript")}


def require_extra(extra: str) -> None:
    if not all(find_spec(package.replace("-", "_")) for package in EXTRAS[extra]):
        raise UsageError(f"The extra '{extra}' is not installed; run: {_format_install_command(extra)}")


def _format_install_command(extra: str) -> str:
    """Name this interpreter and the packages, since `photograft` on a package index is not this project."""
    if find_spec("pip"):
        arguments = [sys.executable, "-m", "pip", "install", *EXTRAS[extra]]
    else:  # uv makes environments without pip
        arguments = ["uv", "pip", "install", "--python", sys.executable, *EXTRAS[extra]]
    return subprocess.list2cmdline(arguments) if sys.platform == "win32" else shlex.join(arguments)


def show_demo(
    out: Annotated[Path, Option("-o", "--out", metavar="DIR", description="Where to write it.")] = Path(
        "photograft-demo"
    ),
    time: Annotated[str, Option(description="The composer's training budget.")] = "150s",
    device: options.Device = "auto",
    seed: options.Seed = 0,
) -> None:
    """See it all work, with no photos of your own, in under four minutes."""
    from photograft.demo import run_demo

    with ConsoleProgress() as progress:
        page = run_demo(out, time, device, seed, progress)
    print(f"Open {page.resolve()}")


def render_examples(
    task: Annotated[str, Argument(metavar="bottle-basket|chair-table")],
    out: Annotated[Path, Option("-o", "--out", metavar="DATA", description="Gets train/ and test/.")],
    count: Annotated[int, Option("-n", "--count", description="Training examples, 100000 at most.")] = 1000,
    meshes: Annotated[
        Path | None, Option(metavar="DIR", description="Your own meshes, in a subdirectory for each kind.")
    ] = None,
    unpaired: Annotated[
        bool, Option("--unpaired", description="Leave train/ without pairs and layers.")
    ] = False,
    size: Annotated[int, Option(description="The images' side in pixels, from 16 to 1024.")] = 128,
    overwrite: options.Overwrite = False,
    device: options.Device = "auto",
    seed: options.Seed = 0,
) -> None:
    """Render a synthetic dataset for a composer. It always runs on the CPU."""
    from photograft.device import validate_device
    from photograft.render import render_dataset

    validate_device(device)
    with ConsoleProgress() as progress:
        render_dataset(
            task, out, count, meshes=meshes, unpaired=unpaired, size=size, seed=seed, overwrite=overwrite,
            on_progress=lambda done, total: progress.advance("Rendering", done / total),
        )  # fmt: skip
        progress.say(f"Wrote {out / 'train'} and {out / 'test'}.")


def generate_images(
    bases: Annotated[Path, Option(metavar="DIR", description="The scenes to add to.")],
    items: Annotated[
        Path, Option(metavar="DIR", description="Cutouts or images, in a subdirectory per category.")
    ],
    count: Annotated[
        int,
        Option("-n", "--count", metavar="COUNT", description=f"Images to generate, up to {MAX_IMAGE_COUNT}."),
    ],
    out: Annotated[
        Path, Option("-o", "--out", metavar="DIR", description="Gets the images and their labels.")
    ],
    models: Annotated[
        list[Path] | None,
        Option("--model", metavar="DIR", description="A composer, which places its category. Repeatable."),
    ] = None,
    cutter: options.CutterDirectory = None,
    annotations: Annotated[
        Path | None, Option(metavar="COCO.json", description="The bases' own labels.")
    ] = None,
    format: Annotated[str, Option(metavar="coco|yolo", description="Of the labels.")] = "coco",
    labels: Annotated[
        str, Option(metavar="masks|polygons|boxes", description="What a label holds.")
    ] = "masks",
    val: Annotated[
        float, Option(metavar="SHARE", description="Set this much aside, with bases and items of its own.")
    ] = 0,
    per_picture: Annotated[
        str, Option(metavar="N|MIN,MAX", description=f"Items per image, up to {MAX_ITEMS_PER_IMAGE}.")
    ] = format_value(DEFAULT_ITEMS_PER_IMAGE),
    size: Annotated[
        int | None, Option(metavar="PIXELS", description="Scale each base to this longer side.")
    ] = None,
    scale: Annotated[
        str,
        Option(
            metavar="MIN,MAX", description="With no model: an item's longer side over the base's shorter."
        ),
    ] = format_value(DEFAULT_SCALE),
    rotate: Annotated[
        float, Option(metavar="DEGREES", description="With no model: turn items up to this far, either way.")
    ] = 0,
    flip: Annotated[
        bool | None, Option(description="Mirror half of the items.", show_default="no-flip")
    ] = None,
    relight: Annotated[
        bool, Option(description="With a model: match each item's lighting to the base.")
    ] = True,
    shadow: Annotated[bool, Option(description="With a model: add each item's shadow.")] = True,
    min_visible: Annotated[
        float, Option(metavar="SHARE", description="At least this much of a labeled object shows.")
    ] = DEFAULT_MIN_VISIBLE,
    max_zoom: Annotated[
        float, Option(metavar="FACTOR", description="Enlarge no item by more than this.")
    ] = DEFAULT_MAX_ZOOM,
    blend: Annotated[
        str, Option(metavar="varied|plain", description="The seams around items.")
    ] = DEFAULT_BLEND,
    min_confidence: Annotated[
        float, Option(metavar="0..1", description="Leave out items that were cut out with less.")
    ] = DEFAULT_MIN_CONFIDENCE,
    png: Annotated[bool, Option("--png", description="Write lossless images.")] = False,
    overwrite: options.Overwrite = False,
    device: options.Device = "auto",
    seed: options.Seed = 0,
) -> None:
    """Generate a labeled training set."""
    set_thread_count(
        1
    )  # rounding depends on the thread count, and an image must be the same on every machine
    from photograft.generation.writer import generate_dataset

    with ConsoleProgress() as progress:
        generate_dataset(
            bases, items, count, out, models=models or (), cutter=cutter, annotations=annotations,
            format=format, labels=labels, png=png, overwrite=overwrite, device=device, progress=progress,
            per_picture=_parse_numbers("per_picture", per_picture, int), size=size,
            scale=_parse_numbers("scale", scale, float), rotate=rotate, min_visible=min_visible,
            max_zoom=max_zoom, blend=blend, min_confidence=min_confidence, val=val, seed=seed,
            relight=relight, shadow=shadow, **({} if flip is None else {"flip": flip}),
        )  # fmt: skip


def _parse_numbers(name: str, text: str, number_type: type) -> list[float]:
    try:
        return [number_type(number) for number in text.split(",")]
    except ValueError:
        raise UsageError(f"`{name}` cannot be {text}; give one number, or MIN,MAX.") from None


def evaluate_model(
    model: Annotated[Path, Argument(description="A trained cutter or composer.")],
    data: Annotated[
        Path, Argument(description="For a cutter, test/ and truth/. For a composer, as for training.")
    ],
    out: Annotated[
        Path | None, Option("-o", "--out", description="The page. The default is MODEL.evaluation.html.")
    ] = None,
    as_json: Annotated[bool, Option("--json", description="Print one JSON object and nothing else.")] = False,
    train_data: Annotated[
        Path | None,
        Option(metavar="DIR", description="Also show the nearest of a composer's training composites."),
    ] = None,
    network: options.Network = "auto",
    quality: options.Quality = None,
    refine: options.Refine = False,
    output: options.Output = "generated",
    device: options.Device = "auto",
    seed: options.Seed = 0,
) -> None:
    """Measure a model against the ground truth, and show its worst cases."""
    configure_worker_threads()
    from photograft.filesystem import prepare_output_file
    from photograft.io.serialization import get_sibling_path, read_model_kind

    page = out or get_sibling_path(model, ".evaluation.html")
    if page.suffix.lower() not in (".html", ".htm"):
        raise UsageError(f"--out must end in .html, got {page}.")
    kind = read_model_kind(model)
    prepare_output_file(page)
    metrics: Mapping[str, float | None]
    with ConsoleProgress() as progress:
        if kind == "cutter":
            from photograft.cutter import Cutter
            from photograft.evaluation.cutter import evaluate_cutter

            if train_data or refine or output != "generated":
                raise UsageError(f"{model} is a cutter; leave out --train-data, --refine and --output.")
            metrics = evaluate_cutter(
                Cutter.load(model, device=device, network=network, quality=quality), data, page, progress
            )
        else:
            from photograft.composer import Composer
            from photograft.device import select_device
            from photograft.evaluation.composer import evaluate_composer
            from photograft.io.serialization import read_preset_name

            if quality or network != "auto":
                raise UsageError(f"{model} is a composer; leave out --quality and --network.")
            has_discriminators = read_preset_name(model, "composer") != "default"
            refinement_data = train_data if refine and has_discriminators else None
            composer = Composer.load(model, device=device, train_data=refinement_data)
            metrics = evaluate_composer(
                composer,
                data,
                train_data,
                page,
                select_device(device),
                progress,
                refine=refine,
                output=output,
            )
        progress.say(
            json.dumps(metrics) if as_json else f"{_format_table(metrics)}\nSee the examples in {page}"
        )


def _format_table(metrics: Mapping[str, float | None]) -> str:
    width = max(map(len, metrics)) + 2
    return "\n".join(
        f"{name:<{width}}{'-' if value is None else f'{value:.4g}'}" for name, value in metrics.items()
    )


def export_onnx(
    model: Annotated[Path, Argument(description="A trained cutter or composer.")],
    out: Annotated[Path, Option("-o", "--out", metavar="FILE.onnx", description="The file to write.")],
    device: options.Device = "auto",
    seed: options.Seed = 0,
) -> None:
    """Write a model as one ONNX file that takes images of any size. It always runs on the CPU."""
    require_extra("onnx")
    from photograft.export.model import export_model

    graph = export_model(model, out).graph
    inputs, outputs = (", ".join(value.name for value in values) for values in (graph.input, graph.output))
    print(f"Wrote {out}, a {graph.name} of {out.stat().st_size / 1e6:.0f} MB. In: {inputs}. Out: {outputs}.")


def serve_models(
    models: Annotated[
        list[Path] | None,
        Argument(metavar="[MODEL...]", description="Cutters and composers. None is needed."),
    ] = None,
    host: Annotated[
        str, Option(description="The address to listen on. 0.0.0.0 lets the network in.")
    ] = "127.0.0.1",
    port: Annotated[int, Option(ge=0, le=65535, description="0 takes any free port.")] = 7860,
    allow_host: Annotated[
        list[str] | None,
        Option(metavar="NAME", description="A further name by which clients reach the server."),
    ] = None,
    max_upload: Annotated[int, Option(ge=1, metavar="MB", description="The largest request.")] = 100,
    max_queue: Annotated[
        int, Option(ge=0, metavar="N", description="Requests that may wait in the queue.")
    ] = 32,
    device: options.Device = "auto",
    seed: options.Seed = 0,
) -> None:
    """Cut and compose on a web page, and over HTTP."""
    require_extra("web")
    configure_worker_threads()
    from photograft.web.app import Listener, create_app
    from photograft.web.middleware import RequestLimits
    from photograft.web.registry import ModelRegistry

    with Listener(host, port) as listener, suppress(KeyboardInterrupt):
        limits = RequestLimits(max_upload, max_queue, (*listener.host_names, *(allow_host or ())))
        app = create_app(ModelRegistry(models or [], device), limits)
        if not listener.is_loopback:
            print("There is no password: anyone who can reach this machine can use the server.")
        print(f"Open {listener.url} and stop with Ctrl-C.", flush=True)
        listener.create_server(app).run([listener.socket])
