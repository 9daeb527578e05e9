"""The latency of prompts in a session at 1 megapixel, and the cost of a 24-megapixel image."""

import time

import numpy as np
from common import HELD_OUT, create_parser, report_metrics, reset_directory, run_photograft
from PIL import Image

from photograft import Cutter
from photograft.inference.sam_predictor import sample_interior_points

_SESSION_COUNT = 6


def time_prompt(session, **prompts):
    start_time = time.monotonic()
    session.cut(**prompts)
    return (time.monotonic() - start_time) * 1000


def main():
    args = create_parser(__doc__).parse_args()
    paths = sorted((args.data / "products").glob("*.jpg"))[HELD_OUT][:_SESSION_COUNT]
    cutter, latencies = Cutter(), []
    for path in paths:
        session = cutter.open_session(Image.open(path).resize((1000, 1000)))
        cutout = session.cut()
        inside, outside = (
            sample_interior_points(mask, 2)[1] for mask in (cutout.mask == 255, cutout.mask == 0)
        )
        prompts = {"points": [outside]}, {"exclude": [inside]}, {"box": cutout.box}
        latencies.append([time_prompt(session, **prompt) for prompt in prompts])
    medians = np.median(latencies, 0).tolist()
    report_metrics("prompt-milliseconds", **dict(zip(("point", "exclude", "box"), medians, strict=True)))

    directory = reset_directory(args.out / "large")
    for name, side in ("thumbnail", 300), ("24-megapixels", 4900):
        Image.open(paths[0]).resize((side, side)).save(directory / f"{name}.jpg", quality=92)
        report_metrics(
            name, **run_photograft("cut", directory / f"{name}.jpg", "-o", directory / "out.png")._asdict()
        )


if __name__ == "__main__":
    main()
