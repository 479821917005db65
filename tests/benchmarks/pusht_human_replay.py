"""Replay Diffusion Policy's human Push-T episodes, and check that the block ends where it was recorded."""

from pathlib import Path

import numpy as np
import tyro

from imwm_envs import GoalEnv
from imwm_envs.tasks.pusht import ACTION_SCALE

MAX_MEDIAN_ERROR = 0.01  # in the arena's units, of 512


def main(path: tyro.conf.Positional[Path]) -> None:
    """Print the median error of the block's final position.

    :param path: an npz file with the dataset's arrays `state` (five columns), `action` and `episode_ends`.
    """
    with np.load(path.expanduser()) as dataset:
        boundaries = dataset["episode_ends"][:-1]
        episode_states = np.split(dataset["state"], boundaries)
        episode_targets = np.split(dataset["action"], boundaries)
    env = GoalEnv("pusht", obs_type="state")
    errors = []
    for states, targets in zip(episode_states, episode_targets, strict=True):
        start = np.append(states[0], [0, 0])
        info = env.reset(options={"state": start, "goal_state": start})[1]
        for target in targets[:-1]:
            info = env.step((target - info["state"][:2]) / ACTION_SCALE)[4]
        errors.append(np.linalg.norm(info["state"][2:4] - states[-1, 2:4]))
    median_error = np.median(errors)
    print(f"Median error of the block's final position in {len(errors)} episodes: {median_error:.2g}")
    if not median_error < MAX_MEDIAN_ERROR:
        raise SystemExit(f"The median error must be below {MAX_MEDIAN_ERROR}, got {median_error:.2g}.")


if __name__ == "__main__":
    tyro.cli(main)
