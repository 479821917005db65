"""`imwm compare`."""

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
from imwm_agents.training.config import MAX_STEP_COUNT
from imwm_agents.utils.files import expand_path
from imwm_agents.utils.validation import validate_integer
from imwm_envs.goal_env import DEFAULT_OFFSET


def run_compare(
    tasks: tuple[str, ...],
    /,
    methods: tuple[str, ...] = ("ppo", "sac", "her", "gcbc", "imwm"),
    minutes: float = 10,
    steps: int | None = None,
    goal_offset: int = DEFAULT_OFFSET,
    episodes: int = 200,
    curve_episodes: int = 30,
    seed: int = 0,
    device: DeviceFlag = "auto",
    cache: CacheFlag = DEFAULT_CACHE_DIRECTORY,
    parallel: ParallelFlags = DEFAULT_PARALLEL_OPTIONS,
    output_options: OutputFlags = DEFAULT_OUTPUT_OPTIONS,
) -> None:
    """Train baselines and IMWM, evaluate them and the pretrained agent on the same episodes, and write a report.

    :param tasks: Any of tworoom, reacher, pusht and cube.
    :param methods: Any of PPO and SAC on pixels, SAC with HER on states, goal-conditioned behavior cloning, and IMWM.
    :param minutes: The training time of each method but imwm.
    :param steps: The gradient steps of imwm, which also set its and gcbc's data. By default, those of `imwm train`.
    :param goal_offset: Demonstrator steps from the start to the goal. A small number gives an easy case.
    :param episodes: The number of evaluation episodes per method.
    :param curve_episodes: The number of episodes per point of a learning curve.
    :param seed: The training seed, and the first episode's seed.
    """
    validate_episode_range(episodes, seed, prefix="--")
    validate_integer("--curve-episodes", curve_episodes, 1, MAX_EPISODES)
    if steps is not None:
        validate_integer("--steps", steps, 1, MAX_STEP_COUNT)
    parallel.validate()
    command = format_command(
        "compare",
        run_compare,
        tasks=tasks,
        methods=methods,
        minutes=minutes,
        steps=steps,
        goal_offset=goal_offset,
        episodes=episodes,
        curve_episodes=curve_episodes,
        seed=seed,
        device=device,
    )

    from imwm_agents.experiments import baselines
    from imwm_agents.experiments.cache import CachedJobRunner

    budget = baselines.BaselineBudget(minutes, steps, curve_episodes)
    runner = CachedJobRunner(expand_path(cache), parallel.workers, parallel.ray, progress_bar=True)
    with reserve_output_directory(output_options, "comparison") as output_directory:
        report = baselines.compare(
            tasks,
            methods,
            budget,
            runner,
            output_directory,
            command,
            episodes=episodes,
            seed=seed,
            goal_offset=goal_offset,
            device=parallel.select_device(device),
        )
        report.show()
