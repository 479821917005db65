"""Success rates: the main grid, the ablations and the budget sweep."""

from collections import Counter
from dataclasses import replace
from itertools import product

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from imwm_agents.evaluation.results import Result
from imwm_agents.experiments.report import BLUE, GRAY, GREEN, RED, MarkdownReport, create_subplots
from imwm_agents.experiments.reproduction import paper_results
from imwm_agents.experiments.reproduction.paper_results import format_with_paper_value
from imwm_agents.experiments.reproduction.study import Study, Variant
from imwm_agents.planning.config import PlannerConfig
from imwm_agents.planning.gate import Gate
from imwm_agents.planning.recipe import FALLBACK, INTUITION_DOMINANT, TRUSTED_HYBRID, Recipe
from imwm_envs import TASKS

BASELINE = "World model only"
IMWM = "IMWM"
ITERATION_FACTORS = (0.5, 1, 2)  # of the planner's num_iterations
SAMPLE_FACTORS = (0.1, 1 / 3, 1, 2)  # of its num_samples


def get_main_variants(study: Study) -> dict[str, PlannerConfig]:
    return {BASELINE: replace(study.planner, recipe=FALLBACK), IMWM: study.planner}


def scale_search(config: PlannerConfig, sample_factor: float, iteration_factor: float) -> PlannerConfig:
    """Multiply the samples and the iterations, with a constant fraction of elites."""
    sample_count = max(round(sample_factor * config.num_samples), 2)
    return replace(
        config,
        num_samples=sample_count,
        num_iterations=round(iteration_factor * config.num_iterations),
        num_elites=max(round(sample_count * config.num_elites / config.num_samples), 2),
    )


def run_grid_experiment(study: Study, report: MarkdownReport) -> None:
    variants: dict[str, Variant] = {**get_main_variants(study), "random": "random", "nothing": "nothing"}
    results = study.evaluate_variants(variants, "Grid")
    columns = []
    figure, (axes,) = create_subplots(len(study.tasks))
    for task, panel in zip(study.tasks, axes, strict=True):
        imwm = results[IMWM, task]
        baseline = results[BASELINE, task]
        imwm_rates = _compute_cell_percentages(imwm, study.episodes)
        baseline_rates = _compute_cell_percentages(baseline, study.episodes)
        difference = imwm.versus(baseline, study.episodes)
        columns.append(
            {
                "IMWM, mean ± SD over cells": format_with_paper_value(
                    _format_mean_std(imwm_rates), paper_results.IMWM[task]
                ),
                BASELINE: format_with_paper_value(_format_mean_std(baseline_rates), paper_results.BASELINE[task]),
                "Difference": format_with_paper_value(difference, paper_results.DIFFERENCE[task]),
                "IMWM, all episodes": imwm.success.format_interval(),
                "Solved at the start": imwm.rates["solved_at_start"].format_interval(),
                "IMWM on unsolved starts": imwm.rates["success_on_the_rest"].format_interval(),
                "Random actions": results["random", task].success.format_interval(),
                "Zero actions": results["nothing", task].success.format_interval(),
            }
        )
        _plot_cells(panel, baseline_rates, imwm_rates)
        panel.set_title(TASKS[task].title)
    axes[0].set_ylabel("IMWM, %")
    report.add_section("IMWM and the world model alone (Table 2, Figure 8)", "The gate's pre-pass runs in each cell.")
    report.add_task_table(columns)
    report.add_figure("cells", figure, "Each cell's success with and without intuition")
    report.add_text("Green cells are wins, gray ones ties and red ones losses. A marker's area counts the cells at it.")


def run_ablation_experiment(study: Study, report: MarkdownReport) -> None:
    def fix_recipe(recipe: Recipe) -> PlannerConfig:
        return replace(study.planner, recipe=recipe)

    def disable_retrieval(gate: Gate) -> PlannerConfig:
        return fix_recipe(replace(gate.recipe, retrieval=False))

    ablations: dict[str, Variant] = {
        "Retrieval off, intuition only": fix_recipe(Recipe("intuition only", 1, 0, retrieval=False)),
        "Retrieval off, world model only": fix_recipe(FALLBACK),
        "Retrieval off, the gate's weights": disable_retrieval,
        "Retrieval on, intuition only": fix_recipe(Recipe("intuition only", 1, 0, retrieval=True)),
        "Retrieval on, world model only": fix_recipe(replace(FALLBACK, retrieval=True)),
        "Always the trusted hybrid": fix_recipe(TRUSTED_HYBRID),
        "Always intuition-dominant": fix_recipe(INTUITION_DOMINANT),
        "Always the fallback": fix_recipe(FALLBACK),
    }
    imwm_name = "IMWM, by the gate"
    variants = ablations | {imwm_name: study.planner}
    results = study.evaluate_variants(variants, "Ablations")
    rate_columns = []
    difference_columns = []
    for task in study.tasks:
        rates = {name: results[name, task].success.format_interval() for name in variants}
        rate_columns.append(paper_results.add_paper_values(rates, paper_results.SUCCESS, task))
        imwm = results[imwm_name, task]
        difference_columns.append({name: imwm.versus(results[name, task], study.episodes) for name in ablations})
    report.add_section("Retrieval, the cost and fixed recipes (Tables 3 and 4)", "Success over all cells:")
    report.add_task_table(rate_columns)
    report.add_text("IMWM minus each variant:")
    report.add_task_table(difference_columns)


def run_budget_experiment(study: Study, report: MarkdownReport) -> None:
    variants = {}
    for method, config in get_main_variants(study).items():
        for factors in product(SAMPLE_FACTORS, ITERATION_FACTORS):
            scaled_config = scale_search(config, *factors)
            variants[method, scaled_config.num_samples, scaled_config.num_iterations] = scaled_config
    sample_counts = [scale_search(study.planner, factor, 1).num_samples for factor in SAMPLE_FACTORS]
    iteration_counts = [scale_search(study.planner, 1, factor).num_iterations for factor in ITERATION_FACTORS]
    results = study.evaluate_variants(variants, "Budgets", cell_count=1)
    percentages = {(task, *key): 100 * result.success.proportion for (key, task), result in results.items()}

    columns = []
    for task in study.tasks:
        column = {"The gate's recipe in this cell": study.gates[task, study.cells[0]].recipe.name}
        for sample_count, iteration_count in product(sample_counts, iteration_counts):
            baseline_rate = percentages[task, BASELINE, sample_count, iteration_count]
            imwm_rate = percentages[task, IMWM, sample_count, iteration_count]
            column[f"{sample_count} samples, {iteration_count} iterations"] = format_with_paper_value(
                f"{baseline_rate:.0f} → {imwm_rate:.0f}",
                paper_results.BUDGET.get((task, sample_count, iteration_count)),
            )
        columns.append(column)
    margin = 196 * (0.85 * 0.15 / study.episodes) ** 0.5  # the normal approximation, in %
    report.add_section(
        "The solver's budget (Table 13)",
        f"World model only → IMWM, on the first cell. With {study.episodes} episodes, an interval is about "
        f"±{margin:.0f} at 85%. The paper varies only the iterations. Here the samples vary too, with a constant "
        "fraction of elites. Where the gate selects the fallback, the two methods are identical.",
    )
    report.add_task_table(columns)
    figure = _plot_budgets(study.tasks, percentages, sample_counts, iteration_counts)
    report.add_figure("budget", figure, "Success by the number of samples")


def _plot_cells(panel: Axes, baseline_rates: np.ndarray, imwm_rates: np.ndarray) -> None:
    for (baseline_rate, imwm_rate), cell_count in Counter(zip(baseline_rates, imwm_rates, strict=True)).items():
        color = {1: GREEN, 0: GRAY, -1: RED}[np.sign(imwm_rate - baseline_rate)]
        panel.scatter(baseline_rate, imwm_rate, 30 * cell_count, color, alpha=0.8, clip_on=False)
    limits = (min(90, baseline_rates.min() - 4, imwm_rates.min() - 4), 102)
    panel.axline((100, 100), slope=1, color="lightgray", zorder=0)
    panel.set(xlabel="World model only, %", xlim=limits, ylim=limits, aspect="equal")


def _plot_budgets(
    tasks: list[str],
    percentages: dict[tuple[str, str, int, int], float],
    sample_counts: list[int],
    iteration_counts: list[int],
) -> Figure:
    figure, (axes,) = create_subplots(len(tasks), panel_size=(2.9, 3.2), sharey=True)
    for task, panel in zip(tasks, axes, strict=True):
        for method, color, line_width in ((BASELINE, RED, 2.6), (IMWM, BLUE, 1.1)):  # both lines show in a tie
            for iteration_count, line_style in zip(iteration_counts, (":", "-", "--"), strict=True):
                rates = [percentages[task, method, sample_count, iteration_count] for sample_count in sample_counts]
                label = f"{method}, {iteration_count} iterations"
                panel.plot(sample_counts, rates, line_style, marker=".", color=color, linewidth=line_width, label=label)
        panel.set(title=TASKS[task].title, xlabel="Samples", xscale="log")
        panel.set_xticks(sample_counts, list(map(str, sample_counts)))
        panel.minorticks_off()
    axes[0].set_ylabel("Success, %")
    figure.legend(*axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=2, fontsize=8, frameon=False)
    return figure


def _compute_cell_percentages(result: Result, cell_size: int) -> np.ndarray:
    return 100 * np.reshape([outcome.success for outcome in result.outcomes], (-1, cell_size)).mean(axis=1)


def _format_mean_std(values: np.ndarray) -> str:
    return f"{values.mean():.1f} ± {values.std(ddof=1):.1f}" if len(values) > 1 else f"{values[0]:.1f}"
