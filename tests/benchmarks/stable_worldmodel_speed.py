"""Times imwm and stable-worldmodel 0.1.1 side by side on a CPU. Run it on an idle machine.

    MUJOCO_GL=egl python tests/benchmarks/stable_worldmodel_speed.py

The two alternate, and each figure is the median of the repeats. imwm's times include every `predict` call of a newly
loaded agent. gpu.py has the comparison on a GPU.
"""

import warnings
from functools import partial
from typing import Literal

import gymnasium as gym
import numpy as np
import stable_worldmodel_reference as reference
import torch
import tyro
from same_lewm import SEED, SameLeWM
from timing import make_observations, measure_milliseconds, print_row, start_episodes

from imwm_agents import IMWMAgent, Protocol, evaluate
from imwm_agents.evaluation.oracle import OracleDynamics
from imwm_envs import TASKS, GoalEnv

MAX_COST_DIFFERENCE = 1e-4


def compare_durations(measure_baseline, measurements, repeat_count):
    """Alternate between the baseline and `measurements`, functions that return milliseconds, and print the medians."""
    baseline_durations = []
    durations = {name: [] for name in measurements}
    for _ in range(repeat_count):
        baseline_durations.append(measure_baseline())
        for name, measure in measurements.items():
            durations[name].append(measure())
    baseline = np.median(baseline_durations)
    for name, values in durations.items():
        ratios = np.divide(baseline_durations, values)
        ratio_range = f"{ratios.min():,.1f} to {ratios.max():,.1f}"
        print_row(name, baseline, np.median(values), baseline / np.median(values), ratio_range)


def measure_lewm_plan(lewm, iteration_count):
    agent = lewm.create_agent(num_iterations=iteration_count)
    agent.policy.compile_planner()  # as `load` does
    return measure_milliseconds(partial(start_episodes, agent, lewm.observation))


def measure_paper_plan(task, observations):
    agent = IMWMAgent.load(task, device="cpu", planner="paper")
    return np.mean([measure_milliseconds(partial(start_episodes, agent, observation)) for observation in observations])


def measure_fast_episode(task, episode_count, seed):
    agent = IMWMAgent.load(task, device="cpu", planner="fast")
    return 1000 * evaluate(agent, Protocol(task, floors=False), episode_count, seed=seed, workers=1).planning_seconds


def time_planners(repeat_count, plan_count, episode_count, iteration_count, seed):
    lewm = SameLeWM("cpu", 1)
    cost_difference = lewm.compute_cost_difference(lewm.create_agent())
    assert cost_difference < MAX_COST_DIFFERENCE, cost_difference
    lewm.run_reference_solver(1)  # its first call is left out, in its favor
    measurements = {"One plan, the same LeWM": partial(measure_lewm_plan, lewm, iteration_count)}
    for task in TASKS:
        env = GoalEnv(task)
        observations = [make_observations(env, [seed + index]) for index in range(plan_count)]
        measurements[f'{task}: one "paper" plan, compact model'] = partial(measure_paper_plan, task, observations)
        measurements[f'{task}: a whole "fast" episode, compact model'] = partial(
            measure_fast_episode, task, episode_count, seed
        )
    measure_reference = partial(measure_milliseconds, partial(lewm.run_reference_solver, iteration_count))
    compare_durations(measure_reference, measurements, repeat_count)
    print(f"The two libraries' LeWM costs differ by at most {cost_difference:.1e}, relatively.")


def time_env_step(task, repeat_count, seed):
    env = gym.make(TASKS[task].env_id)
    reference_env = reference.Environment(task)
    reference_env.reset(env.reset(seed=seed)[1]["state"])
    action = np.full(env.action_space.shape, 0.02, np.float32)

    def step_reference():
        reference_env.step(action)
        reference_env.render()

    measurements = {
        f"{task}: step and render, 224 px against 64": partial(measure_milliseconds, partial(env.step, action), 200)
    }
    compare_durations(partial(measure_milliseconds, step_reference, 25), measurements, repeat_count)


@torch.inference_mode()
def time_oracle(task, repeat_count, candidate_count, seed):
    """Both end in the final latents. The baseline uses imwm's environment: stable-worldmodel's has no restore."""
    networks = IMWMAgent.load(task, device="cpu").policy.networks
    normalizer = networks.action_normalizer
    env = GoalEnv(task)
    env.reset(seed=seed)
    snapshot = env.snapshot()
    chunks = torch.randn(1, candidate_count, 5, normalizer.block_size, generator=torch.Generator().manual_seed(0))
    actions = normalizer.denormalize(chunks.view(candidate_count, 25, -1)).clamp(-1, 1).numpy()

    def run_loop():
        final_frames = []
        for sequence in actions:
            env.restore(snapshot)
            for action in sequence:
                observation = env.step(action)[0]
            final_frames.append(observation["observation"])
        env.restore(snapshot)
        return networks.encode(torch.from_numpy(np.array(final_frames)))

    run_oracle = partial(OracleDynamics(networks, env), torch.zeros(1, 1), chunks)
    name = f"{task}: {candidate_count} oracle rollouts, against a loop of restore and step"
    compare_durations(
        partial(measure_milliseconds, run_loop), {name: partial(measure_milliseconds, run_oracle)}, repeat_count
    )


def main(
    benchmarks: tuple[Literal["planners", "steps", "oracle"], ...] = ("planners", "steps", "oracle"),
    repeats: int = 5,
    plans: int = 10,
    episodes: int = 100,
    iterations: int = 30,
    oracle_candidates: int = 300,
    seed: int = SEED,
):
    """Print one row per comparison.

    :param plans: "paper" plans per task and repeat.
    :param episodes: "fast" episodes per task and repeat.
    :param iterations: CEM iterations of both libraries' LeWM plans. Any other value than 30 is only a smoke test.
    """
    warnings.simplefilter("ignore")  # stable-worldmodel's
    print(f"torch {torch.__version__}, {torch.get_num_threads()} threads")
    print_row("Work", "stable-worldmodel, ms", "imwm, ms", "Ratio", "Range of the repeats")
    print_row(*["---"] * 5)
    if "planners" in benchmarks:
        time_planners(repeats, plans, episodes, iterations, seed)
    for task in TASKS if "steps" in benchmarks else ():
        time_env_step(task, repeats, seed)
    for task in TASKS if "oracle" in benchmarks else ():
        time_oracle(task, repeats, oracle_candidates, seed)


if __name__ == "__main__":
    tyro.cli(main)
