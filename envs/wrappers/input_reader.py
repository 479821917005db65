"""The inputs of a `PixelGoal`: the render, and the results of the user's functions, in fixed shapes."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import gymnasium as gym
import numpy as np

from imwm_envs.images import RenderConverter, Size
from imwm_envs.spaces import FRAME_KEY, Observation, validate_input_key
from imwm_envs.validation import validate_vector

type InputFunction = Callable[[gym.Env, Any], Any]


def validate_input_functions(functions: Any) -> None:
    if not isinstance(functions, Mapping):
        raise ValueError(f"inputs must be a dict of functions by key, got {functions!r}.")
    for key, function in functions.items():
        validate_input_key(key)
        if not callable(function):
            raise ValueError(f"inputs[{key!r}] must be a function of env and its observation, got {function!r}.")


class InputReader:
    """Reads and converts the inputs of `env`. Their first values determine their shapes.

    A value with several axes is an image, and any other is a vector.

    :param env: an environment that has been reset, and returned `first_observation`.
    """

    def __init__(
        self, env: gym.Env, first_observation: Any, functions: Mapping[str, InputFunction], size: Size, grey: bool
    ) -> None:
        self._env = env
        self._functions = dict(functions)
        self._converters: dict[str, RenderConverter] = {}
        self.shapes: dict[str, tuple[int, ...]] = {}
        """Each input's shape by key, the render's first."""
        for key, value in self.read_raw_inputs(first_observation).items():
            with _prefix_errors(key):
                if key == FRAME_KEY or np.ndim(value) > 1:
                    self._converters[key] = RenderConverter(value, size, grey)
                    self.shapes[key] = self._converters[key].shape
                else:
                    self.shapes[key] = (np.size(value),)
                    self._convert_vector(key, value)

    def read_raw_inputs(self, observation: Any) -> dict[str, Any]:
        """Return a copy of each current value, since several cameras may share one renderer's buffer."""
        render = np.array(self._env.render())
        values = {key: np.array(function(self._env, observation)) for key, function in self._functions.items()}
        return {FRAME_KEY: render, **values}

    def read_frame(self) -> np.ndarray:
        return self._converters[FRAME_KEY].convert_render(self._env.render())

    def read_inputs(self, observation: Any) -> Observation:
        return self._convert_values(self.read_raw_inputs(observation), RenderConverter.convert_render)

    def convert_goal(self, goal_inputs: Mapping[str, Any]) -> Observation:
        return self._convert_values(goal_inputs, RenderConverter.convert_goal_image)

    def _convert_values(
        self, values: Mapping[str, Any], convert_image: Callable[[RenderConverter, Any], np.ndarray]
    ) -> Observation:
        converted = {}
        for key, value in values.items():
            with _prefix_errors(key):
                converter = self._converters.get(key)
                converted[key] = convert_image(converter, value) if converter else self._convert_vector(key, value)
        return converted

    def _convert_vector(self, key: str, value: Any) -> np.ndarray:
        vector = np.atleast_1d(value)
        if not vector.size or vector.dtype.kind not in "biuf":
            raise ValueError(f"Expected an image or at least one real number, got {np.asarray(value).tolist()!r}.")
        return validate_vector("The vector", vector, self.shapes[key][0]).astype(np.float32)


@contextmanager
def _prefix_errors(key: str) -> Iterator[None]:
    """Name a further input in any ValueError."""
    try:
        yield
    except ValueError as error:
        if key == FRAME_KEY:
            raise
        raise ValueError(f"The input {key!r} is invalid. {error}") from error
