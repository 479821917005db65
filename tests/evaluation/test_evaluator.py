"""`evaluate` and its rollouts."""

import random
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from importlib import metadata
from types import SimpleNamespace

import gymnasium as gym
import joblib
import numpy as np
import pytest
import torch
from stable_baselines3 import SAC
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

from imwm_agents import IMWMAgent, Protocol, evaluate
from imwm_agents.evaluation import evaluator, rollout
from imwm_agents.evaluation.protocol import EpisodeStart
from imwm_agents.planning.config import get_planner_config
from imwm_envs import GoalEnv

STATE_PROTOCOL = Protocol("tworoom", obs_type="state")


def make_stateless_agent(select_action):
    """An agent that workers can unpickle without importing this module."""
    return SimpleNamespace(predict=lambda observation, state, *_, **__: (select_action(observation), state))


def make_global_rng_agent():
    """An agent that samples from all three global generators."""
    return make_stateless_agent(lambda _: np.array([np.random.normal(), torch.randn(()) * random.random()]))  # noqa: NPY002


def make_fast_agent():
    return IMWMAgent.load("tworoom", device="cpu", planner=replace(get_planner_config("fast"), compiled=False))


class CounterEnv(gym.Env):
    """Truncates after three steps, with `last_info`. Every other info is empty, as SB3's convention allows."""

    observation_space = gym.spaces.Box(0, 1, (1,), np.float64)
    action_space = gym.spaces.Box(-1, 1, (2,))

    def __init__(self, last_info, length=3):
        self.last_info = last_info
        self.length = length

    def reset(self, *, seed=None, options=None):
        self.step_count = 0
        return np.random.uniform(size=1), {}  # noqa: NPY002

    def step(self, action):
        self.step_count += 1
        truncated = self.step_count == self.length
        return np.zeros(1), 0.0, False, truncated, self.last_info if truncated else {}


def assert_same_states(actual_outcomes, expected_outcomes):
    for actual, expected in zip(actual_outcomes, expected_outcomes, strict=True):
        np.testing.assert_array_equal(actual.states, expected.states)


@pytest.mark.parametrize("make_agent", [make_global_rng_agent, lambda: "random", make_fast_agent])
def test_evaluate_episode_depends_only_on_its_seed(make_agent):
    torch_state = torch.get_rng_state()
    python_state = random.getstate()
    agent = make_agent()
    all_episodes = evaluate(agent, "tworoom", 6, workers=1)
    last_episodes = evaluate(agent, "tworoom", 3, seed=3, workers=1)
    assert_same_states(last_episodes.outcomes, all_episodes.outcomes[3:])
    assert torch.get_rng_state().equal(torch_state)
    assert random.getstate() == python_state


@pytest.mark.slow
def test_evaluate_under_threading_backend_matches_one_worker():
    expected = evaluate(make_global_rng_agent(), STATE_PROTOCOL, 40, workers=1)
    with joblib.parallel_config(backend="threading"):
        actual = evaluate(make_global_rng_agent(), STATE_PROTOCOL, 40, workers=2)
    assert_same_states(actual.outcomes, expected.outcomes)


def test_evaluate_in_concurrent_threads_matches_sequential_call():
    run = partial(evaluate, make_global_rng_agent(), replace(STATE_PROTOCOL, floors=False), 10, workers=1)
    expected = run()
    with ThreadPoolExecutor(2) as pool:
        futures = [pool.submit(run) for _ in range(2)]
    for future in futures:
        assert_same_states(future.result().outcomes, expected.outcomes)


def test_evaluate_seeds_reset_that_uses_global_rng():
    first, second = (evaluate("random", partial(CounterEnv, {"is_success": True}), 4, workers=1) for _ in range(2))
    assert first.versus(second).ties == 4
    assert len({outcome.start_hash for outcome in first.outcomes}) == 4


@pytest.mark.slow
def test_evaluate_pairs_methods_and_runs_trivial_baselines():
    protocol = Protocol("Two-Room", allow_solved_start=True, obs_type="state")
    agent = make_stateless_agent(lambda observation: (observation["desired_goal"] - observation["achieved_goal"]) / 5)
    result = evaluate(agent, protocol, 60, workers=1)
    random_result = evaluate("random", replace(protocol, obs_type="pixels", floors=False), 60, workers=1)
    zero_result = evaluate("nothing", replace(protocol, floors=False), 60, workers=1)
    assert result.rates["random_actions"] == random_result.success
    assert result.rates["doing_nothing"] == zero_result.success == result.rates["solved_at_start"]
    assert zero_result.rates["random_actions"].episodes == 0

    difference = result.versus(random_result)
    assert difference.low > 0
    assert difference.wins - difference.losses == result.success.count - random_result.success.count
    assert result.versus(random_result, cell_size=20).wins == 3
    with pytest.raises(ValueError, match=r"cell_size .* 60, got 7"):
        result.versus(random_result, cell_size=7)
    with pytest.raises(ValueError, match="same episodes"):  # the same seeds, but solved starts are resampled
        result.versus(evaluate("nothing", replace(STATE_PROTOCOL, floors=False), 60, workers=1))


@pytest.mark.slow
def test_evaluate_sb3_model_runs_in_workers_and_is_hashed_by_weights():
    def evaluate_sac(seed, workers):
        model = SAC("MultiInputPolicy", STATE_PROTOCOL.make_env(), buffer_size=9, seed=seed, device="cpu")
        return evaluate(model, STATE_PROTOCOL, 21, workers=workers)

    local = evaluate_sac(seed=0, workers=1)
    parallel = evaluate_sac(seed=0, workers=2)
    assert local.agent == "SAC"
    assert local.agent_hash == parallel.agent_hash != evaluate_sac(seed=1, workers=1).agent_hash
    assert local.versus(parallel).ties == 21


@pytest.mark.slow
def test_evaluate_applies_training_normalization(tmp_path):
    envs = VecNormalize(DummyVecEnv([STATE_PROTOCOL.make_env]))
    model = SAC("MultiInputPolicy", envs, buffer_size=99, tensorboard_log=tmp_path, seed=0, device="cpu").learn(40)
    outcome = evaluate(model, STATE_PROTOCOL, 21, workers=2).outcomes[0]
    model.logger.close()
    env = GoalEnv("tworoom", obs_type="state")
    action, _ = model.predict(envs.normalize_obs(env.reset(seed=0)[0]), deterministic=True)
    np.testing.assert_allclose(outcome.states[1], env.step(action)[4]["state"], atol=1e-4)


@pytest.mark.parametrize("is_success", [False, True])
def test_evaluate_accepts_is_success_only_on_last_step(is_success):
    (outcome,) = evaluate("random", partial(CounterEnv, {"is_success": is_success}), 1).outcomes
    assert (outcome.success, outcome.nothing_success) == (is_success, is_success)
    assert (outcome.solved_at_start, outcome.steps) == (False, 3)


@pytest.mark.parametrize("make_entry", [str, lambda seed: {"joints": [seed]}, lambda seed: (seed, np.zeros(2))])
def test_evaluate_hashes_text_and_nested_observations(make_entry):
    class AddEntry(gym.Wrapper):
        def reset(self, *, seed=None, options=None):
            return {"image": np.zeros((2, 2)), "entry": make_entry(seed % 2)}, self.env.reset(seed=seed)[1]

    outcomes = evaluate("random", lambda: AddEntry(CounterEnv({"is_success": True})), 3).outcomes
    assert outcomes[0].start_hash == outcomes[2].start_hash != outcomes[1].start_hash


def test_evaluate_endless_episode_raises(monkeypatch):
    monkeypatch.setattr(rollout, "MAX_EPISODE_STEPS", 10)
    with pytest.raises(ValueError, match=r"within 10 steps.*TimeLimit"):
        evaluate("random", partial(CounterEnv, {}, length=None), 1)


def test_evaluate_times_predict_and_nothing_else(monkeypatch):
    clock = SimpleNamespace(seconds=0.0)

    def advance_clock(seconds, value):
        clock.seconds += seconds
        return value

    def make_env():
        env = CounterEnv({"is_success": True})
        return gym.wrappers.TransformReward(env, partial(advance_clock, 100))

    monkeypatch.setattr(time, "perf_counter", lambda: clock.seconds)
    result = evaluate(make_stateless_agent(lambda _: advance_clock(2, np.zeros(2))), make_env, 1)
    assert (result.planning_seconds, result.seconds_per_action) == (6, 2)


@pytest.mark.parametrize(("task_name", "simulator_libraries"), [("tworoom", set()), ("pusht", {"pymunk"})])
def test_evaluate_queries_only_versions_that_the_task_uses(task_name, simulator_libraries, monkeypatch):
    queried = set()
    monkeypatch.setattr(evaluator, "version", lambda name: queried.add(name) or metadata.version(name))
    evaluator._get_distribution_version.cache_clear()
    result = evaluate("nothing", task_name, 1)
    assert queried == {*evaluator.AGENT_LIBRARIES, *simulator_libraries}
    assert queried.isdisjoint({"ogbench", "dm_control", "dm-control"})
    assert result.versions["numpy"] == np.__version__


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"episodes": 0}, "episodes must be an integer from 1 to 100000, got 0"),
        ({"episodes": 10**9}, "episodes .* got 1000000000"),
        ({"episodes": range(10**9)}, r"len\(episodes\) .* got 1000000000"),
        ({"episodes": 2.5}, "episodes .* got 2.5"),
        ({"episodes": [1, 2]}, "sequence of EpisodeStart"),
        ({"episodes": [EpisodeStart(0)], "dataset": "data.h5"}, "dataset requires episodes to be an integer"),
        ({"seed": -1}, "seed .* got -1"),
        ({"seed": 2**64}, "seed must be"),
        ({"workers": 10**9}, "workers .* got 1000000000"),
        ({"agent": "best"}, "agent must have .* got 'best'"),
        ({"agent": make_stateless_agent(lambda _: np.array([0, np.nan]))}, "finite"),
        ({"task": Protocol("tworoom", action_noise=0.1)}, "action_noise requires an IMWM agent"),
        ({"task": partial(CounterEnv, {"success": True})}, r"'is_success', got the keys \['success'\]"),
        ({"task": partial(CounterEnv, {}), "dataset": "data.h5"}, "dataset requires a built-in task"),
        ({"task": partial(gym.make, "CartPole-v1")}, "action_space must be a Box"),
    ],
)
def test_evaluate_invalid_argument_raises(arguments, message):
    with pytest.raises(ValueError, match=message):
        evaluate(**{"agent": "random", "task": "tworoom", "episodes": 1} | arguments)


def test_evaluate_agent_of_another_task_raises(agent):
    with pytest.raises(ValueError, match="evaluation is 'pusht'"):
        evaluate(agent, "pusht")
