"""Branch an episode: take a snapshot, and continue from it bit for bit in another environment."""

import pickle

import gymnasium as gym
import numpy as np
import tyro


def main(env_id: str = "imwm_envs:imwm/PushT-v0", seed: int = 0) -> None:
    env = gym.make(env_id)
    branch_env = gym.make(env_id)
    env.reset(seed=seed)
    branch_env.reset()
    actions = np.random.default_rng(seed).uniform(-0.5, 0.5, (30, *env.action_space.shape))
    for action in actions[:10]:
        env.step(action)

    pickled_snapshot = pickle.dumps(env.unwrapped.snapshot())
    branch_env.unwrapped.restore(pickle.loads(pickled_snapshot))
    identical_count = 0
    for action in actions[10:]:
        *_, info = env.step(action)
        *_, branch_info = branch_env.step(action)
        identical_count += np.array_equal(info["state"], branch_info["state"])
    print(f"snapshot: {len(pickled_snapshot)} bytes; identical states: {identical_count} of {len(actions[10:])}")


if __name__ == "__main__":
    tyro.cli(main)
