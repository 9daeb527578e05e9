"""Every release must open and resume the training runs of the one that introduced format 2."""

import json
from pathlib import Path

import pytest

from tests.stored import format_2, inputs, outputs

pytestmark = pytest.mark.slow

MODEL = Path("model")
CONFIGS = {
    "default_cutter": "size = 64\nteacher_size = 112\nbatch = 2\nadversarial_share = 0.4",
    "paper_cutter": "size = 32\nbatch = 2",
    "default_composer": "size = 32\nlayer_size = 32\nbatch = 2",
    "paper_composer": "size = 64\nwidth = 4\nbatch = 2\nrefine_steps = 2",
}


def test_paper_cutter_reproduces_outputs():
    format_2.write_model(MODEL, "paper_cutter")
    outputs.assert_matches_release("paper cutter", outputs.summarize_cutter(MODEL, ["auto"]))


def test_paper_composer_reproduces_outputs():
    format_2.write_model(MODEL, "paper_composer")
    outputs.assert_matches_release("paper composer", outputs.summarize_composer(MODEL))


@pytest.mark.parametrize("case", CONFIGS)
def test_checkpoint_resumes_with_the_same_updates(run, case):
    preset, kind = case.split("_")
    data = (inputs.write_cutter_data if kind == "cutter" else inputs.write_composer_data)(Path("data"))
    tensors = format_2.write_model(MODEL, case)
    format_2.write_checkpoint(MODEL, case, data)
    Path("config.toml").write_text(CONFIGS[case])
    # The stored step counts schedule each stage once, except for appearance, whose training may change.
    steps = format_2.count_steps(case) + len(format_2.RUNS[case]["state"]["stages"].keys() - {"appearance"})

    options = "--preset", preset, "--config", "config.toml", "--steps", steps, "--device", "cpu"
    status, _, stderr = run("train", kind, data, "-o", MODEL, *options)

    assert (status, stderr) == (0, "")
    assert json.loads((MODEL / "checkpoint/state.json").read_text())["skipped_steps"] == 0
    outputs.assert_matches_release(f"resumed {preset} {kind}", outputs.summarize_resumed_run(MODEL, tensors))
