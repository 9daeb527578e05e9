"""Options that several commands share."""

from pathlib import Path
from typing import Annotated

from typer import Option

Device = Annotated[str, Option(description="auto, cpu, mps, cuda or cuda:N.")]
Seed = Annotated[int, Option(description="Fixes every random choice.")]
Overwrite = Annotated[
    bool, Option("--overwrite", description="Replace what is there, even if photograft did not write it.")
]
Out = Annotated[Path, Option("-o", "--out", description="A directory, or a file name for a single result.")]
Background = Annotated[
    str | None,
    Option(
        metavar="COLOR|IMAGE", description="Flatten the results onto this. For JPEG the default is white."
    ),
]
CutterDirectory = Annotated[
    Path | None, Option("--cutter", metavar="MODEL", description="Cuts out items that have no alpha.")
]
Network = Annotated[
    str, Option(description="Of a trained cutter: auto, student (fast) or teacher (accurate).")
]
Quality = Annotated[
    str | None,
    Option(
        metavar="best|fast",
        description="best uses SAM 2.1 and matting. The default is best, or fast for a trained cutter.",
    ),
]
Refine = Annotated[bool, Option("--refine", description="Optimize the networks on each example first.")]
Output = Annotated[
    str,
    Option(
        metavar="generated|masked",
        description="The composition network's result, or the inputs under the mask decoder's labels.",
    ),
]
