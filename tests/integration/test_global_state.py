"""The package leaves the rest of the process unchanged."""

import os

import gymnasium as gym
import numpy as np
import pytest
from helpers import TWOROOM, make_first_observations, run_python

from imwm_agents import IMWMAgent

pytestmark = pytest.mark.slow

PROGRAM = """
import logging, os, pickle, random, signal
import cv2, gymnasium as gym, joblib, matplotlib, mujoco, numpy as np, stable_baselines3, torch

def get_settings():
    return {
        "generators": pickle.dumps((random.getstate(), np.random.get_state(), torch.get_rng_state().tolist())),
        "threads": (torch.get_num_threads(), cv2.getNumThreads()),
        "torch": (torch.is_grad_enabled(), torch.get_default_dtype(), torch.get_float32_matmul_precision()),
        "numpy": (np.geterr(), np.get_printoptions()),
        "logging": (logging.root.level, list(logging.root.handlers), logging.getLoggerClass()),
        "matplotlib": dict(dict.items(matplotlib.rcParams)),
        "signals": signal.getsignal(signal.SIGINT),
        **{f"${name}": value for name, value in os.environ.items()},
    }

before = get_settings()
from imwm_agents import IMWMAgent, evaluate
for task in ("tworoom", "reacher", "pusht", "cube"):
    evaluate(IMWMAgent.load(task, planner="fast"), task, 1, workers=1)
IMWMAgent("imwm/TwoRoom-v0", seed=3).learn(10).save("agent")
after = get_settings()
print([name for name in before | after if before.get(name) != after.get(name)])
"""


def test_package_changes_no_global_setting(tmp_path):
    variables = os.environ | {"HOME": str(tmp_path), "XDG_CACHE_HOME": str(tmp_path)}
    variables.pop("ORT_DISABLE_TELEMETRY", None)
    variables["TORCHINDUCTOR_CACHE_DIR"] = str(tmp_path / "inductor")  # any torch.optim optimizer would set it
    process = run_python("-c", PROGRAM, cwd=tmp_path, env=variables)
    assert (process.returncode, process.stdout, process.stderr) == (0, "[]\n", "")
    assert not list(tmp_path.rglob("*onnxruntime*"))  # where its telemetry would store the machine's identifier


def test_two_agents_do_not_affect_each_other(demos, small_planner):
    observation = make_first_observations("tworoom", [0, 1])
    agent = IMWMAgent.load("tworoom", planner=small_planner)
    expected_actions = [agent.predict(observation)[0] for _ in range(27)]

    agent = IMWMAgent.load("tworoom", planner=small_planner)
    other_agent = IMWMAgent.load("tworoom", gym.make(TWOROOM), planner=small_planner, seed=5)
    other_agent.demos = demos
    for step, expected in enumerate(expected_actions):
        if step == 3:
            other_agent.learn(8)
        other_agent.predict(observation)
        np.testing.assert_array_equal(agent.predict(observation)[0], expected)
