"""A figure of one plan per task."""

from contextlib import closing
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from imwm_agents.experiments.report import COLORS, MarkdownReport, create_subplots
from imwm_agents.experiments.reproduction.study import Study
from imwm_agents.models import History
from imwm_agents.planning.planner import Planner
from imwm_agents.planning.recipe import TRUSTED_HYBRID
from imwm_envs import TASKS
from imwm_envs.spaces import OBSERVATION_KEYS

PANEL_TITLES = ("Start", "Goal", "Actions", "Goal error", "Intuition score")


def run_plan_experiment(study: Study, report: MarkdownReport) -> None:
    figure, axes = create_subplots(len(PANEL_TITLES), len(study.tasks), panel_size=(2.4, 2.2))
    for task, task_axes in zip(study.tasks, axes, strict=True):
        _plot_plan(study, task, task_axes)
        task_axes[0].set_ylabel(TASKS[task].title)
    for panel, title in zip(axes[0], PANEL_TITLES, strict=True):
        panel.set_title(title)
    for panel, label in zip(axes[-1][2:], ("Step", "Iteration", "Iteration"), strict=True):
        panel.set_xlabel(label)
    report.add_section(
        "One plan",
        "The first plan of each task's first unsolved episode, under the trusted hybrid. The retrieved demonstration's "
        "actions are dotted and the plan's are solid, with one color per coordinate. The cost is z-scored again in "
        "each iteration, so its two terms are plotted unnormalized: the mean chunk's as a line, and the middle 80% of "
        "the candidates' as a band.",
    )
    report.add_figure("plan", figure, "Start, goal, actions, and the cost's terms over the iterations")


@torch.no_grad()
def _plot_plan(study: Study, task: str, axes: Any) -> None:
    observation = _find_unsolved_observation(study, task)
    networks = study.policies[task].networks
    images = torch.tensor(np.array([observation[key] for key in OBSERVATION_KEYS]), device=networks.device)
    config = replace(study.planner, recipe=TRUSTED_HYBRID, compiled=False)
    planner = Planner(networks, config)
    batch = planner.encode_start(*images.split(1))
    cost_terms = []

    def record_rollout(latent: Tensor, candidates: Tensor, history: History | None) -> Tensor:
        terms = planner.cost_model.compute_terms(batch, candidates, batch.deadline)
        cost_terms.append(torch.cat([terms.error, terms.score]).cpu().numpy())
        return networks.world_model.rollout(latent, candidates, history)

    policy = study.policies[task].with_planner(config, seed=study.cells[0].solver_seed, rollout=record_rollout)
    _, state = policy.predict(observation)
    planned_actions = state.actions[0]
    retrieved_chunk = batch.initial_chunk.view(planned_actions.shape)
    retrieved_actions = networks.action_normalizer.denormalize(retrieved_chunk).cpu().numpy()

    start_panel, goal_panel, action_panel, error_panel, score_panel = axes
    for panel, image in zip((start_panel, goal_panel), images.cpu().numpy(), strict=True):
        panel.imshow(image)
        panel.set(xticks=[], yticks=[], frame_on=False)
    for color, retrieved, planned in zip(COLORS, retrieved_actions.T, planned_actions.T, strict=False):
        action_panel.plot(retrieved, ":", color=color)
        action_panel.plot(planned, color=color, linewidth=1)
    for panel, values in zip((error_panel, score_panel), np.stack(cost_terms, axis=1), strict=True):
        panel.fill_between(range(len(values)), *np.percentile(values, [10, 90], axis=1), alpha=0.25, linewidth=0)
        panel.plot(values[:, 0])  # the first candidate is the distribution's mean
    error_panel.set_yscale("log")


def _find_unsolved_observation(study: Study, task: str) -> dict[str, np.ndarray]:
    """The first observation of the first cell's first unsolved episode, or else of its last episode."""
    with closing(study.get_protocol(task).make_env()) as env:
        for start in study.starts[task, study.cells[0]]:
            observation, info = env.reset(options=start.options)
            if not info["is_success"]:
                break
    return observation
