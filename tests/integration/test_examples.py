"""The scripts in examples/, run as subprocesses."""

import re
from pathlib import Path

import gymnasium as gym
import pytest
from helpers import REPOSITORY_ROOT, TWOROOM, run_python
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy

from imwm_agents import IMWMAgent, Result, evaluate
from imwm_agents.data import open_demonstrations

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("in_tmp_path")]


def run_example(command):
    script, *arguments = command.split()
    process = run_python(REPOSITORY_ROOT / "examples" / script, *arguments)
    assert process.returncode == 0, process.stderr
    return process.stdout


def test_predict_example_matches_evaluate():
    output = run_example("predict.py --task tworoom --planner fast --episodes 3")
    outcomes = evaluate(IMWMAgent.load("tworoom", planner="fast"), "tworoom", 3).outcomes
    expected = [f"seed {outcome.seed}: reached the goal after {outcome.steps} steps" for outcome in outcomes]
    assert output.splitlines()[-3:] == expected


def test_snapshot_example_reproduces_every_state():
    assert "identical states: 20 of 20" in run_example("snapshot.py")


def test_train_example_reports_saved_agents_success():
    output = run_example("train.py --steps 30 --output-directory output")
    agent = IMWMAgent.load("output/agent")
    assert agent.policy.metadata.training[0].steps_done == 30
    assert any(Path("output").rglob("events.*"))
    success_rate, _ = evaluate_policy(agent, make_vec_env(TWOROOM, seed=0), n_eval_episodes=10)
    assert f"{agent.gate}\nsuccess: {success_rate:.0%} of 10 episodes" in output


def test_compare_example_reports_difference_of_its_tables():
    output = run_example("compare.py --steps 20 --episodes 4")
    a2c_count, imwm_count = map(int, re.findall(r"Success +│.*\((\d) of 4\)", output))
    assert a2c_count < imwm_count == 4
    difference, losses = re.search(r"wins/ties/losses: (\S+) .*/(\d)$", output).groups()
    assert (float(difference), int(losses)) == (25 * (a2c_count - imwm_count), imwm_count - a2c_count)


@pytest.mark.parametrize(
    ("script", "action_space"),
    [
        ("gym_pusht_agent.py", gym.spaces.Box(0, 512, (2,))),
        ("point_maze_agent.py", gym.spaces.Box(-1, 1, (2,))),
        ("mujoco_reacher_agent.py", gym.spaces.Box(-1, 1, (2,))),
    ],
)
def test_external_environment_example_collects_trains_and_evaluates(script, action_space):
    output = run_example(f"{script} --episodes 6 --steps 10 --evaluation-episodes 1 --output-directory output")
    with open_demonstrations("output/demos.h5") as demos:
        observations, actions = demos.get_episode(0)
        frames = observations["observation"]
        assert len(demos) == 6
    assert (frames[0] != frames[-1]).any()
    assert all(action_space.contains(action) for action in actions)
    agent = IMWMAgent.load("output/agent", planner="fast")
    assert agent.action_space == action_space
    assert agent.policy.metadata.training[0].steps_done == 10

    paper = Result.load("output/paper.json")
    fast = Result.load("output/fast.json")
    assert paper.planner["num_samples"] > fast.planner["num_samples"]
    assert paper.outcomes[0].start_hash == fast.outcomes[0].start_hash
    assert not fast.outcomes[0].solved_at_start
    assert re.findall(r"Success +│ (.*\))", output) == [str(paper.success), str(fast.success)]


@pytest.mark.parametrize("script", ["keep_out_region.py", "smooth_actions.py"])
def test_cost_term_example_lowers_violations(script):
    output = run_example(f"{script} --episodes 8")
    count_without, count_with = map(int, re.findall(r"the term: (\d+) of", output))
    assert count_with <= count_without / 5
    assert count_without >= 5
