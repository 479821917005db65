"""Runs every GPU test and every GPU timing, in under eight minutes on an H100.

    python tests/benchmarks/gpu.py
    python tests/benchmarks/gpu.py --benchmarks lewm compact

Each benchmark has its own process, because a failed capture leaves CUDA unusable. The exit status is 1 if any fails
or is cut off by --timeout. Those that compile come last.
"""

import itertools
import multiprocessing
import sys
import tempfile
import time
import traceback
import warnings
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path

import numpy as np
import torch
import tyro
from timing import make_observations, measure_milliseconds, measure_stage_milliseconds, print_row, start_episodes

from imwm_agents import IMWMAgent, collect
from imwm_agents.planning.config import PLANNERS
from imwm_agents.training.config import TASK_DEFAULTS, TrainingConfig
from imwm_agents.training.trainer import allocate_steps, create_stages
from imwm_envs import GoalEnv

DEVICE = "cuda"
SEED = 8_000_000
TEST_DIRECTORY = Path(__file__).parents[1]
BENCHMARK_TIMEOUT = 150  # seconds
LEWM_ENV_COUNT = 50
LEWM_ITERATION_COUNT = 30
COMPACT_EPISODE_COUNT = 15
TRAINING_EPISODE_COUNT = 400
TRAINING_STEP_COUNT = 1200
MODES = {
    "eager float32": {"cuda_graph": False, "bfloat16": False},
    "graph float32": {"cuda_graph": True, "bfloat16": False},
    "graph bfloat16": {"cuda_graph": True, "bfloat16": True},
}
FUSED_MODES = {"graph bfloat16 fused": {"cuda_graph": True, "bfloat16": True, "fuse_kernels": True}}


def run_cases(cases):
    """Run every case, even after one has failed."""
    has_failed = False
    for name, case in cases.items():
        try:
            case()
        except Exception:
            print(f"FAILED: {name}\n{traceback.format_exc(limit=-6)}", flush=True)
            has_failed = True
    sys.exit(int(has_failed))


def run_tests():
    import pytest

    # Other files may import libraries that a GPU machine lacks.
    paths = [str(path) for path in sorted(TEST_DIRECTORY.rglob("test_*.py")) if "mark.gpu" in path.read_text()]
    sys.exit(pytest.main(["-m", "gpu", "-q", "--tb=short", "--continue-on-collection-errors", *paths]))


def time_lewm(modes, includes_reference):
    from same_lewm import SameLeWM, compute_errors, count_shared_elites

    lewm = SameLeWM(DEVICE, LEWM_ENV_COUNT)
    inputs = (lewm.frames, lewm.goals, lewm.candidates)
    float32_agent = lewm.create_agent(**MODES["eager float32"])
    float32_errors = compute_errors(float32_agent, *inputs)
    durations = {}

    def time_mode(name):
        agent = lewm.create_agent(num_iterations=LEWM_ITERATION_COUNT, **modes[name])
        plan = partial(start_episodes, agent, lewm.observation)
        first_duration = measure_milliseconds(plan)
        durations[name] = measure_milliseconds(plan, 3 if modes[name]["bfloat16"] else 1)
        counts = count_shared_elites(float32_errors, compute_errors(agent, *inputs))
        print_row(name, durations[name], first_duration, f"{counts.float().mean():.1f} (at least {counts.min()})")

    def time_reference():
        print(f"Its costs and imwm's differ by at most {lewm.compute_cost_difference(float32_agent):.1e}, relatively.")
        lewm.run_reference_solver(1)
        duration = measure_milliseconds(partial(lewm.run_reference_solver, LEWM_ITERATION_COUNT))
        ratios = ", ".join(f"{duration / imwm_duration:.1f} times {name}" for name, imwm_duration in durations.items())
        print_row("stable-worldmodel, batch size 1", duration, ratios)

    print_row(f"LeWM, {LEWM_ENV_COUNT} environments", "plan, ms", "first plan, ms", "of float32's 30 elites")
    cases = {name: partial(time_mode, name) for name in modes}
    run_cases(cases | {"stable-worldmodel": time_reference} if includes_reference else cases)


def count_synchronizations(function):
    with warnings.catch_warnings(record=True, action="always") as records:
        torch.cuda.set_sync_debug_mode("warn")
        try:
            function()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    return sum("called a synchronizing" in str(record.message) for record in records)


def time_compact_mode(planner_name, mode_name, options, observations):
    torch.compiler.reset()
    start_time = time.perf_counter()
    agent = IMWMAgent.load("pusht", device=DEVICE, planner=replace(PLANNERS[planner_name], **options))
    load_duration = 1000 * (time.perf_counter() - start_time)
    first_durations = []
    later_durations = []
    for observation in observations:
        first_durations.append(measure_milliseconds(partial(start_episodes, agent, observation)))
        _, state = start_episodes(agent, observation)
        while state.action_index[0]:
            _, state = agent.predict(observation, state, [False])
        replan = partial(agent.predict, observation, state, [False])
        later_durations.append(measure_milliseconds(replan))
    counts = [count_synchronizations(call) for call in (partial(start_episodes, agent, observation), replan)]
    print_row(planner_name, mode_name, np.median(first_durations), np.median(later_durations), load_duration, counts)


def time_compact(modes):
    env = GoalEnv("pusht")
    observations = [make_observations(env, [SEED + index]) for index in range(COMPACT_EPISODE_COUNT)]
    print_row("Push-T, 1 environment", "mode", "first plan, ms", "later plan, ms", "load, ms", "their synchronizations")
    cases = {}
    for planner, mode in itertools.product(("paper", "fast"), modes):
        cases[f"{planner}, {mode}"] = partial(time_compact_mode, planner, mode, modes[mode], observations)
    run_cases(cases)


def time_training_config(name, config, demos_path):
    agent = IMWMAgent(GoalEnv("pusht"), demos_path, training=config, device=DEVICE)
    durations = measure_stage_milliseconds(agent, TRAINING_STEP_COUNT)
    default_counts = allocate_steps(TASK_DEFAULTS["pusht"].steps, create_stages(agent.policy.networks, config), config)
    minutes = sum(duration * default_counts[stage] for stage, duration in durations.items()) / 60_000
    print_row(name, ", ".join(f"{stage} {duration:.2f}" for stage, duration in durations.items()), minutes)


def time_training():
    option_names = [name for name in asdict(TrainingConfig()) if name.startswith("cuda_")]
    print_row("Push-T training", "ms per step", "minutes for a default run's steps, extrapolated")
    with tempfile.TemporaryDirectory() as directory:
        demos_path = Path(directory, "demos.h5")
        collect("pusht", demos_path, TRAINING_EPISODE_COUNT, seed=SEED, workers=1)
        cases = {}
        for enabled_count in range(len(option_names) + 1):
            enabled_names = option_names[:enabled_count]
            config = TrainingConfig(**{name: name in enabled_names for name in option_names})
            name = " + ".join(enabled_names) or "no GPU option"
            cases[name] = partial(time_training_config, name, config, demos_path)
        run_cases(cases)


BENCHMARKS = {
    "tests": run_tests,
    "compact": partial(time_compact, MODES),
    "lewm": partial(time_lewm, MODES, includes_reference=True),
    "training": time_training,
    "lewm-fused": partial(time_lewm, FUSED_MODES, includes_reference=False),
    "compact-fused": partial(time_compact, FUSED_MODES),
}


def run_benchmark(name):
    sys.stdout.reconfigure(line_buffering=True)
    warnings.simplefilter("ignore")  # stable-worldmodel's
    BENCHMARKS[name]()


def main(benchmarks: tuple[str, ...] = tuple(BENCHMARKS), timeout: float = 470):
    """:param timeout: seconds for all benchmarks together."""
    if unknown_names := sorted(set(benchmarks) - set(BENCHMARKS)):
        sys.exit(f"Unknown benchmarks {unknown_names}; expected a subset of {list(BENCHMARKS)}.")
    if not torch.cuda.is_available():
        sys.exit("These benchmarks require CUDA, which is not available.")
    deadline = time.monotonic() + timeout
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}", flush=True)
    context = multiprocessing.get_context("spawn")
    failed_names = []
    for index, name in enumerate(benchmarks):
        start_time = time.monotonic()
        remaining_time = max(deadline - start_time, 0)
        is_last = index == len(benchmarks) - 1
        process = context.Process(target=run_benchmark, args=(name,))
        process.start()
        process.join(remaining_time if is_last else min(remaining_time, BENCHMARK_TIMEOUT))
        outcome = "timed out" if process.is_alive() else f"exit status {process.exitcode}"
        process.kill()
        process.join()
        print(f"== {name}: {outcome} after {time.monotonic() - start_time:.0f} s", flush=True)
        if process.exitcode:
            failed_names.append(name)
    sys.exit(f"Failed: {', '.join(failed_names)}" if failed_names else 0)


if __name__ == "__main__":
    tyro.cli(main)
