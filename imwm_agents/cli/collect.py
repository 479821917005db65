"""`imwm collect`."""

from imwm_agents.cli.options import (
    DEFAULT_OUTPUT_OPTIONS,
    DEFAULT_PARALLEL_OPTIONS,
    CameraFlag,
    CamerasFlag,
    OutputFlags,
    ParallelFlags,
    ProprioFlag,
    validate_camera_flag,
)
from imwm_agents.cli.outputs import get_work_directory, reserve_output_file
from imwm_agents.evaluation.protocol import MAX_SEED
from imwm_agents.training.config import TASK_DEFAULTS
from imwm_agents.utils.validation import validate_integer
from imwm_envs import task_name
from imwm_envs.registry import parse_cameras, validate_proprio

# The pretrained agents and `imwm train` use seed 0, and repeated runs usually use 1, 2, 3...
DEFAULT_SEED = 1000


def run_collect(
    task: str,
    /,
    episodes: int | None = None,
    visuals: str = "portable",
    cameras: CamerasFlag = None,
    proprio: ProprioFlag = False,
    camera: CameraFlag = None,
    seed: int = DEFAULT_SEED,
    parallel: ParallelFlags = DEFAULT_PARALLEL_OPTIONS,
    output_options: OutputFlags = DEFAULT_OUTPUT_OPTIONS,
) -> None:
    """Record a task's demonstrator into an HDF5 file.

    :param task: tworoom, reacher, pusht or cube.
    :param episodes: The number of episodes. By default, as many as `imwm train` collects.
    :param visuals: portable or reference.
    :param seed: Determines the episodes. The default gives episodes that no pretrained agent was trained on.
    """
    task = task_name(task)
    parallel.validate()
    validate_integer("--seed", seed, 0, MAX_SEED)
    validate_camera_flag(camera)
    cameras = parse_cameras(task, cameras)
    validate_proprio(task, proprio)

    from imwm_agents import data
    from imwm_agents.data.collection import MAX_EPISODES, format_input_suffix

    if episodes is None:
        episodes = TASK_DEFAULTS[task].episodes
    validate_integer("--episodes", episodes, 1, MAX_EPISODES)
    suffix = format_input_suffix(cameras, proprio)
    work_directory = get_work_directory(output_options, "collect", task + suffix, episodes, visuals, seed, camera)
    default_name = f"{task}-demos{suffix}-{camera}.h5" if camera else f"{task}-demos{suffix}.h5"
    with reserve_output_file(output_options, default_name, work_directory) as path:
        data.collect(
            task,
            path,
            episodes,
            visuals=visuals,
            cameras=cameras,
            proprio=proprio,
            camera=camera,
            seed=seed,
            workers=parallel.workers,
            ray=parallel.ray,
            progress_bar=True,
            workspace=work_directory,
        )
