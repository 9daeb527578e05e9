"""The alpha error on the matting set, and the product cutouts on black and on white for inspection."""

import shutil

import numpy as np
from common import HELD_OUT, create_parser, report_metrics, reset_directory, run_photograft, score_predictions

from photograft.image.codecs import write_image
from photograft.image.color import WHITE, flatten_alpha
from photograft.io.images import read_image


def main():
    parser = create_parser(__doc__)
    parser.add_argument("--quality", default="best")
    args = parser.parse_args()
    directory, truth_directory = reset_directory(args.out / "edges"), args.data / "matting" / "alpha"
    mask_directory, held_out_directory = directory / "masks", reset_directory(directory / "held-out-alpha")
    flags = "--quality", args.quality
    run_photograft(
        "cut", args.data / "matting/images", "-o", directory / "matting", "--masks", mask_directory, *flags
    )
    for path in sorted(truth_directory.iterdir())[HELD_OUT]:
        shutil.copy(path, held_out_directory)
    for name, truth in ("matting", truth_directory), ("matting-held-out", held_out_directory):
        report_metrics(name, alpha_error=score_predictions(args.data, "matting", mask_directory, truth))

    usage = run_photograft("cut", args.data / "products", "-o", directory / "products", "--crop", *flags)
    for path in (directory / "products").glob("*.png"):
        rgba = read_image(path)
        write_image(
            directory / "sheets" / path.name,
            np.hstack([flatten_alpha(rgba, color) for color in ((0, 0, 0), WHITE)]),
        )
    report_metrics("products", seconds=usage.seconds, sheets=str(directory / "sheets"))


if __name__ == "__main__":
    main()
