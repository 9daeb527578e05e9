"""File-to-file cutting time against rembg on the same images, excluding start-up. See docs/benchmarks.md."""

import os
import subprocess
import time
from pathlib import Path

from common import create_parser, report_metrics, reset_directory, run_photograft
from timing.inputs import write_inputs

REMBG_SCRIPT = """
import pathlib, sys, time
import rembg
session = rembg.new_session("dis_custom", model_path=sys.argv[1])
paths = sorted(pathlib.Path(sys.argv[2]).iterdir())[::8]
rembg.remove(paths[0].read_bytes(), session=session)
start_time = time.monotonic()
for path in paths:
    cutout = rembg.remove(path.read_bytes(), session=session)
    pathlib.Path(sys.argv[3], path.stem + ".png").write_bytes(cutout)
print((time.monotonic() - start_time) / len(paths) * 1000)
"""
_SHORT_RUN_COUNT = 4


def measure_cut_milliseconds(paths, work_directory, count, *flags):
    """Return the time per image, from two runs that differ by `count` images."""

    def time_run(image_count):
        input_directory = write_inputs({"images": paths}, work_directory / "in", image_count) / "images"
        output_directory = reset_directory(work_directory / "out")
        return run_photograft("cut", input_directory, *flags, "-o", output_directory).seconds

    short_seconds, long_seconds = map(time_run, (_SHORT_RUN_COUNT, _SHORT_RUN_COUNT + count))
    return (long_seconds - short_seconds) / count * 1000


def main():
    parser = create_parser(__doc__)
    parser.add_argument("--trained", nargs="*", default=(), help="sets that cut_quality.py has trained on")
    parser.add_argument("--rembg-python", help="the interpreter of an environment with rembg[cpu]")
    parser.add_argument("--isnet", type=Path, help="IS-Net as an ONNX file")
    args = parser.parse_args()
    work_directory, test_directory = reset_directory(args.out / "peers"), args.data / "cut/airplanes/test"
    paths = sorted(test_directory.iterdir())

    start_time = time.monotonic()
    run_photograft("--help")
    report_metrics("help", seconds=time.monotonic() - start_time)
    if args.rembg_python:
        rembg_directory = reset_directory(work_directory / "rembg")
        command = [args.rembg_python, "-c", REMBG_SCRIPT, args.isnet, test_directory, rembg_directory]
        environment = os.environ | {"ORT_DISABLE_TELEMETRY": "1", "U2NET_HOME": str(args.isnet.parent)}
        report_metrics("rembg", milliseconds=float(subprocess.check_output(command, env=environment)))
    for name, count in ("best", 20), ("fast", 40):
        milliseconds = measure_cut_milliseconds(paths, work_directory, count, "--quality", name)
        report_metrics(f"cut-{name}", milliseconds=milliseconds)
    for name in args.trained:
        paths, model = (
            sorted((args.data / "cut" / name / "test").iterdir()),
            args.out / f"{name}-5m" / "model",
        )
        report_metrics(
            f"cut-{name}", milliseconds=measure_cut_milliseconds(paths, work_directory, 400, "--model", model)
        )


if __name__ == "__main__":
    main()
