"""The paper's experiments, for the pretrained agents or any others."""

from collections.abc import Sequence

from imwm_agents.experiments.report import MarkdownReport
from imwm_agents.experiments.reproduction.gate_diagnostics import run_gate_experiment
from imwm_agents.experiments.reproduction.oracle_study import run_oracle_experiment
from imwm_agents.experiments.reproduction.plan_figure import run_plan_experiment
from imwm_agents.experiments.reproduction.rank_audit import run_rank_experiment
from imwm_agents.experiments.reproduction.study import Study
from imwm_agents.experiments.reproduction.success_rates import (
    run_ablation_experiment,
    run_budget_experiment,
    run_grid_experiment,
)
from imwm_agents.utils.markdown import format_code_span
from imwm_envs import TASKS

__all__ = ["EXPERIMENTS", "Study", "reproduce"]

EXPERIMENTS = {
    "grid": run_grid_experiment,
    "ablation": run_ablation_experiment,
    "gate": run_gate_experiment,
    "budget": run_budget_experiment,
    "rank": run_rank_experiment,
    "oracle": run_oracle_experiment,
    "plan": run_plan_experiment,
}


def reproduce(study: Study, experiments: Sequence[str], command: Sequence[str]) -> MarkdownReport:
    """Run experiments, and return a report with one section for each.

    :param experiments: keys of `EXPERIMENTS`.
    :param command: the command line that the report cites.
    """
    if unknown_names := sorted(set(experiments) - set(EXPERIMENTS)):
        raise ValueError(f"Unknown experiments {unknown_names}; expected a subset of {list(EXPERIMENTS)}.")
    report = MarkdownReport("The paper's experiments", command, study.tasks, study.device)
    report.add_text(
        "**The models and data here are not the paper's**, so its figures, marked *paper*, are only qualitatively "
        "comparable. Success is in %. Brackets hold 95% intervals: Wilson's for a rate, and the paired-cell "
        "bootstrap for a difference, which is followed by wins/ties/losses. As in the paper, a cell is a data seed and "
        f"a solver seed, and starts that are already solved are kept. Each of the {len(study.cells)} cells has "
        f"{study.episodes} episodes. Cells that share a data seed share their episodes, so Wilson's intervals over "
        "several cells are somewhat too narrow."
    )
    rows = [
        (TASKS[task].title, format_code_span(study.agent_names[task]), format_code_span(study.weight_hashes[task][:16]))
        for task in study.tasks
    ]
    report.add_table(["Task", "Agent", "SHA-256 of its weights"], rows)
    for name, run_experiment in EXPERIMENTS.items():
        if name in experiments:
            run_experiment(study, report)
    return report
