"""`imwm evaluate`."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import rich

from imwm_agents.cli.options import (
    DEFAULT_OUTPUT_OPTIONS,
    DEFAULT_PARALLEL_OPTIONS,
    CameraFlag,
    ChallengeFlag,
    DeviceFlag,
    EpisodeSeedFlag,
    GoalOffsetFlag,
    ImageGoalOnlyFlag,
    OutputFlags,
    ParallelFlags,
    ParallelOptions,
    PlannerFlag,
    validate_camera_flag,
)
from imwm_agents.cli.outputs import reserve_output_file
from imwm_agents.evaluation.protocol import Protocol, validate_episode_range
from imwm_envs.goal_env import DEFAULT_OFFSET, validate_success_rule
from imwm_envs.registry import validate_visuals

if TYPE_CHECKING:
    from imwm_agents.evaluation.results import Result
    from imwm_agents.policy import IMWMPolicy


def run_evaluate(
    agent: str,
    /,
    planner: PlannerFlag = "paper",
    episodes: int = 200,
    seed: EpisodeSeedFlag = 0,
    allow_solved_start: bool = False,
    goal_offset: GoalOffsetFlag = DEFAULT_OFFSET,
    challenge: ChallengeFlag = None,
    success_rule: str = "standard",
    action_noise: float = 0.0,
    camera: CameraFlag = None,
    image_goal_only: ImageGoalOnlyFlag = False,
    visuals: str | None = None,
    dataset: str | None = None,
    device: DeviceFlag = "auto",
    parallel: ParallelFlags = DEFAULT_PARALLEL_OPTIONS,
    output_options: OutputFlags = DEFAULT_OUTPUT_OPTIONS,
) -> None:
    """Measure an agent's success on episodes that it was not trained on, and write the result as JSON.

    :param agent: tworoom, reacher, pusht, cube, or the path of a saved agent.
    :param episodes: The number of episodes.
    :param allow_solved_start: Keep starts that already satisfy their goal, as the paper does.
    :param success_rule: standard, or strict: smaller tolerances that must be met for consecutive steps.
    :param action_noise: Noise on each executed action, in standard deviations of the demonstrations' actions.
    :param visuals: The render style: portable or reference. By default, the one that the agent was trained on.
    :param dataset: Sample the starts and goals from this file's held-out episodes, as the paper does.
    """
    validate_success_rule(success_rule, challenge)
    rule_suffix = "-strict" if success_rule == "strict" else ""
    default_name = (
        f"{Path(agent).stem}-{planner}{rule_suffix}{format_image_suffix(visuals, camera, image_goal_only)}.json"
    )
    with reserve_output_file(output_options, default_name) as path:
        _, result = evaluate_checkpoint(
            agent,
            planner=planner,
            episodes=episodes,
            seed=seed,
            device=device,
            parallel=parallel,
            dataset=dataset,
            goal_offset=goal_offset,
            allow_solved_start=allow_solved_start,
            challenge=challenge,
            success_rule=success_rule,
            action_noise=action_noise,
            camera=camera,
            image_goal_only=image_goal_only,
            visuals=visuals,
        )
        result.save(path)


def format_image_suffix(visuals: str | None, camera: str | None, image_goal_only: bool = False) -> str:
    """Validate the flags, and return the suffix that they add to a default file name."""
    if visuals is not None:
        validate_visuals(visuals)
    validate_camera_flag(camera)
    goal_name = "image-goal" if image_goal_only else None
    return "".join(f"-{name}" for name in (visuals, camera, goal_name) if name)


def evaluate_checkpoint(
    agent: str,
    *,
    planner: str,
    episodes: int,
    seed: int,
    device: str,
    parallel: ParallelOptions,
    dataset: str | None = None,
    visuals: str | None = None,
    **protocol_fields: Any,
) -> tuple[IMWMPolicy, Result]:
    """Load an agent, evaluate it on its built-in task, and print the result."""
    validate_episode_range(episodes, seed, prefix="--")
    parallel.validate()

    from imwm_agents.evaluation.evaluator import evaluate
    from imwm_agents.policy import IMWMPolicy

    policy = IMWMPolicy.load(agent, parallel.select_device(device), planner=planner)
    task = policy.metadata.task
    if task is None:
        raise ValueError(f"{agent} is not for a built-in task. Call imwm_agents.evaluate with its environment.")
    result = evaluate(
        policy,
        Protocol(task, visuals=visuals, **protocol_fields),
        episodes,
        seed=seed,
        dataset=dataset,
        name=agent,
        workers=parallel.workers,
        ray=parallel.ray,
        progress_bar=True,
    )
    rich.print(result.table())
    return policy, result
