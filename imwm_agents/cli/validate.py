"""`imwm validate`."""

from pathlib import Path

from imwm_agents.cli.options import DEFAULT_OUTPUT_OPTIONS, DeviceFlag, OutputFlags, PlannerFlag, format_command
from imwm_agents.cli.outputs import reserve_output_directory


def run_validate(
    agent: str,
    /,
    demos: str,
    image_key: str | None = None,
    planner: PlannerFlag = "fast",
    windows: int = 500,
    min_std: float | None = None,
    device: DeviceFlag = "auto",
    output_options: OutputFlags = DEFAULT_OUTPUT_OPTIONS,
) -> None:
    """Compare an agent's plans and predictions with recorded episodes that it was not trained on, and write a report.

    :param agent: The path of a saved agent, or the name of a pretrained one.
    :param demos: A dataset in any format that `imwm train` reads.
    :param image_key: The dataset's name of the first camera. By default, the one that the agent was trained with.
    :param windows: The largest number of start frames, spread evenly over the episodes.
    :param min_std: Score the action coordinates whose standard deviation exceeds this. By default, a tenth of the
        varying coordinates' median.
    """
    options = {"image_key": image_key, "planner": planner, "windows": windows, "min_std": min_std, "device": device}
    command = format_command("validate", run_validate, agent=agent, demos=demos, **options)

    from imwm_agents.evaluation.validation.validator import validate
    from imwm_agents.experiments.validation_report import write_report
    from imwm_agents.policy import IMWMPolicy

    with reserve_output_directory(output_options, f"{Path(agent).stem}-validation") as output_directory:
        policy = IMWMPolicy.load(agent, device, planner=planner)
        validation = validate(policy, demos, image_key=image_key, windows=windows, min_std=min_std, progress_bar=True)
        print(f"{validation.window_count:,} windows from {len(validation.episode_indices):,} held-out episodes")
        write_report(validation, planner, command, str(policy.device), output_directory).show()
