"""Parallel maps over images. Threads suffice, since Pillow, OpenCV and torch release the GIL."""

import os
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from typing import Any

from photograft.distributed import gather_objects, get_shard, get_world_size, require_equal_across_ranks
from photograft.errors import PictureError
from photograft.progress import Progress

_MAX_WORKERS = 8  # each may hold a full-resolution image


def _read_thread_limit() -> int | None:
    """Parse `OMP_NUM_THREADS`, whose first entry applies to the outermost level."""
    value = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    # torchrun sets 1 by itself. Rounding depends on the thread count, and must match that of one process.
    if not value.isdecimal() or (value == "1" and get_world_size() > 1):
        return None
    return max(int(value), 1)


_THREAD_LIMIT = _read_thread_limit()  # read once: the CLI overwrites the variable with the per-worker count


def get_core_count() -> int:
    """Return the number of cores that this process may use: at most `OMP_NUM_THREADS`."""
    available_count = os.process_cpu_count() or 1
    return min(available_count, _THREAD_LIMIT or available_count)


def get_worker_count() -> int:
    return min(get_core_count(), _MAX_WORKERS)


def map_parallel[Job, Result](
    function: Callable[[Job], Result], jobs: Iterable[Job], progress: Progress
) -> Generator[tuple[Job, Result]]:
    """Yield `(job, function(job))` in order. A job that raises `PictureError` is reported and skipped."""
    worker_count = get_worker_count()
    pending: deque[tuple[Job, Future[Result]]] = deque()

    def collect_results(max_pending: int) -> Iterator[tuple[Job, Result]]:
        while len(pending) > max_pending:
            job, future = pending.popleft()
            try:
                yield job, future.result()
            except PictureError as error:
                progress.skip(str(error))

    pool = ThreadPoolExecutor(worker_count)
    try:
        for job in jobs:
            pending.append((job, pool.submit(function, job)))
            yield from collect_results(2 * worker_count)
        yield from collect_results(0)
    finally:
        pool.shutdown(cancel_futures=True)


def map_with_progress[Job, Result](
    activity: str, function: Callable[[Job], Result], jobs: Sequence[Job], progress: Progress
) -> Iterator[tuple[Job, Result]]:
    """Run `map_parallel`, and report each result to `progress` under `activity`."""
    return _report_progress(activity, map_parallel(function, jobs, progress), len(jobs), progress)


def map_distributed[Job, Result](
    activity: str, function: Callable[[Job], Result], jobs: Sequence[Job], progress: Progress
) -> Iterator[tuple[Job, Result]]:
    """Like `map_with_progress`, but each rank processes its shard of `jobs` and receives every result.

    Results must be JSON-serializable.
    """

    def run_job(job: Job) -> dict[str, Any]:
        try:
            return {"result": function(job)}
        except PictureError as error:
            return {"skipped": str(error)}

    def gather_results() -> Iterator[tuple[Job, Result]]:
        with closing(map_parallel(run_job, get_shard(jobs), progress)) as local_results:
            for start in range(0, len(jobs), get_world_size()):
                outcomes = gather_objects(next(local_results, (None, None))[1])
                for job, outcome in zip(jobs[start : start + len(outcomes)], outcomes, strict=False):
                    if "skipped" in outcome:
                        progress.skip(outcome["skipped"])
                    else:
                        yield job, outcome["result"]

    require_equal_across_ranks("their number of jobs", len(jobs))
    return _report_progress(activity, gather_results(), len(jobs), progress)


def _report_progress[Result](
    activity: str, results: Iterator[Result], job_count: int, progress: Progress
) -> Iterator[Result]:
    start_time = time.monotonic()
    for completed_count, result in enumerate(results, 1):
        progress.advance(
            activity,
            completed_count / job_count,
            (time.monotonic() - start_time) * (job_count / completed_count - 1),
        )
        yield result
