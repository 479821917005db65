"""Animated GIFs."""

import imageio.v3 as iio
import numpy as np
import pytest

from imwm_agents import evaluate
from imwm_agents.evaluation.animation import (
    CAPTION_HEIGHT,
    MARGIN,
    PANEL_HEIGHT,
    PANEL_WIDTH,
    AnimationFrame,
    render_episode,
    write_animation,
)
from imwm_envs.registry import make_simulator


def make_panel(intensity):
    return np.full((PANEL_HEIGHT, PANEL_WIDTH, 3), intensity, np.uint8)


def test_render_episode_shows_every_state_and_the_goal(agent):
    (outcome,) = evaluate(agent, "tworoom", 1).outcomes
    frames = render_episode(agent.policy, outcome)
    simulator = make_simulator("tworoom")
    for frame, state in zip(frames, outcome.states, strict=True):
        np.testing.assert_array_equal(frame.observation[CAPTION_HEIGHT:], simulator.render_state(state, PANEL_WIDTH))
    np.testing.assert_array_equal(
        frames[0].goal[CAPTION_HEIGHT:], simulator.render_state(outcome.goal_state, PANEL_WIDTH)
    )


@pytest.mark.parametrize(
    ("subgoal", "expected"),
    [
        (None, [[10, 40, 30, 40], [20, 40, 30, 40]]),
        (make_panel(50), [[10, 50, 40, 30, 255, 40], [20, 255, 40, 30, 255, 40]]),
    ],
)
def test_write_animation_arranges_panels_and_holds_last_frame(subgoal, expected, tmp_path):
    goal = make_panel(40)
    long_episode = [AnimationFrame(make_panel(10), subgoal, goal), AnimationFrame(make_panel(20), None, goal)]
    write_animation(tmp_path / "demo.gif", [long_episode, [AnimationFrame(make_panel(30), None, goal)]])
    panel_centers = iio.imread(tmp_path / "demo.gif")[:, 0, PANEL_WIDTH // 2 :: PANEL_WIDTH + MARGIN, 0]
    assert panel_centers.tolist() == expected
