"""A Markdown report with tables and figures."""

import io
import platform
import shlex
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import joblib
import rich
import torch
from matplotlib.figure import Figure
from rich.markdown import Markdown

from imwm_agents.evaluation.evaluator import get_library_versions
from imwm_agents.utils.files import PathLike, atomic_write, expand_path
from imwm_agents.utils.markdown import escape_separators, format_code_span, format_table
from imwm_envs import TASKS

# A colorblind-safe palette.
BLUE = "#0072B2"
RED = "#D55E00"
GREEN = "#009E73"
GRAY = "#555555"
COLORS = (BLUE, RED, GREEN, "#CC79A7", "#E69F00", "#56B4E9", GRAY)
REPORT_NAME = "README.md"


class MarkdownReport:
    """A report that starts with the command, the hardware and the library versions that produced it.

    :param tasks: the built-in tasks that it covers, in the order of a task table's columns.
    """

    def __init__(self, title: str, command: Sequence[str], tasks: Sequence[str], device: str = "cpu") -> None:
        self._tasks = tasks
        self._paragraphs = [f"# {title}"]
        self._figures: dict[str, bytes] = {}
        libraries = ", ".join(f"{name} {version}" for name, version in get_library_versions(*tasks).items())
        self.add_text(
            f"Written by {format_code_span(shlex.join(command))}\non {describe_hardware(device)}, with {libraries}."
        )

    def add_section(self, title: str, text: str) -> None:
        self._paragraphs += [f"## {title}", text]

    def add_text(self, text: str) -> None:
        self._paragraphs.append(text)

    def add_table(self, header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
        self.add_text(format_table(header, rows, escape_separators))

    def add_task_table(self, columns: Sequence[Mapping[str, Any]]) -> None:
        """Add a table with one column per task. Each column maps the rows' labels to their values."""
        rows = []
        for label in columns[0]:
            rows.append([label, *(column[label] for column in columns)])
        self.add_table(["", *(TASKS[task].title for task in self._tasks)], rows)

    def add_figure(self, name: str, figure: Figure, description: str) -> None:
        image_buffer = io.BytesIO()
        figure.savefig(image_buffer, format="png", dpi=110)
        self._figures[f"{name}.png"] = image_buffer.getvalue()
        self.add_text(f"![{description}]({name}.png)")

    @property
    def markdown(self) -> str:
        return "\n\n".join(self._paragraphs) + "\n"

    def show(self) -> None:
        """Print the headings and tables."""
        paragraphs = [paragraph for paragraph in self._paragraphs if paragraph.startswith(("#", "|"))]
        rich.print(Markdown("\n\n".join(paragraphs)))

    def write(self, output_directory: PathLike) -> None:
        """Write the figures, then README.md."""
        for name, content in {**self._figures, REPORT_NAME: self.markdown.encode()}.items():
            with atomic_write(expand_path(output_directory) / name) as temporary_path:
                temporary_path.write_bytes(content)


def describe_hardware(device: str) -> str:
    core_count = joblib.cpu_count()
    cpu_name = torch.cpu.get_capabilities().get("cpu_name") or platform.machine()
    cores = f"{core_count} {'core' if core_count == 1 else 'cores'} of {cpu_name}"
    return f"{torch.cuda.get_device_name()} and {cores}" if device.startswith("cuda") else f"{cores}, no GPU"


def create_subplots(
    column_count: int, row_count: int = 1, panel_size: tuple[float, float] = (2.9, 2.8), **options: Any
) -> tuple[Figure, Any]:
    """Create a figure and its 2D array of axes, without pyplot's global state.

    :param panel_size: the width and height of one panel, in inches.
    :param options: arguments of `Figure.subplots`.
    """
    panel_width, panel_height = panel_size
    figure = Figure((max(panel_width * column_count, 5), panel_height * row_count), layout="constrained")
    axes = figure.subplots(row_count, column_count, squeeze=False, **options)
    for panel in axes.flat:
        panel.spines[["top", "right"]].set_visible(False)
        panel.set_prop_cycle(color=COLORS)
    return figure, axes
