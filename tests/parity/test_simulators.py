"""Each task against the library that defines it: dm_control, gym-pusht and OGBench."""

from itertools import islice
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pymunk
import pytest

from imwm_envs import GoalEnv, PixelGoal, reached_by
from imwm_envs.registry import make_simulator
from imwm_envs.simulator import wrap_angle
from imwm_envs.tasks.cube_demonstrator import plan_pick_and_place

pytestmark = [pytest.mark.parity, pytest.mark.slow, pytest.mark.filterwarnings("ignore")]  # the libraries' warnings


@pytest.fixture
def gym_pusht_env(monkeypatch):
    # gym-pusht counts contacts with a method that pymunk 7 removed.
    monkeypatch.setattr(pymunk.Space, "add_collision_handler", lambda *_: SimpleNamespace(), raising=False)
    env = gym.make("gym_pusht:gym_pusht/PushT-v0", render_mode="rgb_array").unwrapped
    env.reset(seed=0)
    return env


def test_reacher_step_matches_dm_control():
    from dm_control import suite

    reference_env = suite.load("reacher", "easy", task_kwargs={"random": 0})
    reference_env.reset()
    simulator = make_simulator("reacher")
    simulator.set_state(reference_env.physics.get_state())
    for action in np.random.default_rng(0).uniform(-1, 1, (100, 2)):
        for state in simulator.step(action):
            reference_env.step(action)
            np.testing.assert_allclose(state, reference_env.physics.get_state(), atol=1e-9)


@pytest.mark.parametrize("seed", range(3))
def test_pusht_step_matches_gym_pusht(seed, gym_pusht_env):
    start = np.array([100, 120, 250, 240, seed, 0, 0], float)
    simulator = make_simulator("pusht")
    simulator.set_state(start)
    gym_pusht_env.agent.position = tuple(start[:2])
    gym_pusht_env.block.angle = start[4]
    gym_pusht_env.block.position = tuple(start[2:4])
    for action in islice(simulator.demonstrate(np.random.default_rng(seed)), 100):
        expected = gym_pusht_env.step(simulator.get_state()[:2] + 100 * action)[0]
        state = simulator.step(action)[-1]
        np.testing.assert_allclose(state[:5], expected, atol=1e-3)
    assert np.linalg.norm(state[2:4] - start[2:4]) > 20


def test_pusht_classic_coverage_matches_gym_pusht(gym_pusht_env):
    env = GoalEnv("pusht", obs_type="state", challenge="classic")
    goal_state = env.reset(seed=0)[1]["goal_state"]
    rng = np.random.default_rng(0)
    coverages = []
    for scale in np.geomspace(0.01, 3, 30):
        state = goal_state + scale * rng.normal(0, [0, 0, 30, 30, 0.5, 0, 0])
        info = env.reset(options={"state": state, "goal_state": goal_state})[1]
        gym_pusht_env.block.angle = state[4]
        gym_pusht_env.block.position = tuple(state[2:4])
        assert info["coverage"] == pytest.approx(gym_pusht_env._get_coverage(), abs=1e-4)
        assert info["is_success"] == (info["coverage"] > gym_pusht_env.success_threshold)
        coverages.append(info["coverage"])
    assert min(coverages) < 0.3
    assert max(coverages) > 0.95


def test_cube_step_matches_ogbench():
    simulator = make_simulator("cube")
    reference_env = type(simulator._robot)("single", mode="data_collection", terminate_at_goal=False)
    reference_env.np_random = np.random.default_rng(0)
    reference_env.reset()
    simulator.randomize(np.random.default_rng(0))
    heights = []
    for action in islice(simulator.demonstrate(np.random.default_rng(1)), 90):
        info = reference_env.step(action)[4]
        np.testing.assert_array_equal(simulator.step(action)[-1], np.concatenate([info["qpos"], info["qvel"]]))
        heights.append(info["privileged/block_0_pos"][2])
    assert max(heights) > 0.15  # lifted
    assert heights[-1] < 0.03  # and put down again


@pytest.mark.parametrize("seed", range(10))
def test_cube_plan_matches_ogbench_oracle(seed, monkeypatch):
    robot = make_simulator("cube")._robot
    from ogbench.manipspace.oracles.plan.cube_plan import CubePlanOracle

    robot.np_random = np.random.default_rng(seed)
    info = robot.reset()[1]
    oracle_rng = np.random.default_rng(seed)
    for name in ("uniform", "normal"):
        monkeypatch.setattr(np.random, name, getattr(oracle_rng, name))
    oracle = CubePlanOracle(robot, noise=0.1, noise_smoothing=0.5)
    oracle.reset(None, info)
    names = ("proprio/effector", "privileged/block_0", "privileged/target_block")
    poses = [np.append(info[f"{name}_pos"], info[f"{name}_yaw"]) for name in names]
    plan = plan_pick_and_place(*poses, np.random.default_rng(seed))
    np.testing.assert_allclose(wrap_angle(plan - oracle._plan), 0, atol=1e-6)


@pytest.mark.parametrize("task_id", range(1, 6))
def test_cube_challenge_matches_ogbench_task(task_id):
    env = GoalEnv("cube", obs_type="state", challenge=f"ogbench-{task_id}")
    info = env.reset(seed=task_id)[1]
    reference_env = gym.make("cube-single-v0")
    reference_env.reset(options={"task_id": task_id})
    data = reference_env.unwrapped._data
    np.testing.assert_allclose(info["state"][14:17], data.joint("object_joint_0").qpos[:3], atol=0.0201)
    np.testing.assert_allclose(info["goal_state"][14:17], data.mocap_pos[0], atol=1e-9)
    step_limit = reference_env.spec.max_episode_steps
    assert [env.step(np.zeros(5))[3] for _ in range(step_limit)] == [False] * (step_limit - 1) + [True]


@pytest.mark.parametrize("library", ["ogbench", "gym-pusht"])
def test_pixel_goal_is_reachable_in_third_party_env(library, gym_pusht_env):
    """OGBench's reset samples from NumPy's global generator, and gym-pusht renders the action before the reset."""
    if library == "ogbench":
        inner_env = gym.make("ogbench:pointmaze-medium-v0", render_mode="rgb_array", width=64, height=64)
    else:
        inner_env = gym_pusht_env
    action = 0.6 * inner_env.action_space.high
    env = PixelGoal(inner_env, reached_by(lambda _: action, 3), lambda state, _, target: np.allclose(state, target))
    for seed in range(3):
        env.reset(seed=seed)
        assert [env.step(action)[1] for _ in range(3)] == [0, 0, 1]
    env.close()
