"""SB3's algorithms. RL Zoo has no settings for these tasks, so each starts from those of a similar one."""

from typing import Any

import gymnasium as gym
import numpy as np
from stable_baselines3 import PPO, SAC, HerReplayBuffer
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.vec_env import VecEnv

from imwm_agents.experiments.baselines.extractors import (
    ImagePairExtractor,
    KeypointPairExtractor,
    StandardizingExtractor,
)
from imwm_agents.experiments.baselines.training_run import TrainingRun
from imwm_envs import GoalEnv

NORMALIZATION_EPISODE_COUNT = 50
DISCOUNT = 0.95  # episodes last 50 steps
MANIPULATION_TASKS = frozenset({"pusht", "cube"})


def train_ppo(run: TrainingRun) -> BasePolicy:
    """Short rollouts and few epochs, as is usual on Atari's images, with HER's discount."""
    envs = make_training_envs(run, 16)
    if run.task in MANIPULATION_TASKS:
        # SB3's initial noise spans the action space, which displaces an object further than an episode can correct.
        policy_kwargs = {"net_arch": [128, 128], "log_std_init": -1, **_describe_extractor(KeypointPairExtractor, envs)}
    else:
        policy_kwargs = {"net_arch": [128], **_describe_extractor(ImagePairExtractor, envs)}
    model = PPO(
        "MultiInputPolicy",
        envs,
        learning_rate=lambda _: 5e-4 * max(1 - run.time_fraction, 0),
        n_steps=64,
        batch_size=256,
        n_epochs=4,
        gamma=DISCOUNT,
        policy_kwargs=policy_kwargs,
        seed=run.seed,
        device=run.device,
    )
    return _train_model(model, run)


def train_sac(run: TrainingRun) -> BasePolicy:
    """A low initial temperature, since the entropy bonus would otherwise outweigh a reward that ends the episode."""
    envs = make_training_envs(run, 4)
    if run.task in MANIPULATION_TASKS:
        policy_kwargs = {"net_arch": [256, 256], **_describe_extractor(KeypointPairExtractor, envs)}
    else:
        policy_kwargs = {"net_arch": [128, 128], **_describe_extractor(ImagePairExtractor, envs)}
    model = SAC(
        "MultiInputPolicy",
        envs,
        learning_rate=1e-3,
        buffer_size=50_000,  # 2.5 GB
        learning_starts=2000,
        batch_size=64,
        tau=0.01,
        gamma=DISCOUNT,
        ent_coef="auto_0.01",
        policy_kwargs=policy_kwargs,
        seed=run.seed,
        device=run.device,
    )
    return _train_model(model, run)


def train_sac_with_her(run: TrainingRun) -> BasePolicy:
    """RL Zoo's settings for FetchReach, or for FetchPush in manipulation. It alone reads the simulator's state.

    FetchPush's 512 units and batches of 2,048 are reduced to 256 each, with one update per four steps, to suit a CPU.
    """
    settings: dict[str, Any]
    if run.task in MANIPULATION_TASKS:
        env_count, layer_sizes, settings = 4, [256, 256, 256], {"tau": 0.05, "ent_coef": "auto_0.01"}
    else:
        env_count, layer_sizes, settings = 1, [64, 64], {}
    envs = make_training_envs(run, env_count, ContinueAfterSuccess)
    model = SAC(
        "MultiInputPolicy",
        envs,
        learning_rate=1e-3,
        learning_starts=1000,
        gamma=DISCOUNT,
        replay_buffer_class=HerReplayBuffer,
        policy_kwargs={"net_arch": layer_sizes, **_describe_extractor(StandardizingExtractor, envs)},
        seed=run.seed,
        device=run.device,
        **settings,
    )
    return _train_model(model, run)


def make_training_envs(run: TrainingRun, env_count: int, wrapper_class: type[gym.Wrapper] | None = None) -> VecEnv:
    def make_env() -> gym.Env:
        env = GoalEnv(run.task, run.protocol.goal_offset, obs_type=run.protocol.obs_type, training=True)
        return env if wrapper_class is None else wrapper_class(env)

    return make_vec_env(make_env, env_count, run.seed)


def _describe_extractor(extractor_class: type, envs: VecEnv) -> dict[str, Any]:
    samples = [envs.reset() for _ in range(NORMALIZATION_EPISODE_COUNT // envs.num_envs)]
    return {"features_extractor_class": extractor_class, "features_extractor_kwargs": {"samples": samples}}


def _train_model(model: BaseAlgorithm, run: TrainingRun) -> BasePolicy:
    """Train until the time budget is spent."""

    def on_step(*_: Any) -> bool:
        run.environment_steps = model.num_timesteps
        progress = run.time_fraction
        run.report(model.policy, progress)
        return progress < 1

    model.set_logger(Logger(None, []))  # SB3's default logger creates a directory
    return model.learn(2**60, on_step).policy


class ContinueAfterSuccess(gym.Wrapper):
    """Never terminates. HER does not mark its relabeled successes as terminal, so real ones must not be either."""

    def reset(self, **arguments: Any) -> Any:
        self._remaining_step_count = 2 * self.get_wrapper_attr("goal_offset")
        return self.env.reset(**arguments)

    def step(self, action: np.ndarray) -> Any:
        observation, reward, _, _, info = self.env.step(action)
        self._remaining_step_count -= 1
        return observation, reward, False, self._remaining_step_count <= 0, info
