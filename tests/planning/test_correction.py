"""The object's priority over the end effector: corrections, refinement and unfamiliar goals."""

import numpy as np
import pytest
import torch
from planning_helpers import load_policy
from torch.testing import assert_close

from imwm_agents.planning.progress import REFINEMENT_DELAY, REFINEMENT_DURATION, STALL_BLOCK_COUNT
from imwm_agents.planning.state import Mode
from imwm_envs import GoalEnv

GOAL_STATE = np.array([330, 200, 256, 256, 0.8, 0, 0])
BLOCK_SHIFT = np.array([0, 0, 4, 3, 0, 0, 0])  # within the coarse tolerance


def make_observation(state):
    return GoalEnv("pusht").reset(options={"state": state, "goal_state": GOAL_STATE})[0]


def record_modes(policy, observation, block_count):
    """The mode of each block, while the image stays the same."""
    state = None
    modes = []
    for step in range(5 * block_count):
        _, state = policy.predict(observation, state, [step == 0])
        modes.append(state.mode.item())
    return modes[::5]


@pytest.mark.parametrize(
    ("task", "object_size", "can_correct"),
    [("tworoom", 0, False), ("reacher", 0, False), ("pusht", 6, True), ("cube", 2, False)],
)
def test_pretrained_contact_models(task, object_size, can_correct):
    networks = load_policy(task=task).networks
    assert networks.contact_model.object_projection.trace().item() == pytest.approx(object_size, abs=1e-3)
    assert networks.can_correct == can_correct


@torch.no_grad()
def test_object_error_follows_block_and_ignores_pusher():
    networks = load_policy(task="pusht").networks
    states = GOAL_STATE + np.array([[0] * 7, [80, -60, 0, 0, 0, 0, 0], [0, 0, -20, 0, 0, 0, 0]])
    features = networks.encoder(torch.tensor(np.stack([make_observation(state)["observation"] for state in states])))
    pusher_error, block_error = networks.contact_model.compute_object_error(features[1:] - features[0])
    assert pusher_error < 0.02 < 0.1 < block_error


@torch.no_grad()
def test_find_familiar_goal_keeps_object_and_replaces_end_effector():
    model = load_policy(task="cube").networks.contact_model
    effector_shift = torch.ones(1, 24) - torch.ones(1, 24) @ model.object_projection
    goals = model.references[:1] + torch.tensor([[0.0], [2.0]]) * effector_shift
    familiar_goals, novelties = model.find_familiar_goal(goals)
    assert_close(familiar_goals @ model.object_projection, goals @ model.object_projection, atol=1e-4, rtol=0)
    assert_close(familiar_goals[0], goals[0])
    assert novelties[0] < model.novelty_threshold < novelties[1]


def test_refinement_starts_after_delay_and_ends():
    modes = record_modes(load_policy("fast", "pusht"), make_observation(GOAL_STATE + BLOCK_SHIFT), 62)
    end = REFINEMENT_DELAY + REFINEMENT_DURATION
    assert set(modes[:REFINEMENT_DELAY] + modes[end:]) == {Mode.HOLD}
    assert Mode.CORRECTION in modes[REFINEMENT_DELAY:end]


@pytest.mark.parametrize(("shift", "changes"), [(0, {}), (1, {"refine": False}), (1, {"object_first": False})])
def test_hold_lasts_at_exact_goal_or_without_refinement(shift, changes):
    policy = load_policy("fast", "pusht", **changes)
    assert set(record_modes(policy, make_observation(GOAL_STATE + shift * BLOCK_SHIFT), 14)) == {Mode.HOLD}


def test_stalled_subgoal_policy_yields_to_correction():
    modes = record_modes(load_policy("fast", "pusht"), make_observation(np.array([90, 90, 150, 330, 3.5, 0, 0])), 16)
    assert set(modes[:STALL_BLOCK_COUNT]) == {Mode.SUBGOAL}
    assert Mode.CORRECTION in modes


def test_moving_goal_postpones_correction():
    policy = load_policy("fast", "pusht")
    observation = make_observation(np.array([90, 90, 150, 330, 3.5, 0, 0]))
    goals = [observation["desired_goal"], make_observation(GOAL_STATE + 4 * BLOCK_SHIFT)["observation"]]
    state = None
    for step in range(80):
        _, state = policy.predict(observation | {"desired_goal": goals[step // 10 % 2]}, state, [step == 0])
        assert state.mode.item() != Mode.CORRECTION
