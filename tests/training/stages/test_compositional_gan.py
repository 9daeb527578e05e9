"""The batches, training stages and ESMR of Compositional GAN."""

import copy

import numpy as np
import pytest
import torch

from photograft.config import TurntableStatistics
from photograft.cutter import Cutter
from photograft.data.index import index_dataset
from photograft.data.labeling import ExampleLabeler
from photograft.data.loading import BudgetedLoader, load_training_set
from photograft.data.views import ItemViews, ViewSet
from photograft.inference.test_time_optimization import optimize_paper_networks
from photograft.losses.compositional_gan import compute_paper_esmr_losses, inpaint_inputs
from photograft.models.composition import composite_layers
from photograft.models.compositional_gan import apply_pair_affines, run_generators
from photograft.models.tensor_ops import seed_rng
from photograft.training.run import TrainingOptions, TrainingRun
from tests.helpers.paper_composer import build_small_paper_stages, find_changed_submodules
from tests.helpers.scenes import draw_block, get_basket_dataset, load_dataset, write_scenes
from tests.helpers.stages import find_unconverged_curves, run_stage_steps

pytestmark = pytest.mark.slow

FULL_STAGE = "composition by decomposition"
SUBMODULES = {
    "transformer": "transformer",
    "composition": "composition",
    "encoder": "decomposition.translator.encoder",
    "masks": "decomposition.translator.decoders.0",
    "layers": "decomposition.translator.decoders.1",
}


@pytest.fixture(scope="module")
def paired(tmp_path_factory):
    return load_dataset(get_basket_dataset(tmp_path_factory) / "train")


@pytest.fixture(scope="module")
def unpaired(tmp_path_factory):
    index = index_dataset(get_basket_dataset(tmp_path_factory, unpaired=True) / "train", None, False)
    loader = BudgetedLoader(TrainingRun(TrainingOptions(steps=1), {}, {}))
    return load_training_set(
        loader,
        index,
        ExampleLabeler(64, None, None, Cutter(device="cpu", quality="fast")),
        100,
        retrieve_shapes=False,
    )


@pytest.fixture(scope="module")
def scenes(tmp_path_factory):
    write_scenes(directory := tmp_path_factory.mktemp("scenes"), 8)
    return load_dataset(directory)


@pytest.mark.parametrize("aspect", [1, 2])
@pytest.mark.parametrize("kind", ["paired", "scenes"])
def test_target_affines_reconstruct_composite(request, kind, aspect):
    stages, _ = build_small_paper_stages(request.getfixturevalue(kind), size=64, aspect=aspect)
    batch = stages[FULL_STAGE].sampler.sample_batch(np.random.default_rng(0), 8)
    base, item = apply_pair_affines(batch.base, batch.item, batch.affines)
    reconstructed = composite_layers(base, item, (batch.labels[:, 2:] > batch.labels[:, 1:2]).float())
    assert batch.composite.shape == (8, 4, 64, 64 * aspect)
    assert (reconstructed - batch.composite).abs().mean() < 0.4 * (base - batch.composite).abs().mean()
    assert torch.allclose(batch.labels.sum(1), torch.tensor(1.0))


def test_unpaired_layers_are_inpainted_only_where_occluded(unpaired):
    stages, model = build_small_paper_stages(unpaired, size=64)
    batch = stages[FULL_STAGE].sampler.sample_batch(np.random.default_rng(0), 8)
    occlusions = apply_pair_affines(batch.base_occlusion, batch.item_occlusion, batch.affines)
    assert occlusions[0][batch.labels[:, 2:] > 0.9].mean() > 0.7
    inpainted = inpaint_inputs(model.networks.inpainters, batch)
    for before, after, occlusion in zip(batch[2:4], inpainted, batch[4:6], strict=True):
        assert (before * occlusion).sum() == 0 < (after * occlusion).sum()
        assert torch.equal(after * (1 - occlusion), before)


def test_stages_depend_on_dataset(paired, unpaired):
    assert (
        [*build_small_paper_stages(paired)[0]]
        == [*build_small_paper_stages(unpaired, inpainting_share=0)[0]]
        == ["transformer", FULL_STAGE]
    )
    stages, model = build_small_paper_stages(unpaired)
    assert [*stages] == ["inpainting", "transformer", FULL_STAGE]
    assert model.config.inpainted == ["base", "item"]


@pytest.mark.parametrize(
    ("loss", "expected"),
    [
        ("transformer", "transformer"),
        ("composite", "transformer composition"),
        ("decomposition", "transformer composition encoder layers"),
        ("labels", "transformer composition encoder masks"),
        ("realism", "transformer composition encoder layers"),
        ("discriminators", "discriminators"),
        ("penalty", "discriminators"),
    ],
)
def test_each_loss_updates_expected_networks(paired, loss, expected):
    stage = build_small_paper_stages(paired)[0][FULL_STAGE]
    networks = {name: stage.generators.network.get_submodule(path) for name, path in SUBMODULES.items()}
    networks["discriminators"] = stage.discriminators.network
    before = copy.deepcopy(networks)
    with seed_rng(0) as rng:
        for train_state, losses in stage.step(rng):
            if loss in losses:
                assert train_state.apply_gradients(losses[loss])
    assert {name for name in networks if find_changed_submodules(before[name], networks[name], [""])} == {
        *expected.split()
    }


def test_full_objective_decreases(paired):
    stages, _ = build_small_paper_stages(
        paired, learning_rate=1e-2, transformer_weight=100, penalty_every=100
    )
    curves = run_stage_steps(stages[FULL_STAGE], [0] * 30)
    assert find_unconverged_curves(curves, ["composite", "decomposition", "labels"], 0.7) == {}


def test_transformer_stage_updates_only_transformer(paired):
    stage = build_small_paper_stages(paired, learning_rate=2e-3)[0]["transformer"]
    before = copy.deepcopy(stage.generators.network)
    assert find_unconverged_curves(run_stage_steps(stage, [0] * 40), ["transformer"], 0.6) == {}
    assert find_changed_submodules(before, stage.generators.network, SUBMODULES.values()) == {"transformer"}


@pytest.mark.parametrize("has_unpaired_images", [True, False])
def test_inpainters_and_their_discriminators_train(unpaired, has_unpaired_images):
    data = unpaired if has_unpaired_images else type(unpaired)(unpaired.examples, True)
    stage = build_small_paper_stages(data, learning_rate=2e-2, penalty_every=100)[0]["inpainting"]
    before = copy.deepcopy(stage.discriminators.network)
    curves = run_stage_steps(stage, [1] * 20)
    assert find_unconverged_curves(curves, ["base", "item"], 0.85) == {}
    assert len(curves["realism"]) == 20
    assert find_changed_submodules(before, stage.discriminators.network, ["base", "item"]) == {"base", "item"}


def test_flow_stage_targets_base_azimuth_and_losses_decrease(paired):
    wide, tall = draw_block(40, 10), draw_block(10, 40)
    views = ViewSet(
        TurntableStatistics(elevation=0, has_symmetric_shape=False),
        [ItemViews({0: wide, 90: tall}, None)],
        [(0, tall), (90, wide)],
    )
    stage = build_small_paper_stages(paired, views, size=64, batch=4, learning_rate=2e-3)[0]["viewpoint"]
    _, base, target = stage.sample_batch(np.random.default_rng(0), 4)
    assert torch.equal(base[:, 3:].mT, target[:, 3:])
    assert find_unconverged_curves(run_stage_steps(stage, [0] * 12), ["flow", "mask"], 0.9) == {}


@pytest.mark.parametrize("has_examples", [False, True])
def test_esmr_updates_only_unfrozen_networks(unpaired, has_examples):
    stages, model = build_small_paper_stages(unpaired, refine_steps=6, refine_rate=1e-3)
    model, sampler = model.prepare_inference(model.device), stages[FULL_STAGE].sampler
    networks, settings = model.networks, model.config.settings
    original = copy.deepcopy(networks)
    batch = sampler.sample_batch(np.random.default_rng(0), 1)
    tuned, discriminators = optimize_paper_networks(
        networks, *batch[2:4], settings, model.device, sampler if has_examples else None
    )

    def compute_loss(generators):
        return compute_paper_esmr_losses(*run_generators(generators, *batch[2:4]), settings)["reconstruction"]

    assert compute_loss(tuned) < compute_loss(networks.generators)
    changed = find_changed_submodules(networks.generators, tuned, SUBMODULES.values())
    assert changed == {SUBMODULES[name] for name in ("composition", "encoder", "layers")}
    assert (
        len(find_changed_submodules(networks.discriminators, discriminators, ["composite", "base", "item"]))
        == 3 * has_examples
    )
    assert find_changed_submodules(networks, original, [""]) == set()
