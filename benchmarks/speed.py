"""Times every feature through each of its interfaces, against its floor. See docs/benchmarks.md.

The models come from the runs of the quality benchmarks in --out.
"""

import json
import multiprocessing
import re
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import ExitStack, closing
from fnmatch import fnmatch
from functools import partial
from importlib import import_module

import httpx
from common import create_parser, report_metrics, reset_directory, run_photograft, start_server
from timing import inputs
from timing.features import FEATURES, MODEL_RUNS, GenerateFeature

PIXEL_COUNTS = {"thumbnail": 128 * 96, "24-megapixels": 24_000_000}
INTERFACES = ("command", "python", "http")
CLIENT_COUNT = 2
TIMED_TRAINING_STEPS = 60


def call_in_subprocess(module_name, function_name, *arguments):
    """Keeps this process small, because a command's peak memory includes that of its parent."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_call_function, module_name, function_name, *arguments).result()


def _call_function(module_name, function_name, *arguments):
    return getattr(import_module(module_name), function_name)(*arguments)


def time_call(function):
    start_time = time.perf_counter()
    function()
    return time.perf_counter() - start_time


def time_python_api(feature, model_directory, input_directory, count, output_directory):
    """Time a sequential loop, after a warm-up call."""
    if isinstance(feature, GenerateFeature):
        from photograft import generate_dataset

        sources = input_directory / "bases", input_directory / "items"
        generate = partial(generate_dataset, *sources, models=model_directory or ())
        generate(1, output_directory / "first")
        return time_call(lambda: generate(count, output_directory / "all"))
    process, examples = feature.load_function(model_directory), feature.list_examples(input_directory)
    process(*examples[0], output_directory / "first.png")
    return time_call(
        lambda: [process(*paths, output_directory / f"{paths[0].stem}.png") for paths in examples]
    )


def time_http_api(feature, url, input_directory):
    """Time concurrent requests, after a warm-up request."""
    client = httpx.Client(base_url=url, trust_env=False, timeout=300)

    def send_request(example):
        route, files, fields = feature.build_request(*example)
        client.post(route, files=files, data=fields).raise_for_status()

    examples = feature.list_examples(input_directory)
    send_request(examples[0])
    with closing(client), ThreadPoolExecutor(CLIENT_COUNT) as pool:
        return time_call(lambda: list(pool.map(send_request, examples)))


def time_imports(arguments):
    command = [sys.executable, "-X", "importtime", "-m", "photograft", *map(str, arguments)]
    log = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    return sum(map(int, re.findall(r"^import time: +(\d+)", log, re.MULTILINE))) / 1e6


def benchmark_feature(name, feature, args, work_directory):
    model_directory = feature.model and args.out / MODEL_RUNS[feature.model] / "model"
    all_sources = inputs.collect_sources(feature.input_kind, args.data, work_directory / "examples")
    sources = {subdirectory: all_sources[subdirectory] for subdirectory in feature.subdirectories}
    input_directory, output_directory = work_directory / "in", work_directory / "out"

    def write_inputs(count, pixel_count=None):
        file_count = feature.count_input_files(count)
        call_in_subprocess("timing.inputs", "write_inputs", sources, input_directory, file_count, pixel_count)

    def build_arguments(count):
        return feature.build_arguments(
            input_directory, count, reset_directory(output_directory), model_directory
        )

    def measure_floors(count):
        """Return the parallel and the sequential floor, in seconds per example."""
        input_paths = feature.list_decoded_files(input_directory, count)
        arguments = build_arguments(count), input_paths, output_directory, feature.output_pattern
        return [
            seconds / count for seconds in call_in_subprocess("timing.floors", "measure_floors", *arguments)
        ]

    def time_python(count):
        arguments = feature, model_directory, input_directory, count, reset_directory(output_directory)
        return call_in_subprocess("speed", "time_python_api", *arguments)

    with ExitStack() as stack:
        api_timers = {}
        if "python" in args.interfaces and (feature.load_function or isinstance(feature, GenerateFeature)):
            api_timers["python"] = time_python
        if "http" in args.interfaces and feature.build_request:
            client, _ = stack.enter_context(
                start_server(*filter(None, [model_directory]), "--max-upload", 500)
            )
            api_timers["http"] = lambda _: call_in_subprocess(
                "speed", "time_http_api", feature, str(client.base_url), input_directory
            )

        for size in args.sizes if feature.subdirectories else ():
            write_inputs(1, PIXEL_COUNTS[size])
            metrics = {"floor": measure_floors(1)[1]}
            if "command" in args.interfaces:
                usage = min(run_photograft(*build_arguments(1)) for _ in range(2))
                metrics |= {"command": usage.seconds, "gigabytes": usage.gigabytes}
                if size == "thumbnail":
                    metrics["imports"] = time_imports(build_arguments(1))
            metrics |= {interface: timer(1) for interface, timer in api_timers.items()}
            report_metrics(name, input=size, **metrics)
        if not args.counts:
            return

        write_inputs(1)
        startup_seconds = min(run_photograft(*build_arguments(1)).seconds for _ in range(2))
        write_inputs(feature.floor_example_count)
        parallel_floor, sequential_floor = measure_floors(feature.floor_example_count)
        for count in args.counts:
            write_inputs(count)
            metrics = {"floor_ms": 1000 * parallel_floor, "loop_floor_ms": 1000 * sequential_floor}
            if "command" in args.interfaces and count * parallel_floor < args.max_floor_seconds:
                usage = run_photograft(*build_arguments(count))
                metrics["command_ms"] = 1000 * (usage.seconds - startup_seconds) / (count - 1)
                metrics["floors"] = metrics["command_ms"] / metrics["floor_ms"]
                metrics["gigabytes"] = usage.gigabytes
            if count * sequential_floor < args.max_floor_seconds / 2:
                for interface, timer in api_timers.items():
                    metrics[f"{interface}_ms"] = 1000 * timer(count) / count
            report_metrics(name, input=count, **metrics)


def benchmark_training(kind, args, work_directory):
    """Compare a step's time with that of its networks and optimizers, in a run resumed after a warm-up."""
    input_kind = {"cutter": "images", "composer": "bottle-basket"}[kind]
    sources = inputs.collect_sources(input_kind, args.data, work_directory / "examples")
    input_directory = inputs.write_inputs(sources, work_directory / "in", inputs.SOURCE_COUNT)
    data_directory = input_directory / "test" if kind == "cutter" else input_directory
    model_directory = reset_directory(work_directory / "out") / "model"
    arguments = ["train", kind, data_directory, "-o", model_directory, "--steps"]

    def read_training_seconds():
        stages = json.loads((model_directory / "checkpoint" / "state.json").read_bytes())["stages"]
        return sum(stage["seconds"] for stage in stages.values())

    warmup_steps = TIMED_TRAINING_STEPS // 4
    run_photograft(*arguments, warmup_steps)
    warmup_seconds = read_training_seconds()
    floor_seconds = call_in_subprocess(
        "timing.floors", "measure_training_floor", [*arguments, warmup_steps + TIMED_TRAINING_STEPS]
    )
    total_seconds = read_training_seconds() - warmup_seconds
    report_metrics(
        f"train-{kind}",
        floor_ms=1000 * floor_seconds / TIMED_TRAINING_STEPS,
        step_ms=1000 * total_seconds / TIMED_TRAINING_STEPS,
        floors=total_seconds / floor_seconds,
    )


def benchmark_export(kind, args, work_directory):
    model_directory = args.out / MODEL_RUNS["cutter" if kind == "cutter" else "bottle-basket"] / "model"
    onnx_path = reset_directory(work_directory / "out") / "model.onnx"
    usage = run_photograft("export", model_directory, "-o", onnx_path)
    report_metrics(f"export-{kind}", command=usage.seconds, gigabytes=usage.gigabytes)


def main():
    parser = create_parser(__doc__)
    parser.add_argument("--only", nargs="+", default=["*"], help="glob patterns of feature names")
    parser.add_argument("--interfaces", nargs="+", choices=INTERFACES, default=INTERFACES)
    parser.add_argument(
        "--sizes", nargs="*", choices=PIXEL_COUNTS, default=list(PIXEL_COUNTS), help="of single-image runs"
    )
    parser.add_argument("--counts", nargs="*", type=int, default=[300, 3000], help="files per directory run")
    parser.add_argument(
        "--patience", dest="max_floor_seconds", type=float, default=60, help="skip runs with a longer floor"
    )
    args = parser.parse_args()
    benchmarks = {name: partial(benchmark_feature, name, feature) for name, feature in FEATURES.items()}
    for kind in ("cutter", "composer"):
        benchmarks[f"train-{kind}"] = partial(benchmark_training, kind)
        benchmarks[f"export-{kind}"] = partial(benchmark_export, kind)
    for name, benchmark in benchmarks.items():
        if any(fnmatch(name, pattern) for pattern in args.only):
            benchmark(args, args.out / "speed")


if __name__ == "__main__":
    main()
