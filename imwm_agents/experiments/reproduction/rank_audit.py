"""The demonstration-rank audit (the paper's appendices B.3 and B.6)."""

from functools import partial

import numpy as np
import torch
from torch import Tensor

from imwm_agents.data.recording import record_demonstration
from imwm_agents.evaluation.protocol import Protocol
from imwm_agents.evaluation.statistics import BinomialEstimate
from imwm_agents.experiments.report import MarkdownReport
from imwm_agents.experiments.reproduction import paper_results
from imwm_agents.experiments.reproduction.paper_results import format_with_paper_value
from imwm_agents.experiments.reproduction.study import Study
from imwm_agents.planning.config import PlannerConfig
from imwm_agents.planning.cost import compute_hybrid_cost
from imwm_agents.planning.planner import Planner
from imwm_agents.policy import IMWMPolicy
from imwm_envs.registry import make_simulator
from imwm_envs.simulator import SeedStream

NEGATIVE_COUNT = 256
NOISE_CORRELATION = 0.9


def run_rank_experiment(study: Study, report: MarkdownReport) -> None:
    seeds = list(range(study.first_seed, study.first_seed + 2 * study.episodes))
    jobs = []
    for task in study.tasks:
        compute = partial(compute_ranks, study.policies[task], study.get_protocol(task), seeds)
        jobs.append(study.make_job("rank", task, compute, seeds=seeds))
    columns = []
    for task, ranks in zip(study.tasks, map(np.array, study.runner.run(jobs, "Ranks")), strict=True):
        column = {}
        for max_rank, paper_values in paper_results.RANK.items():
            rate = BinomialEstimate.from_flags((ranks[:, 0] <= max_rank).tolist()).format_interval()
            column[f"Rank {max_rank} or better, %"] = format_with_paper_value(rate, paper_values[task])
        for horizon, paper_values in paper_results.RECIPROCAL_RANK.items():
            mean = f"{np.mean(1 / ranks[:, horizon]):.3f}" if horizon < ranks.shape[1] else "none"
            column[f"Mean reciprocal rank at horizon {horizon}"] = format_with_paper_value(mean, paper_values[task])
        columns.append(column)
    report.add_section(
        "The demonstration's rank (Tables 5 and 7)",
        f"In {len(seeds)} windows of new demonstrations, the recorded chunk is ranked among {NEGATIVE_COUNT} "
        f"negatives: the retrieved chunk plus unit noise with a step-to-step correlation of {NOISE_CORRELATION}. The "
        "first rows rank it by the cost of the agent's stored recipe, and the others by the goal error after that "
        "many blocks.",
    )
    report.add_task_table(columns)


@torch.no_grad()
def compute_ranks(policy: IMWMPolicy, protocol: Protocol, seeds: list[int]) -> list[list[int]]:
    """Rank a demonstration's chunk among negatives, in one window per seed.

    :return: for each seed, the rank from 1 by the hybrid cost, then by the goal error after each block.
    """
    assert isinstance(protocol.task, str)
    simulator = make_simulator(protocol.task, protocol.visuals or "portable")
    networks = policy.networks
    block_length = networks.config.block_length
    horizon = networks.config.horizon
    assert networks.intuition.encoder is not None
    ranks = []
    for seed in seeds:
        rng = SeedStream.EVALUATION.create_generator(seed)
        episode = record_demonstration(simulator, rng, block_length, disturb=False)
        start_index = rng.integers(len(episode.frames) - horizon)
        goal_index = start_index + horizon
        images = torch.tensor(episode.frames[[start_index, goal_index]], device=networks.device)
        actions = torch.tensor(episode.actions[start_index * block_length : goal_index * block_length]).to(
            images.device
        )
        demonstration_chunk = networks.action_normalizer.normalize(actions).view(1, horizon, -1)
        noise = torch.tensor(sample_correlated_noise(rng, (NEGATIVE_COUNT, *actions.shape))).to(actions)
        retrieved_chunk = networks.retrieve_chunks(*networks.intuition.encoder(images).split(1))
        candidates = torch.cat([demonstration_chunk, retrieved_chunk + noise.view(NEGATIVE_COUNT, horizon, -1)])
        costs = _compute_costs(policy, images, candidates[None])
        ranks.append((costs <= costs[:, :1]).sum(dim=1).tolist())
    return ranks


def sample_correlated_noise(rng: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
    """Sample an AR(1) process of unit variance along the second axis."""
    noise = rng.normal(size=shape)
    innovation_std = (1 - NOISE_CORRELATION**2) ** 0.5
    for step in range(1, shape[1]):
        noise[:, step] = NOISE_CORRELATION * noise[:, step - 1] + innovation_std * noise[:, step]
    return noise


def _compute_costs(policy: IMWMPolicy, images: Tensor, candidates: Tensor) -> Tensor:
    """A start and a goal image, and candidates (1, S, H, A), to (1 + H, S): the hybrid cost, then the goal errors."""
    planner = Planner(policy.networks, PlannerConfig(compiled=False))
    assert planner.config.recipe is not None
    batch = planner.encode_start(*images.split(1))
    terms = planner.cost_model.compute_terms(batch, candidates, batch.deadline)
    goal_errors = planner.cost_model.compute_trajectory_errors(batch, candidates)[0].T
    return torch.cat([compute_hybrid_cost(terms, planner.config.recipe), goal_errors])
