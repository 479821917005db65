import pytest
import torch
from torch import nn

from imwm_agents.training.optimizer import MOMENTUM, WEIGHT_DECAY, Muon, create_optimizers, orthogonalize
from imwm_envs.rendering.triton_import import import_triton


@pytest.mark.parametrize("shape", [(96, 48), (48, 96)])
def test_orthogonalize_brings_singular_values_near_one(shape):
    matrices = torch.randn(2, *shape, generator=torch.Generator().manual_seed(0)) * torch.linspace(0.1, 3, shape[1])
    matrices[1] *= 1000  # each matrix is normalized separately
    singular_values = torch.linalg.svdvals(orthogonalize(matrices))
    assert singular_values.min() > 0.6
    assert singular_values.max() < 1.25


@pytest.mark.slow
def test_muon_on_convolution_matches_torch_muon_on_flattened_weight():
    import_triton()
    generator = torch.Generator().manual_seed(0)
    initial = torch.randn(32, 8, 3, 3, generator=generator)
    actual = nn.Parameter(initial.clone(memory_format=torch.channels_last))
    expected = nn.Parameter(initial.flatten(1).clone())
    optimizers = [
        Muon([actual], lr=0.1),
        torch.optim.Muon([expected], 0.1, WEIGHT_DECAY, MOMENTUM, adjust_lr_fn="match_rms_adamw"),
    ]
    for _ in range(3):
        actual.grad = torch.randn(initial.shape, generator=generator)
        expected.grad = actual.grad.flatten(1).clone()
        for optimizer in optimizers:
            optimizer.step()
    assert (actual.flatten(1) - expected).norm() < 0.03 * (expected - initial.flatten(1)).norm()  # bfloat16's error


@pytest.mark.slow
def test_create_optimizers_assigns_only_large_matrices_to_muon():
    parameters = [nn.Parameter(torch.zeros(shape)) for shape in [(32, 4, 3, 3), (31, 64), (64,)]]
    muon, adamw = create_optimizers(parameters, 0.1, capturable=False)
    assert [parameter.shape for parameter in muon.param_groups[0]["params"]] == [(32, 4, 3, 3)]
    assert [parameter.shape for parameter in adamw.param_groups[0]["params"]] == [(31, 64), (64,)]
    assert list(map(type, create_optimizers(parameters[1:], 0.1, capturable=False))) == [torch.optim.AdamW]
