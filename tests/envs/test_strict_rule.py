"""`success_rule="strict"`."""

import mujoco
import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from imwm_agents import Protocol, evaluate
from imwm_envs import GoalEnv
from imwm_envs.registry import make_simulator

PUSHT_STATE = np.array([50, 50, 256, 256, 0.05, 0, 0])


def make_cube_state(shift=0.0, degrees=(0, 0, 0)):
    rotation = Rotation.from_euler("z", 33, degrees=True) * Rotation.from_euler("xyz", degrees, degrees=True)
    state = np.zeros(41)
    state[14:21] = 0.4 + shift, 0, 0.02, *rotation.as_quat(scalar_first=True)
    return state


@pytest.mark.parametrize(
    ("task", "state", "goal_state", "expected"),
    [
        ("tworoom", [50, 57.9], [50, 50], True),
        ("tworoom", [50, 58.1], [50, 50], False),
        ("tworoom", [111, 49], [113, 49], False),
        ("reacher", [0.04, 0, 0, 0], [0, 0, 0, 0], True),
        ("reacher", [0.045, 0, 0, 0], [0, 0, 0, 0], False),
        ("reacher", [0.5, -1, 0, 0], [-0.5, 1, 0, 0], True),
        ("pusht", [400, 400, 265.9, 256, 2 * np.pi - 0.12, 0, 0], PUSHT_STATE, True),
        ("pusht", [50, 50, 266.1, 256, 0.05, 0, 0], PUSHT_STATE, False),
        ("pusht", [50, 50, 256, 256, 0.23, 0, 0], PUSHT_STATE, False),
        ("cube", make_cube_state(0.029, (90, 180, 104)), make_cube_state(), True),
        ("cube", make_cube_state(0.031), make_cube_state(), False),
        ("cube", make_cube_state(0, (0, 0, 106)), make_cube_state(), False),
        ("cube", make_cube_state(0, (16, 0, 0)), make_cube_state(), False),
    ],
)
def test_strict_rule_tolerances(task, state, goal_state, expected):
    assert make_simulator(task).meets_strict_rule(np.array(state, float), np.array(goal_state, float)) is expected


def test_reacher_strict_rule_measures_mujoco_fingertip():
    simulator = make_simulator("reacher")
    rng = np.random.default_rng(0)
    outcomes = set()
    for _ in range(50):
        states = rng.normal([*rng.uniform(-2, 2, 2), 0, 0], 0.04, (2, 4))
        fingertips = []
        for state in states:
            simulator.data.qpos = state[:2]
            mujoco.mj_kinematics(simulator.model, simulator.data)
            fingertips.append(simulator.data.geom("finger").xpos.copy())
        expected = np.linalg.norm(fingertips[0] - fingertips[1]) <= 0.01
        assert simulator.meets_strict_rule(*states) == expected
        outcomes.add(expected)
    assert outcomes == {False, True}


def test_strict_success_needs_consecutive_steps_and_survives_snapshot(monkeypatch):
    env = GoalEnv("pusht", obs_type="state", success_rule="strict")
    assert env.reset(options={"state": PUSHT_STATE, "goal_state": PUSHT_STATE})[1]["is_success"]
    assert [env.step(np.zeros(2))[2] for _ in range(2)] == [False, False]
    snapshot = env.snapshot()
    with monkeypatch.context() as patch:
        patch.setattr(env.simulator, "meets_strict_rule", lambda *_: False)
        env.step(np.zeros(2))
    assert [env.step(np.zeros(2))[2] for _ in range(3)] == [False, False, True]
    assert not env.restore(snapshot)[1]["is_success"]
    assert env.step(np.zeros(2))[2]
    assert not hasattr(env, "compute_reward")


@pytest.mark.parametrize("uses_dataset", [False, True])
def test_strict_tworoom_starts_in_other_room(demos, uses_dataset):
    protocol = Protocol("tworoom", success_rule="strict", allow_solved_start=True, floors=False)
    result = evaluate("nothing", protocol, 10, dataset=demos if uses_dataset else None, workers=1)
    assert result.protocol["success_rule"] == "strict"
    assert all((outcome.states[0, 0] < 112) != (outcome.goal_state[0] < 112) for outcome in result.outcomes)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"success_rule": "exact"}, "must be 'standard' or 'strict'"),
        ({"success_rule": "strict", "challenge": "classic"}, "has its own success rule"),
    ],
)
def test_invalid_success_rule_raises(options, message):
    with pytest.raises(ValueError, match=message):
        GoalEnv("pusht", **options)
