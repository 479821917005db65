"""The gate's diagnostics in each cell, and the recipes that they select."""

from collections import Counter
from dataclasses import replace

from matplotlib.axes import Axes

from imwm_agents.experiments.report import MarkdownReport, create_subplots
from imwm_agents.experiments.reproduction import paper_results
from imwm_agents.experiments.reproduction.study import Study
from imwm_agents.planning.gate import INV_THRESHOLD, LAG_THRESHOLD
from imwm_agents.planning.recipe import FALLBACK, INTUITION_DOMINANT, TRUSTED_HYBRID
from imwm_envs import TASKS


def run_gate_experiment(study: Study, report: MarkdownReport) -> None:
    variants = {"discrete": study.planner, "continuous": replace(study.planner, continuous_weights=True)}
    results = study.evaluate_variants(variants, "Continuous weights")
    figure, ((panel,),) = create_subplots(1, panel_size=(6.5, 4))
    columns = []
    for task in study.tasks:
        gates = [study.gates[task, cell] for cell in study.cells]
        r_inv = [gate.r_inv for gate in gates]
        r_lag = [gate.r_lag for gate in gates]
        recipe_counts = Counter(gate.recipe.name for gate in gates).most_common()
        continuous_recipes = [gate.continuous_recipe for gate in gates]
        continuous_result = results["continuous", task]
        column = {
            "r_inv": _format_range(r_inv, sign="+"),
            "r_lag": _format_range(r_lag, sign="+"),
            "Minimum margin of r_inv": f"{min(abs(value - INV_THRESHOLD) for value in r_inv):.3f}",
            "Minimum margin of r_lag": f"{min(abs(value - LAG_THRESHOLD) for value in r_lag):.3f}",
            "Recipe": ", ".join(f"{name} in {count}" for name, count in recipe_counts),
            "conc": _format_range([gate.concentration for gate in gates], sign="+"),
            "Continuous intuition weight": _format_range([recipe.intuition_weight for recipe in continuous_recipes]),
            "Continuous rollout weight": _format_range([recipe.rollout_weight for recipe in continuous_recipes]),
            "Success with continuous weights": continuous_result.success.format_interval(),
            "Continuous minus discrete weights": continuous_result.versus(results["discrete", task], study.episodes),
        }
        columns.append(paper_results.add_paper_values(column, paper_results.GATE, task))
        panel.scatter(r_inv, r_lag, label=TASKS[task].title, alpha=0.8)
    _plot_decision_regions(panel)
    report.add_section(
        "The gate (Tables 8 and 11, Figure 6, appendix C.10)",
        "Ranges are over the cells. A margin is a diagnostic's distance from its threshold. The continuous weights "
        "use the paper's thresholds on conc, which it fitted to its own models.",
    )
    report.add_task_table(columns)
    report.add_figure("routing", figure, "Each cell in the plane of the two diagnostics")


def _plot_decision_regions(panel: Axes) -> None:
    left = min(panel.get_xlim()[0], -1)
    right = max(panel.get_xlim()[1], 1.5)
    bottom = min(panel.get_ylim()[0], -0.25)
    panel.axvline(INV_THRESHOLD, color="gray", linewidth=1)
    panel.hlines(LAG_THRESHOLD, INV_THRESHOLD, right, color="gray", linewidth=1)
    label_positions = {
        FALLBACK: (left, 1),
        TRUSTED_HYBRID: (INV_THRESHOLD, 1),
        INTUITION_DOMINANT: (INV_THRESHOLD, 0.2),
    }
    for recipe, (x, y) in label_positions.items():
        panel.text(x + 0.04, y, recipe.name, color="gray", fontsize=8)
    panel.set(xlabel="r_inv", ylabel="r_lag", xlim=(left, right), ylim=(bottom, 1.1))
    panel.legend(loc="lower right", frameon=False)


def _format_range(values: list[float], sign: str = "") -> str:
    return f"{min(values):{sign}.2f} to {max(values):{sign}.2f}"
