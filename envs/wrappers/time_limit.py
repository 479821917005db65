"""Suspension of an environment's time limits."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import gymnasium as gym


@contextmanager
def suspend_time_limits(env: gym.Env) -> Iterator[None]:
    """Disable the step limit of every `TimeLimit`, `PixelGoal` and `GoalEnv` in `env`. Other truncations remain.

    Ignoring the truncation flag instead would not be enough: wrappers such as `RepeatAction` act on it.
    """
    with ExitStack() as stack:

        def override_attribute(layer: gym.Env, name: str, value: Any) -> None:
            stack.callback(setattr, layer, name, getattr(layer, name))
            setattr(layer, name, value)

        for layer in _iterate_layers(env):
            if isinstance(layer, gym.wrappers.TimeLimit):
                override_attribute(layer, "_max_episode_steps", sys.maxsize)
            elif hasattr(layer, "enforce_step_limit"):
                override_attribute(layer, "enforce_step_limit", False)
        yield


def _iterate_layers(env: gym.Env) -> Iterator[gym.Env]:
    yield env
    if isinstance(env, gym.Wrapper):
        yield from _iterate_layers(env.env)
