import math

import pytest
import torch
from torch.testing import assert_close

from imwm_agents.training.losses import compute_info_nce, compute_sigreg, compute_winner_takes_all, select_winners


def test_info_nce_matches_hand_computation():
    metrics = compute_info_nce(torch.tensor([[1.0, 1.0, 2.0], [1.0, 6.0, 1.0]]).log())
    expected_loss = -(math.log(1 / 4) + math.log(6 / 8)) / 2
    assert_close(metrics, {"loss": torch.tensor(expected_loss), "accuracy": torch.tensor(0.5)})


def test_winner_takes_all_weights_winner_fully_and_others_by_relaxation():
    errors = torch.tensor([[3.0, 1.0], [2.0, 6.0]], requires_grad=True)
    loss, winner_indices = compute_winner_takes_all(errors, relaxation_weight=0.4)
    loss.backward()
    assert loss.item() == pytest.approx(1.5 + 0.4 * 3)
    assert_close(errors.grad, torch.tensor([[0.1, 0.6], [0.6, 0.1]]))
    assert select_winners(torch.arange(8).view(2, 2, 2), winner_indices).tolist() == [[2, 3], [4, 5]]


@pytest.mark.slow
@pytest.mark.parity
def test_sigreg_matches_stable_worldmodel():
    from stable_worldmodel.wm.loss import SIGReg

    # In one dimension, every random direction is the same up to its sign.
    values = 2 * torch.randn(2, 50, 1, generator=torch.Generator().manual_seed(0)) + 0.3
    assert_close(compute_sigreg(values), SIGReg()(values), rtol=1e-4, atol=0)
