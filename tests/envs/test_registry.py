"""Making the tasks in a new process, with and without the optional simulators."""

import os

import pytest
from helpers import run_python

from imwm_envs.registry import INSTALL_COMMAND

pytestmark = pytest.mark.slow


def test_make_without_environment_variables_is_silent_and_imports_no_agent(env_id, tmp_path):
    program = f"""
import logging, sys, gymnasium as gym
env = gym.make("imwm_envs:{env_id}", render_mode="rgb_array")
env.reset(seed=0)
env.step(env.action_space.sample())
print(env.render().shape, logging.root.handlers, "imwm_agents" in sys.modules, "torch" in sys.modules)
"""
    process = run_python("-c", program, cwd=tmp_path, env={"PYTHONPATH": os.environ.get("PYTHONPATH", "")})
    assert (process.stdout, process.stderr) == ("(384, 384, 3) [] False False\n", "")


def test_make_without_optional_simulators_names_install_command():
    program = """
import sys
sys.modules.update(dm_control=None, ogbench=None)  # makes them unimportable
import gymnasium as gym
for name in ("TwoRoom", "PushT", "Reacher", "Cube"):
    try:
        print(gym.make(f"imwm_envs:imwm/{name}-v0").reset(seed=0)[0]["observation"].shape)
    except gym.error.DependencyNotInstalled as error:
        print(error)
"""
    assert run_python("-c", program, check=True).stdout.splitlines() == [
        "(64, 64, 3)",
        "(64, 64, 3)",
        f"Reacher requires dm_control. Run: {INSTALL_COMMAND}",
        f"Cube requires dm_control and ogbench. Run: {INSTALL_COMMAND}",
    ]
