import numpy as np
import pytest
import torch
from helpers import stack_observations
from planning_helpers import FAR_GOAL_STATE, NEAR_GOAL_STATE, START_STATE, load_policy, make_tworoom_observation

from imwm_agents import CostTerm
from imwm_agents.planning.state import Mode
from imwm_envs import GoalEnv


def test_near_and_far_goals_share_batch():
    policy = load_policy("fast")
    envs = [GoalEnv("tworoom"), GoalEnv("tworoom")]
    observations = [
        env.reset(options={"state": START_STATE, "goal_state": goal_state})[0]
        for env, goal_state in zip(envs, (NEAR_GOAL_STATE, FAR_GOAL_STATE), strict=True)
    ]
    batch_state = None
    single_states = [None, None]
    modes = []
    for step in range(40):
        actions, batch_state = policy.predict(stack_observations(observations), batch_state, [step == 0] * 2)
        modes.append(batch_state.mode.tolist())
        for index, env in enumerate(envs):
            action, single_states[index] = policy.predict(observations[index], single_states[index], [step == 0])
            np.testing.assert_allclose(actions[index], action, atol=1e-3)
            observations[index] = env.step(action)[0]
    assert modes[0] == [Mode.SEARCH, Mode.SUBGOAL]
    assert {near_mode for near_mode, _ in modes} == {Mode.SEARCH, Mode.HOLD}


@pytest.mark.parametrize("changes", [{}, {"num_iterations": 0, "num_proposals": 1}])
def test_search_keeps_reachable_goal_until_progress_stalls(changes):
    policy = load_policy("fast", **changes)
    policy.networks.subgoal_model.distance_thresholds.fill_(1e-3)  # every goal then counts as distant

    def record_modes(goal_state):
        observation = make_tworoom_observation(goal_state)  # the agent does not move
        return [policy.predict(observation)[1].mode.item() for _ in range(100)]

    near_modes = record_modes(NEAR_GOAL_STATE)
    assert set(near_modes[:25]) == {Mode.SEARCH}
    assert near_modes[-1] == Mode.SUBGOAL
    assert set(record_modes(FAR_GOAL_STATE)) == {Mode.SUBGOAL}


def test_agent_without_subgoal_model_searches():
    policy = load_policy("fast")
    policy.networks.subgoal_model.distance_thresholds.zero_()
    assert policy.predict(make_tworoom_observation(FAR_GOAL_STATE))[1].mode.item() == Mode.SEARCH


def plan_with_chunks(task, values, **changes):
    """The first plan, if the subgoal policy outputs a constant chunk for each of `values`, all at one distance."""
    policy = load_policy("fast", task, **changes)
    model = policy.networks.subgoal_model
    model.distance.forward = lambda features, _: torch.full(features.shape[:-1], 100.0)
    block_size = policy.networks.action_normalizer.block_size
    chunks = torch.tensor(values).view(1, -1, 1, 1).expand(-1, -1, model.block_count, block_size)
    model.forward = lambda *_: (chunks, None)
    _, state = policy.predict(GoalEnv(task, goal_offset=None).reset(seed=1)[0])
    assert state.mode.item() == Mode.SUBGOAL
    return state.plan[0, : model.block_count].numpy()


@pytest.mark.parametrize(
    ("task", "object_first", "expected"), [("cube", True, 0.3), ("cube", False, 0.1), ("pusht", True, 0.1)]
)
def test_only_pick_and_place_averages_chunks(task, object_first, expected):
    np.testing.assert_allclose(plan_with_chunks(task, [0.1, 0.5], object_first=object_first), expected, atol=1e-6)


@pytest.mark.parametrize(("threshold", "expected"), [(0, 0), (1e-3, -0.5)])
def test_mean_chunk_is_not_executed_if_cost_term_penalizes_it(threshold, expected):
    mean_action = load_policy(task="cube").networks.action_normalizer.denormalize(torch.zeros(5))

    def penalize_mean_action(candidates):
        return ((candidates.actions[:, :, 0] - mean_action).abs().amax(dim=2) < threshold).float()

    plan = plan_with_chunks("cube", [-0.5, 0.5], cost_terms=[CostTerm(penalize_mean_action)])
    np.testing.assert_allclose(plan, expected, atol=1e-6)


def test_pick_and_place_leaves_first_plan_that_misses_to_subgoal_policy():
    observation = GoalEnv("cube", challenge="ogbench").reset(seed=8)[0]
    modes = []
    for object_first in (True, False):
        policy = load_policy("fast", "cube", object_first=object_first)
        policy.networks.subgoal_model.distance_thresholds.fill_(1e3)  # no goal then counts as distant
        modes.append(policy.predict(observation)[1].mode.item())
    assert modes == [Mode.SUBGOAL, Mode.SEARCH]
