"""Seeding of the random generators that `reset(seed=...)` does not reach."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import gymnasium as gym
import numpy as np


class IsolatedRandomState:
    """An environment's private state of the generators that it shares with its caller.

    These are the global generators of NumPy and Python, and the action space's. OGBench's mazes, for example, sample
    their start from NumPy's global generator.
    """

    def __init__(self, env: gym.Env) -> None:
        self._env = env.unwrapped
        self._states = self._get_states()

    @contextmanager
    def activate(self) -> Iterator[None]:
        """Swap the private state in, and restore the caller's afterward."""
        caller_states = self._get_states()
        self._set_states(self._states)
        try:
            yield
        finally:
            self._states = self._get_states()
            self._set_states(caller_states)

    def seed_generators(self, seed: int) -> None:
        """Seed the shared generators and the observation space. Call this inside `activate`."""
        np.random.seed(seed)  # noqa: NPY002
        random.seed(seed)
        # With `seed` itself, the spaces would repeat the stream of `env.np_random`.
        self._env.action_space.seed(seed + 1)
        self._env.observation_space.seed(seed + 2)

    def _get_states(self) -> tuple[Any, Any, Any]:
        numpy_state = np.random.get_state(legacy=False)  # noqa: NPY002
        return numpy_state, random.getstate(), self._env.action_space.np_random.bit_generator.state

    def _set_states(self, states: tuple[Any, Any, Any]) -> None:
        numpy_state, python_state, action_space_state = states
        np.random.set_state(numpy_state)  # noqa: NPY002
        random.setstate(python_state)
        self._env.action_space.np_random.bit_generator.state = action_space_state
