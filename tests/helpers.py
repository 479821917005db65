"""Constants and functions that several test directories share."""

import subprocess
import sys
import time
from pathlib import Path

import gymnasium as gym
import numpy as np

from imwm_agents import ModelConfig
from imwm_envs import TASKS

REPOSITORY_ROOT = Path(__file__).parents[1]
FIXTURE_DIRECTORY = REPOSITORY_ROOT / "tests" / "fixtures"
TWOROOM = "imwm/TwoRoom-v0"
TINY_MODEL = ModelConfig(num_keypoints=4, width=32, depth=1, bank_size=50, num_proposals=3, predictor_depth=1)
SUBPROCESS_TIMEOUT = 400  # seconds
CLI_SCRIPT = """
import signal
from imwm_agents.cli import main
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts with SIGINT ignored
main()
"""


def stack_observations(observations):
    return {key: np.stack([observation[key] for observation in observations]) for key in observations[0]}


def make_first_observations(task, seeds):
    """A batch with the first observation of each seed's episode."""
    env = gym.make(TASKS[task].env_id)
    return stack_observations([env.reset(seed=seed)[0] for seed in seeds])


def run_python(*arguments, **options):
    """Run a new interpreter with a timeout, and capture its output."""
    return subprocess.run(
        [sys.executable, *arguments], capture_output=True, text=True, timeout=SUBPROCESS_TIMEOUT, **options
    )


def signal_after_file_exists(arguments, pattern, signal_number, script=CLI_SCRIPT):
    """Run a command, and send it a signal once a file matches `pattern`. Return its exit code and stderr."""
    deadline = time.monotonic() + SUBPROCESS_TIMEOUT
    with subprocess.Popen([sys.executable, "-c", script, *arguments], stderr=subprocess.PIPE, text=True) as process:
        try:
            while not any(Path().glob(pattern)):
                assert process.poll() is None, process.stderr.read()
                assert time.monotonic() < deadline, f"No file matches {pattern}."
                time.sleep(0.005)
            process.send_signal(signal_number)
            _, errors = process.communicate(timeout=SUBPROCESS_TIMEOUT)
        finally:
            process.kill()
    return process.returncode, errors
