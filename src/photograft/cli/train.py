"""The `train cutter` and `train composer` commands."""

from pathlib import Path
from time import monotonic
from typing import Annotated

from typer import Argument, Option, Typer

from photograft.cli import options
from photograft.cli.console import ConsoleProgress, TranslatingCommand

app = Typer(
    description="Learn a cutter or a composer from your images.", no_args_is_help=True, rich_markup_mode=None
)

Model = Annotated[
    Path, Option("-o", "--out", metavar="MODEL", description="The model's directory. Run again to resume.")
]
Time = Annotated[
    str | None, Option(description="Wall clock for the whole run: 90s, 5m, 2h. The default is 5m.")
]
Steps = Annotated[int | None, Option(description="A budget in steps instead, for repeatable results.")]
Preset = Annotated[str, Option(description="default, or paper for the method as published.")]
Size = Annotated[int | None, Option(description="The main network's resolution, in pixels.")]
Config = Annotated[
    Path | None, Option(metavar="FILE.toml", description="Settings that replace the preset's.")
]
Category = Annotated[
    str | None, Option(metavar="NAME", description="The kind of object, as a COCO file names it.")
]
Overwrite = Annotated[bool, Option("--overwrite", description="Discard the model in MODEL and restart.")]


@app.command("cutter", cls=TranslatingCommand)
def train_cutter(
    photos: Annotated[Path, Argument(description="A directory of images of one kind of object.")],
    out: Model,
    backgrounds: Annotated[
        Path | None, Option(metavar="DIR", description="Images without the object.")
    ] = None,
    masks: Annotated[
        Path | None, Option(metavar="DIR", description="Masks of the object meant, for a few images.")
    ] = None,
    boxes: Annotated[
        Path | None, Option(metavar="COCO.json", description="Boxes around it, for a few images.")
    ] = None,
    category: Category = None,
    time: Time = None,
    steps: Steps = None,
    preset: Preset = "default",
    size: Size = None,
    config: Config = None,
    overwrite: Overwrite = False,
    device: options.Device = "auto",
    seed: options.Seed = 0,
) -> None:
    """Learn to cut out one kind of object. No labels are needed."""
    started = monotonic()
    from photograft.cutter import Cutter

    with ConsoleProgress() as progress:
        Cutter.train(
            photos, backgrounds=backgrounds, masks=masks, boxes=boxes, category=category, out=out, time=time,
            steps=steps, preset=preset, size=size, config=config, overwrite=overwrite, device=device,
            seed=seed, progress=progress, started=started,
        )  # fmt: skip


@app.command("composer", cls=TranslatingCommand)
def train_composer(
    data: Annotated[
        Path, Argument(description="A directory with composites/, or with images/ and instances.json.")
    ],
    out: Model,
    category: Category = None,
    cutter: options.CutterDirectory = None,
    time: Time = None,
    steps: Steps = None,
    preset: Preset = "default",
    size: Size = None,
    config: Config = None,
    overwrite: Overwrite = False,
    device: options.Device = "auto",
    seed: options.Seed = 0,
) -> None:
    """Learn how an item goes together with a base."""
    started = monotonic()
    from photograft.composer import Composer

    with ConsoleProgress() as progress:
        Composer.train(
            data, category=category, cutter=cutter, out=out, time=time, steps=steps, preset=preset, size=size,
            config=config, overwrite=overwrite, device=device, seed=seed, progress=progress, started=started,
        )  # fmt: skip
