"""Result files."""

import json
from dataclasses import replace

import numpy as np
import pytest
from helpers import FIXTURE_DIRECTORY
from planning_helpers import load_policy

from imwm_agents import Protocol, Result, evaluate
from imwm_agents.evaluation import results
from imwm_agents.evaluation.protocol import MAX_EPISODES, MAX_SEED


@pytest.fixture(scope="module")
def result():
    return evaluate("random", "tworoom", 3)


def test_result_save_and_load_expand_home_directory(result, tmp_path, monkeypatch, in_tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    result.save("~/result.json")
    assert Result.load("~/result.json") == result
    assert [path.relative_to(tmp_path).as_posix() for path in tmp_path.rglob("*.json")] == ["home/result.json"]


def test_result_save_accepts_numpy_arguments(tmp_path):
    result = evaluate("random", Protocol("tworoom", goal_offset=np.int64(10)), np.int64(2), seed=np.int64(5))
    result.save(tmp_path / "result.json")
    assert Result.load(tmp_path / "result.json") == result


@pytest.mark.parametrize("version", range(1, results.VERSION + 1))
def test_result_load_reads_every_format_version(version):
    result = Result.load(FIXTURE_DIRECTORY / f"result-{version}.json")
    assert (result.success.count, result.protocol["task"], result.gate["used"]) == (2, "tworoom", True)
    assert "intuition-dominant" in str(list(result.table().columns[1].cells)[2])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"version": results.VERSION + 1}, "Upgrade imwm"),
        ({"format": "other"}, "format must be 'imwm-result', got 'other'"),
        ({"episodes": []}, "episodes must not be empty"),
        ({"episodes": [{"seed": 0}]}, "solved_at_start"),
    ],
)
def test_result_load_invalid_field_raises(result, changes, message, tmp_path):
    (tmp_path / "result.json").write_text(json.dumps(result.to_json() | changes))
    with pytest.raises(ValueError, match=message):
        Result.load(tmp_path / "result.json")


@pytest.mark.parametrize("content", ['{"format": "imwm-res', "{}", "[]"])
def test_result_load_corrupt_file_raises(content, tmp_path):
    (tmp_path / "result.json").write_text(content)
    with pytest.raises(ValueError, match=r"Cannot load the result .*result\.json"):
        Result.load(tmp_path / "result.json")


def test_result_load_oversized_file_raises(tmp_path):
    with (tmp_path / "result.json").open("wb") as file:
        file.truncate(results.MAX_FILE_BYTES + 1)
    with pytest.raises(ValueError, match="exceeds 32 MiB"):
        Result.load(tmp_path / "result.json")


def test_result_size_limit_admits_the_largest_evaluation(result, tmp_path):
    longest = replace(result.outcomes[0], seed=MAX_SEED, steps=10**6, planning_seconds=1e-5 / 3, best_coverage=1 / 3)
    replace(result, outcomes=[longest] * 100).save(tmp_path / "result.json")
    assert (tmp_path / "result.json").stat().st_size * MAX_EPISODES / 100 < results.MAX_FILE_BYTES


@pytest.mark.parametrize(
    ("planner", "goal_offset", "expected"),
    [("paper", 25, False), ("paper", 40, True), ("paper", None, True), ("fast", None, False)],
)
def test_table_recommends_fast_planner_only_for_far_goals(planner, goal_offset, expected):
    result = evaluate(load_policy(planner), Protocol("tworoom", goal_offset, floors=False), 1, workers=1)
    assert any('use the planner "fast"' in str(cell) for cell in result.table().columns[1].cells) == expected
