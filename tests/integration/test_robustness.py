"""Agents under a changing camera. The bounds allow for sampling error; docs/camera.md has the rates."""

from dataclasses import replace

import pytest
from helpers import TINY_MODEL, TWOROOM

from imwm_agents import IMWMAgent, Protocol, TrainingConfig, collect, evaluate
from imwm_envs import CameraConfig

pytestmark = pytest.mark.slow
VARIED_CAMERA = CameraConfig(gain=0.2, color_cast=0.25, background_color=40, shift=2)


def count_successes(agent, task, camera, episode_count):
    return evaluate(agent, Protocol(task, camera=camera, floors=False), episode_count, workers=1).success.count


@pytest.mark.parametrize("camera", [VARIED_CAMERA, "goal-lighting", "static-distractor", "gamma"], ids=str)
def test_pretrained_agent_tolerates_camera(task, camera):
    assert count_successes(IMWMAgent.load(task, device="cpu", planner="fast"), task, camera, 16) >= 13


def test_learn_from_varied_demonstrations_solves_clean_and_varied_task(tmp_path):
    collect("tworoom", tmp_path / "demos.h5", 200, camera=VARIED_CAMERA, workers=1)
    agent = IMWMAgent(TWOROOM, tmp_path / "demos.h5", planner="fast", device="cpu").learn(2500)
    assert count_successes(agent, "tworoom", None, 30) >= 26
    assert count_successes(agent, "tworoom", VARIED_CAMERA, 30) >= 26


def test_learn_from_few_episodes_warns_of_overfitting(tmp_path):
    collect("pusht", tmp_path / "demos.h5", 8, workers=1)
    fractions = {f"{name}_fraction": 0 for name in ("proposal", "scorer", "retrieval", "distance", "moves")}
    model = replace(TINY_MODEL, robust_encoder=False)
    agent = IMWMAgent("imwm/PushT-v0", tmp_path / "demos.h5", model=model, training=TrainingConfig(**fractions))
    with pytest.warns(UserWarning, match="The predictor has overfitted.* Record more episodes"):
        agent.learn(400)
    assert agent.gate is not None
