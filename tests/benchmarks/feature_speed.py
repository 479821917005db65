"""Times every feature through the interface that users call. Run it on an idle machine.

python tests/benchmarks/feature_speed.py --benchmarks load latency
"""

import os
import re
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass, replace
from functools import partial
from itertools import batched, product
from pathlib import Path

import dataset_writers
import gymnasium as gym
import numpy as np
import tyro
from joblib.externals.loky import ProcessPoolExecutor
from timing import make_observations, measure_milliseconds, measure_stage_milliseconds, print_row

from imwm_agents import IMWMAgent, collect, evaluate
from imwm_agents.data import open_demonstrations
from imwm_agents.data.resampling import resample_to_blocks
from imwm_agents.planning.config import PLANNERS
from imwm_envs import TASKS, GoalEnv

SEED = 9_000_000
PLANNER_NAMES = ("paper", "fast")
PROCESS_TIMEOUT = 1800  # seconds


@dataclass(frozen=True)
class Counts:
    latency_calls: int = 2000
    episodes: int = 100
    """Episodes that "tasks" collects and evaluates."""
    batch_sizes: tuple[int, ...] = (1, 8, 50, 500)
    long_run_steps: int = 10_000
    training_episodes: tuple[int, ...] = (500, 5000)
    training_steps: int = 800
    reader_episodes: tuple[int, ...] = (30, 300, 900)
    """HDF5's memory use grows until its chunk cache is full."""


def read_peak_megabytes():
    """Linux's own count. getrusage would include the peak of the parent process."""
    return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def run_in_new_process(function, *arguments):
    """The process has its own peak memory, and no compiled planner."""
    with ProcessPoolExecutor(1) as pool:
        return pool.submit(function, *arguments).result(PROCESS_TIMEOUT)


def time_startup(_):
    for name, program in {
        "import imwm_agents": "import imwm_agents",
        "from imwm_agents import IMWMAgent": "from imwm_agents import IMWMAgent",
        "import stable_baselines3 alone": "import stable_baselines3",
        "imwm --help": "from imwm_agents.cli import main; main(['--help'])",
    }.items():
        command = [sys.executable, "-c", program]
        run = partial(subprocess.run, command, check=True, stdout=subprocess.DEVNULL, timeout=PROCESS_TIMEOUT)
        print_row(f"{name}, ms", min(measure_milliseconds(run) for _ in range(2)))


def measure_load(planner, cache_directory):
    os.environ["XDG_CACHE_HOME"] = cache_directory
    return measure_milliseconds(partial(IMWMAgent.load, "pusht", device="cpu", planner=planner))


def time_load(_):
    print_row("Push-T, a process's first load, ms", "cold cache", "warm cache", "compiled=False")
    for name in PLANNER_NAMES:
        planners = (name, name, replace(PLANNERS[name], compiled=False))
        with tempfile.TemporaryDirectory() as directory:
            print_row(name, *[run_in_new_process(measure_load, planner, directory) for planner in planners])


def measure_latencies(task, planner, has_state, call_count):
    env = GoalEnv(task)
    agent = IMWMAgent.load(task, device="cpu", planner=planner)
    observation, _ = env.reset(seed=SEED)
    state = None
    is_start = True
    latencies = []
    for _ in range(call_count):
        arguments = (state, np.array([is_start])) if has_state else ()
        start_time = time.perf_counter()
        action, state = agent.predict(observation, *arguments)
        latencies.append(1000 * (time.perf_counter() - start_time))
        observation, _, terminated, truncated, _ = env.step(action)
        is_start = terminated or truncated
        if is_start:
            observation, _ = env.reset()
    return latencies


def time_latency(counts):
    print_row("predict, ms", "planner", "state", "first call", "median", "99th percentile", "maximum", "their ratio")
    for task, planner, has_state in product(TASKS, PLANNER_NAMES, (True, False)):
        latencies = run_in_new_process(measure_latencies, task, planner, has_state, counts.latency_calls)
        median, percentile, maximum = np.percentile(latencies, [50, 99, 100])
        print_row(task, planner, has_state, latencies[0], median, percentile, maximum, maximum / percentile)


def time_tasks(counts):
    print_row("ms", "first make", "later make", "reset", "collect, per episode", "evaluate, per episode")
    for name, task in TASKS.items():
        make_durations = [measure_milliseconds(partial(gym.make, task.env_id)) for _ in range(2)]
        env = gym.make(task.env_id)
        reset_duration = np.mean([measure_milliseconds(partial(env.reset, seed=SEED + index)) for index in range(30)])
        run_evaluation = partial(evaluate, IMWMAgent.load(name, planner="fast"), name, counts.episodes, seed=SEED)
        run_evaluation()  # starts the workers, which happens once per process
        with tempfile.TemporaryDirectory() as directory:
            run_collection = partial(collect, name, Path(directory, "demos.h5"), counts.episodes, seed=SEED)
            durations = [measure_milliseconds(run) / counts.episodes for run in (run_collection, run_evaluation)]
        print_row(name, *make_durations, reset_duration, *durations)


def measure_batch(planner, batch_size):
    env = GoalEnv("pusht")
    agent = IMWMAgent.load("pusht", planner=planner)
    planning_durations = []
    other_durations = []
    for seeds in batched(range(SEED, SEED + batch_size * max(24 // batch_size, 1)), batch_size, strict=True):
        predict = partial(agent.predict, make_observations(env, seeds))
        agent.reset()
        planning_durations.append(measure_milliseconds(predict))
        other_durations.append(measure_milliseconds(predict, 4))
    return np.mean(planning_durations) / batch_size, np.mean(other_durations) / batch_size, read_peak_megabytes()


def time_batches(counts):
    print_row("Push-T", "environments", "planning predict, ms each", "other predict, ms each", "peak MB")
    for planner, batch_size in product(PLANNER_NAMES, counts.batch_sizes):
        print_row(planner, batch_size, *run_in_new_process(measure_batch, planner, batch_size))


def measure_long_run(step_count):
    envs = gym.make_vec("imwm_envs:imwm/PushT-v0", 1)
    agent = IMWMAgent.load("pusht", planner="fast")
    observation, _ = envs.reset(seed=SEED)
    peaks = []
    for step in range(1, step_count + 1):
        observation = envs.step(agent.predict(observation)[0])[0]
        if step in (step_count // 10, step_count):
            peaks.append(read_peak_megabytes())
    return peaks


def time_long_run(counts):
    step_count = counts.long_run_steps
    print_row(
        f"peak MB after {step_count // 10:,} and {step_count:,} steps",
        *run_in_new_process(measure_long_run, step_count),
    )


def measure_training(path, step_count):
    return measure_stage_milliseconds(IMWMAgent(GoalEnv("tworoom"), path), step_count), read_peak_megabytes()


def time_training(counts):
    print_row("Two-Room training, episodes", "ms per step", "peak MB")
    for episode_count in counts.training_episodes:
        with tempfile.TemporaryDirectory() as directory:
            path = Path(directory, "demos.h5")
            collect("tworoom", path, episode_count, seed=SEED)
            durations, peak = run_in_new_process(measure_training, path, counts.training_steps)
        print_row(episode_count, ", ".join(f"{stage} {duration:.1f}" for stage, duration in durations.items()), peak)


def measure_reader(path):
    start_time = time.perf_counter()
    with open_demonstrations(path) as demos, resample_to_blocks(demos, 5, lambda key, frames: frames):
        return demos.frames.shape[0] / (time.perf_counter() - start_time), read_peak_megabytes()


def time_readers(counts):
    print_row("64 px", "episodes of 100 steps", "frames per second", "peak MB")
    episodes = dataset_writers.record_episodes("pusht", [100] * 30, 64)
    for name, episode_count in product(("stable-worldmodel", "npz", "zarr 2", "minari"), counts.reader_episodes):
        repeated_episodes = [episodes[index % len(episodes)] for index in range(episode_count)]
        with tempfile.TemporaryDirectory() as directory:
            path = run_in_new_process(dataset_writers.WRITERS[name], Path(directory, "data"), repeated_episodes)
            print_row(name, episode_count, *run_in_new_process(measure_reader, path))


BENCHMARKS = {
    "startup": time_startup,
    "load": time_load,
    "latency": time_latency,
    "tasks": time_tasks,
    "batches": time_batches,
    "long-run": time_long_run,
    "training": time_training,
    "readers": time_readers,
}


def main(benchmarks: tuple[str, ...] = tuple(BENCHMARKS), counts: Counts = Counts()):
    if unknown_names := sorted(set(benchmarks) - set(BENCHMARKS)):
        sys.exit(f"Unknown benchmarks {unknown_names}; expected a subset of {list(BENCHMARKS)}.")
    for name in benchmarks:
        BENCHMARKS[name](counts)


if __name__ == "__main__":
    tyro.cli(main)
