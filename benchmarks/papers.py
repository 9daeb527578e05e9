"""Reruns the experiments of both papers, and writes tables.md, fid-curves.png and an image grid per task.

After an interruption the same command resumes. A larger --time trains every cell further.
"""

import json
import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor
from fnmatch import fnmatch
from functools import partial

from common import create_parser, report_metrics
from experiments import composing, cutting, tables

from photograft.io.serialization import write_json
from photograft.training.run import Budget

EXPERIMENTS = cutting.EXPERIMENTS | composing.EXPERIMENTS


def read_result(name, args):
    """Return the stored metrics of an experiment, or {} if it has not run."""
    path = args.out / name / "result.json"
    return json.loads(path.read_bytes()) if path.exists() else {}


def run_experiment(name, args):
    output_directory = args.out / name
    output_directory.mkdir(parents=True, exist_ok=True)
    result = EXPERIMENTS[name].run(args, output_directory) | {"seconds": args.seconds}
    write_json(output_directory / "result.json", result)
    return name, result


def main():
    parser = create_parser(__doc__)
    parser.add_argument("--time", default="2m", help="the time budget of each cell")
    parser.add_argument("--only", nargs="+", default=["*"], metavar="PATTERN", help="such as 'flowers-64-*'")
    parser.add_argument("--small", action="store_true", help="halve the composers' size and width, for a CPU")
    parser.add_argument("--refine-steps", type=int, default=400, help="the number of ESMR steps")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--jobs", type=int, default=1, help="concurrent cells; over 1 helps only on a GPU")
    args = parser.parse_args()
    args.out, args.seconds = args.out / "papers", Budget.from_options(args.time, None).seconds
    selected = [name for name in EXPERIMENTS if any(fnmatch(name, pattern) for pattern in args.only)]
    if not selected:
        parser.error(f"no cell matches --only; choose from: {', '.join(EXPERIMENTS)}")
    pending = [name for name in selected if read_result(name, args).get("seconds", 0) < args.seconds]
    for name in composing.EXPERIMENTS.keys() & pending:
        composing.EXPERIMENTS[name].prepare_data(args)  # up front, or concurrent cells would race to render
    with ProcessPoolExecutor(args.jobs, multiprocessing.get_context("spawn")) as pool:
        for name, result in (pool.map if args.jobs > 1 else map)(partial(run_experiment, args=args), pending):
            report_metrics(name, **result)
    tables.write_report(
        args.out, {name: result for name in EXPERIMENTS if (result := read_result(name, args))}
    )
    print(f"Wrote {args.out / 'tables.md'}", file=sys.stderr)


if __name__ == "__main__":
    main()
