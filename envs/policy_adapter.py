"""Adapters from an SB3 model, a function or "random" to a function from observation to action."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium import spaces

type Actor = Callable[[Any], np.ndarray]


@dataclass(frozen=True)
class PerEpisode:
    """A stateful or stochastic policy, which is created again for each episode."""

    make: Callable[[np.random.Generator], Actor]
    """Receives the episode's generator, and returns a function from observation to action."""


def make_validated_actor(policy: Any, space: spaces.Space, rng: np.random.Generator) -> Actor:
    """Like `make_actor`, but each action passes through `validate_action`."""
    box = validate_action_space(space)
    actor = make_actor(policy, box, rng)
    return lambda observation: validate_action(actor(observation), box)


def validate_action_space(space: spaces.Space) -> spaces.Box:
    if not isinstance(space, spaces.Box):
        raise ValueError(f"action_space must be a Box, got {space}.")
    return space


def validate_action(policy_output: Any, space: spaces.Box) -> np.ndarray:
    """Return the action clipped to `space` and in its dtype, or raise ValueError if it is malformed."""
    action = np.asarray(policy_output)
    if action.shape != space.shape:
        raise ValueError(f"The policy's action must have shape {space.shape}, got {action.shape}.")
    if not np.isfinite(action).all():
        raise ValueError(f"The policy's action must be finite, got {action}.")
    return action.clip(space.low, space.high).astype(space.dtype)


def make_actor(policy: Any, space: spaces.Box, rng: np.random.Generator) -> Actor:
    """Make one episode's actor from an SB3 model, a function of the observation, a `PerEpisode`, or "random"."""
    if policy == "random":
        return lambda _: rng.uniform(space.low, space.high)
    if isinstance(policy, PerEpisode):
        return policy.make(rng)
    if hasattr(policy, "predict"):
        return _make_model_actor(policy)
    if not callable(policy):
        raise ValueError(f"policy must be an SB3 model, a function, a PerEpisode or 'random', got {policy!r}.")
    return policy


def _make_model_actor(model: Any) -> Actor:
    state = None
    is_episode_start = True

    def predict_action(observation: Any) -> np.ndarray:
        nonlocal state, is_episode_start
        action, state = model.predict(observation, state, np.array([is_episode_start]), deterministic=True)
        is_episode_start = False
        return action

    return predict_action
