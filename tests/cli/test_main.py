import subprocess
import sys

import pytest

from photograft.cli.console import ConsoleProgress
from photograft.errors import UsageError
from tests.helpers.scenes import draw_background, draw_boot, save_image


def list_imports(*arguments):
    command = [sys.executable, "-X", "importtime", *map(str, arguments)]
    process = subprocess.run(command, capture_output=True, text=True, check=True)
    return {line.rpartition("|")[2].strip() for line in process.stderr.splitlines()}


@pytest.mark.slow
def test_help_imports_no_heavy_module():
    imported = list_imports("-m", "photograft", "--help")
    assert "typer" in imported
    assert not imported & {"torch", "cv2", "numpy"}


@pytest.mark.slow
def test_student_cut_imports_no_unused_module(ball_cutter, tmp_path):
    image_path, model = (
        min(ball_cutter.image_directory.iterdir()),
        ("--model", ball_cutter.directory, "--network", "student"),
    )
    imported = list_imports("-m", "photograft", "cut", image_path, "-o", tmp_path / "a.png", *model)
    unused = {
        "filelock", "huggingface_hub", "jinja2", "pillow_heif", "pycocotools", "rich", "scipy", "skimage",
        "sympy", "timm", "torch._dynamo", "torchvision", "trimesh", "yaml", "photograft.composer",
        "photograft.training",
    }  # fmt: skip
    assert "photograft.models.segmentation" in imported
    assert not imported & unused


@pytest.mark.slow
def test_compose_at_box_imports_no_torch(tmp_path):
    image_paths = (
        save_image(tmp_path / "base.png", draw_background()),
        save_image(tmp_path / "item.png", draw_boot()),
    )
    imported = list_imports(
        "-m", "photograft", "compose", *image_paths, "--at", "5,5,29,21", "-o", tmp_path / "a.png"
    )
    assert (tmp_path / "a.png").exists() and "torch" not in imported


@pytest.mark.parametrize("command", ["compose", "generate", "render", "train cutter"])
@pytest.mark.parametrize("out", ["loop", "loop/inside"])
def test_symlink_loop_as_output_gives_one_line_error(run, tmp_path, command, out):
    bases, items = (
        save_image(tmp_path / "bases/a.png", draw_background()).parent,
        save_image(tmp_path / "items/a.png", draw_boot()).parent,
    )
    (tmp_path / "loop").symlink_to("loop")
    arguments = {
        "compose": [bases, items, "--at", "5,5,29,21"],
        "generate": ["--bases", bases, "--items", items, "-n", 1],
        "render": ["bottle-basket", "-n", 1],
        "train cutter": [bases, "--steps", 1],
    }
    status, _, error = run(*command.split(), *arguments[command], "-o", tmp_path / out)
    assert (status, error.count("\n")) == (1, 1) and "loop" in error


@pytest.mark.parametrize("command", ["demo", "cut", "train cutter", "train composer", "compose", "evaluate"])
def test_computing_commands_take_device_and_seed(run, command):
    status, out, _ = run(*command.split(), "--help")
    assert status == 0
    assert "--device" in out and "--seed" in out


@pytest.mark.parametrize(
    "arguments", ["paint", "cut", "cut a.jpg", "cut a.jpg -o b --seed x", "train cutter"]
)
def test_usage_error_exits_with_2(run, arguments):
    status, out, err = run(*arguments.split())
    assert (status, out) == (2, "")
    assert "Usage:" in err


def test_log_gets_periodic_progress_with_remaining_time(clock, monkeypatch, capsys):
    monkeypatch.setattr("photograft.cli.console.time", clock)
    with ConsoleProgress() as progress:
        for clock.now in range(100):
            progress.advance("Training", 0.25, 125)
    out, err = capsys.readouterr()
    assert out == ""
    assert set(err.splitlines()) == {"Training: 25% 2:05 left"}
    assert err.count("\n") < 20


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("Give `train_data` or `out`.", "Give --train-data or --out."),
        ("Pass `overwrite=True` and `relight=False`.", "Pass --overwrite and --no-relight."),
        ('Use `output="masked"`.', "Use --output masked."),
        ("`base` and `steps` are not options.", "`base` and `steps` are not options."),
    ],
)
def test_parameters_in_messages_become_flags_of_running_command(run, monkeypatch, message, expected):
    def report_and_raise():
        progress = ConsoleProgress()
        progress.say(message)
        progress.skip(message)
        raise UsageError(message)

    monkeypatch.setattr("photograft.cli.inference.configure_worker_threads", report_and_raise)
    result = run("compose", "base.png", "item.png", "-o", "out", "--at", "1,1,9,9")
    assert result == (2, f"{expected}\n", f"Skipped: {expected}\n{expected}\n")
