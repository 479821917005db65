"""Success against planning time for each solver, with the paper's planner.

    python tests/benchmarks/solvers.py --tasks pusht --iterations 3 10 30 --figure docs/solvers.png

Each worker plans on one core.
"""

from pathlib import Path

import numpy as np
import tyro
from matplotlib.ticker import LogLocator, NullFormatter
from timing import print_row

from imwm_agents import IMWMPolicy, PlannerConfig, Protocol, evaluate
from imwm_agents.evaluation.protocol import sample_episode_starts
from imwm_agents.experiments.report import create_subplots
from imwm_agents.planning.config import SOLVER_NAMES
from imwm_envs import TASKS


def plot_curves(panel, results):
    for solver, solver_results in results.items():
        rates = np.array(
            [[result.success.proportion, result.success.low, result.success.high] for result in solver_results]
        )
        middle, low, high = 100 * rates.T
        milliseconds = [1000 * result.planning_seconds for result in solver_results]
        panel.errorbar(milliseconds, middle, np.abs([middle - low, high - middle]), marker="o", capsize=2, label=solver)
    panel.set(xscale="log", xlabel="Planning time per episode, ms", ylabel="Success, %")
    panel.xaxis.set(major_locator=LogLocator(subs=(1, 2, 5)), major_formatter="{x:g}", minor_formatter=NullFormatter())
    panel.legend()


def main(
    tasks: tuple[str, ...] = ("pusht",),
    solvers: tuple[str, ...] = SOLVER_NAMES,
    iterations: tuple[int, ...] = (3, 10, 30),
    episodes: int = 200,
    seed: int = 0,
    workers: int = -1,
    figure: Path | None = None,
):
    """Print one row per task, solver and number of iterations. Differences are to the first solver's."""
    plot, (panels,) = create_subplots(len(tasks), 1, panel_size=(5.5, 3.5))
    print_row("Task", "Solver", "Iterations", "Success", "Difference", "ms per episode")
    for task, panel in zip(tasks, panels, strict=True):
        protocol = Protocol(task, floors=False)
        starts = sample_episode_starts(protocol, range(seed, seed + episodes))
        results = {solver: [] for solver in solvers}
        for solver in solvers:
            for index, iteration_count in enumerate(iterations):
                policy = IMWMPolicy.load(
                    task, "cpu", planner=PlannerConfig(solver=solver, num_iterations=iteration_count)
                )
                result = evaluate(policy, protocol, starts, workers=workers)
                results[solver].append(result)
                difference = result.versus(results[solvers[0]][index])
                print_row(task, solver, iteration_count, result.success, difference, 1000 * result.planning_seconds)
        plot_curves(panel, results)
        panel.set_title(TASKS[task].title)
    if figure is not None:
        plot.savefig(figure, dpi=110)


if __name__ == "__main__":
    tyro.cli(main)
