"""`validate`, which compares an agent's plans and predictions with recorded episodes."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from rich.progress import Progress

from imwm_agents.data import Demonstrations, open_demonstrations
from imwm_agents.evaluation.validation.baselines import REPEAT_NAME, predict_baseline_actions
from imwm_agents.evaluation.validation.predictions import RANKING_NAMES, ModelProbe
from imwm_agents.evaluation.validation.windows import (
    Windows,
    read_window_batches,
    select_windows,
    validate_compatibility,
)
from imwm_agents.policy import IMWMPolicy
from imwm_agents.utils.sb3 import extract_inference_policy
from imwm_agents.utils.validation import validate_integer
from imwm_envs.spaces import FRAME_KEY, get_goal_key

FULL_GOAL_NAME = "Agent, with every goal input"
IMAGE_GOAL_NAME = "Agent, with the goal image alone"
DEFAULT_WINDOW_COUNT = 500
MAX_WINDOW_COUNT = 100_000
MIN_STD_FRACTION = 0.1  # of the varying coordinates' median: a joint that is merely noisy would dominate the error
EXAMPLE_COUNT = 4
BOOTSTRAP_COUNT = 1000


class Estimate(NamedTuple):
    """A value and its 95% interval, from a bootstrap over episodes. One episode gives no interval."""

    value: float
    interval: tuple[float, float] | None

    def __str__(self) -> str:
        return f"{self.value:.2f}" + (" [{:.2f}, {:.2f}]".format(*self.interval) if self.interval else "")


class Example(NamedTuple):
    """One window's first camera, and the agent's plan for it."""

    episode_index: int
    step: int
    frames: np.ndarray
    """The start, and the recorded frame after each block."""
    predicted_frames: np.ndarray | None
    """After each recorded block. None if the world model has no decoder."""
    recorded_actions: np.ndarray
    planned_actions: np.ndarray


@dataclass(frozen=True, kw_only=True)
class Validation:
    """The result of `validate`. Action errors are root mean square, in standard deviations of the dataset's actions."""

    episode_indices: list[int]
    """The dataset's episodes that the windows come from."""
    window_count: int
    step_count: int
    """From a window's start to its goal."""
    coordinates: list[int]
    """The action coordinates that the errors cover."""
    unscored_stds: dict[int, float]
    """The standard deviations of the other coordinates that vary."""
    last_action_errors: dict[str, Estimate]
    """The plan's last action against the recorded one, for the agent and for each baseline."""
    first_action_errors: dict[str, Estimate]
    coordinate_errors: dict[str, list[float]]
    """`last_action_errors` for each of `coordinates`."""
    prediction_errors: dict[str, list[float]]
    """By input: the error of its predicted features after each block, in their standard deviations."""
    no_change_errors: dict[str, list[float]]
    candidate_count: int
    ranks: dict[str, Estimate]
    """By model: the mean fraction of the other candidates that it prefers to the recorded chunk. Chance is 0.5."""
    examples: list[Example] = field(repr=False)
    """The windows in which the first camera's features change most, at most one per episode."""


class _AgentOutputs(NamedTuple):
    """The plans by the name of their goal inputs, and `ModelProbe`'s results. Arrays have one row per window."""

    plans: dict[str, list[np.ndarray]]
    errors: np.ndarray
    changes: np.ndarray
    ranks: np.ndarray
    candidate_count: int
    examples: list[Example]


def validate(
    agent: Any,
    demos: Any,
    *,
    image_key: str | None = None,
    windows: int = DEFAULT_WINDOW_COUNT,
    min_std: float | None = None,
    progress_bar: bool = False,
) -> Validation:
    """Plan from recorded frames to the frames one plan later, in the episodes that the agent was not trained on.

    :param agent: an `IMWMAgent` or its policy.
    :param demos: anything that `open_demonstrations` reads.
    :param image_key: the dataset's name of the first camera. By default, the one that the agent was trained with.
    :param windows: the largest number of windows.
    :param min_std: score the action coordinates whose standard deviation exceeds this. By default, a tenth of the
        varying coordinates' median.
    """
    policy = extract_inference_policy(agent)
    if not isinstance(policy, IMWMPolicy):
        raise ValueError(f"agent must be an IMWMAgent or an IMWMPolicy, got {type(agent).__name__}.")
    validate_integer("windows", windows, 1, MAX_WINDOW_COUNT)
    with open_demonstrations(demos, image_key or policy.metadata.image_key) as opened:
        dataset = opened.select_inputs(policy.observation_keys[1:])
        validate_compatibility(policy, dataset)
        std = dataset.actions.std(axis=0, dtype=float)
        coordinates = _select_coordinates(std, min_std)
        selected = select_windows(policy, dataset, windows)
        outputs = _run_agent(policy, dataset, selected, progress_bar)
        return _compare_outputs(outputs, policy, dataset, selected, coordinates, std)


def _select_coordinates(std: np.ndarray, min_std: float | None) -> np.ndarray:
    if min_std is None:
        min_std = MIN_STD_FRACTION * float(np.median(std[std > 0])) if std.any() else 0
    if not 0 <= min_std < std.max():
        raise ValueError(f"min_std must be >= 0 and below the actions' largest, {std.max():g}, got {min_std!r}.")
    return np.flatnonzero(std > min_std)


def _run_agent(policy: IMWMPolicy, demos: Demonstrations, windows: Windows, progress_bar: bool) -> _AgentOutputs:
    """Plan and predict in each window, in one pass over the frames."""
    keys = policy.observation_keys
    goal_keys = {FULL_GOAL_NAME: keys, IMAGE_GOAL_NAME: keys[:1]} if len(keys) > 1 else {IMAGE_GOAL_NAME: keys}
    probe = ModelProbe(policy, windows.actions)
    plans: dict[str, list[np.ndarray]] = {name: [] for name in goal_keys}
    batch_predictions = []
    example_windows: dict[int, tuple[float, int, dict[str, np.ndarray]]] = {}
    with Progress(disable=not progress_bar) as progress:
        task_id = progress.add_task("Validating", total=len(windows.actions))
        for indices, inputs in read_window_batches(policy, demos, windows):
            present = {key: values[:, 0] for key, values in inputs.items()}
            for name, known_keys in goal_keys.items():
                batch = policy.compute_plan(present | {get_goal_key(key): inputs[key][:, -1] for key in known_keys})
                plans[name] += list(batch.actions)
            batch_predictions.append(probe.compute_predictions(indices, inputs))
            _update_examples(example_windows, windows, indices, inputs, batch_predictions[-1].changes[:, 0, -1])
            progress.advance(task_id, len(indices))
    first_plans = next(iter(plans.values()))
    examples = [
        Example(
            episode_index=episode_index,
            step=int(windows.block_indices[index]) * policy.networks.config.block_length,
            frames=inputs[FRAME_KEY][0],
            predicted_frames=probe.render_prediction(index, inputs) if policy.networks.compact_dynamics else None,
            recorded_actions=windows.actions[index, 1:],
            planned_actions=first_plans[index].reshape(len(first_plans[index]), -1),
        )
        for episode_index, (_, index, inputs) in sorted(example_windows.items())
    ]
    errors, changes, ranks = map(np.concatenate, zip(*batch_predictions, strict=True))
    return _AgentOutputs(plans, errors, changes, ranks, probe.candidate_count, examples)


def _compare_outputs(
    outputs: _AgentOutputs,
    policy: IMWMPolicy,
    demos: Demonstrations,
    windows: Windows,
    coordinates: np.ndarray,
    std: np.ndarray,
) -> Validation:
    keys = policy.observation_keys
    plans = outputs.plans

    def compute_squared_errors(actions: Any, step_index: int) -> np.ndarray:
        differences = np.reshape(actions, (len(windows.actions), -1)) - windows.actions[:, step_index]
        return (differences[:, coordinates] / std[coordinates]) ** 2

    def estimate_error(squared_errors: np.ndarray) -> Estimate:
        return _estimate_mean(squared_errors.mean(axis=1), windows.episode_indices, exponent=0.5)

    last_actions = {name: np.array([actions[-1] for actions in plans[name]]) for name in plans}
    last_actions |= predict_baseline_actions(demos, windows, policy.networks.config.block_length)
    last_errors = {name: compute_squared_errors(actions, -1) for name, actions in last_actions.items()}
    first_actions = {name: np.array([actions[0] for actions in plans[name]]) for name in plans}
    first_actions[REPEAT_NAME] = windows.actions[:, 0]
    first_errors = {name: compute_squared_errors(actions, 1) for name, actions in first_actions.items()}
    return Validation(
        episode_indices=np.unique(windows.episode_indices).tolist(),
        window_count=len(windows.actions),
        step_count=windows.actions.shape[1] - 1,
        coordinates=coordinates.tolist(),
        unscored_stds={index: value for index, value in enumerate(std.tolist()) if value and index not in coordinates},
        last_action_errors={name: estimate_error(values) for name, values in last_errors.items()},
        first_action_errors={name: estimate_error(values) for name, values in first_errors.items()},
        coordinate_errors={name: np.sqrt(values.mean(axis=0)).tolist() for name, values in last_errors.items()},
        prediction_errors=dict(zip(keys, np.sqrt(outputs.errors.mean(axis=0)).tolist(), strict=True)),
        no_change_errors=dict(zip(keys, np.sqrt(outputs.changes.mean(axis=0)).tolist(), strict=True)),
        candidate_count=outputs.candidate_count,
        ranks={
            name: _estimate_mean(values, windows.episode_indices)
            for name, values in zip(RANKING_NAMES, outputs.ranks.T, strict=True)
        },
        examples=outputs.examples,
    )


def _update_examples(
    examples: dict[int, tuple[float, int, dict[str, np.ndarray]]],
    windows: Windows,
    indices: np.ndarray,
    inputs: dict[str, np.ndarray],
    changes: np.ndarray,
) -> None:
    """Keep the change, the index and the inputs of the window with the largest change, in the top episodes."""
    position = int(changes.argmax())
    episode_index = int(windows.episode_indices[indices[position]])
    if episode_index not in examples or changes[position] > examples[episode_index][0]:
        window_inputs = {key: values[[position]] for key, values in inputs.items()}
        examples[episode_index] = (float(changes[position]), int(indices[position]), window_inputs)
    if len(examples) > EXAMPLE_COUNT:
        del examples[min(examples, key=lambda index: examples[index][0])]


def _estimate_mean(values: np.ndarray, episode_indices: np.ndarray, exponent: float = 1) -> Estimate:
    """The mean of the windows' `values`, raised to `exponent`. Windows of one episode are not independent."""
    _, groups, counts = np.unique(episode_indices, return_inverse=True, return_counts=True)
    value = float(values.mean() ** exponent)
    if len(counts) == 1:
        return Estimate(value, None)
    sums = np.bincount(groups, values)
    rng = np.random.default_rng(0)
    samples = (rng.integers(len(counts), size=len(counts)) for _ in range(BOOTSTRAP_COUNT))
    low, high = np.quantile([sums[sample].sum() / counts[sample].sum() for sample in samples], [0.025, 0.975])
    return Estimate(value, (float(low**exponent), float(high**exponent)))
