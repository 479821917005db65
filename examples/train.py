"""Train an agent with SB3's callbacks, then evaluate the saved file with SB3's helper."""

from pathlib import Path

import tyro
from stable_baselines3.common.callbacks import CheckpointCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy

from imwm_agents import IMWMAgent


def main(env_id: str = "imwm/TwoRoom-v0", steps: int = 3000, output_directory: Path = Path("runs/example")) -> None:
    output_directory = output_directory.expanduser()
    output_directory.mkdir(parents=True)  # raises instead of overwriting an earlier run
    agent = IMWMAgent(env_id, tensorboard_log=output_directory)
    callback = CheckpointCallback(save_freq=1000, save_path=str(output_directory))
    agent.learn(steps, callback=callback, progress_bar=True)
    agent.save(output_directory / "agent")

    env = make_vec_env(env_id, seed=0)
    success_rate, _ = evaluate_policy(IMWMAgent.load(output_directory / "agent"), env, n_eval_episodes=10)
    print(f"{agent.gate}\nsuccess: {success_rate:.0%} of 10 episodes")


if __name__ == "__main__":
    tyro.cli(main)
