"""The table of built-in tasks."""

import pkgutil
from collections.abc import Sequence
from importlib.util import find_spec
from typing import NamedTuple

import gymnasium as gym

from imwm_envs.simulator import Simulator

INSTALL_COMMAND = "pip install --no-deps ogbench dm-control"


class Task(NamedTuple):
    """A built-in task. Its simulators are import paths, so that a task loads only its own physics engine."""

    env_id: str
    portable: str
    """The simulator for `visuals="portable"`."""
    reference: str
    """The simulator for `visuals="reference"`."""
    title: str
    libraries: tuple[str, ...]
    """The distributions that determine its physics. Each has a module of the same name."""
    cameras: tuple[str, ...] = ()
    """The names that `cameras` accepts, the default first. Empty for a task with only one camera."""
    has_proprio: bool = False


TASKS = {
    "tworoom": Task(
        "imwm/TwoRoom-v0",
        "imwm_envs.tasks.tworoom:TwoRoom",
        "imwm_envs.tasks.tworoom:ReferenceTwoRoom",
        "Two-Room",
        (),
    ),
    "reacher": Task(
        "imwm/Reacher-v0",
        "imwm_envs.tasks.reacher:Reacher",
        "imwm_envs.tasks.reacher:ReferenceReacher",
        "Reacher",
        ("mujoco", "dm_control"),
    ),
    "pusht": Task(
        "imwm/PushT-v0",
        "imwm_envs.tasks.pusht:PushT",
        "imwm_envs.tasks.pusht_reference:ReferencePushT",
        "Push-T",
        ("pymunk",),
    ),
    "cube": Task(
        "imwm/Cube-v0",
        "imwm_envs.tasks.cube:Cube",
        "imwm_envs.tasks.cube:ReferenceCube",
        "Cube",
        ("mujoco", "dm_control", "ogbench"),
        cameras=("front", "wrist"),
        has_proprio=True,
    ),
}


def task_name(text: str) -> str:
    """Return the key in `TASKS` for a spelling such as "Push-T"."""
    name = text.lower().replace("-", "").replace("_", "")
    if name not in TASKS:
        raise ValueError(f"Unknown task {text!r}; expected one of {', '.join(TASKS)}.")
    return name


def validate_visuals(visuals: str) -> None:
    if visuals not in ("portable", "reference"):
        raise ValueError(f"visuals must be 'portable' or 'reference', got {visuals!r}.")


def parse_cameras(task: str, cameras: Sequence[str] | None) -> tuple[str, ...] | None:
    """Validate a task's `cameras` argument, and return it as a tuple, or None for the default camera alone."""
    if cameras is None:
        return None
    entry = TASKS[task_name(task)]
    if not entry.cameras:
        raise ValueError(f"{entry.title} has one camera, so cameras must be None, got {cameras!r}. Cube has several.")
    if not isinstance(cameras, list | tuple) or not cameras or any(name not in entry.cameras for name in cameras):
        raise ValueError(
            f"cameras must be a non-empty tuple of names from {entry.cameras}, got {cameras!r}. "
            "A perturbation preset belongs to the argument `camera` (--camera)."
        )
    if len(set(cameras)) < len(cameras):
        raise ValueError(f"cameras must not repeat a name, got {cameras!r}.")
    return None if tuple(cameras) == entry.cameras[:1] else tuple(cameras)


def validate_proprio(task: str, proprio: bool) -> None:
    if not isinstance(proprio, bool):
        raise ValueError(f"proprio must be a bool, got {proprio!r}.")
    entry = TASKS[task_name(task)]
    if proprio and not entry.has_proprio:
        raise ValueError(f"{entry.title} has no proprioception, so proprio must be False, got True. Cube has it.")


def make_simulator(task: str, visuals: str = "portable") -> Simulator:
    validate_visuals(visuals)
    entry = TASKS[task_name(task)]
    if missing_libraries := [name for name in entry.libraries if find_spec(name) is None]:
        raise gym.error.DependencyNotInstalled(
            f"{entry.title} requires {' and '.join(missing_libraries)}. Run: {INSTALL_COMMAND}"
        )
    return pkgutil.resolve_name(getattr(entry, visuals))()
