"""Determinism, resuming after failures, and rejection of changed settings or inputs."""

import shutil
import sys
import time

import pytest

from photograft.io.outputs import lock_directory
from tests.generation.helpers import generate_expected_files, make_item, read_files, start_process
from tests.helpers.scenes import save_image

COUNT = 60


@pytest.mark.slow
def test_image_depends_only_on_index_and_seed(run, command, tmp_path):
    expected = generate_expected_files(run, command, tmp_path, "-n", 8)
    run(*command, "-n", 3)
    assert all(
        expected[f"images/{name}"] == data for name, data in read_files(tmp_path / "out/images").items()
    )
    (tmp_path / "out/images/000001.jpg").unlink()
    inode = (tmp_path / "out/images/000000.jpg").stat().st_ino
    shutil.move(tmp_path / "bases", tmp_path / "moved")
    assert "2 of the 8 images already exist" in run(*command, "-n", 8, "--bases", tmp_path / "moved").out
    assert (
        read_files(tmp_path / "out") == expected
        and (tmp_path / "out/images/000000.jpg").stat().st_ino == inode
    )
    run(*command, "-n", 8, "--bases", tmp_path / "moved", "--seed", -1, "--overwrite")
    assert not set(read_files(tmp_path / "out").values()) & set(expected.values())


@pytest.mark.slow
def test_killed_run_leaves_complete_files_and_resumes(run, command, tmp_path):
    options = ["--format", "yolo", "--val", 0.25]
    expected, output_directory = (
        generate_expected_files(run, command, tmp_path, "-n", COUNT, *options),
        tmp_path / "out",
    )
    for min_image_count in (1, COUNT // 2):
        with start_process(*command, "-n", COUNT, *options) as process:
            while (
                process.poll() is None
                and len(list(output_directory.glob("images/**/*.jpg"))) < min_image_count
            ):
                time.sleep(0.001)
            process.kill()
        assert read_files(output_directory).items() <= expected.items()
    assert run(*command, "-n", COUNT, *options).status == 0
    assert read_files(output_directory) == expected and not list(output_directory.rglob("*.tmp"))


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32", reason="no limit on a file's size")
@pytest.mark.parametrize("max_file_size", [1200, 9000, 60_000], ids=["image", "journal", "summary"])
def test_full_disk_leaves_complete_files_and_resumes(run, command, tmp_path, max_file_size):
    expected = generate_expected_files(run, command, tmp_path, "-n", 20)
    limit = f"import resource; resource.setrlimit(resource.RLIMIT_FSIZE, ({max_file_size}, {max_file_size}))"
    with start_process(*command, "-n", 20, prelude=limit) as process:
        (line,) = process.communicate()[1].splitlines()
    assert process.returncode == 1 and "free space" in line
    assert read_files(tmp_path / "out").items() < expected.items()
    assert run(*command, "-n", 20).status == 0 and read_files(tmp_path / "out") == expected


def test_concurrent_run_on_directory_is_rejected(run, command, tmp_path):
    with lock_directory(tmp_path / "out"):
        status, _, error = run(*command, "-n", 2)
    assert status == 2 and "Another run" in error and not read_files(tmp_path / "out")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("change", "message"),
    [
        (["--flip"], "--no-flip, not --flip"),
        (["--seed", 1], "--seed 0, not --seed 1"),
        (["--per-picture", 1], "--per-picture 2,4, not --per-picture 1,1"),
        (["--format", "yolo"], "--format coco, not --format yolo"),
        (["--size", 40], "--size unset, not --size 40"),
        (["-n", 2], "already has 4 images"),
        (lambda root: (root / "bases/b1.png").unlink(), "The base b1.png was removed"),
        (
            lambda root: save_image(root / "items/disc/disc0.png", make_item("disc", 9)),
            "disc/disc0.png was changed",
        ),
        (lambda root: save_image(root / "items/x.png", make_item("disc")), "The item x.png was added"),
        (lambda root: (root / "out/instances.json").write_text("{}"), "was edited since"),
    ],
)
def test_changed_option_or_input_is_rejected_without_overwrite(run, command, tmp_path, change, message):
    run(*command, "-n", 4)
    if callable(change):
        change(tmp_path)
    options, before = ["-n", 4, *([] if callable(change) else change)], read_files(tmp_path / "out")
    status, _, error = run(*command, *options)
    assert status == 2 and message in error and read_files(tmp_path / "out") == before
    assert run(*command, *options, "--overwrite").status == 0
    assert read_files(tmp_path / "out") == generate_expected_files(run, command, tmp_path, *options)
