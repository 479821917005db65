"""`imwm evaluate`."""

from pathlib import Path

import numpy as np
import pytest
from helpers import TINY_MODEL, TWOROOM

from imwm_agents import IMWMAgent, Result
from imwm_agents.cli import main
from imwm_agents.data import open_demonstrations
from imwm_agents.evaluation.dataset_starts import sample_dataset_starts
from imwm_agents.evaluation.evaluator import evaluate
from imwm_agents.evaluation.protocol import Protocol

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("in_tmp_path")]


def run_evaluate(arguments):
    main(["evaluate", *arguments.split(), "--planner", "fast", "--output", "result.json", "--overwrite"])
    return Result.load("result.json")


def test_evaluate_results_depend_on_protocol_and_not_on_workers():
    def get_outcomes(arguments):
        outcomes = run_evaluate(f"tworoom --episodes 45 {arguments}").outcomes
        return [(item.solved_at_start, item.success, item.steps, item.random_success) for item in outcomes]

    expected = get_outcomes("--workers 1")
    assert get_outcomes("--workers 2") == expected
    assert get_outcomes("--workers 1 --action-noise 0.5") != expected
    assert not any(is_solved for is_solved, *_ in expected)
    assert any(is_solved for is_solved, *_ in get_outcomes("--workers 1 --allow-solved-start"))


def test_evaluate_classic_challenge_reports_coverage(capsys):
    result = run_evaluate("pusht --challenge classic --episodes 2")
    assert all(0.5 < outcome.best_coverage <= 1 for outcome in result.outcomes)
    assert f"{result.best_coverage:.3f} on average" in capsys.readouterr().out


@pytest.mark.filterwarnings("default::UserWarning")
def test_evaluate_unfinished_agent_warns_and_records_fallback(demos, capsys):
    IMWMAgent(TWOROOM, demos, model=TINY_MODEL, device="cpu").learn(20, lambda *_: False).save("unfinished")
    planner = run_evaluate("unfinished --episodes 1").planner
    assert (planner["recipe"]["name"], planner["num_proposals"]) == ("forward-only fallback", 0)
    output, errors = capsys.readouterr()
    assert "did not finish" in output
    (warning,) = errors.splitlines()
    assert warning.startswith("imwm: warning: ")


def test_evaluate_accepts_default_collect_output():
    main(["collect", "tworoom"])
    result = run_evaluate("tworoom --dataset runs/tworoom-demos.h5 --episodes 5")
    assert result.protocol["dataset"] == "runs/tworoom-demos.h5"
    assert result.success.count >= 4
    starts = sample_dataset_starts("runs/tworoom-demos.h5", Protocol("tworoom"), range(5))
    assert result.versus(evaluate("nothing", "tworoom", starts)).wins == result.success.count

    main(["collect", "tworoom", "--episodes", "1", "--seed", "0", "--output", "training.h5"])
    with open_demonstrations("runs/tworoom-demos.h5") as actual, open_demonstrations("training.h5") as training:
        assert not np.array_equal(actual.get_episode_actions(0), training.get_episode_actions(0))


def test_evaluate_dataset_of_training_episodes_is_rejected():
    main(["collect", "tworoom", "--episodes", "40", "--seed", "0", "--output", "training.h5"])
    with pytest.raises(SystemExit, match=r"trained on.*--seed"):
        run_evaluate("tworoom --dataset training.h5 --episodes 1")
    assert not Path("result.json").exists()
