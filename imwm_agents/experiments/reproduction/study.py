"""The paper's grid of cells, on which the experiments evaluate variants of the planner."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from dataclasses import asdict, replace
from functools import cached_property, partial
from itertools import islice, product
from typing import Any, NamedTuple

import numpy as np

from imwm_agents.evaluation.evaluator import evaluate
from imwm_agents.evaluation.protocol import EpisodeStart, Protocol, sample_episode_starts
from imwm_agents.evaluation.results import Result
from imwm_agents.experiments.cache import CachedJobRunner, Job
from imwm_agents.models.networks import hash_weights
from imwm_agents.planning.config import PlannerConfig, describe_config, resolve_config
from imwm_agents.planning.gate import Gate
from imwm_agents.policy import IMWMPolicy
from imwm_agents.utils.devices import resolve_device
from imwm_agents.utils.validation import validate_integer
from imwm_envs.spaces import OBSERVATION_KEYS


class Cell(NamedTuple):
    data_seed: int
    solver_seed: int


CELLS = [
    *(Cell(data_seed, 42) for data_seed in (3, 5, 7, 9, 11, 13)),
    *(Cell(data_seed, 1) for data_seed in (3, 5, 7)),
    *(Cell(data_seed, 2) for data_seed in (3, 5, 7)),
]
SEEDS_PER_CELL = 10_000
SEEDS_PER_STUDY = 1_000_000
MAX_SEED = 2**63 // SEEDS_PER_STUDY - 1

# A planner's settings, a function of the cell's gate that returns them, or a trivial baseline's name.
type Variant = PlannerConfig | Callable[[Gate], PlannerConfig] | str


class Study:
    """The agents, cells and episodes that the experiments share. Each variant runs once per cell.

    :param agents: pretrained agents' names, or paths; at most one per task.
    :param cells: how many of the paper's cells to run.
    :param episodes: episodes per cell.
    :param oracle_episodes: by task, the unsolved starts to run with oracle dynamics, if the cells have that many.
    :param seed: selects the episodes. No two seeds share one.
    :param planner: the settings from which the variants are derived.
    """

    def __init__(
        self,
        agents: Sequence[str],
        runner: CachedJobRunner,
        *,
        cells: int = len(CELLS),
        episodes: int = 50,
        oracle_episodes: dict[str, int],
        seed: int = 0,
        device: str = "auto",
        planner: PlannerConfig = PlannerConfig(),
    ) -> None:
        if not agents:
            raise ValueError(f"agents must have at least one name or path, got {agents!r}.")
        validate_integer("cells", cells, 1, len(CELLS))
        validate_integer("episodes", episodes, 2, SEEDS_PER_CELL)
        validate_integer("seed", seed, 0, MAX_SEED)
        for episode_count in oracle_episodes.values():
            validate_integer("oracle_episodes", episode_count, 1, len(CELLS) * SEEDS_PER_CELL)
        self.device = resolve_device(device).type
        self.runner = runner.limit_workers(self.device)
        self.cells = CELLS[:cells]
        self.episodes = episodes
        self.oracle_episodes = oracle_episodes
        self.first_seed = seed * SEEDS_PER_STUDY
        self.planner = planner
        self.policies: dict[str, IMWMPolicy] = {}
        self.agent_names: dict[str, str] = {}
        for name in agents:
            self._add_agent(name, IMWMPolicy.load(name, device))
        self.tasks = list(self.policies)
        self.weight_hashes = {task: hash_weights(policy) for task, policy in self.policies.items()}

    def _add_agent(self, name: str, policy: IMWMPolicy) -> None:
        task = policy.metadata.task
        if task is None:
            raise ValueError(f"agents must be for built-in tasks, got {name}, which is for another environment.")
        if len(policy.observation_keys) > 1:
            raise ValueError(f"agents must have one camera, got {name} with the inputs {policy.observation_keys}.")
        if task in self.policies:
            raise ValueError(
                f"agents must have one agent per task, got {self.agent_names[task]} and {name} for {task}."
            )
        if policy.gate is None:
            raise ValueError(f"agents must be fully trained, got {name}, which was saved before learn() finished.")
        self.policies[task] = policy
        self.agent_names[task] = str(name)

    def get_protocol(self, task: str) -> Protocol:
        visuals = self.policies[task].metadata.visuals or "portable"
        return Protocol(task, allow_solved_start=True, visuals=visuals, floors=False)

    def get_episode_seeds(self, cell: Cell) -> list[int]:
        first_seed = self.first_seed + cell.data_seed * SEEDS_PER_CELL
        return list(range(first_seed, first_seed + self.episodes))

    def make_job(self, kind: str, task: str, compute: Callable[[], Any], **settings: Any) -> Job:
        """Create a job whose result depends on the task's agent and on `settings`."""
        common_settings = {
            "kind": kind,
            "protocol": asdict(self.get_protocol(task)),
            "weights": self.weight_hashes[task],
            "model": asdict(self.policies[task].networks.config),
            "device": self.device,
        }
        return Job(common_settings | settings, compute, (task,))

    def make_policy(self, task: str, cell: Cell, config: PlannerConfig) -> IMWMPolicy:
        return self.policies[task].with_planner(config, seed=cell.solver_seed)

    @cached_property
    def starts(self) -> dict[tuple[str, Cell], list[EpisodeStart]]:
        """The episodes of each task and cell."""
        jobs = {}
        for task, cell in product(self.tasks, self.cells):
            seeds = self.get_episode_seeds(cell)
            compute = partial(_sample_cell_starts, self.get_protocol(task), seeds)
            jobs[task, cell] = Job({"kind": "starts", "task": task, "seeds": seeds}, compute, (task,))
        starts = {}
        for key, records in zip(jobs, self.runner.run(list(jobs.values()), "Sampling episodes"), strict=True):
            starts[key] = [EpisodeStart(**record) for record in records]
        return starts

    @cached_property
    def gates(self) -> dict[tuple[str, Cell], Gate]:
        """The gate of each task and cell, by the paper's rule."""
        jobs = []
        for (task, cell), starts in self.starts.items():
            policy = self.make_policy(task, cell, self.planner)
            compute = partial(_compute_cell_gate, policy, self.get_protocol(task), starts)
            seeds = self.get_episode_seeds(cell)
            jobs.append(self.make_job("gate", task, compute, seeds=seeds, solver_seed=cell.solver_seed))
        records = self.runner.run(jobs, "Gates")
        return {key: Gate(**record) for key, record in zip(self.starts, records, strict=True)}

    def evaluate_variants[Key](
        self, variants: Mapping[Key, Variant], label: str, cell_count: int | None = None, tasks: Sequence[str] = ()
    ) -> dict[tuple[Key, str], Result]:
        """Evaluate each variant on each task.

        :param label: the progress bar's label.
        :param cell_count: use only this many cells; None means all.
        :param tasks: use only these tasks; by default all.
        :return: by the variant's key and the task, a result with the cells' episodes in order.
        """
        cells = self.cells[:cell_count]
        keys = list(product(variants, tasks or self.tasks))
        jobs = [self._make_cell_job(variants[key], task, cell) for (key, task), cell in product(keys, cells)]
        all_cell_results = map(Result.from_json, self.runner.run(jobs, label))
        results = {}
        for key in keys:
            cell_results = list(islice(all_cell_results, len(cells)))
            outcomes = [outcome for result in cell_results for outcome in result.outcomes]
            results[key] = replace(cell_results[0], outcomes=outcomes)
        return results

    def _make_cell_job(self, variant: Variant, task: str, cell: Cell) -> Job:
        protocol = self.get_protocol(task)
        agent: IMWMPolicy | str
        settings: dict[str, Any]
        if isinstance(variant, str):
            agent = variant
            settings = {"baseline": variant}
            protocol = replace(protocol, obs_type="state")  # it reads no image, so none is rendered
        else:
            gate = self.gates[task, cell]
            config = resolve_config(variant if isinstance(variant, PlannerConfig) else variant(gate), gate)
            agent = self.make_policy(task, cell, config)
            settings = {"planner": describe_config(config), "solver_seed": cell.solver_seed}
            del settings["planner"]["recipe"]["name"]  # variants with equal weights share a cache entry
        compute = partial(_evaluate_cell, agent, protocol, self.starts[task, cell])
        return self.make_job("cell", task, compute, seeds=self.get_episode_seeds(cell), **settings)


def _sample_cell_starts(protocol: Protocol, seeds: list[int]) -> list[dict[str, Any]]:
    records = []
    for start in sample_episode_starts(protocol, seeds):
        options = {name: list(state) for name, state in (start.options or {}).items()}
        records.append({"seed": start.seed, "options": options})
    return records


def _compute_cell_gate(policy: IMWMPolicy, protocol: Protocol, starts: list[EpisodeStart]) -> dict[str, float]:
    with closing(protocol.make_env()) as env:
        observations = [env.reset(options=start.options)[0] for start in starts]
    batch = {key: np.stack([observation[key] for observation in observations]) for key in OBSERVATION_KEYS}
    gate = policy.measure_gate(batch)
    return {"r_inv": gate.r_inv, "r_lag": gate.r_lag, "concentration": gate.concentration}


def _evaluate_cell(agent: IMWMPolicy | str, protocol: Protocol, starts: list[EpisodeStart]) -> dict[str, Any]:
    return evaluate(agent, protocol, starts, workers=1).to_json()
