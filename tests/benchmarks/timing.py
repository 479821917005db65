"""Timing and table output that the benchmarks share."""

import time
from itertools import accumulate, pairwise

import numpy as np
import torch


def synchronize_device():
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()


def measure_milliseconds(function, repeat_count=1):
    """Return the median wall-clock time of `repeat_count` calls."""
    durations = []
    for _ in range(repeat_count):
        synchronize_device()
        start_time = time.perf_counter()
        function()
        synchronize_device()
        durations.append(1000 * (time.perf_counter() - start_time))
    return float(np.median(durations))


def measure_stage_milliseconds(agent, step_count):
    """Train `agent`, and return the mean time of a step in the second half of each stage, by stage name."""
    timestamps = {}

    def get_spans():
        counts = agent.policy.metadata.training[-1].steps
        spans = zip(counts, pairwise(accumulate(counts.values(), initial=0)), strict=True)
        # The callback of the run's last step follows the construction of the bank.
        return {name: ((start + end) // 2, end - 1) for name, (start, end) in spans if end - start > 2}

    def record_timestamp(*_):
        if not timestamps:
            timestamps.update({step: None for span in get_spans().values() for step in span})
        if agent.num_timesteps in timestamps:
            synchronize_device()
            timestamps[agent.num_timesteps] = time.perf_counter()
        return True

    agent.learn(step_count, record_timestamp, log_interval=None)
    return {
        name: 1000 * (timestamps[end] - timestamps[start]) / (end - start) for name, (start, end) in get_spans().items()
    }


def format_cell(value):
    if not isinstance(value, float):
        return str(value)
    return format(value, ".3g" if value < 999.5 else ",.0f")


def print_row(*cells):
    print("|", " | ".join(map(format_cell, cells)), "|", flush=True)


def make_observations(env, seeds):
    """A batch with the first observation of each seed's episode."""
    observations = [env.reset(seed=seed)[0] for seed in seeds]
    return {key: np.stack([observation[key] for observation in observations]) for key in observations[0]}


def start_episodes(agent, observation):
    """Make the first plan for a batch of observations."""
    return agent.predict(observation, None, np.ones(len(observation["observation"]), bool))
