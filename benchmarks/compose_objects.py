"""Renders a task, trains a composer on it, and evaluates it on unseen objects."""

import json
import subprocess
import time

from common import build_command, create_parser, report_metrics, reset_directory, run_photograft, train_model

from photograft import Composer, Progress
from photograft.cli.console import configure_worker_threads
from photograft.evaluation.composer import aggregate_metrics, evaluate_samples

_REFINEMENT_EXAMPLE_COUNT = 20


def evaluate_model(model_directory, test_directory):
    command = build_command("evaluate", model_directory, test_directory, "--json")
    return json.loads(subprocess.check_output(command))


def benchmark_refinement(task, model_directory, output_directory):
    """Measure both outputs before and after ESMR, on the first test examples."""
    # The test split has a tenth as many examples as the training split.
    run_photograft(
        "render", task, "-o", reset_directory(output_directory), "-n", 10 * _REFINEMENT_EXAMPLE_COUNT
    )
    configure_worker_threads()
    composer, test_directory = Composer.load(model_directory), output_directory / "test"
    for output in ("generated", "masked"):
        for refine in (False, True):
            results = evaluate_samples(composer, test_directory, Progress(), refine=refine, output=output)
            means = aggregate_metrics(results)
            metrics = {key: means[key] for key in ("l1", "l1_in_place", "overlap_accuracy")}
            report_metrics(f"{task}-{output}" + "-refined" * refine, **metrics)
    start_time = time.monotonic()
    composer.compose(test_directory / "bases/00000.png", test_directory / "items/00000.png", refine=True)
    report_metrics(f"{task}-refining", seconds_on_one_core=time.monotonic() - start_time)


def main():
    parser = create_parser(__doc__)
    parser.add_argument("task", choices=["bottle-basket", "chair-table"])
    parser.add_argument("--time", default="10m")
    parser.add_argument("--unpaired", action="store_true")
    parser.add_argument("--meshes", action="store_true", help="use DATA/meshes, not the built-in objects")
    parser.add_argument("--refine", metavar="MODEL", help="measure ESMR with this model instead of training")
    args = parser.parse_args()
    name = args.task + "-unpaired" * args.unpaired + "-meshes" * args.meshes
    if args.refine:
        benchmark_refinement(args.task, args.refine, args.out / f"{name}-refine")
        return
    output_directory = reset_directory(args.out / name)
    data_directory, model_directory = output_directory / "data", output_directory / "model"
    flags = ["--unpaired"] * args.unpaired + ["--meshes", args.data / "meshes"] * args.meshes
    render_usage = run_photograft("render", args.task, "-o", data_directory, *flags)
    training_metrics = train_model("composer", data_directory / "train", model_directory, args.time)
    test_metrics = evaluate_model(model_directory, data_directory / "test")
    report_metrics(name, **test_metrics, **training_metrics, render_seconds=render_usage.seconds)


if __name__ == "__main__":
    main()
