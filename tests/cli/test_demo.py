"""`imwm demo`."""

from pathlib import Path

import imageio.v3 as iio
import pytest

from imwm_agents.cli import main

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("in_tmp_path")]


def test_demo_prints_result_and_writes_new_animation(capsys):
    for _ in range(2):
        main(["demo", "Two-Room", "--episodes", "3"])
    output = capsys.readouterr().out
    assert "intuition-dominant" in output
    assert "100.0% [43.9, 100.0] (3 of 3)" in output
    assert {path.name for path in Path("runs").iterdir()} == {"Two-Room-demo.gif", "Two-Room-demo-2.gif"}
    images = iio.imread("runs/Two-Room-demo.gif")
    assert len(images) > 3
    assert (images[0] != images[-1]).any()


def test_demo_far_goal_adds_subgoal_panel():
    widths = {}
    for offset in ("5", "None"):
        main(f"demo pusht --planner fast --episodes 2 --goal-offset {offset} --output {offset}.gif".split())
        widths[offset] = iio.imread(f"{offset}.gif").shape[2]
    assert widths["None"] == pytest.approx(1.5 * widths["5"], rel=0.02)
