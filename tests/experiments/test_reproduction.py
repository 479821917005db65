import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from helpers import stack_observations

from imwm_agents import IMWMPolicy, Protocol
from imwm_agents.evaluation.results import Result
from imwm_agents.experiments.cache import CachedJobRunner
from imwm_agents.experiments.reproduction import EXPERIMENTS, Study, reproduce
from imwm_agents.experiments.reproduction.rank_audit import compute_ranks, sample_correlated_noise
from imwm_agents.planning.gate import set_gate
from imwm_agents.planning.recipe import TRUSTED_HYBRID

pytestmark = pytest.mark.usefixtures("in_tmp_path")


@pytest.fixture
def make_study(small_planner):
    def make(agents=("tworoom",), **overrides):
        settings = {"cells": 2, "episodes": 3, "oracle_episodes": {"tworoom": 2}, "planner": small_planner}
        return Study(agents, CachedJobRunner("cache", workers=1), device="cpu", **settings | overrides)

    return make


def get_cache_mtimes():
    return {path: path.stat().st_mtime_ns for path in Path("cache").glob("*.json")}


@pytest.mark.slow
def test_reproduce_reports_every_experiment_and_reuses_cache(make_study):
    report = reproduce(make_study(), list(EXPERIMENTS), ["imwm"])
    report.write("report")
    assert {path.stem for path in Path("report").iterdir()} == {
        "README",
        "cells",
        "routing",
        "budget",
        "oracle",
        "plan",
    }
    assert report.markdown.count("\n## ") == 7
    assert "(*paper* 99.2 ± 1.0)" in report.markdown
    mtimes = get_cache_mtimes()
    assert not any("calibration" in path.read_text() for path in mtimes)
    assert reproduce(make_study(), list(EXPERIMENTS), ["imwm"]).markdown == report.markdown
    assert get_cache_mtimes() == mtimes


@pytest.mark.slow
def test_study_reuses_cell_only_for_equal_settings_and_weights(make_study, small_planner):
    planner = replace(small_planner, recipe=TRUSTED_HYBRID)  # a gate's fallback would make both variants equal

    def count_new_cells(**overrides):
        existing_paths = set(get_cache_mtimes())
        reproduce(make_study(**{"cells": 1, "planner": planner} | overrides), ["grid"], ["imwm"])
        entries = [json.loads(path.read_text()) for path in set(get_cache_mtimes()) - existing_paths]
        return sum("planner" in entry["settings"] for entry in entries)

    policy = IMWMPolicy.load("tworoom", "cpu")
    policy.save("unchanged")
    policy.networks.dynamics.predictor.output_layer.bias.data[0] += 1e-3
    policy.save("changed")
    assert count_new_cells() == 2
    assert count_new_cells(agents=["unchanged"]) == 0
    assert count_new_cells(agents=["changed"]) == 2
    assert count_new_cells(seed=1) == 2
    assert count_new_cells(episodes=4) == 2
    assert count_new_cells(planner=replace(planner, num_iterations=5)) == 2
    assert count_new_cells(cells=2) == 2


@pytest.mark.slow
def test_oracle_experiment_skips_solved_starts_and_scales_cube_search(make_study, small_planner):
    planner = replace(small_planner, num_samples=12, num_elites=6, num_iterations=2)
    study = make_study(["cube"], cells=1, episodes=8, oracle_episodes={"cube": 4}, planner=planner)
    assert "| Samples, iterations | 4, 1 |" in reproduce(study, ["oracle"], ["imwm"]).markdown
    entries = [json.loads(path.read_text()) for path in get_cache_mtimes()]
    planned_entries = [entry for entry in entries if "planner" in entry["settings"]]
    assert {entry["settings"]["planner"]["num_samples"] for entry in planned_entries} == {4}
    result = Result.from_json(next(entry["result"] for entry in entries if entry["settings"]["kind"] == "cell"))
    unsolved_seeds = [outcome.seed for outcome in result.outcomes if not outcome.solved_at_start]
    assert unsolved_seeds[:4] != study.get_episode_seeds(study.cells[0])[:4]
    oracle_seeds = [entry["settings"]["seed"] for entry in entries if entry["settings"]["kind"] == "oracle"]
    assert sorted(oracle_seeds) == unsolved_seeds[:4]


def test_study_gate_follows_paper_rule_on_inconclusive_batch(make_study):
    """`calibrate` would keep the stored gate on three episodes."""
    study = make_study(cells=1)
    (cell,) = study.cells
    policy = IMWMPolicy.load("tworoom", "cpu", seed=cell.solver_seed)
    env = study.get_protocol("tworoom").make_env()
    observations = stack_observations([env.reset(seed=seed)[0] for seed in study.get_episode_seeds(cell)])
    assert study.gates["tworoom", cell] == policy.measure_gate(observations)
    assert study.gates["tworoom", cell] != policy.gate


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"agents": []}, "agents must have at least one"),
        ({"agents": ["tworoom", "Two-Room"]}, "one agent per task, got tworoom and Two-Room"),
        ({"cells": 13}, "cells must be an integer from 1 to 12, got 13"),
        ({"episodes": 1}, "episodes must be an integer from 2"),
        ({"episodes": 10**9}, "episodes must be an integer from 2"),
        ({"oracle_episodes": {"tworoom": 10**9}}, "oracle_episodes must be"),
        ({"seed": -1}, "seed must be"),
        ({"seed": 2**63}, "seed must be"),
    ],
)
def test_study_invalid_argument_raises(make_study, overrides, message):
    with pytest.raises(ValueError, match=message):
        make_study(**overrides)


def test_study_unfinished_agent_raises(make_study, agent):
    set_gate(agent.policy.networks, None)
    agent.save("unfinished")
    with pytest.warns(UserWarning, match="no gate"), pytest.raises(ValueError, match="fully trained"):
        make_study(["unfinished"])


def test_correlated_noise_has_unit_variance_and_lag_correlation():
    noise = sample_correlated_noise(np.random.default_rng(0), (4000, 25, 1))[..., 0]
    assert noise[:, -1].std() == pytest.approx(1, abs=0.05)
    assert np.corrcoef(noise[:, 7], noise[:, 8])[0, 1] == pytest.approx(0.9, abs=0.02)


def test_compute_ranks_demonstration_is_first_only_at_full_horizon():
    ranks = compute_ranks(IMWMPolicy.load("pusht", "cpu"), Protocol("pusht"), list(range(9)))
    cost_rank, one_block_rank, *_, five_block_rank = np.median(ranks, axis=0)
    assert cost_rank == five_block_rank == 1
    assert one_block_rank > 10
