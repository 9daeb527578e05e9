"""The `demo` command: cuts, renders, trains and composes on bundled images, and writes an HTML page."""

from importlib.resources import files
from pathlib import Path
from typing import NamedTuple

import numpy as np

from photograft.composer import Composer
from photograft.cutter import Cutter
from photograft.image.geometry import Box
from photograft.io.html import Figure, Section, write_page
from photograft.io.images import index_images_by_stem, read_image
from photograft.progress import Progress
from photograft.render import render_dataset
from photograft.training.run import Budget


class SampleImage(NamedTuple):
    """An image bundled with scikit-image, whose documentation gives the credit."""

    title: str
    file_name: str
    box: Box | None
    caption: str

    def read_pixels(self) -> np.ndarray:
        return read_image(Path(str(files("skimage") / "data" / self.file_name)))


SAMPLE_IMAGES = [
    SampleImage("Cat", "chelsea.png", None, "By Stefan van der Walt; CC0"),
    SampleImage("Coins", "coins.png", None, "Brooklyn Museum; no known copyright restrictions"),
    SampleImage(
        "Coffee", "coffee.png", (75, 15, 482, 392), "Given a box around the saucer. By Rachel Michetti; CC0"
    ),
]
_EXAMPLE_COUNT, _RESOLUTION, _FIGURE_COUNT = 300, 192, 8
_LABEL_COLORS = np.array([(255, 255, 255), (222, 168, 92), (40, 110, 220)], np.uint8)
_NEXT_STEPS = """\
# Cut out a directory at once, then teach a faster cutter with no labels
photograft cut photos/ -o cutouts/
photograft train cutter photos/ -o my-cutter

# Teach a composer from photos with boxes, or from before and after pairs
photograft train composer data/ -o my-composer
photograft compose base.jpg item.png --model my-composer -o result.png"""


def run_demo(output_directory: Path, time: str, device: str, seed: int, progress: Progress) -> Path:
    """Return the page's path. A second call resumes the training."""
    Budget.from_options(time, None)  # validates `time` before any work
    progress.say("1 of 4: cutting out real photos, with no training.")
    cut_section = _cut_samples(Cutter(device=device))
    progress.say("2 of 4: rendering bottles in baskets.")
    data = output_directory / "bottle-basket"
    render_dataset(
        "bottle-basket", data, _EXAMPLE_COUNT, size=_RESOLUTION, seed=seed,
        on_progress=lambda done, total: progress.advance("Rendering", done / total),
    )  # fmt: skip
    progress.say("3 of 4: training a composer on them.")
    composer = Composer.train(
        data / "train",
        out=output_directory / "composer",
        time=time,
        device=device,
        seed=seed,
        progress=progress,
    )
    progress.say("4 of 4: composing bottles and baskets that it has never seen.")
    compose_section = _compose_test_split(composer, data / "test")
    page = output_directory / "index.html"
    write_page(
        page, "photograft", [cut_section, compose_section, Section("Now with your photos", code=_NEXT_STEPS)]
    )
    return page


def _cut_samples(cutter: Cutter) -> Section:
    figures = []
    for sample in SAMPLE_IMAGES:
        pixels = sample.read_pixels()
        figures.append(Figure([pixels, cutter.cut(pixels, sample.box).pixels], sample.caption))
    text = "With no training. Five minutes of training on a few hundred of your images makes it much faster."
    return Section("Cut", text, figures=figures)


def _compose_test_split(composer: Composer, test_directory: Path) -> Section:
    bases, items = (list(index_images_by_stem(test_directory / name).values()) for name in ("bases", "items"))
    figures = []
    for base, item in list(zip(bases, items, strict=True))[:_FIGURE_COUNT]:
        composite = composer.compose(base, item)
        labels = _LABEL_COLORS[composite.labels]
        figures.append(Figure([read_image(base), read_image(item), composite.pixels, labels]))
    text = (
        "A basket, a bottle, the composite and its exact labels. The composer, trained a moment ago on this "
        "machine, chose the bottle's size and place and put it behind the front wall. All are new to it."
    )
    return Section("Compose", text, figures=figures)
