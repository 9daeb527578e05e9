import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from photograft.errors import OutputError, UsageError
from photograft.io.images import InputImage, collect_inputs, read_image
from photograft.io.outputs import LOCK_NAME, MANIFEST_NAME, OutputWriter, lock_directory


@pytest.fixture
def input_directory(tmp_path):
    (tmp_path / "images/sub").mkdir(parents=True)
    (tmp_path / "images/a.jpg").write_bytes(b"a")
    (tmp_path / "images/sub/b.v2.jpg").write_bytes(b"b")
    return tmp_path / "images"


def run_batch_job(directory, output_directory, data=b"result", overwrite=False):
    sources = collect_inputs([directory], [output_directory])
    planned = [(source.path, output_directory / f"{source.name}.png") for source in sources]
    with OutputWriter(planned, [output_directory], [source.path for source in sources], overwrite) as outputs:
        for _, destination in planned:
            outputs.write_bytes(destination, data)
    return [source.name for source in sources]


def test_collect_inputs_names_by_stem_and_deduplicates(input_directory):
    path = input_directory / "sub/b.v2.jpg"
    assert collect_inputs([path, path], []) == [InputImage(path, "b.v2")]


@pytest.mark.parametrize(("name", "message"), [(".", "no images"), ("none", "does not exist")])
def test_collect_inputs_rejects_empty_or_missing_path(tmp_path, name, message):
    with pytest.raises(UsageError, match=message):
        collect_inputs([tmp_path / name], [])


@pytest.mark.parametrize("output_directory", ["out", "images", "images/out", "images/sub/..", "."])
def test_rerun_replaces_outputs_and_excludes_them_from_inputs(input_directory, output_directory):
    output_directory = input_directory.parent / output_directory
    assert (
        run_batch_job(input_directory, output_directory)
        == run_batch_job(input_directory, output_directory, b"newer")
        == ["a", "sub/b.v2"]
    )
    assert (output_directory / "sub/b.v2.png").read_bytes() == b"newer"


def test_outputs_can_be_moved_and_used_as_inputs(input_directory, tmp_path):
    run_batch_job(input_directory, tmp_path / "out")
    moved_directory = (tmp_path / "out").rename(tmp_path / "moved")
    assert tmp_path.name not in (moved_directory / MANIFEST_NAME).read_text()
    assert (
        run_batch_job(input_directory, moved_directory)
        == run_batch_job(moved_directory, tmp_path / "next")
        == ["a", "sub/b.v2"]
    )


@pytest.mark.parametrize("link", [None, "symlink_to", "hardlink_to"])
def test_inputs_are_never_replaced(input_directory, link):
    source = destination = input_directory / "a.jpg"
    if link:
        destination = input_directory / "link.jpg"
        getattr(destination, link)(source)
    with (
        pytest.raises(UsageError, match="replace the input"),
        OutputWriter([(source, destination)], [], [], True),
    ):
        pass


def test_duplicate_destination_is_rejected_before_writing(input_directory, tmp_path):
    (input_directory / "a.png").touch()
    with pytest.raises(UsageError, match=r"a\.jpg and .*a\.png would both"):
        run_batch_job(input_directory, tmp_path / "out", overwrite=True)
    assert not (tmp_path / "out").exists()


def test_names_collide_on_case_insensitive_file_system(input_directory, tmp_path):
    (input_directory / "A.png").touch()
    (tmp_path / LOCK_NAME.upper()).touch()  # simulates a case-insensitive file system
    with pytest.raises(UsageError, match="would both"):
        run_batch_job(input_directory, tmp_path)


@pytest.mark.parametrize("is_edited", [False, True])
def test_foreign_or_edited_files_need_overwrite(input_directory, tmp_path, is_edited):
    if is_edited:
        run_batch_job(input_directory, tmp_path)
    (tmp_path / "a.png").write_bytes(b"by hand")
    with pytest.raises(UsageError, match=r"a\.png.*`overwrite`"):
        run_batch_job(input_directory, tmp_path)
    assert (tmp_path / "a.png").read_bytes() == b"by hand"
    run_batch_job(input_directory, tmp_path, overwrite=True)
    assert (tmp_path / "a.png").read_bytes() == b"result"


def test_single_file_output_leaves_no_manifest(input_directory, tmp_path):
    path = tmp_path / "a.png"
    path.touch()
    with OutputWriter([(input_directory / "a.jpg", path)], [], [], False) as outputs:
        outputs.write_image(path, np.full((1, 1, 3), 7, np.uint8))
    assert read_image(path).tolist() == [[[7, 7, 7]]]
    assert set(tmp_path.iterdir()) == {path, input_directory}


def test_rerun_recovers_from_interrupted_write(input_directory, tmp_path):
    output_directory = tmp_path / "out"
    run_batch_job(input_directory, output_directory)
    with (output_directory / MANIFEST_NAME).open("a") as manifest:
        manifest.write('\n["a.png", "recorded but never renamed"]\n["sub/b')
    (output_directory / "sub/.photograft-0123.tmp").touch()
    run_batch_job(input_directory, output_directory, b"second")
    run_batch_job(input_directory, output_directory, b"third")
    assert [path.name for path in (output_directory / "sub").iterdir()] == ["b.v2.png"]


def test_concurrent_writes_to_nested_directories(input_directory, tmp_path):
    output_directory = tmp_path / "out"
    planned = [
        (input_directory / "a.jpg", output_directory / subdirectory / f"{index}.png")
        for index in range(20)
        for subdirectory in ("", "masks")
    ]
    for _ in range(2):
        with (
            OutputWriter(
                planned, [output_directory, output_directory / "masks", output_directory], [], False
            ) as outputs,
            ThreadPoolExecutor(4) as pool,
        ):
            list(pool.map(lambda entry: outputs.write_bytes(entry[1], entry[1].name.encode()), planned))
    assert all(path.read_text() == path.name for _, path in planned)


def test_directory_lock_is_released_when_holder_is_killed(input_directory, tmp_path):
    code = "import sys, filelock; lock = filelock.FileLock(sys.argv[1]); lock.acquire(); print(); input()"
    command = [sys.executable, "-u", "-c", code, tmp_path / LOCK_NAME]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as lock_holder:
        lock_holder.stdout.readline()
        with pytest.raises(UsageError, match="Another run"):
            run_batch_job(input_directory, tmp_path)
        lock_holder.kill()
    run_batch_job(input_directory, tmp_path)
    with lock_directory(tmp_path), pytest.raises(UsageError, match="Another run"):
        run_batch_job(input_directory, tmp_path)


def test_uncreatable_output_directory_is_rejected(input_directory):
    with pytest.raises(UsageError, match="is a file"):
        run_batch_job(input_directory, input_directory / "a.jpg")
    with pytest.raises(OutputError, match="Cannot write"):
        run_batch_job(input_directory, input_directory / "a.jpg/out")
