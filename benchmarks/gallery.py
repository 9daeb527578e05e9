"""Draws the README's figure: the first test examples of both tasks, from the runs of compose_objects.py."""

import argparse
from pathlib import Path

import numpy as np

from photograft import Composer
from photograft.image.codecs import write_image
from photograft.inference.windows import crop_object_window
from photograft.io.images import read_image

_EXAMPLE_COUNT, _TILE_SIZE, _WINDOW_SCALE = 8, 144, 1.15


def make_tile(rgba, size):
    """Crop a square around the object and composite it on white: (size, size, 3) uint8."""
    premultiplied, _ = crop_object_window(rgba, _WINDOW_SCALE, size)
    return premultiplied[..., :3] + ~premultiplied[..., 3:]


def render_row(run_directory):
    """Show each base and item above their composite."""
    composer, test_directory, columns = (
        Composer.load(run_directory / "model"),
        run_directory / "data/test",
        [],
    )
    for index in range(_EXAMPLE_COUNT):
        pair = [read_image(test_directory / role / f"{index:05}.png") for role in ("bases", "items")]
        inputs = np.hstack([make_tile(image, _TILE_SIZE // 2) for image in pair])
        columns.append(np.vstack([inputs, make_tile(composer.compose(*pair).pixels, _TILE_SIZE)]))
    return np.hstack(columns)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("runs"), help="the directory of the runs")
    parser.add_argument("--picture", dest="image_path", type=Path, default=Path("docs/tasks.png"))
    args = parser.parse_args()
    rows = [render_row(args.out / task) for task in ("bottle-basket", "chair-table")]
    write_image(args.image_path, np.vstack(rows))


if __name__ == "__main__":
    main()
