"""Recognition of a built-in task behind wrappers."""

from typing import Any, NamedTuple

import gymnasium as gym
from stable_baselines3.common import vec_env
from stable_baselines3.common.monitor import Monitor

from imwm_envs import GoalEnv

# These classes change neither images nor actions nor dynamics. Training reads no rewards or episode ends.
TRANSPARENT_WRAPPERS = (
    gym.Wrapper,
    gym.RewardWrapper,
    gym.wrappers.Autoreset,
    gym.wrappers.ClipReward,
    gym.wrappers.HumanRendering,
    gym.wrappers.NormalizeReward,
    gym.wrappers.OrderEnforcing,
    gym.wrappers.PassiveEnvChecker,
    gym.wrappers.RecordEpisodeStatistics,
    gym.wrappers.RecordVideo,
    gym.wrappers.RenderCollection,
    gym.wrappers.TimeLimit,
    gym.wrappers.TransformReward,
    Monitor,
)
TRANSPARENT_VEC_ENVS = (
    vec_env.DummyVecEnv,
    vec_env.SubprocVecEnv,
    vec_env.VecCheckNan,
    vec_env.VecMonitor,
    vec_env.VecTransposeImage,
    vec_env.VecVideoRecorder,
)
ENV_METHODS = ("__init__", "reset", "step")  # a constructor can reconfigure the simulator
VEC_ENV_METHODS = (*ENV_METHODS, "step_async", "step_wait")


class EnvIdentity(NamedTuple):
    task: str | None
    """The built-in task, if every sub-environment is that task, unaltered, with one render style and cameras."""
    visuals: str | None
    """That render style."""
    base_tasks: frozenset[str]
    """The built-in tasks at the bottom of the sub-environments, whatever wraps them."""
    cameras: tuple[str, ...] | None = None
    """The cameras that those tasks share, whatever wraps them. None means the default camera alone."""


def identify_env(env: vec_env.VecEnv) -> EnvIdentity:
    """Identify `env`. It counts as altered unless every layer is known to be transparent."""
    if not all(map(env.has_attr, ("task", "visuals", "goal_offset", "task_cameras"))):
        return EnvIdentity(None, None, frozenset())
    tasks = frozenset(env.get_attr("task"))
    styles = frozenset(env.get_attr("visuals"))
    camera_sets = set(env.get_attr("task_cameras"))
    if len(tasks) > 1 or len(camera_sets) > 1:
        return EnvIdentity(None, None, tasks)
    cameras = camera_sets.pop()
    if len(styles) > 1 or _has_altering_vec_layer(env) or _has_altered_sub_env(env):
        return EnvIdentity(None, None, tasks, cameras)
    return EnvIdentity(min(tasks), min(styles), tasks, cameras)


def _has_altering_vec_layer(env: vec_env.VecEnv) -> bool:
    normalizes_only_rewards = type(env) is vec_env.VecNormalize and not env.norm_obs
    if not normalizes_only_rewards and not _has_methods_of(env, TRANSPARENT_VEC_ENVS, VEC_ENV_METHODS):
        return True
    return isinstance(env, vec_env.VecEnvWrapper) and _has_altering_vec_layer(env.venv)


def _has_altered_sub_env(env: vec_env.VecEnv) -> bool:
    if any(env.env_is_wrapped(_AlteringWrapper)):  # type: ignore[arg-type]
        return True
    # Without a wrapper, `_AlteringWrapper` has seen nothing. A subclass of GoalEnv then shows by its module.
    return any(
        not is_wrapped and module != GoalEnv.__module__
        for is_wrapped, module in zip(env.env_is_wrapped(gym.Wrapper), env.get_attr("__module__"), strict=True)
    )


def _has_methods_of(instance: object, classes: tuple[type, ...], method_names: tuple[str, ...]) -> bool:
    """Whether neither a subclass of one of `classes` nor the instance overrides any of the methods."""
    functions = [getattr(getattr(instance, name), "__func__", None) for name in method_names]
    return any(functions == [getattr(cls, name) for name in method_names] for cls in classes)


class _AlteringWrapperType(type):
    def __instancecheck__(cls, wrapper: Any) -> bool:
        base_env = wrapper.unwrapped
        is_builtin = type(base_env) is GoalEnv and _has_methods_of(base_env, (GoalEnv,), ENV_METHODS)
        return not (is_builtin and _has_methods_of(wrapper, TRANSPARENT_WRAPPERS, ENV_METHODS))


class _AlteringWrapper(metaclass=_AlteringWrapperType):
    """`isinstance` is true of any wrapper that may alter the task, or that wraps anything but a plain GoalEnv.

    `VecEnv.env_is_wrapped` applies `isinstance` to each wrapper, which is SB3's only way to inspect a subprocess's.
    """
