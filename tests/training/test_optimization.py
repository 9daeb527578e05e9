import numpy as np
import pytest
import torch
from torch import nn

from photograft.device import Device
from photograft.training.optimization import TrainState

CPU = Device(torch.device("cpu"), torch.float32)


def make_zero_layer():
    layer = nn.Linear(1, 1, bias=False)
    nn.init.zeros_(layer.weight)
    return layer


def run_gradient_ascent(state, steps):
    """Return the weights after each step. Under a constant gradient, each Adam step is the learning rate."""
    trajectory = []
    for _ in range(steps):
        state.apply_gradients(-sum(weight.sum() for weight in state.network.parameters()))
        trajectory.append([weight.item() for weight in state.network.parameters()])
    return np.array(trajectory)


def test_learning_rate_warms_up_and_decays_per_parameter_group():
    network = nn.Sequential(make_zero_layer(), make_zero_layer())
    state = TrainState(network, CPU, 0.01, decay_start_step=50, learning_rate_factors={network[1]: 0.5})
    rates = np.diff(run_gradient_ascent(state, 200), axis=0, prepend=0)
    assert 0 < rates[0, 0] < rates[3, 0] < 0.005
    assert rates[49] == pytest.approx([0.01, 0.005], rel=1e-3)
    assert rates[199] == pytest.approx([0.005, 0.0025], rel=1e-3)


def test_ema_tracks_recent_weights():
    state = TrainState(make_zero_layer(), CPU, 0.01)
    trajectory = run_gradient_ascent(state, 101)
    assert trajectory[70, 0] < state.ema_model.weight.item() < trajectory[97, 0]


def test_infinite_gradient_skips_update():
    state = TrainState(make_zero_layer(), CPU, 0.01)
    assert not state.apply_gradients(state.network.weight.sqrt().sum())
    assert (state.update_count, state.network.weight.item()) == (0, 0)
