"""The report of `imwm validate`."""

import json
from collections.abc import Sequence
from dataclasses import fields
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from imwm_agents.evaluation.validation.validator import Estimate, Example, Validation
from imwm_agents.experiments.report import BLUE, GRAY, MarkdownReport, create_subplots
from imwm_agents.utils.files import atomic_write
from imwm_agents.utils.markdown import format_code_span

FORMAT = "imwm-validation"
VERSION = 1
JSON_NAME = "validation.json"
MAX_PLOTTED_INPUT_COUNT = 6
PLOTTED_COORDINATE_COUNT = 4


def write_report(
    validation: Validation, planner: str, command: Sequence[str], device: str, output_directory: Path
) -> MarkdownReport:
    """Write README.md with its figures, and the numbers as JSON."""
    report = MarkdownReport("Validation on recorded episodes", command, (), device)
    report.add_text(
        f"{validation.window_count:,} windows of {validation.step_count} steps, from "
        f"{len(validation.episode_indices):,} episodes that the agent was not trained on. Brackets hold 95% "
        "intervals, from a bootstrap over episodes. Agreement with recordings does not prove success in closed loop."
    )
    _add_action_section(report, validation, planner)
    _add_prediction_section(report, validation)
    report.add_section(
        "Rank of the recorded actions",
        f"Among the action chunks of {validation.candidate_count} windows, the fraction that each model prefers to the "
        "recorded one for reaching its goal. 0 is best, and 0.5 is chance.",
    )
    report.add_table(["Model", "Mean rank"], validation.ranks.items())
    with atomic_write(output_directory / JSON_NAME) as temporary_path:
        temporary_path.write_text(json.dumps(_serialize_validation(validation, planner), indent=2), encoding="utf-8")
    report.write(output_directory)
    return report


def _add_action_section(report: MarkdownReport, validation: Validation, planner: str) -> None:
    report.add_section(
        f"Action error of the {planner} planner",
        "The agent plans from a window's first frame to its last. The error is the root mean square difference from "
        f"the recorded action, in standard deviations, over the coordinates {validation.coordinates}.",
    )
    rows = [
        (name, error, validation.first_action_errors.get(name, ""))
        for name, error in validation.last_action_errors.items()
    ]
    report.add_table(["Prediction", "Last action", "First action"], rows)
    if validation.unscored_stds:
        stds = ", ".join(f"{index} ({std:.2g})" for index, std in validation.unscored_stds.items())
        report.add_table(["Not scored, with their standard deviations; --min-std 0 includes them"], [[stds]])
    figure, axes = create_subplots(1, panel_size=(9, 3.4))
    panel = axes[0, 0]
    width = 0.8 / len(validation.coordinate_errors)
    positions = np.arange(len(validation.coordinates))
    for index, (name, errors) in enumerate(validation.coordinate_errors.items()):
        panel.bar(positions - 0.4 + (index + 0.5) * width, errors, width, label=name)
    panel.set_xticks(positions, validation.coordinates)
    panel.set(xlabel="Action coordinate", ylabel="Error of the last action")
    figure.legend(loc="outside upper center", ncols=3, frameon=False, fontsize="small")
    report.add_figure("action-errors", figure, "The last action's error in each coordinate")
    report.add_figure("plans", _plot_plans(validation), "Planned and recorded actions")


def _plot_plans(validation: Validation) -> Figure:
    """For each example, the coordinates whose recorded actions move most."""
    column_count = min(PLOTTED_COORDINATE_COUNT, len(validation.coordinates))
    figure, axes = create_subplots(column_count, len(validation.examples), panel_size=(2.4, 1.8))
    for panels, example in zip(axes, validation.examples, strict=True):
        ranges = np.ptp(example.recorded_actions, axis=0)
        coordinates = sorted(sorted(validation.coordinates, key=ranges.__getitem__)[-column_count:])
        for panel, coordinate in zip(panels, coordinates, strict=True):
            panel.plot(example.recorded_actions[:, coordinate], color=GRAY, label="Recorded")
            panel.plot(example.planned_actions[:, coordinate], color=BLUE, label="Planned")
            panel.set_title(f"Coordinate {coordinate}", fontsize="small")
        panels[0].set_ylabel(_label_example(example), fontsize="small")
    figure.legend(*axes[0, 0].get_legend_handles_labels(), loc="outside upper center", ncols=2, frameon=False)
    figure.supxlabel("Step")
    return figure


def _add_prediction_section(report: MarkdownReport, validation: Validation) -> None:
    report.add_section(
        "Prediction error",
        "The world model's error along the recorded actions, from a single frame, in standard deviations of each "
        "input's features. Assuming no change gives the error after the slash.",
    )
    block_count = len(next(iter(validation.prediction_errors.values())))
    steps = [validation.step_count // block_count * (index + 1) for index in range(block_count)]
    rows = []
    for key, errors in validation.prediction_errors.items():
        cells = map("{:.2f} / {:.2f}".format, errors, validation.no_change_errors[key], strict=True)
        rows.append([format_code_span(key), *cells])
    report.add_table(["Input", *(f"{step} steps" for step in steps)], rows)
    keys = list(validation.prediction_errors)[:MAX_PLOTTED_INPUT_COUNT]
    figure, axes = create_subplots(len(keys))
    for panel, key in zip(axes[0], keys, strict=True):
        panel.plot(steps, validation.prediction_errors[key], "o-", color=BLUE, label="World model")
        panel.plot(steps, validation.no_change_errors[key], "o--", color=GRAY, label="No change")
        panel.set_title(key, fontsize="medium", parse_math=False)
        panel.set(xlabel="Steps ahead", ylim=(0, None), xticks=steps)
    axes[0, 0].set_ylabel("Error")
    axes[0, 0].legend(frameon=False)
    report.add_figure("prediction-errors", figure, "Prediction error by horizon")
    if validation.examples[0].predicted_frames is not None:
        report.add_text("The first camera in the windows where it changes most. The decoder has half its resolution.")
        report.add_figure("predicted-images", _plot_images(validation.examples, steps), "True and predicted images")


def _plot_images(examples: list[Example], steps: list[int]) -> Figure:
    height, width = examples[0].frames.shape[1:3]
    figure, axes = create_subplots(
        len(steps) + 1, 2 * len(examples), panel_size=(1.6, 1.6 * min(height / width, 2) + 0.1)
    )
    for panel in axes.flat:
        panel.set(xticks=[], yticks=[])
        panel.spines[:].set_visible(False)
    for (true_panels, predicted_panels), example in zip(axes.reshape(len(examples), 2, -1), examples, strict=True):
        assert example.predicted_frames is not None
        for panel, image in zip(
            [*true_panels, *predicted_panels[1:]], [*example.frames, *example.predicted_frames], strict=True
        ):
            channels = np.atleast_3d(image)
            panel.imshow(channels[..., :3] if channels.shape[2] >= 3 else channels[..., 0], "gray", vmin=0, vmax=255)
        true_panels[0].set_ylabel(_label_example(example), fontsize="small")
        predicted_panels[0].text(0.95, 0.5, "Predicted", ha="right", va="center")
    for panel, step in zip(axes[0], [0, *steps], strict=True):
        panel.set_title(f"+{step} steps", fontsize="small")
    return figure


def _label_example(example: Example) -> str:
    return f"Episode {example.episode_index}\nstep {example.step}"


def _serialize_validation(validation: Validation, planner: str) -> dict[str, object]:
    values = {field.name: getattr(validation, field.name) for field in fields(validation) if field.repr}
    for name, value in values.items():
        if isinstance(value, dict):
            values[name] = {key: item._asdict() if isinstance(item, Estimate) else item for key, item in value.items()}
    return {"format": FORMAT, "version": VERSION, "planner": planner, **values}
