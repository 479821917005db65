"""What a task supplies to the goal-reaching layer and to data collection."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np

from imwm_envs.spaces import FRAME_KEY, PROPRIO_KEY, Observation

IMAGE_SIZE = 64  # of an observation with visuals="portable"
REFERENCE_SIZE = 224  # of an observation with visuals="reference"
RENDER_SIZE = 384  # of `render()`
MAX_SAMPLING_ATTEMPTS = 1000


class SeedStream(IntEnum):
    """Separate sources of episodes, so that no seed makes an evaluation episode a training episode."""

    EVALUATION = 0
    TRAINING = 1

    def create_generator(self, seed: int, index: int = 0) -> np.random.Generator:
        return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(self.value, index)))


class Challenge(NamedTuple):
    """A published task with its own starts, goals and step limit."""

    sample_episode: Callable[[np.random.Generator], tuple[np.ndarray, np.ndarray]]
    """Returns a start state and a goal state."""
    step_limit: int
    compute_info: Callable[[np.ndarray], dict[str, Any]] | None = None
    """Returns a state's info, including `is_success`. If set, it replaces the simulator's success rule."""


class Simulator(ABC):
    """Physics, demonstrator, success rule and rendering for one task. The action box is [-1, 1]."""

    image_size = IMAGE_SIZE
    """The side length of an observation."""
    max_thread_count = 1
    """The number of threads, each with its own instance, up to which `simulate_candidates` gets faster."""
    action_size: int
    state_size: int
    episode_length: int
    """The number of steps in one demonstration."""
    steps_per_second: int
    goal_coordinates: slice
    """The elements of the state that the success rule reads."""
    strict_step_count: int
    """The consecutive steps for which the strict rule must be met."""

    @abstractmethod
    def get_state(self) -> np.ndarray:
        """Return the state as a new float64 vector."""

    @abstractmethod
    def set_state(self, state: np.ndarray) -> None:
        """Start from `state`, discarding all solver caches."""

    @abstractmethod
    def step(self, action: np.ndarray) -> list[np.ndarray]:
        """Apply a float64 action. Returns the states on which success is checked, the current one last."""

    @abstractmethod
    def randomize(self, rng: np.random.Generator) -> None:
        """Move to the first state of a demonstration."""

    @abstractmethod
    def demonstrate(self, rng: np.random.Generator) -> Iterator[np.ndarray]:
        """Yield demonstrator actions indefinitely, each computed from the state at the time of the request."""

    @abstractmethod
    def is_goal_reached(self, achieved: np.ndarray, desired: np.ndarray) -> np.ndarray:
        """Apply the success rule to goal coordinates, over any leading axes."""

    @abstractmethod
    def meets_strict_rule(self, state: np.ndarray, goal_state: np.ndarray) -> bool:
        """Apply CLEAR-LeWM's tolerances to two whole states."""

    def is_strict_episode(self, start: np.ndarray, goal_state: np.ndarray) -> bool:
        """Whether the strict rule admits this start and goal."""
        return True

    @abstractmethod
    def render_state(self, state: np.ndarray, size: int) -> np.ndarray:
        """Render `state` as a uint8 (size, size, 3) image, without changing the simulation."""

    @abstractmethod
    def snapshot(self) -> Any:
        """Return small picklable data from which `restore` continues bit for bit."""

    @abstractmethod
    def restore(self, snapshot: Any) -> None:
        """Continue from a result of `snapshot`."""

    def observe_state(
        self, state: np.ndarray, cameras: Sequence[str] | None = None, proprio: bool = False
    ) -> Observation:
        """Return the inputs that `GoalEnv` observes in `state` with these arguments, without any goal key."""
        if cameras is None:
            inputs = {FRAME_KEY: self.render_state(state, self.image_size)}
        else:
            keys = (FRAME_KEY, *cameras[1:])
            inputs = {
                key: self.render_camera(state, camera, self.image_size)
                for key, camera in zip(keys, cameras, strict=True)
            }
        if proprio:
            inputs[PROPRIO_KEY] = self.compute_proprio(state)
        return inputs

    def render_camera(self, state: np.ndarray, camera: str, size: int) -> np.ndarray:
        """Like `render_state`, through one of `Task.cameras`."""
        raise ValueError(f"{type(self).__name__} has no named cameras, got {camera!r}.")

    def compute_proprio(self, state: np.ndarray) -> np.ndarray:
        """Return the robot's own joint positions as float32, if `Task.has_proprio`."""
        raise ValueError(f"{type(self).__name__} has no proprioception.")

    def get_challenges(self) -> dict[str, Challenge]:
        """Return the published tasks on this simulator, by name."""
        return {}

    def simulate_candidates(self, snapshot: Any, actions: np.ndarray) -> np.ndarray:
        """Run S action sequences from `snapshot`.

        :param actions: (S, steps, action_size).
        :return: the states on which success is checked, (S, checks, state_size).
        """
        trajectories = []
        for sequence in actions:
            self.restore(snapshot)
            trajectories.append([state for action in sequence for state in self.step(action)])
        return np.array(trajectories)


def wrap_angle(angle: Any, period: float = 2 * np.pi) -> Any:
    """Return the equivalent angle nearest to zero."""
    return (angle + period / 2) % period - period / 2


def sample_env_seed(rng: np.random.Generator) -> int:
    """Sample a seed for `env.reset` in [0, 2**32), the range that `numpy.random.RandomState` accepts."""
    return int(rng.integers(2**32))


def sample_unsolved_start[T](sample: Callable[[], tuple[T, bool]], allow_solved_start: bool, hint: str) -> T:
    """Call `sample` until it returns a start that does not meet its goal.

    :param sample: returns a start, and whether that start already meets its goal.
    :param hint: appended to the error that is raised after `MAX_SAMPLING_ATTEMPTS` solved starts.
    """
    for _ in range(MAX_SAMPLING_ATTEMPTS):
        start, is_solved = sample()
        if allow_solved_start or not is_solved:
            return start
    raise ValueError(
        f"All {MAX_SAMPLING_ATTEMPTS} sampled starts already met their goal; expected an unsolved start. {hint}"
    )
