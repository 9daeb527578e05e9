import itertools
import threading
from unittest.mock import Mock

import pytest

from photograft import parallel
from photograft.errors import OutputError, PictureError


@pytest.fixture(autouse=True)
def two_workers(monkeypatch):
    monkeypatch.setattr(parallel, "get_worker_count", lambda: 2)


def test_map_parallel_is_concurrent_and_ordered():
    third_started = threading.Event()

    def run_job(job):
        if job == 2:
            third_started.set()
        return job > 0 or third_started.wait(30)

    assert list(parallel.map_parallel(run_job, range(9), Mock())) == [(job, True) for job in range(9)]


def test_map_parallel_skips_only_image_errors():
    def run_job(job):
        if isinstance(job, Exception):
            raise job
        return -job

    progress = Mock()
    assert list(parallel.map_parallel(run_job, [1, PictureError("b.jpg"), 3], progress)) == [(1, -1), (3, -3)]
    progress.skip.assert_called_once_with("b.jpg")
    with pytest.raises(OutputError):
        list(parallel.map_parallel(run_job, [1, OutputError(), 3], progress))


def test_map_parallel_bounds_pending_jobs():
    jobs = iter(range(1000))
    next(parallel.map_parallel(str, jobs, Mock()))
    assert next(jobs) < 20


def test_map_with_progress_estimates_remaining_time(monkeypatch):
    monkeypatch.setattr(parallel, "time", Mock(monotonic=itertools.count(0, 10).__next__))
    progress = Mock()
    list(parallel.map_with_progress("Cutting", str, range(4), progress))
    reported = [value for call in progress.advance.call_args_list for value in call.args[1:]]
    assert reported == pytest.approx([0.25, 30, 0.5, 20, 0.75, 10, 1, 0])
