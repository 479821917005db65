"""When and what a training run logs."""

import torch
from stable_baselines3.common.logger import Image, Logger
from torch import Tensor

from imwm_agents.training.sampler import WindowSampler
from imwm_agents.training.stage_runner import StageRunner
from imwm_agents.training.stages.base import Stage

MAX_IMAGE_RECORD_COUNT = 5  # per stage, besides its last step
TEXT_FORMATS = ("stdout", "log", "json", "csv")


def is_log_step(step: int, steps: range, log_interval: int | None) -> bool:
    """Whether `step` completes a multiple of `log_interval` of a stage's `steps`, or all of them."""
    return log_interval is not None and ((step + 1 - steps.start) % log_interval == 0 or step == steps[-1])


def is_image_step(step: int, steps: range, log_interval: int) -> bool:
    return is_log_step(step, steps, log_interval * (1 + len(steps) // (log_interval * MAX_IMAGE_RECORD_COUNT)))


def record_metrics(logger: Logger, runner: StageRunner, losses: dict[str, Tensor], validation: WindowSampler) -> None:
    runner.raise_if_diverged()
    for name, validation_value in runner.compute_validation_metrics(validation).items():
        logger.record(f"{runner.stage.name}/{name}", losses[name].item())
        logger.record(f"{runner.stage.name}/held_out_{name}", validation_value)


@torch.no_grad()
def record_images(logger: Logger, stage: Stage, validation: WindowSampler) -> None:
    for name, image in stage.render_images(validation).items():
        logger.record(f"{stage.name}/{name}", Image(image, "HWC"), exclude=TEXT_FORMATS)
