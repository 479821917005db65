from dataclasses import replace

import numpy as np
import pytest
import torch
from joint_robot import HIGH, JointRobot
from planning_helpers import FAR_GOAL_STATE, create_policy, load_policy, make_tworoom_observation
from torch.testing import assert_close

from imwm_agents import CostTerm, PlannerConfig, Result, evaluate
from imwm_agents.planning.config import SOLVER_NAMES

GOAL_STATE = [80, 150]


def compute_speed(candidates):
    return candidates.actions.square().mean(dim=(2, 3))


def record_candidates(records):
    def append_candidates(candidates):
        records.append(candidates)
        return torch.zeros(candidates.actions.shape[:2])

    return (CostTerm(append_candidates),)


@pytest.mark.parametrize("planner", ["paper", "fast"])
@pytest.mark.parametrize("solver", SOLVER_NAMES)
def test_cost_term_changes_plan_in_its_direction(solver, planner):
    def compute_mean_square(weight):
        policy = load_policy(
            planner, solver=solver, num_iterations=8, subgoals=False, cost_terms=[CostTerm(compute_speed, weight)]
        )
        return np.square(policy.compute_plan(make_tworoom_observation(GOAL_STATE)).actions).mean()

    assert compute_mean_square(100) < 0.7 * compute_mean_square(0)


@pytest.mark.parametrize("goal_state", [GOAL_STATE, FAR_GOAL_STATE])
@pytest.mark.parametrize("planner", ["paper", "fast"])
def test_cost_term_of_zero_leaves_plan_unchanged(planner, goal_state):
    observation = make_tworoom_observation(goal_state)
    actual = load_policy(planner, cost_terms=record_candidates([])).compute_plan(observation)
    np.testing.assert_allclose(actual.actions, load_policy(planner).compute_plan(observation).actions, atol=1e-5)


@pytest.mark.parametrize("planner", ["paper", "fast"])
@pytest.mark.parametrize("world_model", ["compact", pytest.param("lewm", marks=pytest.mark.slow)])
def test_cost_term_reads_environment_units_latents_and_previous_action(world_model, planner):
    records = []
    policy = create_policy(world_model, planner, cost_terms=record_candidates(records), use_history=False)
    observation = make_tworoom_observation(GOAL_STATE)
    policy.compile_planner()
    action, state = policy.predict(observation)
    first = records[0]
    assert first.previous_action.equal(first.actions[:, :, :1])
    assert first.actions.abs().max() <= 1 + 1e-6
    assert first.actions.shape[2:] == (25, 2)
    if world_model == "compact":
        blocks = policy.networks.action_normalizer.normalize(first.actions).view(1, -1, 5, 10)
        expected = policy.networks.world_model.rollout(first.start_latent.clone(), blocks[:, :, :2])
        assert_close(first.latents[:, :, 1], expected, atol=1e-4, rtol=0)
    while state.action_index[0]:
        action, state = policy.predict(observation, state)
    records.clear()
    policy.predict(observation, state)
    np.testing.assert_allclose(records[0].previous_action[0, 0, 0], action, atol=1e-5)


def test_cost_term_reads_absolute_actions(robot_agent):
    records = []
    policy = robot_agent.policy
    policy.planner = replace(
        policy.planner, cost_terms=record_candidates(records), num_iterations=0, early_arrival=False, subgoals=False
    )
    robot = JointRobot(np.random.default_rng(0))
    plan = policy.compute_plan(robot.observe() | robot.observe_goal(HIGH))
    assert np.abs(records[0].actions[0].numpy() - plan.actions).max(axis=(1, 2)).min() < 1e-3


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda candidates: candidates.actions, "shape"),
        (lambda candidates: 1.0, "got float"),
        (lambda candidates: -1 - compute_speed(candidates), ">= 0"),
        (lambda candidates: compute_speed(candidates) * torch.nan, "finite"),
    ],
)
def test_cost_term_with_invalid_result_raises(function, message):
    with pytest.raises(ValueError, match=f"cost term <lambda> .*{message}"):
        load_policy(cost_terms=[CostTerm(function)]).predict(make_tworoom_observation(GOAL_STATE))


@pytest.mark.parametrize(
    ("create", "message"),
    [
        (lambda: CostTerm(1.0, compute_speed), "function must be callable"),
        (lambda: CostTerm(compute_speed, -1), "weight"),
        (lambda: PlannerConfig(cost_terms=[compute_speed]), "sequence of CostTerm"),
        (lambda: PlannerConfig(solver="adam"), "'cem', 'icem'"),
    ],
)
def test_invalid_setting_raises(create, message):
    with pytest.raises(ValueError, match=message):
        create()


def test_result_stores_cost_term_names(tmp_path):
    result = evaluate(load_policy(cost_terms=[CostTerm(compute_speed, 0.5)]), "tworoom", 1, workers=1)
    result.save(tmp_path / "result.json")
    assert Result.load(tmp_path / "result.json").planner["cost_terms"] == [{"name": "compute_speed", "weight": 0.5}]
