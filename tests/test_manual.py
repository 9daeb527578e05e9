"""The manual's links, options, defaults, code references and examples match the code."""

import json
import pkgutil
import re
import shlex
import shutil
import tomllib
from pathlib import Path

import pytest
import typer

from photograft.cli import app
from photograft.config import ComposerSettings, CutterSettings, PaperComposerSettings, PaperCutterSettings
from tests.helpers import images
from tests.helpers.scenes import (
    GREEN,
    TINY_COMPOSER_CONFIG,
    draw_ball,
    draw_boot,
    draw_marker_scene,
    get_marker_model,
    load_image,
    save_image,
    write_scenes,
)

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def extract_code_blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


def list_example_commands(page):
    return re.findall(r"^photograft (.*)", "".join(extract_code_blocks(page, "sh")), re.MULTILINE)


def list_anchors(page):
    """Return the fragment identifiers that GitHub derives from the headings of `page`."""
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_links_resolve(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        assert not anchor or anchor in list_anchors(target)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_example_commands_use_existing_options(page, run):
    for command in list_example_commands(page):
        arguments = command.split()
        status, usage, _ = run(*arguments[: 2 if arguments[0] == "train" else 1], "--help")
        assert status == 0
        assert [flag for flag in arguments if flag.startswith("--") and flag not in usage] == []


@pytest.mark.parametrize(
    ("page", "title", "settings"),
    [
        ("training", "Cutter", CutterSettings),
        ("training", "Composer", ComposerSettings),
        ("papers", "Paper cutter", PaperCutterSettings),
        ("papers", "Paper composer", PaperComposerSettings),
    ],
)
def test_settings_table_lists_every_default(page, title, settings):
    table = (ROOT / f"docs/{page}.md").read_text().split(f"| {title} | Default")[1].split("\n\n")[0]
    documented = {}
    for row in table.splitlines()[2:]:
        names, values = (cell.replace("`", "").split(",") for cell in row.split("|")[1:3])
        documented |= {name.strip(): json.loads(value) for name, value in zip(names, values, strict=True)}
    assert documented == settings().model_dump(exclude={"preset"})


@pytest.mark.parametrize(("page", "min_count"), [("papers", 30), ("methods", 20)])
def test_code_references_resolve(page, min_count):
    names = re.findall(r"`(\w+(?:\.\w+)+)(?<!\.md)(?<!\.toml)`", (ROOT / f"docs/{page}.md").read_text())
    assert len(names) > min_count
    for name in names:
        pkgutil.resolve_name(f"photograft.{name}")


def test_layout_table_follows_import_layers():
    contracts = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["importlinter"]["contracts"]
    expected = [name for layer in contracts[0]["layers"] for name in layer.split(" | ") if name != "__main__"]
    table = (ROOT / "docs/methods.md").read_text().split("| Package or module |")[1].split("\n\n")[0]
    first_column = "".join(row.split("|")[1] for row in table.splitlines()[2:])
    assert re.findall(r"`(\w+)`", first_column) == expected


def test_commands_page_lists_every_option():
    rows = re.findall(r"^\| `[a-z].*", (ROOT / "docs/commands.md").read_text(), re.MULTILINE)
    commands = dict(typer.main.get_command(app).commands)
    commands |= {f"train {name}": command for name, command in commands.pop("train").commands.items()}
    assert len(rows) == len(commands)
    for name, command in commands.items():
        (row,) = (row for row in rows if re.match(rf"\| `{name}\b", row))
        documented = {*re.findall(r"(?<=[ `])--?[a-z-]+", row), "--device", "--seed", "--overwrite"}
        spellings = [
            {*option.opts, *option.secondary_opts}
            for option in command.params
            if option.opts[0].startswith("-")
        ]
        assert [flags for flags in spellings if not flags & documented] == []


def run_guide_commands(guide, run, settings):
    """Run the commands of `guide` in order, with training reduced to two steps of `settings`."""
    Path("tiny.toml").write_text(
        "".join(f"{name} = {json.dumps(value)}\n" for name, value in settings.items())
    )
    for command in list_example_commands(ROOT / "docs" / guide):
        overrides = " --steps 2 --config tiny.toml --overwrite" * command.startswith("train")
        status, _, stderr = run(*shlex.split(re.sub(r" --time \w+", "", command) + overrides))
        assert status == 0, (command, stderr)


@pytest.mark.slow
def test_cutting_guide_runs(run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    image, mask = images.draw_ball_image(0)
    for name in "images/a.png", "more-images/b.png", "data/test/a.png":
        images.save_image(tmp_path / name, image)
    for name in "few-masks/a.png", "data/truth/a.png":
        images.save_image(tmp_path / name, mask)
    boxes = images.save_coco(tmp_path / "instances.json", {"a.png": [("ball", mask)]})
    Path("few-boxes.json").write_text(boxes.read_text().replace("ball", "rider"))
    run_guide_commands("cutting.md", run, images.TINY_CUTTER_CONFIG)
    assert {path.name for path in Path("cutouts").glob("*.png")} == {"a.png", "b.png", "a-1.png"}


@pytest.mark.slow
def test_composing_guide_runs(run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for directory, count in ("data", 3), ("data/train", 1), ("data/test", 1):
        write_scenes(tmp_path / directory, count)
    save_image(tmp_path / "base.jpg", draw_marker_scene())
    save_image(tmp_path / "item.png", draw_boot())
    shutil.copy("data/composites/00.png", "composite.png")
    run_guide_commands("composing.md", run, TINY_COMPOSER_CONFIG)
    assert load_image("result.png").shape == draw_marker_scene().shape
    assert Path("parts/item.png").exists()


def test_example_config_is_valid():
    (example,) = extract_code_blocks(ROOT / "docs/training.md", "toml")
    assert CutterSettings().apply_overrides(tomllib.loads(example)).batch == 16


@pytest.mark.slow
def test_python_examples_run(tmp_path, tmp_path_factory, monkeypatch):
    shutil.copytree(get_marker_model(tmp_path_factory), tmp_path / "my-composer")
    save_image(tmp_path / "base.jpg", draw_marker_scene())
    save_image(tmp_path / "item.jpg", draw_ball()[0])
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("torch.set_num_threads", lambda _: None)
    exec("\n".join(extract_code_blocks(ROOT / "docs/python.md", "python")), {})
    assert load_image(tmp_path / "item-cut.png").shape[2] == 4
    assert (
        load_image(tmp_path / "result.png").shape
        == load_image(tmp_path / "heatmap.png").shape
        == draw_marker_scene().shape
    )
    assert (load_image(tmp_path / "result.png")[32, 48] != GREEN).any()
