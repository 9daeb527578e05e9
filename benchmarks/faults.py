"""Fault injection: kills each long-running command at random times, and runs it on a full disk.

No file may be partially written, and rerunning the command must give the files of a fault-free run.
A full disk is a small tmpfs where mounting is permitted, and otherwise a file size limit.
"""

import argparse
import contextlib
import hashlib
import io
import json
import multiprocessing
import os
import random
import resource
import shutil
import signal
import subprocess
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from PIL import Image
from safetensors import safe_open

from photograft import cli
from photograft.render import render_dataset

CASES = {
    "cut": "cut {data}/train/composites -o {out}/cut --masks {out}/masks --quality fast",
    "train cutter": "train cutter {data}/train/items -o {out}/model --steps 6 --config {data}/cutter.toml",
    "train composer": "train composer {data}/train -o {out}/model --steps 6 --config {data}/composer.toml",
    "generate": "generate --bases {data}/train/composites --items {data}/train/items -n 40 -o {out}/set",
    "render": "render bottle-basket -o {out}/data -n 12 --size 48",
}
_CHECKPOINT_SECONDS = 0.15  # so that many kills interrupt a checkpoint
_TIMEOUT_SECONDS = 300

# Each run is forked from a process that has done the slow imports but started no thread.
_FORKSERVER = multiprocessing.get_context("forkserver")
_FORKSERVER.set_forkserver_preload(
    ["photograft.training.composer", "photograft.training.cutter", "torch._dynamo"]
)


class ProcessResult(NamedTuple):
    status: int
    """The exit code, or the negated signal number."""
    out: str = ""
    err: str = ""


class ForkedProcess:
    """Calls `function(*arguments)` in a forked process. The constructor returns once it has started."""

    def __init__(self, function, *arguments):
        self._receiver, sender = _FORKSERVER.Pipe(duplex=False)
        self.process = _FORKSERVER.Process(
            target=_run_child, args=(sender, function, *arguments), daemon=True
        )
        self.process.start()
        sender.close()
        self._receiver.recv()

    def wait_for_result(self, timeout=_TIMEOUT_SECONDS):
        """Wait for the `ProcessResult`. The process is killed if it runs for `timeout` seconds."""
        if not self._receiver.poll(timeout):
            self.process.kill()
        try:
            result = self._receiver.recv()
        except EOFError:
            result = None
        self.process.join()
        return result or ProcessResult(self.process.exitcode)


def _run_child(sender, function, *arguments):
    stdout, stderr, status = io.StringIO(), io.StringIO(), 0
    sender.send("started")
    try:
        with contextlib.redirect_stdout(stdout), contextlib.redirect_stderr(stderr):
            function(*arguments)
    except SystemExit as error:
        status = error.code or 0
    sender.send(ProcessResult(status, stdout.getvalue(), stderr.getvalue()))


def write_fault_inputs(directory, count=6):
    """Write the dataset and the small configurations that `CASES` read."""
    render_dataset("bottle-basket", directory, count, size=64)
    (directory / "cutter.toml").write_text(
        "size = 64\nteacher_size = 112\nbatch = 2\nadversarial_share = 0.4"
    )
    (directory / "composer.toml").write_text("size = 32\nlayer_size = 32\nbatch = 2")
    return directory


def _run_command(arguments, max_file_bytes):
    from photograft.training import run

    run.CHECKPOINT_INTERVAL_SECONDS = _CHECKPOINT_SECONDS
    if max_file_bytes:
        resource.setrlimit(resource.RLIMIT_FSIZE, (max_file_bytes, max_file_bytes))
    cli.main(arguments)


class FaultInjector:
    """Injects faults into a command. A method raises if the output differs from a fault-free run's."""

    def __init__(self, command, data_directory, output_directory):
        words = [*command.split(), "--device", "cpu"]
        self._arguments = [word.format(data=data_directory, out=output_directory) for word in words]
        self._output_directory = output_directory
        process, start_time = self._start_command(), time.monotonic()
        assert (result := process.wait_for_result()).status == 0, result
        self._reference_seconds, self._expected_digests = time.monotonic() - start_time, self._hash_outputs()
        self._file_sizes = [path.stat().st_size for path in self._list_outputs()]
        self._clear_outputs()

    def run_with_kills(self, count, seed=0):
        """Kill and restart the command `count` times. If a job completes first, verify it and start anew."""
        rng, max_delay, kill_count, job_count = random.Random(seed), self._reference_seconds, 0, 1
        while kill_count < count:
            result = self._start_command().wait_for_result(timeout=rng.uniform(0, max_delay))
            if result.status == -signal.SIGKILL:
                kill_count += 1
                self._assert_files_intact()
            else:
                self._verify_and_clear(result)
                job_count += 1
                max_delay *= 0.9  # the reference run may have been unusually slow
        self._verify_and_clear(self._start_command().wait_for_result())
        return {"kills": kill_count, "jobs compared": job_count}

    def run_with_file_size_limits(self, fractions=(0.001, 0.2, 0.8)):
        """Limit the file size to each of `fractions` of the largest output, then run with no limit."""
        for fraction in fractions:
            self._assert_disk_full_error(
                self._start_command(round(fraction * max(self._file_sizes)) + 1).wait_for_result()
            )
        self._verify_and_clear(self._start_command().wait_for_result())
        return {"full disks": len(fractions), "by": "RLIMIT_FSIZE"}

    def run_with_full_disk(self, fractions=(0.1, 0.5, 0.9)):
        """Limit the disk to each of `fractions` of the total output size, then run with enough space."""

        def mount_tmpfs(fraction, *options):
            size = f"size={round(fraction * sum(self._file_sizes))}"
            command = [
                "mount",
                "-t",
                "tmpfs",
                "-o",
                ",".join([*options, size]),
                "tmpfs",
                self._output_directory,
            ]
            return subprocess.run(command, capture_output=True).returncode == 0

        if not mount_tmpfs(fractions[0]):
            return self.run_with_file_size_limits()
        try:
            for fraction in fractions:
                assert mount_tmpfs(fraction, "remount")
                self._assert_disk_full_error(self._start_command().wait_for_result())
            assert mount_tmpfs(100, "remount")
            self._verify_and_clear(self._start_command().wait_for_result())
        finally:
            subprocess.run(["umount", self._output_directory], check=True)
        return {"full disks": len(fractions), "by": "tmpfs"}

    def _start_command(self, max_file_bytes=None):
        return ForkedProcess(_run_command, self._arguments, max_file_bytes)

    def _list_outputs(self):
        return [path for path in self._output_directory.rglob("*") if path.is_file()]

    def _hash_outputs(self):
        """Map each path to its digest, or to None if the content depends on timing or write order."""
        digests = {}
        for path in self._list_outputs():
            is_volatile = path.name in ("state.json", ".photograft-ledger") or path.suffix == ".html"
            digests[path] = None if is_volatile else hashlib.sha256(path.read_bytes()).hexdigest()
        return digests

    def _verify_and_clear(self, result):
        assert result.status == 0, result
        assert not (differences := self._hash_outputs().items() ^ self._expected_digests.items()), differences
        self._clear_outputs()

    def _assert_disk_full_error(self, result):
        assert result.status == 1 and result.err.count("\n") == 1 and "free space" in result.err, result
        assert not [*self._output_directory.rglob("*.tmp")]
        self._assert_files_intact()

    def _assert_files_intact(self):
        for path in self._list_outputs():
            if path.suffix in (".png", ".jpg"):
                with Image.open(path) as image:
                    image.load()
            elif path.suffix == ".json":
                json.loads(path.read_bytes())
            elif path.suffix == ".safetensors":
                safe_open(path, "numpy")
            elif path.suffix == ".html":
                assert path.read_text().rstrip().endswith("</html>")

    def _clear_outputs(self):
        for path in self._output_directory.iterdir():
            shutil.rmtree(path) if path.is_dir() else path.unlink()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", default=[*CASES], help=", ".join(CASES))
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    with tempfile.TemporaryDirectory() as root:
        data_directory = write_fault_inputs(Path(root, "data"))
        for name in args.cases:
            injector = FaultInjector(CASES[name], data_directory, Path(root, "out"))
            print(
                json.dumps(
                    {"case": name}
                    | injector.run_with_kills(args.kills, args.seed)
                    | injector.run_with_full_disk()
                )
            )


if __name__ == "__main__":
    main()
