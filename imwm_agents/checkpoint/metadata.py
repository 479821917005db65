"""What a saved agent records about its task and its training."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from imwm_envs import TASKS


@dataclass
class TrainingRecord:
    """One call of `learn`."""

    steps: dict[str, int]
    """The gradient steps allocated to each stage."""
    steps_done: int
    """The gradient steps taken, over all stages."""
    episodes: int
    """The number of demonstrations, validation episodes included."""
    seed: int
    imwm: str
    """The package version."""
    config: dict[str, Any] | None = None
    """The fields of `TrainingConfig`. None in agents of format 3 or earlier."""
    selected_steps: dict[str, int] = field(default_factory=dict)
    """For each stage that overfitted, the step whose weights were kept."""


@dataclass
class AgentMetadata:
    task: str | None = None
    """The built-in task, if the agent is for one."""
    visuals: str | None = None
    """That task's render style."""
    training: list[TrainingRecord] = field(default_factory=list)
    training_episode_ids: np.ndarray = field(default_factory=lambda: np.empty(0, np.int64), repr=False, compare=False)
    """The sorted `data.episode_ids` of every training episode, so that none is used for evaluation."""
    cameras: tuple[str, ...] | None = None
    """The built-in task's cameras, of which `observation` is the first. None means its default camera alone."""
    image_key: str | None = None
    """The first camera's name in the last training dataset, if that had its own."""

    def add_training_episodes(self, episode_ids: np.ndarray) -> None:
        self.training_episode_ids = np.union1d(self.training_episode_ids, episode_ids)

    def validate_task(self, source: str, task: str | None, visuals: str | None) -> None:
        """Raise `ValueError` if `source` is of another task or render style. Three tasks have the same spaces."""
        for name, expected, actual in (("task", self.task, task), ("visuals", self.visuals, visuals)):
            if expected and actual and expected != actual:
                raise ValueError(f"The agent's {name} is {expected!r}, but that of the {source} is {actual!r}.")

    def validate_cameras(self, source: str, task: str | None, cameras: Sequence[str] | None) -> None:
        """Raise `ValueError` if `source`, which is of the built-in `task`, has another camera as `observation`.

        Further cameras need no check here, since their keys are their names.
        """
        default_cameras = TASKS[task].cameras if task in TASKS else ()
        if not default_cameras or (self.task != task and self.cameras is None):
            return
        expected_cameras = self.cameras or default_cameras[:1]
        first_camera = (cameras or default_cameras)[0]
        if first_camera != expected_cameras[0]:
            raise ValueError(
                f"The agent's first camera is {expected_cameras[0]!r}, but that of the {source} is {first_camera!r}. "
                f"Create the {source} with cameras={tuple(expected_cameras)}."
            )
