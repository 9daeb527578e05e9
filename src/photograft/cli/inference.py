"""The `cut`, `compose` and `decompose` commands."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from photograft.cli import options
from photograft.cli.console import ConsoleProgress, configure_worker_threads
from photograft.errors import UsageError
from photograft.io.coordinates import parse_coordinates


def cut_images(
    inputs: Annotated[
        list[Path], Argument(metavar="INPUT...", description="Images, or directories of them.")
    ],
    out: options.Out,
    model: Annotated[
        Path | None, Option(metavar="DIR", description="A trained cutter. None is needed.")
    ] = None,
    quality: options.Quality = None,
    box: Annotated[
        str | None, Option(metavar="X0,Y0,X1,Y1", description="Cut out the object in this box.")
    ] = None,
    points: Annotated[
        list[str] | None, Option("--point", metavar="X,Y", description="A part to keep. Repeatable.")
    ] = None,
    exclude: Annotated[
        list[str] | None, Option(metavar="X,Y", description="A part to remove. Repeatable.")
    ] = None,
    instances: Annotated[
        bool,
        Option("--instances", description="Write STEM-N.png for each separate object, and instances.json."),
    ] = False,
    masks: Annotated[Path | None, Option(metavar="DIR", description="Also write masks here.")] = None,
    boxes: Annotated[
        Path | None, Option(metavar="COCO.json", description="Cut out the object in each box.")
    ] = None,
    crop: Annotated[bool, Option("--crop", description="Trim each result to its object.")] = False,
    background: options.Background = None,
    network: options.Network = "auto",
    overwrite: options.Overwrite = False,
    device: options.Device = "auto",
    seed: options.Seed = 0,
) -> None:
    """Cut the objects out of images."""
    selectors = {"boxes": boxes, "instances": instances, "box": box, "points": points, "exclude": exclude}
    names = [name for name, value in selectors.items() if value not in (None, False)]
    if (boxes or instances) and len(names) > 1:
        raise UsageError(f"`{names[0]}` selects the objects itself, so `{names[1]}` has no effect; omit one.")
    coordinates = (
        None if box is None else parse_coordinates("box", box, "box"),
        [parse_coordinates("points", text, "point") for text in points or ()],
        [parse_coordinates("exclude", text, "point") for text in exclude or ()],
    )

    configure_worker_threads()
    from photograft.batch.cut import CutJob, CutPrompts
    from photograft.cutter import Cutter

    if instances:
        from photograft.batch.instances import InstanceCutJob

        job: CutJob = InstanceCutJob(inputs, out, masks, crop, background)
    else:
        job = CutJob(inputs, out, masks, boxes, crop, background, CutPrompts(*coordinates))
    cutter = (
        Cutter.load(model, device=device, network=network, quality=quality)
        if model
        else Cutter(device=device, network=network, quality=quality)
    )
    with ConsoleProgress() as progress:
        job.run(cutter, overwrite, progress)


def compose_images(
    base: Annotated[Path, Argument(description="What is added to: an image or a directory.")],
    item: Annotated[Path, Argument(description="What is added: an image or a directory.")],
    out: options.Out,
    model: Annotated[Path | None, Option(metavar="DIR", description="A trained composer.")] = None,
    at: Annotated[
        str | None, Option(metavar="X0,Y0,X1,Y1", description="The box of the item's opaque part.")
    ] = None,
    keep_shape: Annotated[
        bool, Option("--keep-shape", description="Fit the item inside --at, unstretched.")
    ] = False,
    masks: Annotated[Path | None, Option(metavar="DIR", description="Also write label maps here.")] = None,
    variants: Annotated[
        int,
        Option(
            ge=1, metavar="N", description="Up to N distinct placements (100 at most), as STEM-1.png and on."
        ),
    ] = 1,
    heatmap: Annotated[
        bool, Option("--heatmap", description="Also draw where the item fits, as STEM.heatmap.png.")
    ] = False,
    relight: Annotated[bool, Option(description="Harmonize the item's color with the base.")] = True,
    shadow: Annotated[
        bool, Option(description="Add a contact shadow, if the training composites had one.")
    ] = True,
    turn: Annotated[
        bool, Option(description="Turn the item to suit the base, if the model learned from views.")
    ] = True,
    mirror: Annotated[
        bool, Option("--mirror", description="Allow turning to mirror the item, lettering included.")
    ] = False,
    refine: options.Refine = False,
    train_data: Annotated[
        Path | None,
        Option(metavar="DIR", description="With --refine, trains a paper model's discriminators too."),
    ] = None,
    output: options.Output = "generated",
    cutter: options.CutterDirectory = None,
    background: options.Background = None,
    overwrite: options.Overwrite = False,
    device: options.Device = "auto",
    seed: options.Seed = 0,
) -> None:
    """Put an item together with a base."""
    if model is None and at is None:
        raise UsageError("The item has no placement; give --model, --at or both.")
    if model is None and heatmap:
        raise UsageError("--heatmap requires a trained composer; give --model.")
    if at is not None and variants > 1:
        raise UsageError("--at fixes one placement; give --at or --variants, not both.")
    if train_data and not refine:
        raise UsageError("--train-data is used only for refinement; give --refine too.")
    box = None if at is None else parse_coordinates("at", at, "box")

    configure_worker_threads()
    from photograft.batch.compose import ComposeJob
    from photograft.composer import Composer
    from photograft.inference.composer_protocol import ComposeOptions

    compose_options = ComposeOptions(relight, shadow, refine, output)
    if model is None:
        compose_options.validate_without_model()
    job = ComposeJob(base, item, out, masks, box, variants, heatmap, background)
    composer = (
        Composer.load(model, device=device, cutter=cutter, train_data=train_data)
        if model
        else Composer(device=device, cutter=cutter)
    )
    with ConsoleProgress() as progress:
        job.run(composer, overwrite, progress, turn, mirror, keep_shape=keep_shape, **vars(compose_options))


def decompose_images(
    composite: Annotated[
        Path, Argument(description="An image of base and item together, or a directory of them.")
    ],
    out: Annotated[
        Path, Option("-o", "--out", metavar="DIR", description="Gets base.png, item.png and labels.png.")
    ],
    model: Annotated[Path, Option(metavar="DIR", description="A trained composer.")],
    overwrite: options.Overwrite = False,
    device: options.Device = "auto",
    seed: options.Seed = 0,
) -> None:
    """Take a composite apart, and complete what each part hides of the other."""
    configure_worker_threads()
    from photograft.batch.compose import decompose_files
    from photograft.composer import Composer

    with ConsoleProgress() as progress:
        decompose_files(Composer.load(model, device=device), composite, out, overwrite, progress)
