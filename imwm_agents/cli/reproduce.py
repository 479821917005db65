"""`imwm reproduce`."""

from imwm_agents.cli.options import (
    DEFAULT_OUTPUT_OPTIONS,
    DEFAULT_PARALLEL_OPTIONS,
    CacheFlag,
    DeviceFlag,
    OutputFlags,
    ParallelFlags,
    format_command,
)
from imwm_agents.cli.outputs import DEFAULT_CACHE_DIRECTORY, reserve_output_directory
from imwm_agents.evaluation.protocol import MAX_EPISODES, validate_episode_range
from imwm_agents.utils.files import expand_path
from imwm_agents.utils.validation import validate_integer
from imwm_envs import TASKS

DEFAULT_ORACLE_EPISODES = {"tworoom": 50, "reacher": 20, "pusht": 12, "cube": 30}


def run_reproduce(
    agents: tuple[str, ...] = tuple(TASKS),
    /,
    experiments: tuple[str, ...] = ("grid", "ablation", "gate", "budget", "rank", "oracle", "plan"),
    cells: int = 12,
    episodes: int = 50,
    oracle_episodes: int | None = None,
    seed: int = 0,
    device: DeviceFlag = "auto",
    cache: CacheFlag = DEFAULT_CACHE_DIRECTORY,
    parallel: ParallelFlags = DEFAULT_PARALLEL_OPTIONS,
    output_options: OutputFlags = DEFAULT_OUTPUT_OPTIONS,
) -> None:
    """Run the paper's experiments, and write a directory with a report of the results beside the paper's.

    :param agents: Names of pretrained agents, or paths of saved ones; at most one per task.
    :param experiments: A subset of the default.
    :param cells: How many of the paper's 12 cells to run per task.
    :param episodes: The number of episodes per cell.
    :param oracle_episodes: The number of episodes with oracle dynamics per task. The default ranges from 12 on
        Push-T to 50 on Two-Room.
    :param seed: Selects the episodes.
    """
    validate_episode_range(episodes, seed, prefix="--")
    if oracle_episodes is not None:
        validate_integer("--oracle-episodes", oracle_episodes, 1, MAX_EPISODES)
    parallel.validate()
    command = format_command(
        "reproduce",
        run_reproduce,
        agents=agents,
        experiments=experiments,
        cells=cells,
        episodes=episodes,
        oracle_episodes=oracle_episodes,
        seed=seed,
        device=device,
    )

    from imwm_agents.experiments import reproduction
    from imwm_agents.experiments.cache import CachedJobRunner

    with reserve_output_directory(output_options, "reproduction") as output_directory:
        study = reproduction.Study(
            agents,
            CachedJobRunner(expand_path(cache), parallel.workers, parallel.ray, progress_bar=True),
            cells=cells,
            episodes=episodes,
            oracle_episodes={task: oracle_episodes or default for task, default in DEFAULT_ORACLE_EPISODES.items()},
            seed=seed,
            device=parallel.select_device(device),
        )
        report = reproduction.reproduce(study, experiments, command)
        report.write(output_directory)
        report.show()
