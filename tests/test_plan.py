import numpy as np
import pytest
from helpers import make_first_observations
from planning_helpers import TEST_PLANNERS, create_lewm_policy, load_policy, run_stateless_episode

from imwm_agents import IMWMAgent
from imwm_agents.plan import DESCRIPTION_BATCH_SIZE, Plan
from imwm_envs import GoalEnv


@pytest.fixture(params=TEST_PLANNERS)
def policy(request):
    return load_policy(request.param)


def test_compute_plan_returns_actions_that_predict_executes(policy):
    observation, _ = GoalEnv("tworoom").reset(seed=0)
    plan = policy.compute_plan(observation)
    assert isinstance(plan, Plan)
    assert len(plan.actions) in range(5, 26, 5)
    assert all(map(policy.action_space.contains, plan.actions))
    executed_count = 5 if policy.planner.replan_every_block else 25
    executed_actions = [policy.predict(observation)[0] for _ in range(executed_count)]
    np.testing.assert_array_equal(plan.actions[:executed_count], executed_actions)


def test_agent_compute_plan_reaches_goal_in_open_loop():
    agent = IMWMAgent.load("tworoom", device="cpu", planner=TEST_PLANNERS["fast"])
    env = GoalEnv("tworoom")
    success_count = 0
    for seed in range(10):
        plan = agent.compute_plan(env.reset(seed=seed)[0])
        success_count += [env.step(action)[2] for action in plan.actions][-1]
    assert success_count >= 8


def test_compute_plan_changes_no_episode_state(policy):
    observations, expected = run_stateless_episode(policy, seed=1, step_count=12)
    other_observation = make_first_observations("tworoom", [2, 3])
    policy.reset()
    for observation, expected_action in zip(observations, expected, strict=True):
        policy.compute_plan(other_observation)
        np.testing.assert_array_equal(policy.predict(observation)[0], expected_action)


def test_compute_plan_of_batch_matches_single_plans(policy):
    batch = make_first_observations("tworoom", range(3))
    plans = policy.compute_plan(batch)
    assert len(plans) == len(plans.render()) == 3
    for index in range(3):
        expected = policy.compute_plan({key: images[index] for key, images in batch.items()})
        np.testing.assert_allclose(plans.actions[index], expected.actions, atol=1e-3)
        assert plans.predicted_error[index] == pytest.approx(expected.predicted_error, abs=1e-3)
        assert plans.is_goal_reached[index] == expected.is_goal_reached


def test_predicted_error_falls_with_search():
    batch = make_first_observations("pusht", range(4))
    initial, refined = (load_policy("paper", "pusht", num_iterations=count).compute_plan(batch) for count in (0, 10))
    assert 0 < refined.predicted_error.mean() < 0.7 * initial.predicted_error.mean()


@pytest.mark.slow
def test_is_goal_reached_judges_current_frame(task):
    policy = load_policy("paper", task, num_iterations=0)
    batch = make_first_observations(task, range(10))
    assert not policy.compute_plan(batch).is_goal_reached.any()
    assert policy.compute_plan(batch | {"observation": batch["desired_goal"]}).is_goal_reached.all()


def test_render_shows_one_image_per_block_ending_near_goal():
    observation, _ = GoalEnv("tworoom").reset(seed=0)
    plan = load_policy("fast").compute_plan(observation)
    images = plan.render()
    assert images.shape == (len(plan.actions) // 5, 64, 64, 3)
    assert images.dtype == np.uint8
    errors = {key: np.square(images[-1].astype(float) - image).mean() for key, image in observation.items()}
    assert errors["desired_goal"] < errors["observation"]


def test_render_with_lewm_names_missing_decoder():
    plan = create_lewm_policy().compute_plan(GoalEnv("tworoom").reset(seed=0)[0])
    assert plan.actions.shape == (25, 2)
    with pytest.raises(ValueError, match="LeWM, which has no decoder"):
        plan.render()


def test_compute_plan_batch_describes_each_plan_as_a_single_call_does():
    agent = load_policy("fast", num_iterations=0)
    observations = make_first_observations("tworoom", range(DESCRIPTION_BATCH_SIZE + 3))
    plans = agent.compute_plan(observations)
    assert len({len(plan.actions) for plan in plans}) > 1
    for index, plan in enumerate(plans):
        expected = agent.compute_plan({key: images[index] for key, images in observations.items()})
        assert plan.predicted_error == pytest.approx(expected.predicted_error, abs=1e-3)
        np.testing.assert_allclose(plan.actions, expected.actions, atol=1e-3)
        np.testing.assert_allclose(plan.render().astype(int), expected.render(), atol=3)
