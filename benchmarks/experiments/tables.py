"""Tables, FID curves and image grids from the experiments that have results."""

import numpy as np
from matplotlib.figure import Figure
from PIL import Image, ImageDraw

from experiments import composing, cutting
from photograft.image.codecs import write_image
from photograft.io.images import read_image

_OBJECT_METRICS = ("item_iou", "overlap_accuracy", "l1", "l1_in_place", "fid")


def write_report(directory, results):
    """`results` maps an experiment's name to its metrics."""
    (directory / "tables.md").write_text("\n\n".join(_iter_markdown_blocks(results)) + "\n", "utf-8")
    _plot_fid_curves(results).savefig(directory / "fid-curves.png")
    names_by_task = {}
    for name in results:
        names_by_task.setdefault(name.split("-")[0], []).append(name)
    for task, names in names_by_task.items():
        rows = [_add_caption("inputs", read_image(directory / names[0] / "inputs.png"))]
        rows += [_add_caption(name, read_image(directory / name / "results.png")) for name in names]
        write_image(directory / f"{task}.png", np.vstack(rows))


def _iter_markdown_blocks(results):
    def get_metric(name, key):
        return results.get(name, {}).get(key)

    yield "### SS-CPGAN against CPGAN"
    fid_headers = [f"FID, {dataset}" for dataset in cutting.BACKGROUNDS]
    yield _format_table(
        ["Size", "Method", "Steps, flowers", "mIoU, flowers", *fid_headers],
        [
            [size, method, *(get_metric(f"flowers-{size}-{method}", key) for key in ("steps", "iou"))]
            + [get_metric(f"{dataset}-{size}-{method}", "fid") for dataset in cutting.BACKGROUNDS]
            for size in cutting.SIZES
            for method in cutting.METHODS
        ],
    )
    yield "### The weight of the self-supervised loss"
    suffixes = {weight: f"weight-{weight}" for weight in cutting.LOSS_WEIGHTS}
    suffixes |= {"scheduled": "ss-cpgan", "0 (CPGAN)": "cpgan", "all ones": "all-ones"}
    yield _format_table(
        ["Weight", *map(str, suffixes)],
        [
            [title, *(get_metric(f"flowers-64-{suffix}", key) for suffix in suffixes.values())]
            for title, key in (("SSIM", "ssim"), ("mIoU", "iou"))
        ],
    )
    for title, keys in ("Faces and streets", ("score",)), ("Objects", _OBJECT_METRICS):
        names = [name for name in composing.EXPERIMENTS if keys[0] in results.get(name, {})]
        yield f"### {title}"
        yield _format_table(
            ["Cell", "steps", *keys],
            [[name, *(get_metric(name, key) for key in ("steps", *keys))] for name in names],
        )
    refinements = {name: result["refinement"] for name, result in results.items() if "refinement" in result}
    if refinements:
        yield "### L1 before and after ESMR"
        yield _format_table(
            ["Cell", *next(iter(refinements.values()))],
            [[name, *errors.values()] for name, errors in refinements.items()],
        )


def _format_table(headers, rows):
    def format_value(value):
        return "" if value is None else f"{value:.3g}" if isinstance(value, float) else str(value)

    lines = ["| " + " | ".join(map(format_value, row)) + " |" for row in (headers, *rows)]
    return "\n".join([lines[0], "|" + "---|" * len(headers), *lines[1:]])


def _plot_fid_curves(results):
    figure = Figure(figsize=(10, 7), layout="constrained")
    grid = figure.subplots(len(cutting.BACKGROUNDS), len(cutting.SIZES), sharey="row")
    for row, dataset in zip(grid, cutting.BACKGROUNDS, strict=True):
        for axes, size in zip(row, cutting.SIZES, strict=True):
            axes.set(title=f"{dataset}, {size} px", xlabel="steps", ylabel="FID")
            for index, method in enumerate(cutting.METHODS):
                if result := results.get(f"{dataset}-{size}-{method}"):
                    if result["steps"]:
                        axes.plot(*zip(*result["curve"], strict=True), "o-", color=f"C{index}", label=method)
                    else:
                        axes.axhline(result["fid"], linestyle=":", color="gray", label=method)
    figure.legend(*grid[0, 0].get_legend_handles_labels(), loc="outside lower center", ncols=3)
    return figure


def _add_caption(caption, image):
    banner = Image.new("RGB", (image.shape[1], 16), "white")
    ImageDraw.Draw(banner).text((2, 2), caption, "black")
    return np.vstack([banner, image])
