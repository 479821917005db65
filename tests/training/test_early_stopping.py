"""Selecting a stage's weights by the held-out loss."""

from types import SimpleNamespace

import pytest
import torch

from imwm_agents.training.early_stopping import WeightSelector
from imwm_agents.training.stages.base import Stage

VALIDATION = SimpleNamespace(set_seed=lambda _: None, device="cpu")


class ScriptedStage(Stage):
    """Its weight counts the steps, and determines the loss."""

    def __init__(self, name, compute_loss):
        self.name = name
        self.trainable = torch.nn.Linear(1, 1, bias=False)
        self._compute_loss = compute_loss

    def compute_losses(self, sampler, progress):
        return {"loss": self._compute_loss(self.trainable.weight.sum())}


def run_stage(selector, stage, steps):
    for step in steps:
        torch.nn.init.constant_(stage.trainable.weight, step + 1 - steps.start)
        selector.update(stage, VALIDATION, step, steps)
    return stage.trainable.weight.item()


@pytest.mark.parametrize(
    ("compute_loss", "expected_step"),
    [(lambda step: 1 + (step - 75).abs(), 75), (lambda step: 1 / step, 200), (lambda step: 1 + step * 1e-5, 200)],
    ids=["overfits", "improves", "hardly worsens"],
)
def test_selector_keeps_weights_with_lowest_loss(compute_loss, expected_step):
    selector = WeightSelector(0)
    assert run_stage(selector, ScriptedStage("first", compute_loss), range(10, 210)) == expected_step
    assert run_stage(selector, ScriptedStage("second", lambda step: 1000 - step), range(210, 410)) == 200
    assert selector.selected_steps == ({} if expected_step == 200 else {"first": expected_step})


def test_selector_ignores_stage_without_stationary_loss():
    stage = ScriptedStage("distance", lambda step: step)
    stage.has_stationary_loss = False
    assert run_stage(WeightSelector(0), stage, range(200)) == 200
