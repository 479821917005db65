"""The pretrained agents reach their goals. The lower bounds leave room for chance; docs/results.md has the rates."""

from dataclasses import replace

import pytest

from imwm_agents import IMWMAgent, Protocol, evaluate
from imwm_agents.planning.config import PLANNERS

pytestmark = pytest.mark.slow
MIN_SUCCESS_COUNTS = [("paper", 20, 15), ("fast", 40, 37)]


@pytest.mark.parametrize(("planner", "episode_count", "min_success_count"), MIN_SUCCESS_COUNTS)
def test_pretrained_agent_reaches_goals(task, planner, episode_count, min_success_count):
    result = evaluate(IMWMAgent.load(task, device="cpu", planner=planner), task, episode_count, workers=1)
    assert result.success.count >= min_success_count > sum(outcome.random_success for outcome in result.outcomes)


def test_pretrained_agent_reaches_independent_goals(task):
    protocol = Protocol(task, goal_offset=None, floors=False)
    assert evaluate(IMWMAgent.load(task, device="cpu", planner="fast"), protocol, 12, workers=1).success.count >= 9


@pytest.mark.parametrize(
    ("task", "challenge", "episode_count", "min_success_count"),
    [("pusht", "classic", 12, 7), ("cube", "ogbench", 40, 34)],
)
def test_pretrained_agent_solves_challenge(task, challenge, episode_count, min_success_count):
    protocol = Protocol(task, challenge=challenge, floors=False)
    result = evaluate(IMWMAgent.load(task, device="cpu", planner="fast"), protocol, episode_count, workers=1)
    assert result.success.count >= min_success_count


@pytest.mark.gpu
@pytest.mark.parametrize(
    "options",
    [{"cuda_graph": False}, {"cuda_graph": True}, {"cuda_graph": True, "bfloat16": True}],
    ids=["eager", "graph", "graph-bfloat16"],
)
@pytest.mark.parametrize(("planner", "episode_count", "min_success_count"), MIN_SUCCESS_COUNTS)
def test_pretrained_agent_on_gpu_reaches_goals(planner, episode_count, min_success_count, options):
    agent = IMWMAgent.load("pusht", device="cuda", planner=replace(PLANNERS[planner], **options))
    assert evaluate(agent, Protocol("pusht", floors=False), episode_count).success.count >= min_success_count
