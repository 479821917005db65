import ast
import inspect
import re
from dataclasses import fields, replace
from itertools import pairwise

import pytest
from helpers import REPOSITORY_ROOT

from imwm_agents import PlannerConfig, Recipe
from imwm_agents.planning.config import PLANNERS, get_planner_config, resolve_config
from imwm_agents.planning.recipe import FALLBACK


def test_paper_planner_has_paper_settings():
    config = PLANNERS["paper"]
    assert config == PlannerConfig()
    assert (config.num_samples, config.num_iterations, config.num_elites, config.initial_std) == (300, 30, 30, 1)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *[(name, 10**9) for name in ("num_samples", "num_iterations", "num_elites", "num_proposals")],
        ("num_samples", 2.5),
        ("num_elites", 301),
        ("num_iterations", -1),
        ("initial_std", float("nan")),
        ("tolerance", float("inf")),
        ("balanced_noise", 1),
        ("recipe", "x"),
        ("use_history", True),
        ("subgoals", True),
    ],
)
def test_planner_config_invalid_value_names_field(name, value):
    with pytest.raises(ValueError, match=f"^{name}"):
        PlannerConfig(**{name: value})


@pytest.mark.parametrize("weights", [(0, 0), (-1, 1), (float("nan"), 1)])
def test_recipe_invalid_weights_raise(weights):
    with pytest.raises(ValueError, match="intuition_weight"):
        Recipe("invalid", *weights, retrieval=True)


@pytest.mark.parametrize("planner", ["quick", None, ["fast"]])
def test_get_planner_config_unknown_name_lists_planners(planner):
    with pytest.raises(ValueError, match="'paper', 'fast'"):
        get_planner_config(planner)


@pytest.mark.parametrize("config", [*PLANNERS.values(), replace(PLANNERS["paper"], continuous_weights=True)])
def test_resolve_config_without_gate_uses_only_world_model(config):
    resolved = resolve_config(config, None)
    assert (resolved.recipe, resolved.num_proposals, resolved.subgoals) == (FALLBACK, 0, False)


def read_field_docstrings():
    statements = ast.parse(inspect.getsource(PlannerConfig)).body[0].body
    return {
        assignment.target.id: " ".join(docstring.value.value.split())
        for assignment, docstring in pairwise(statements)
        if isinstance(assignment, ast.AnnAssign) and isinstance(docstring, ast.Expr)
    }


def is_cell_of_value(cell, value):
    """A value may be in backticks. A recipe may be described in any words that include its two weights."""
    if isinstance(value, Recipe):
        return all(f"{weight:g}" in cell for weight in (value.intuition_weight, value.rollout_weight))
    return cell.strip("`") == repr(value)


def test_planner_config_table_in_docs_matches_fields():
    text = (REPOSITORY_ROOT / "docs" / "agent.md").read_text()
    table = re.search(r"^\| `PlannerConfig` field .*\n.*\n((?:\|.*\n)+)", text, re.MULTILINE)[1]
    rows = [[cell.strip() for cell in line.strip("|").split("|")] for line in table.splitlines()]
    docstrings = read_field_docstrings()
    assert [row[0] for row in rows] == [f"`{field.name}`" for field in fields(PlannerConfig)]
    for field, (_, default, fast_value, docstring) in zip(fields(PlannerConfig), rows, strict=True):
        assert is_cell_of_value(default, field.default), field.name
        assert is_cell_of_value(fast_value, getattr(PLANNERS["fast"], field.name)), field.name
        assert docstring == docstrings[field.name]
