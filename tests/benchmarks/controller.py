"""Measures the pretrained agents as controllers. Every figure has its 95% interval.

    python tests/benchmarks/controller.py --tasks pusht cube --scenarios hold shove --episodes 200

Scenarios:
    hold    success within the step limit, steps to success, and the successes among the 25 steps after the first
    shove   10 steps after the first success, 5 steps of one random action; then success again within 50 steps
    noise   fresh Gaussian noise on the goal image at every step, with both planners
    moving  the goal advances along a demonstration at half speed, and then stops
"""

import runpy
from dataclasses import dataclass, replace
from functools import partial
from itertools import batched
from pathlib import Path
from typing import Literal

import numpy as np
import tyro
from scipy import stats

from imwm_agents import IMWMPolicy
from imwm_agents.evaluation.statistics import BinomialEstimate
from imwm_agents.utils.parallel import run_jobs
from imwm_envs import TASKS, GoalEnv
from imwm_envs.simulator import SeedStream

ABSOLUTE_TASK = "gym-pusht"
ABSOLUTE_EXAMPLE = Path(__file__).parents[2] / "examples" / "gym_pusht_agent.py"
EPISODES_PER_JOB = 25
HOLD_STEP_COUNT = 25
SHOVE_DELAY = 10
SHOVE_STEP_COUNT = 5
RETURN_STEP_LIMIT = 50
GOAL_NOISE_STD = 4
GOAL_OFFSET = 10  # demonstration steps between the start and the first goal
GOAL_TRAVEL = 30  # demonstration steps that the goal then advances
SETTLING_STEP_COUNT = 30


@dataclass(frozen=True)
class Condition:
    scenario: str
    planner: str
    has_episode_start: bool = True
    goal_noise_std: float = 0


class Episode:
    """One episode that can continue after its first success."""

    def __init__(self, policy, env, condition, seed):
        self.policy = policy
        self.env = env
        self.condition = condition
        self.rng = np.random.default_rng(seed)
        self.observation, _ = env.reset(seed=seed)
        self.state = None
        self.is_truncated = False
        self.restart_count = 0

    def run_step(self, imposed_action=None):
        """Return whether the step ends in a success. The agent is not told of `imposed_action`."""
        observation = dict(self.observation)
        if noise_std := self.condition.goal_noise_std:
            noisy_goal = self.rng.normal(observation["desired_goal"], noise_std)
            observation["desired_goal"] = noisy_goal.round().clip(0, 255).astype(np.uint8)
        is_start = self.state is None
        episode_start = np.array([is_start]) if self.condition.has_episode_start else None
        action, self.state = self.policy.predict(observation, self.state, episode_start)
        self.restart_count += int(not is_start and self.state.step[0] == 1)
        self.observation, _, _, self.is_truncated, info = self.env.step(
            action if imposed_action is None else imposed_action
        )
        return bool(info["is_success"])

    def run_until_success(self):
        """Return the number of steps to the first success, or None at the step limit."""
        step_count = 1
        while not self.run_step():
            if self.is_truncated:
                return None
            step_count += 1
        return step_count


def measure_hold(episode):
    step_count = episode.run_until_success()
    if step_count is None:
        return {"success": False}
    held_fraction = np.mean([episode.run_step() for _ in range(HOLD_STEP_COUNT)])
    return {"success": True, "steps to success": step_count, "held, %": 100 * held_fraction}


def measure_shove(episode):
    if episode.run_until_success() is None:
        return {}
    for _ in range(SHOVE_DELAY):
        episode.run_step()
    space = episode.env.action_space
    action = episode.rng.uniform(space.low, space.high).astype(space.dtype)
    successes = [episode.run_step(action) for _ in range(SHOVE_STEP_COUNT)]
    if successes[-1]:
        return {"displaced": False}
    return {"displaced": True, "returned": any(episode.run_step() for _ in range(RETURN_STEP_LIMIT))}


def measure_noise(episode):
    return {"success": episode.run_until_success() is not None, "restarts": episode.restart_count}


def measure_moving(episode):
    env = episode.env
    states = record_demonstration(env.simulator, episode.rng)
    env.reset(options={"state": states[0], "goal_state": states[GOAL_OFFSET]})
    successes = []
    for step in range(2 * GOAL_TRAVEL + SETTLING_STEP_COUNT):
        goal_state = states[GOAL_OFFSET + min(step // 2, GOAL_TRAVEL)]
        episode.observation, _ = env.restore(replace(env.snapshot(), goal_state=goal_state))
        successes.append(episode.run_step())
    return {
        "successes while it moves, %": 100 * np.mean(successes[: 2 * GOAL_TRAVEL]),
        "success after it stops": any(successes[2 * GOAL_TRAVEL :]),
        "restarts": episode.restart_count,
    }


def record_demonstration(simulator, rng):
    rng = SeedStream.EVALUATION.create_generator(int(rng.integers(2**63)))
    simulator.randomize(rng)
    actions = simulator.demonstrate(rng)
    return [simulator.step(next(actions))[-1] for _ in range(GOAL_OFFSET + GOAL_TRAVEL + 1)]


SCENARIOS = {"hold": measure_hold, "shove": measure_shove, "noise": measure_noise, "moving": measure_moving}


def run_job(task, agent_path, condition, seeds):
    env = runpy.run_path(str(ABSOLUTE_EXAMPLE))["make_goal_env"]() if task == ABSOLUTE_TASK else GoalEnv(task)
    policy = IMWMPolicy.load(agent_path, "cpu", planner=condition.planner)
    return [SCENARIOS[condition.scenario](Episode(policy, env, condition, seed)) for seed in seeds]


def list_conditions(scenario, planners):
    if scenario == "noise":
        settings = [(True, 0), (True, GOAL_NOISE_STD), (False, GOAL_NOISE_STD)]
        return [Condition(scenario, planner, *setting) for planner in planners for setting in settings]
    flags = (True, False) if scenario == "moving" else (True,)
    return [Condition(scenario, planners[0], flag) for flag in flags]


def format_estimate(values):
    """Wilson's interval for flags, and Student's for the mean of other values."""
    if isinstance(values[0], bool):
        return str(BinomialEstimate.from_flags(values))
    if len(values) == 1:
        return f"{values[0]:.1f}"
    mean = np.mean(values)
    margin = stats.t.ppf(0.975, len(values) - 1) * stats.sem(values)
    return f"{mean:.1f} [{mean - margin:.1f}, {mean + margin:.1f}]"


def print_row(task, condition, measurements):
    labels = [condition.scenario, condition.planner]
    if condition.scenario == "noise":
        labels.append(f"sigma {condition.goal_noise_std}")
    if not condition.has_episode_start:
        labels.append("no episode_start")
    cells = [task, ", ".join(labels)]
    for name in max(measurements, key=len):
        values = [measurement[name] for measurement in measurements if name in measurement]
        cells.append(f"{name}: {format_estimate(values)}")
    print("|", " | ".join(cells), "|", flush=True)


def main(
    tasks: tuple[str, ...] = tuple(TASKS),
    scenarios: tuple[Literal["hold", "shove", "noise", "moving"], ...] = tuple(SCENARIOS),
    planner: str = "fast",
    noise_planners: tuple[str, ...] = ("fast", "paper"),
    episodes: int = 200,
    seed: int = 0,
    workers: int = 2,
    absolute_actions: Path | None = None,
):
    """Print one row per task and condition.

    :param planner: the planner of every scenario but "noise".
    :param noise_planners: the planners of the "noise" scenario.
    :param seed: the first episode's seed.
    :param absolute_actions: an agent file from examples/gym_pusht_agent.py, which is measured instead of `tasks`.
    """
    agent_paths = {ABSOLUTE_TASK: absolute_actions} if absolute_actions else {task: task for task in tasks}
    seed_batches = list(batched(range(seed, seed + episodes), EPISODES_PER_JOB, strict=False))
    for scenario in scenarios:
        if scenario == "moving" and absolute_actions:  # it needs a built-in task's demonstrator
            continue
        for task, agent_path in agent_paths.items():
            for condition in list_conditions(scenario, noise_planners if scenario == "noise" else (planner,)):
                jobs = [partial(run_job, task, agent_path, condition, seeds) for seeds in seed_batches]
                print_row(task, condition, [measurement for batch in run_jobs(jobs, workers) for measurement in batch])


if __name__ == "__main__":
    tyro.cli(main)
