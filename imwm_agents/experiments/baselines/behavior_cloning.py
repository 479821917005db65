"""The methods that learn from demonstrations: goal-conditioned behavior cloning, and IMWM itself."""

import itertools
import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.torch_layers import NatureCNN
from torch import Tensor, nn
from torch.nn import functional as F

from imwm_agents.agent import IMWMAgent
from imwm_agents.data import Demonstrations
from imwm_agents.data.collection import collect_temporarily
from imwm_agents.experiments.baselines.training_run import CURVE_POINT_COUNT, TrainingRun
from imwm_agents.models import ModelConfig
from imwm_agents.models.action_normalizer import ActionNormalizer
from imwm_agents.models.encoders.keypoint import compute_foreground, estimate_background
from imwm_agents.models.layers import MLP
from imwm_agents.observations import read_observation
from imwm_agents.policy import IMWMPolicy
from imwm_agents.training.config import MAX_STEP_COUNT, TASK_DEFAULTS
from imwm_agents.training.preparation import compute_action_statistics
from imwm_agents.training.sampler import WindowSampler
from imwm_agents.training.stage_runner import StageRunner
from imwm_agents.training.stages.base import Stage
from imwm_agents.utils.devices import resolve_device

BATCH_SIZE = 64
FEATURE_SIZE = 128
BACKGROUND_FRAME_COUNT = 500
MIN_DURATION = 1e-3  # seconds; the collection may have used up the budget


class BehaviorCloningPolicy(nn.Module):
    """Maps a frame and a goal image to the next action block, and executes it. It takes one observation at a time."""

    def __init__(self, background: Tensor, normalizer: ActionNormalizer) -> None:
        super().__init__()
        self.background = nn.Buffer(background)
        self.normalizer = normalizer
        height, width, channels = background.shape
        self.encoder = NatureCNN(spaces.Box(0, 255, (2 * channels, height, width), np.uint8), FEATURE_SIZE)
        self.head = MLP(FEATURE_SIZE, normalizer.block_size, FEATURE_SIZE, depth=2)

    def forward(self, frames: Tensor, goals: Tensor) -> Tensor:
        """uint8 images (B, height, width, channels) to normalized blocks (B, A)."""
        foreground = compute_foreground(torch.cat([frames, goals], dim=3), self.background.repeat(1, 1, 2))
        return self.head(self.encoder(foreground).float())

    @torch.no_grad()
    def predict(
        self, observation: Any, state: Any = None, episode_start: Any = None, deterministic: bool = True
    ) -> tuple[np.ndarray, tuple[np.ndarray]]:
        """The next action, and a state that holds the block's remaining actions."""
        if state is None or not len(state[0]) or np.any(episode_start):
            frames, goals, _ = read_observation(observation, tuple(self.background.shape))
            device = self.background.device
            block = self(torch.tensor(frames, device=device), torch.tensor(goals, device=device))
            state = (self.normalizer.denormalize(block.view(-1, self.normalizer.action_size)).cpu().numpy(),)
        (actions,) = state
        return actions[0], (actions[1:],)


class BehaviorCloningStage(Stage):
    """Regresses a window's first block on its first frame and a later one."""

    name = "cloning"
    reads_images = True
    learning_rate = 2e-3

    def __init__(self, policy: BehaviorCloningPolicy) -> None:
        self.trainable = policy
        self.horizon = ModelConfig().horizon

    def compute_losses(self, sampler: WindowSampler, progress: Tensor) -> dict[str, Tensor]:
        starts = sampler.sample_window_starts(BATCH_SIZE, self.horizon)
        goals = sampler.load_images(starts + 1 + sampler.sample_integers(BATCH_SIZE, self.horizon))
        return {"loss": F.smooth_l1_loss(self.trainable(sampler.load_images(starts), goals), sampler.blocks[starts])}


def train_behavior_cloning(run: TrainingRun) -> BehaviorCloningPolicy:
    with _collect_demonstrations(run) as (demos, _):
        bounds = torch.from_numpy(np.stack([demos.actions.min(axis=0), demos.actions.max(axis=0)]))
        normalizer = ActionNormalizer(bounds, demos.stride).to(resolve_device(run.device))
        normalizer.set_statistics(compute_action_statistics(demos))
        training_indices, _ = demos.split_episodes()
        sampler = WindowSampler(demos, training_indices, normalizer)
        sampler.set_seed(run.seed)
        background = estimate_background(sampler.load_images(sampler.sample_window_starts(BACKGROUND_FRAME_COUNT, 0)))
        policy = BehaviorCloningPolicy(background, normalizer).to(sampler.device)
        _train_until_deadline(policy, sampler, run)
    return policy


def _train_until_deadline(policy: BehaviorCloningPolicy, sampler: WindowSampler, run: TrainingRun) -> None:
    """The learning rate follows the elapsed time, since the time of a step varies with the machine's load."""
    runner = StageRunner(BehaviorCloningStage(policy), sampler, MAX_STEP_COUNT)
    start_seconds = run.seconds
    duration = max(60 * run.budget.minutes - start_seconds, MIN_DURATION)
    for step in itertools.count(1):
        runner.run_step(run.seed, step)
        progress = min((run.seconds - start_seconds) / duration, step / CURVE_POINT_COUNT)
        run.report(policy, progress)
        if progress >= 1:
            return
        runner.step_count = math.ceil(step / progress)


def train_imwm(run: TrainingRun) -> IMWMPolicy:
    with _collect_demonstrations(run) as (demos, step_count):
        agent = IMWMAgent(run.protocol.make_env(), demos, planner="fast", seed=run.seed, device=run.device)

        def on_step(*_: Any) -> bool:
            run.report(agent, agent.num_timesteps / step_count)
            return True

        agent.set_logger(Logger(None, []))
        return agent.learn(step_count, on_step).policy


@contextmanager
def _collect_demonstrations(run: TrainingRun) -> Iterator[tuple[Demonstrations, int]]:
    """The demonstrations and step count of `imwm train`. Each method collects them, since jobs share no disk."""
    defaults = TASK_DEFAULTS[run.task]
    step_count = run.budget.steps or defaults.steps
    with collect_temporarily(run.task, defaults.get_episode_count(step_count), seed=run.seed, workers=1) as demos:
        run.environment_steps = len(demos.actions)
        yield demos, step_count
