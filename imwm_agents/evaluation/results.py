"""The result of an evaluation, as a table and as JSON (docs/formats.md)."""

import json
from dataclasses import asdict, dataclass, fields
from typing import Any

import numpy as np
from rich.table import Table
from rich.text import Text

from imwm_agents.evaluation.rollout import EpisodeResult
from imwm_agents.evaluation.statistics import BinomialEstimate, PairedDifference
from imwm_agents.utils.files import PathLike, atomic_write, expand_path
from imwm_envs.goal_env import DEFAULT_OFFSET

FORMAT = "imwm-result"
VERSION = 2
MAX_FILE_BYTES = 32 * 2**20  # above the size of a result with protocol.MAX_EPISODES episodes


@dataclass(frozen=True)
class Result:
    """The outcomes of an evaluation, and the settings that produced them."""

    agent: str
    agent_hash: str | None
    protocol: dict[str, Any]
    """The `Protocol`'s fields that apply to the task, `camera_config`, and a built-in task's `dataset`."""
    device: str
    versions: dict[str, str]
    """Library versions by name."""
    outcomes: list[EpisodeResult]
    agent_seed: int | None = None
    """An IMWM agent's planner seed."""
    planner: dict[str, Any] | None = None
    """An IMWM agent's `PlannerConfig`, with the recipe that it used."""
    gate: dict[str, Any] | None = None
    """An IMWM agent's gate; None if its training did not finish."""

    @property
    def success(self) -> BinomialEstimate:
        return _estimate_rate(self.outcomes, "success")

    @property
    def rates(self) -> dict[str, BinomialEstimate]:
        """The agent's and the trivial baselines' rates, by their keys in a result file."""
        unsolved_outcomes = [outcome for outcome in self.outcomes if not outcome.solved_at_start]
        return {
            "success": self.success,
            "solved_at_start": _estimate_rate(self.outcomes, "solved_at_start"),
            "success_on_the_rest": _estimate_rate(unsolved_outcomes, "success"),
            "random_actions": _estimate_rate(self.outcomes, "random_success"),
            "doing_nothing": _estimate_rate(self.outcomes, "nothing_success"),
        }

    @property
    def planning_seconds(self) -> float:
        """The mean time in `predict` per episode."""
        return float(np.mean([outcome.planning_seconds for outcome in self.outcomes]))

    @property
    def seconds_per_action(self) -> float:
        return self.planning_seconds / float(np.mean([outcome.steps for outcome in self.outcomes]))

    @property
    def best_coverage(self) -> float | None:
        """The mean of each episode's highest coverage, in the classic Push-T challenge."""
        coverages = [outcome.best_coverage for outcome in self.outcomes if outcome.best_coverage is not None]
        return float(np.mean(coverages)) if coverages else None

    def versus(self, other: Result, cell_size: int = 1) -> PairedDifference:
        """Return this success rate minus `other`'s on the same episodes.

        :param cell_size: the number of consecutive episodes that are resampled together. The paper uses 50.
        """
        if self._get_episode_keys() != other._get_episode_keys():
            raise ValueError(
                "other must be a result of the same episodes, but the seeds or the starts differ. "
                "Evaluate both agents with the same protocol, seed and episodes."
            )
        if cell_size < 1 or len(self.outcomes) % cell_size:
            raise ValueError(f"cell_size must be a divisor of the episode count {len(self.outcomes)}, got {cell_size}.")
        return PairedDifference.from_cells(self._compute_cell_rates(cell_size), other._compute_cell_rates(cell_size))

    def table(self) -> Table:
        """Return the summary as a `rich` table."""
        rows: dict[str, object] = {"agent": self.agent, "task": self.protocol["task"]}
        if self.planner:
            rows["gate"] = self._format_gate(self.planner["recipe"]["name"])
        rows |= {name: self.protocol[name] for name in ("visuals", "camera") if self.protocol.get(name)}
        if self.protocol.get("success_rule") == "strict":
            rows["success rule"] = "strict"
        if self.protocol.get("cameras"):
            rows["cameras"] = ", ".join(self.protocol["cameras"])
        if self.protocol.get("proprio"):
            rows["proprioception"] = "yes"
        if self.protocol.get("image_goal_only"):
            rows["goal"] = "the first camera's image only"
        rows |= {name.replace("_", " "): rate for name, rate in self.rates.items()}
        if self.best_coverage is not None:
            rows["best coverage"] = f"{self.best_coverage:.3f} on average"
        rows["planning per episode"] = f"{1000 * self.planning_seconds:.1f} ms"
        if self._has_goals_beyond_planner():
            rows["hint"] = 'This planner is for goals about 25 steps away. For these, use the planner "fast".'
        table = Table(show_header=False, caption="In brackets: 95% Wilson intervals")
        for name, value in rows.items():
            table.add_row(name.capitalize(), Text(str(value)))  # Text prevents parsing a path as markup
        return table

    def to_json(self) -> dict[str, Any]:
        episode_keys = [field.name for field in fields(EpisodeResult) if field.repr]
        episodes = [{key: getattr(outcome, key) for key in episode_keys} for outcome in self.outcomes]
        return {
            "format": FORMAT,
            "version": VERSION,
            **{name: value for name, value in vars(self).items() if name != "outcomes"},
            **{name: asdict(rate) for name, rate in self.rates.items()},
            "planning_seconds": self.planning_seconds,
            "episodes": episodes,
        }

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Result:
        if stored["format"] != FORMAT:
            raise ValueError(f"format must be {FORMAT!r}, got {stored['format']!r}.")
        if stored["version"] > VERSION:
            raise ValueError(f"version must be <= {VERSION}, got {stored['version']}. Upgrade imwm.")
        if not stored["episodes"]:
            raise ValueError("episodes must not be empty.")
        if stored["version"] == 1:
            stored = _migrate_version_1(stored)
        settings = {field.name: stored[field.name] for field in fields(cls) if field.name != "outcomes"}
        return cls(**settings, outcomes=[EpisodeResult(**episode) for episode in stored["episodes"]])

    def save(self, path: PathLike) -> None:
        """Write the result as JSON, without the episodes' states."""
        with atomic_write(path) as temporary_path:
            temporary_path.write_text(json.dumps(self.to_json(), indent=1, default=_convert_scalar), encoding="utf-8")

    @classmethod
    def load(cls, path: PathLike) -> Result:
        """Read a file that `save` wrote, of this format version or an earlier one."""
        with expand_path(path).open("rb") as file:
            content = file.read(MAX_FILE_BYTES + 1)
        if len(content) > MAX_FILE_BYTES:
            raise ValueError(f"{path} exceeds {MAX_FILE_BYTES // 2**20} MiB, the size limit of a result file.")
        try:
            return cls.from_json(json.loads(content))
        except KeyError as error:
            raise ValueError(f"Cannot load the result {path}: the key {error} is missing.") from error
        except (ValueError, TypeError, RecursionError) as error:
            raise ValueError(f"Cannot load the result {path}: {error}") from error

    def _get_episode_keys(self) -> list[tuple[int, str]]:
        return [(outcome.seed, outcome.start_hash) for outcome in self.outcomes]

    def _compute_cell_rates(self, cell_size: int) -> list[float]:
        successes = np.array([outcome.success for outcome in self.outcomes])
        return successes.reshape(-1, cell_size).mean(axis=1).tolist()

    def _has_goals_beyond_planner(self) -> bool:
        goal_offset = self.protocol.get("goal_offset", DEFAULT_OFFSET)  # an environment of the user's has none
        is_far = goal_offset is None or goal_offset > DEFAULT_OFFSET
        return is_far and self.planner is not None and self.gate is not None and not self.planner.get("subgoals")

    def _format_gate(self, recipe_name: str) -> str:
        if self.gate is None:
            return "none: training did not finish, so the world model planned alone"
        if not self.gate["used"]:
            return f"not used: the planner fixes the recipe {recipe_name!r}"
        return f"{recipe_name} (r_inv {self.gate['r_inv']:.2f}, r_lag {self.gate['r_lag']:.2f})"


def _estimate_rate(outcomes: list[EpisodeResult], field_name: str) -> BinomialEstimate:
    flags = [getattr(outcome, field_name) for outcome in outcomes]
    return BinomialEstimate.from_flags([flag for flag in flags if flag is not None])


def _convert_scalar(value: Any) -> Any:
    """Convert a NumPy scalar, such as a seed or a setting taken from an array, for JSON."""
    if not isinstance(value, np.generic):
        raise TypeError(f"A result cannot store a value of type {type(value).__name__}.")
    return value.item()


def _migrate_version_1(stored: dict[str, Any]) -> dict[str, Any]:
    """Add the keys that version 1 lacks: `agent_hash` and the gate's `used`."""
    gate = stored["gate"]
    if gate is not None:
        gate = {"used": stored["planner"]["recipe"]["name"] == gate["recipe"]} | gate
    return {"agent_hash": None} | stored | {"gate": gate}
