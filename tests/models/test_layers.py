import pytest
import torch
from torch import nn
from torch.testing import assert_close

from imwm_agents.models.layers import MLP, compute_cumulative_actions

LAYER_NAMES = ["input_layer", "expand.0", "project.0", "expand.1", "project.1", "output_layer"]


@pytest.fixture(autouse=True)
def seed_torch():
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        yield


def test_cumulative_actions_sum_block_means():
    chunk = torch.tensor([[1.0, 10, 3, 30], [5, 50, 7, 70]])
    assert compute_cumulative_actions(chunk, action_size=2).tolist() == [2, 20, 8, 80]
    batch = torch.stack([chunk, -chunk])[None]
    assert compute_cumulative_actions(batch, action_size=2).tolist() == [[[2, 20, 8, 80], [-2, -20, -8, -80]]]


@pytest.mark.parametrize("name", LAYER_NAMES)
def test_mlp_replaced_layer_runs_and_is_saved(name):
    mlp = MLP(3, 2, width=4, depth=2)
    inputs = torch.randn(5, 3)
    original_outputs = mlp(inputs)
    layer = mlp.get_submodule(name)
    mlp.set_submodule(name, nn.Linear(layer.in_features, layer.out_features, bias=layer.bias is not None))
    restored = MLP(3, 2, width=4, depth=2)
    restored.load_state_dict(mlp.state_dict())
    assert not torch.allclose(mlp(inputs), original_outputs)
    assert_close(mlp(inputs), restored(inputs))


def test_mlp_calls_forward_hooks_in_order():
    mlp = MLP(3, 2, width=4, depth=2)
    called_names = []
    for name in LAYER_NAMES:
        mlp.get_submodule(name).register_forward_hook(lambda *_, name=name: called_names.append(name))
    mlp(torch.zeros(1, 3))
    assert called_names == LAYER_NAMES
