"""`imwm demo`."""

from pathlib import Path

from imwm_agents.cli.evaluate import evaluate_checkpoint, format_image_suffix
from imwm_agents.cli.options import (
    DEFAULT_OUTPUT_OPTIONS,
    CameraFlag,
    ChallengeFlag,
    DeviceFlag,
    EpisodeSeedFlag,
    GoalOffsetFlag,
    ImageGoalOnlyFlag,
    OutputFlags,
    ParallelOptions,
    PlannerFlag,
)
from imwm_agents.cli.outputs import reserve_output_file
from imwm_envs.goal_env import DEFAULT_OFFSET

MAX_ANIMATED_EPISODES = 8


def run_demo(
    agents: tuple[str, ...] = ("pusht",),
    /,
    planner: PlannerFlag = "paper",
    episodes: int = 8,
    seed: EpisodeSeedFlag = 0,
    goal_offset: GoalOffsetFlag = DEFAULT_OFFSET,
    challenge: ChallengeFlag = None,
    camera: CameraFlag = None,
    image_goal_only: ImageGoalOnlyFlag = False,
    device: DeviceFlag = "auto",
    output_options: OutputFlags = DEFAULT_OUTPUT_OPTIONS,
) -> None:
    """Run agents, print the gate's recipe and the success rate, and write an animated GIF.

    :param agents: tworoom, reacher, pusht, cube, or the path of a saved agent. Several share one animation.
    :param episodes: The number of episodes per agent. The animation shows at most eight in total.
    """
    if not 1 <= len(agents) <= MAX_ANIMATED_EPISODES:
        raise ValueError(f"demo requires 1 to {MAX_ANIMATED_EPISODES} agents, got {len(agents)}.")
    default_name = f"{Path(agents[0]).stem}-demo{format_image_suffix(None, camera, image_goal_only)}.gif"
    with reserve_output_file(output_options, default_name) as path:
        evaluations = [
            evaluate_checkpoint(
                agent,
                planner=planner,
                episodes=episodes,
                seed=seed,
                device=device,
                parallel=ParallelOptions(workers=1),
                goal_offset=goal_offset,
                challenge=challenge,
                camera=camera,
                image_goal_only=image_goal_only,
            )
            for agent in agents
        ]

        from imwm_agents.evaluation.animation import render_episode, write_animation

        animations = []
        for policy, result in evaluations:
            outcomes = result.outcomes[: MAX_ANIMATED_EPISODES // len(agents)]
            animations += [render_episode(policy, outcome, camera, image_goal_only) for outcome in outcomes]
        write_animation(path, animations)
