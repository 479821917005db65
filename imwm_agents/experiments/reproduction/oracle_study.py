"""The oracle experiment: whether a perfect predictor makes intuition unnecessary."""

import math
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes

from imwm_agents.evaluation.oracle import OracleStatistics, run_oracle_episode
from imwm_agents.evaluation.protocol import EpisodeStart, Protocol
from imwm_agents.evaluation.statistics import BinomialEstimate, PairedDifference
from imwm_agents.experiments.cache import Job
from imwm_agents.experiments.report import MarkdownReport, create_subplots
from imwm_agents.experiments.reproduction import paper_results
from imwm_agents.experiments.reproduction.study import Study
from imwm_agents.experiments.reproduction.success_rates import BASELINE, IMWM, get_main_variants, scale_search
from imwm_agents.planning.config import PlannerConfig, describe_config
from imwm_agents.policy import IMWMPolicy
from imwm_envs import TASKS

RANK_BINS = {"0": (0, 0), "1-4": (1, 4), "5-29": (5, 29), "30+": (30, math.inf)}
# Factors of the planner's samples and iterations. One full-size search of Cube's simulator takes a core four minutes.
SEARCH_FACTORS = {"cube": (1 / 3, 0.5)}
STARTS_PER_EPISODE = 2  # up to half of the starts may be solved, and those would tell nothing about the dynamics


class _TaskEpisodes(NamedTuple):
    """One task's episodes, as jobs with oracle dynamics and as the outcomes with learned dynamics."""

    config: PlannerConfig
    oracle_jobs: list[Job]
    baseline_flags: list[bool]
    imwm_flags: list[bool]


def run_oracle_experiment(study: Study, report: MarkdownReport) -> None:
    selections = [_select_episodes(study, task) for task in study.tasks]
    all_jobs = [job for selection in selections for job in selection.oracle_jobs]
    all_episodes = iter(study.runner.run(all_jobs, "Oracle dynamics"))

    figure, (axes,) = create_subplots(len(study.tasks))
    columns = []
    for task, selection, panel in zip(study.tasks, selections, axes, strict=True):
        episodes = list(islice(all_episodes, len(selection.oracle_jobs)))
        columns.append(paper_results.add_paper_values(_build_column(episodes, selection), paper_results.ORACLE, task))
        _plot_ranks(panel, _get_replans(episodes))
        panel.set_title(TASKS[task].title)
    axes[0].set_ylabel("Replans")
    report.add_section(
        "Oracle dynamics (Table 1, Figure 9)",
        "The baseline's solver and cost, with the simulator in place of the predictor, on the grid's first unsolved "
        "starts. The paper's figures include the solved ones. All three methods use the search size in the table, "
        "which is smaller on Cube, whose simulator is slow. "
        "The counts are of each replan's last population, and a candidate reaches the goal if any of its steps meets "
        "the success rule. The oracle's final latent is that of an image, so it lacks the drift (predicted residual "
        "motion) by which the compact world model also requires a plan to end at rest.",
    )
    report.add_task_table(columns)
    report.add_figure("oracle", figure, "The rank of the first candidate that reaches the goal")


def _select_episodes(study: Study, task: str) -> _TaskEpisodes:
    """Evaluate the learned dynamics, and create the oracle's jobs for the first unsolved starts."""
    variants = {
        name: scale_search(config, *SEARCH_FACTORS[task]) if task in SEARCH_FACTORS else config
        for name, config in get_main_variants(study).items()
    }
    episode_count = study.oracle_episodes[task]
    cell_count = math.ceil(STARTS_PER_EPISODE * episode_count / study.episodes)
    results = study.evaluate_variants(variants, "Learned dynamics", cell_count, [task])
    starts = [(cell, start) for cell in study.cells[:cell_count] for start in study.starts[task, cell]]
    episodes = zip(starts, results[BASELINE, task].outcomes, results[IMWM, task].outcomes, strict=True)
    config = variants[BASELINE]
    selection = _TaskEpisodes(config, [], [], [])
    for (cell, start), baseline, imwm in episodes:
        if not baseline.solved_at_start and len(selection.oracle_jobs) < episode_count:
            compute = partial(_record_episode, study.make_policy(task, cell, config), study.get_protocol(task), start)
            settings = {"planner": describe_config(config), "solver_seed": cell.solver_seed, "seed": start.seed}
            selection.oracle_jobs.append(study.make_job("oracle", task, compute, **settings))
            selection.baseline_flags.append(baseline.success)
            selection.imwm_flags.append(imwm.success)
    return selection


def _record_episode(policy: IMWMPolicy, protocol: Protocol, start: EpisodeStart) -> dict[str, Any]:
    outcome, replans = run_oracle_episode(policy, protocol, start)
    return {"success": outcome.success, "steps": outcome.steps, "replans": replans}


def _get_replans(episodes: list[dict[str, Any]]) -> list[OracleStatistics]:
    return [OracleStatistics(*fields) for episode in episodes for fields in episode["replans"]]


def _build_column(episodes: list[dict[str, Any]], selection: _TaskEpisodes) -> dict[str, Any]:
    config, _, baseline_flags, imwm_flags = selection
    oracle_flags = [episode["success"] for episode in episodes]
    replans = _get_replans(episodes)
    reaching_counts = [replan.reaching for replan in replans if replan.reaching]
    first_rank_count = sum(replan.first_rank == 0 for replan in replans)
    failures = [episode for episode in episodes if not episode["success"]]
    search_failure_count = 0
    for episode in failures:
        search_failure_count += not any(replan.reaching for replan in _get_replans([episode]))
    return {
        "Episodes": len(episodes),
        "Samples, iterations": f"{config.num_samples}, {config.num_iterations}",
        "Oracle dynamics": BinomialEstimate.from_flags(oracle_flags).format_interval(),
        BASELINE: BinomialEstimate.from_flags(baseline_flags).format_interval(),
        IMWM: BinomialEstimate.from_flags(imwm_flags).format_interval(),
        "Failures in which no candidate reached the goal": f"{search_failure_count} of {len(failures)}",
        "Replans in which one did": f"{len(reaching_counts)} of {len(replans)}",
        "Of those, it ranked first": f"{first_rank_count} of {len(reaching_counts)}",
        "Candidates that reached it, in those": f"{np.mean(reaching_counts):.0f}" if reaching_counts else "none",
        "Oracle minus the world model, by episode": _format_difference(oracle_flags, baseline_flags),
        "Oracle minus IMWM, by episode": _format_difference(oracle_flags, imwm_flags),
    }


def _format_difference(first_flags: list[bool], second_flags: list[bool]) -> str:
    return str(PairedDifference.from_cells(first_flags, second_flags)) if first_flags else "none"


def _plot_ranks(panel: Axes, replans: list[OracleStatistics]) -> None:
    ranks = [replan.first_rank for replan in replans if replan.first_rank is not None]
    counts = [sum(low <= rank <= high for rank in ranks) for low, high in RANK_BINS.values()]
    panel.bar_label(panel.bar([*RANK_BINS, "none"], [*counts, len(replans) - len(ranks)]))
    panel.set(xlabel="Rank of the first to reach", yticks=[], ymargin=0.1)
