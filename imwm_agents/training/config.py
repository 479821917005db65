"""The training hyperparameters, and each task's default amount of data and training."""

from dataclasses import dataclass, fields
from numbers import Real
from typing import NamedTuple

from imwm_agents.utils.validation import validate_integer

MIN_EPISODE_COUNT = 50
SMALL_DATASET_EPISODE_COUNT = 200  # from fewer, a state vector teaches an encoder more than reconstruction does
MIN_DEFAULT_STEP_COUNT = 14_000
MAX_DEFAULT_STEP_COUNT = 120_000
MAX_STEP_COUNT = 10**8
MAX_BATCH_SIZE = 8192
MAX_VALUE_BY_SUFFIX = {"_fraction": 1, "_learning_rate": 1, "_weight": 10_000}
COMMON_STAGE_NAMES = ("encoder", "proposal", "scorer", "retrieval", "intuition")
SUBGOAL_STAGE_NAMES = ("distance", "moves")
# The fraction of a batch that each augmentation changes, in the order of application.
AUGMENTATION_FRACTIONS = {
    "background": 0.6,
    "distractors": 0.5,
    "pose": 0.5,
    "lighting": 0.6,
    "color": 0.5,
    "blur": 0.35,
    "noise": 0.5,
    "compression": 0.35,
}


@dataclass(frozen=True, kw_only=True)
class TrainingConfig:
    """The hyperparameters of `IMWMAgent.learn`. They are the same for every task.

    Each stage has a `_fraction` of the gradient steps, a `_batch_size` and a peak `_learning_rate`. "distillation"
    takes its fraction first, up to `distillation_step_limit`. The fractions of "distance" and "moves" are of the rest,
    up to `subgoal_step_limit`. Those of the other stages that run are normalized, and divide the remaining steps.
    Loss weights are relative to the stage's main loss.
    """

    encoder_fraction: float = 0.1
    encoder_batch_size: int = 32
    encoder_learning_rate: float = 8e-3
    inverse_dynamics_weight: float = 0.2
    heatmap_variance_weight: float = 0.2
    """The final weight. It starts at a fifth of this."""
    forward_dynamics_weight: float = 0.5
    """The final weight. It starts at zero."""
    equivariance_weight: float = 1.4
    """The final weight. It starts at zero."""

    distillation_fraction: float = 0.3
    distillation_batch_size: int = 32
    distillation_learning_rate: float = 5e-3
    distillation_step_limit: int = 20_000
    disabled_augmentations: tuple[str, ...] = ()
    """Those of `AUGMENTATION_FRACTIONS` that would destroy the task's signal, such as ("color",)."""

    fusion_fraction: float = 0.4
    """Only with several inputs."""
    fusion_batch_size: int = 48
    fusion_learning_rate: float = 3e-3

    completion_fraction: float = 0.2
    """Only with several inputs."""
    completion_batch_size: int = 256
    completion_learning_rate: float = 3e-3

    decoder_fraction: float = 0.1
    """Only with `ModelConfig.predictive_encoder`."""
    decoder_batch_size: int = 32
    decoder_learning_rate: float = 5e-3

    predictor_fraction: float = 0.38
    predictor_batch_size: int = 256
    predictor_learning_rate: float = 1e-2
    drift_weight: float = 0.3

    lewm_fraction: float = 0.38
    lewm_batch_size: int = 64
    lewm_learning_rate: float = 2e-3
    """For an `encoder_width` of up to 64. It falls in inverse proportion to a larger one."""
    sigreg_weight: float = 0.09

    proposal_fraction: float = 0.31
    proposal_batch_size: int = 512
    proposal_learning_rate: float = 8e-3
    relaxation_weight: float = 0.1
    """The weight of all alternatives' mean error in the winner-takes-all losses of "proposal" and "moves"."""

    scorer_fraction: float = 0.11
    scorer_batch_size: int = 512
    scorer_learning_rate: float = 5e-3

    retrieval_fraction: float = 0.045
    retrieval_batch_size: int = 384
    retrieval_learning_rate: float = 5e-3

    intuition_fraction: float = 0.005
    intuition_batch_size: int = 128
    intuition_learning_rate: float = 1e-4

    distance_fraction: float = 0.3
    distance_batch_size: int = 512
    distance_learning_rate: float = 3e-3

    moves_fraction: float = 0.2
    moves_batch_size: int = 512
    moves_learning_rate: float = 6e-3
    end_error_weight: float = 0.2

    subgoal_step_limit: int = 40_000
    """A longer run gives "distance" and "moves" no more steps than a run of this length."""

    cuda_bfloat16: bool = False
    """On CUDA, compute hidden layers in bfloat16."""
    cuda_graph: bool = False
    """On CUDA and in a single process, replay each stage's step as one graph."""

    def __post_init__(self) -> None:
        for field in fields(self):
            value = getattr(self, field.name)
            _validate_field(field.name, value)
            builtin_type = type(getattr(TrainingConfig, field.name))
            object.__setattr__(self, field.name, builtin_type(value))  # JSON cannot store NumPy scalars
        if (subgoal_fraction := sum(map(self.get_fraction, SUBGOAL_STAGE_NAMES))) > 1:
            raise ValueError(f"distance_fraction + moves_fraction must be <= 1, got {subgoal_fraction}.")
        if self.distillation_fraction == 1:
            raise ValueError("distillation_fraction must be < 1, got 1: the other stages would get no steps.")
        if not any(map(self.get_fraction, COMMON_STAGE_NAMES)):
            raise ValueError(f"The fraction of at least one of {COMMON_STAGE_NAMES} must be > 0, got 0 for all.")

    def get_fraction(self, stage_name: str) -> float:
        return getattr(self, f"{stage_name}_fraction")


def _validate_field(name: str, value: object) -> None:
    if name.startswith("cuda_"):
        if not isinstance(value, bool):
            raise ValueError(f"{name} must be True or False, got {value!r}.")
    elif name.endswith("_batch_size"):
        validate_integer(name, value, 2, MAX_BATCH_SIZE)
    elif name == "disabled_augmentations":
        if not isinstance(value, tuple | list) or not all(item in list(AUGMENTATION_FRACTIONS) for item in value):
            raise ValueError(f"{name} must be a tuple of names from {list(AUGMENTATION_FRACTIONS)}, got {value!r}.")
    elif name.endswith("_step_limit"):
        validate_integer(name, value, 0, MAX_STEP_COUNT)
    else:
        maximum = next(limit for suffix, limit in MAX_VALUE_BY_SUFFIX.items() if name.endswith(suffix))
        if not isinstance(value, Real) or not 0 <= float(value) <= maximum:
            raise ValueError(f"{name} must be a number from 0 to {maximum}, got {value!r}.")


class TaskDefaults(NamedTuple):
    """The demonstrations and gradient steps of a built-in task's default run."""

    episodes: int
    steps: int

    def get_episode_count(self, step_count: int) -> int:
        """The episodes to collect for a run of `step_count` steps: proportionally fewer for a shorter run."""
        return max(MIN_EPISODE_COUNT, self.episodes * min(step_count, self.steps) // self.steps)


TASK_DEFAULTS = {
    "tworoom": TaskDefaults(episodes=2_000, steps=14_000),
    "reacher": TaskDefaults(episodes=3_000, steps=26_000),
    "pusht": TaskDefaults(episodes=25_000, steps=92_000),
    "cube": TaskDefaults(episodes=3_000, steps=64_000),
}


def get_default_step_count(task: str | None, frame_count: int) -> int:
    """A built-in task's default, or else two steps per three stored frames."""
    if task is not None:
        return TASK_DEFAULTS[task].steps
    return min(max(2 * frame_count // 3, MIN_DEFAULT_STEP_COUNT), MAX_DEFAULT_STEP_COUNT)
