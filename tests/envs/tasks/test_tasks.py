"""Each task's physics, success rule and portable renderer."""

import numpy as np
import pytest

from imwm_envs import GoalEnv
from imwm_envs.registry import make_simulator


@pytest.mark.parametrize(
    ("start", "action", "expected"),
    [
        ((50, 50), (0.5, -3), (52.5, 45)),
        ((22, 202), (-1, 1), (21, 203)),
        ((98, 100), (1, 1), (99.5, 105)),
        ((126, 100), (-1, 0), (124.5, 100)),
        ((98, 64.75), (1, 0), (103, 64.75)),
        ((98, 65), (1, 0), (99.5, 65)),
        ((113, 62), (0, 1), (124.5, 67)),
    ],
)
def test_tworoom_step_stops_at_walls(start, action, expected):
    simulator = make_simulator("tworoom")
    simulator.set_state(np.array(start, float))
    assert simulator.step(np.array(action, float))[-1].tolist() == list(expected)


@pytest.mark.parametrize(
    ("task", "inside", "outside"),
    [
        ("tworoom", [(11.3, 11.3)], [(16, 0)]),
        ("reacher", [(0.049, -0.049), (2 * np.pi + 0.04, 0)], [(0.051, 0), (0, 0.051), (0, 2 * np.pi)]),
        ("pusht", [(9.9, 9.9, 9.9, 9.9, 0.34), (0, 0, 0, 0, 6.0)], [(10, 10, 10, 10, 0), (0, 0, 0, 0, 0.35)]),
        ("cube", [(0.023, 0.023, 0.023)], [(0, 0, 0.041)]),
    ],
)
def test_is_goal_reached_applies_tolerances(task, inside, outside):
    achieved = np.array(inside + outside)
    expected = [True] * len(inside) + [False] * len(outside)
    assert make_simulator(task).is_goal_reached(achieved, np.zeros_like(achieved)).tolist() == expected


def test_reacher_succeeds_between_two_steps():
    env = GoalEnv("reacher", obs_type="state")
    env.reset(options={"state": [0, 0, 6, 0], "goal_state": [0.11, 0, 0, 0]})
    observation, reward, _, _, info = env.step(np.zeros(2))
    assert info["state"][0] > 0.11 + 0.05
    assert reward == env.compute_reward(observation["achieved_goal"], observation["desired_goal"], info) == 1


@pytest.mark.parametrize(
    ("task", "coordinate", "increment"),
    [("tworoom", 0, 0.7), ("reacher", 1, 0.015), ("pusht", 2, 1.6), ("cube", 15, 0.002)],
)
def test_render_state_resolves_a_fifth_of_a_pixel(task, coordinate, increment):
    env = GoalEnv(task)
    state = env.reset(seed=0)[1]["state"]
    images = set()
    for _ in range(6):
        state[coordinate] += increment
        images.add(env.simulator.render_state(state, 64).tobytes())
    assert len(images) == 6
