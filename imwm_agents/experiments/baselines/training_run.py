"""One method's training run: its budget, its timer and its learning curve."""

import time
from dataclasses import dataclass
from typing import Any

from imwm_agents.evaluation.evaluator import evaluate
from imwm_agents.evaluation.protocol import MAX_EPISODES, Protocol, sample_episode_starts
from imwm_agents.training.config import MAX_STEP_COUNT
from imwm_agents.utils.validation import validate_integer

CURVE_POINT_COUNT = 5
FIRST_CURVE_SEED = 2**40  # above the seeds of the final evaluation
MAX_MINUTES = 100_000


@dataclass(frozen=True)
class BaselineBudget:
    minutes: float
    """The training time of each method but IMWM."""
    steps: int | None
    """IMWM's gradient steps, which also determine the number of demonstrations. None means `imwm train`'s default."""
    curve_episodes: int
    """The episodes per point of a learning curve."""

    def __post_init__(self) -> None:
        if not 0 < self.minutes <= MAX_MINUTES:
            raise ValueError(f"minutes must be > 0 and <= {MAX_MINUTES}, got {self.minutes!r}.")
        if self.steps is not None:
            validate_integer("steps", self.steps, 1, MAX_STEP_COUNT)
        validate_integer("curve_episodes", self.curve_episodes, 1, MAX_EPISODES)


class TrainingRun:
    """The settings and the progress of one method's training on one built-in task."""

    def __init__(self, protocol: Protocol, budget: BaselineBudget, seed: int, device: str) -> None:
        assert isinstance(protocol.task, str)
        self.task = protocol.task
        self.protocol = protocol
        self.budget = budget
        self.seed = seed
        self.device = device
        self.curve: list[dict[str, float]] = []
        self.environment_steps = 0
        curve_seeds = range(FIRST_CURVE_SEED, FIRST_CURVE_SEED + budget.curve_episodes)
        self._curve_starts = sample_episode_starts(protocol, curve_seeds)
        self._start_time = time.perf_counter()

    @property
    def seconds(self) -> float:
        """The training time so far, without the learning curve's evaluations."""
        return time.perf_counter() - self._start_time

    @property
    def time_fraction(self) -> float:
        """The fraction of `budget.minutes` that is spent."""
        return self.seconds / (60 * self.budget.minutes)

    def report(self, agent: Any, progress: float) -> None:
        """Evaluate `agent` if the learning curve's next point is due. Call it after each training step.

        :param progress: the fraction of the budget that is spent.
        """
        if progress * CURVE_POINT_COUNT >= len(self.curve) + 1:
            seconds = self.seconds
            success = evaluate(agent, self.protocol, self._curve_starts, workers=1).success.proportion
            self.curve.append({"seconds": seconds, "environment_steps": self.environment_steps, "success": success})
            self._start_time = time.perf_counter() - seconds
