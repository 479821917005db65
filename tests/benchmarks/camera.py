"""Success under each camera preset, on the reference visuals, and in stable-worldmodel's own environments.

    python tests/benchmarks/camera.py --tasks pusht --presets clean all --agent runs/pusht.zip

Every row of a task has the same starts and goals. Besides the keys of `CAMERAS`, --presets takes "clean", "reference",
and for Two-Room and Push-T the keys of `STABLE_WORLDMODEL_PRESETS`. Episodes are batched, so rounding can change a
few outcomes from those of `imwm evaluate`.
"""

import sys
from dataclasses import replace
from functools import partial
from itertools import batched, chain

import gymnasium as gym
import joblib
import numpy as np
import tyro
from stable_worldmodel_reference import ENV_ARGUMENTS
from timing import print_row

from imwm_agents import IMWMPolicy
from imwm_agents.evaluation.protocol import Protocol, sample_episode_starts, validate_episode_range
from imwm_agents.evaluation.statistics import BinomialEstimate
from imwm_agents.utils.parallel import run_jobs, validate_workers
from imwm_envs import CAMERA_PRESETS, TASKS, CameraPerturbation, GoalEnv, task_name
from imwm_envs.goal_env import DEFAULT_OFFSET
from imwm_envs.spaces import OBSERVATION_KEYS, make_observation

BATCH_SIZE = 16
OBJECT_NAMES = {"tworoom": "wall", "pusht": "block"}  # in stable-worldmodel's variation space
STABLE_WORLDMODEL_PRESETS = {
    "swm-default": (),
    "swm-background": ("background",),
    "swm-agent": ("agent",),
    "swm-object": ("{object}",),
    "swm-colors": ("background", "agent", "{object}"),
}
CAMERAS = CAMERA_PRESETS | {  # the two further rows show which effects limit "all"
    "all-but-texture": replace(CAMERA_PRESETS["all"], background_texture=0),
    "all-but-backdrop": replace(CAMERA_PRESETS["all"], background_texture=0, background_color=0),
}
PRESETS = ("clean", *CAMERAS, "reference", *STABLE_WORLDMODEL_PRESETS)


class StableWorldModelTask:
    """stable-worldmodel's environment, with its own images, physics, success rule and uniformly random colors."""

    def __init__(self, task, preset):
        import stable_worldmodel  # noqa: F401  # registers the environments

        self._task = task
        self._env = gym.make(**ENV_ARGUMENTS[task], disable_env_checker=True).unwrapped
        self._variations = [
            f"{name.format(object=OBJECT_NAMES[task])}.color" for name in STABLE_WORLDMODEL_PRESETS[preset]
        ]

    def reset(self, *, seed, options):
        goal_key = "target_state" if self._task == "tworoom" else "goal_state"
        options = {"state": options["state"], goal_key: options["goal_state"], "variation": self._variations}
        _, info = self._env.reset(seed=seed, options=options)
        self._goal = self._env._target_img.permute(1, 2, 0).numpy() if self._task == "tworoom" else info["goal"]
        self._step_count = 0
        return make_observation(self._env.render(), self._goal), {}

    def step(self, action):
        is_success = bool(self._env.step(action.astype(float))[2])
        self._step_count += 1
        truncated = self._step_count >= 2 * DEFAULT_OFFSET
        return make_observation(self._env.render(), self._goal), 0, is_success, truncated, {"is_success": is_success}


def run_batch(policy, envs, starts):
    """Return the success of each start. An episode leaves the batch when it ends."""
    observations = {
        index: envs[index].reset(seed=start.seed, options=start.options)[0] for index, start in enumerate(starts)
    }
    successes = [False] * len(starts)
    state = None
    while observations:
        indices = list(observations)
        batch = {key: np.stack([observations[index][key] for index in indices]) for key in OBSERVATION_KEYS}
        actions, state = policy.predict(batch, state, np.full(len(indices), state is None))
        for index, action in zip(indices, actions, strict=True):
            observations[index], _, terminated, truncated, info = envs[index].step(action)
            if terminated or truncated:
                successes[index] = info["is_success"]
                del observations[index]
        if len(observations) < len(indices):
            active_rows = [row for row, index in enumerate(indices) if index in observations]
            state = type(state)(*(field[active_rows] for field in state))
    return successes


def run_presets(policy, task, presets, seeds):
    """Return the successes by preset. The presets share the starts and the simulators."""
    starts = sample_episode_starts(Protocol(task), seeds)
    base_envs = [GoalEnv(task, visuals=policy.metadata.visuals or "portable") for _ in starts[:BATCH_SIZE]]
    successes = {}
    for preset in presets:
        if preset == "clean":
            envs = base_envs
        elif preset in CAMERAS:
            envs = [CameraPerturbation(env, CAMERAS[preset]) for env in base_envs]
        elif preset == "reference":  # rendering takes most of the time, so a batch would gain nothing
            envs = [GoalEnv(task, visuals="reference")]
        else:
            envs = [StableWorldModelTask(task, preset)]
        batches = batched(starts, len(envs), strict=False)
        successes[preset] = list(chain.from_iterable(run_batch(policy, envs, batch) for batch in batches))
    return successes


def main(
    tasks: tuple[str, ...] = (),
    presets: tuple[str, ...] = PRESETS,
    episodes: int = 300,
    seed: int = 0,
    agent: str = "{task}",
    planner: str = "fast",
    workers: int = -1,
):
    """Print a Markdown table of success rates with 95% Wilson intervals.

    :param tasks: By default, all four if --agent contains {task}, and otherwise the agent's own.
    :param agent: A pretrained agent's name or a path. Any {task} in it is replaced by each task's name.
    """
    if unknown_names := sorted(set(presets) - set(PRESETS)):
        sys.exit(f"Unknown presets {unknown_names}; expected a subset of {list(PRESETS)}.")
    validate_episode_range(episodes, seed, prefix="--")
    validate_workers(workers, "--workers")
    if not tasks:
        tasks = tuple(TASKS) if "{task}" in agent else (IMWMPolicy.load(agent, "cpu", planner=planner).metadata.task,)
    job_count = min(joblib.effective_n_jobs(workers), episodes)
    shards = [shard.tolist() for shard in np.array_split(np.arange(seed, seed + episodes), job_count)]
    print_row("Task", "Preset", "Success")
    for task in map(task_name, tasks):
        policy = IMWMPolicy.load(agent.replace("{task}", task), "cpu", planner=planner)
        policy.validate_task("benchmark", task, visuals=None)
        task_presets = [name for name in presets if task in OBJECT_NAMES or name not in STABLE_WORLDMODEL_PRESETS]
        jobs = [partial(run_presets, policy, task, task_presets, seeds) for seeds in shards]
        results = list(run_jobs(jobs, workers))
        for preset in task_presets:
            print_row(task, preset, BinomialEstimate.from_flags([flag for flags in results for flag in flags[preset]]))


if __name__ == "__main__":
    tyro.cli(main)
