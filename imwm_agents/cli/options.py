"""The flags that several commands share."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import tyro

from imwm_agents.utils.files import expand_path
from imwm_agents.utils.parallel import validate_workers
from imwm_envs import CAMERA_PRESETS, TASKS
from imwm_envs.camera.config import get_camera_config


@dataclass(frozen=True)
class OutputOptions:
    """Where the command writes."""

    output: Path | None = None
    """The path to write. By default, a new one in runs/."""
    overwrite: bool = False
    """Replace the output if it exists."""

    def __post_init__(self) -> None:
        if self.output is not None:
            object.__setattr__(self, "output", expand_path(self.output))


@dataclass(frozen=True)
class ParallelOptions:
    """Where the jobs run. Results do not depend on it."""

    workers: int = -1
    """The number of processes; -1 means one per core."""
    ray: str | None = None
    """The address of a Ray cluster that runs the jobs, or auto."""

    def select_device(self, device: str) -> str:
        """Resolve "auto" to the CPU on a cluster, whose jobs get no GPU."""
        return "cpu" if self.ray and device == "auto" else device

    def validate(self) -> None:
        validate_workers(self.workers, "--workers")


DEFAULT_OUTPUT_OPTIONS = OutputOptions()
DEFAULT_PARALLEL_OPTIONS = ParallelOptions()

OutputFlags = Annotated[OutputOptions, tyro.conf.OmitArgPrefixes, tyro.conf.arg(name="output")]
ParallelFlags = Annotated[ParallelOptions, tyro.conf.OmitArgPrefixes, tyro.conf.arg(name="parallel")]
DeviceFlag = Annotated[str, tyro.conf.arg(help="auto, cpu or cuda.")]
PlannerFlag = Annotated[str, tyro.conf.arg(help="paper, fast or world-model.")]
EpisodeSeedFlag = Annotated[int, tyro.conf.arg(help="The first episode's seed. Episode i has seed + i.")]
CacheFlag = Annotated[Path, tyro.conf.arg(help="The directory of finished jobs, from which the same command resumes.")]
GoalOffsetFlag = Annotated[
    int | None,
    tyro.conf.arg(
        help="Demonstrator steps from the start to the goal; the agent gets twice as many. None samples the goal "
        "independently of the start and allows 300 steps, which requires --planner fast."
    ),
]
ChallengeFlag = Annotated[
    str | None, tyro.conf.arg(help="A published task: classic on Push-T; ogbench, or ogbench-1 to ogbench-5, on Cube.")
]
CameraFlag = Annotated[
    str | None,
    tyro.conf.arg(help=f"A preset that perturbs every camera's images in each episode: {', '.join(CAMERA_PRESETS)}."),
]
CamerasFlag = Annotated[
    tuple[str, ...] | None,
    tyro.conf.arg(help="Cube's cameras: front, wrist or both. The first is `observation`. By default, front alone."),
]
ProprioFlag = Annotated[bool, tyro.conf.arg(help="Include Cube's six arm joint angles and its gripper's opening.")]
ImageGoalOnlyFlag = Annotated[
    bool, tyro.conf.arg(help="Give the agent the first camera's goal image, and no goal for any further input.")
]


def validate_camera_flag(camera: str | None) -> None:
    if any(camera in task.cameras for task in TASKS.values()):
        raise ValueError(
            f"--camera takes a perturbation preset such as 'all', got the camera name {camera!r}. "
            f"Use --cameras {camera} to collect from that camera; an evaluation uses the agent's own cameras."
        )
    if camera is not None:
        get_camera_config(camera)


def format_command(name: str, function: Callable[..., None], **arguments: Any) -> list[str]:
    """Return the command line that passes `arguments` to `function`, without those that have their default."""
    parameters = inspect.signature(function).parameters
    words = ["imwm", name]
    for parameter_name, value in arguments.items():
        parameter = parameters[parameter_name]
        if value == parameter.default:
            continue
        if parameter.kind is not parameter.POSITIONAL_ONLY:
            words.append(f"--{parameter_name.replace('_', '-')}")
        words += map(str, value if isinstance(value, tuple) else [value])
    return words
