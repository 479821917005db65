import re

import numpy as np
import pytest

from imwm_agents.training.action_validation import validate_actions

UNIT = np.random.default_rng(0).uniform(size=(2000, 2))
SIGNED = 2 * UNIT - 1
DERIVED = None  # bounds that are the data's own, as in `imwm train --demos` without a task


def overwrite(actions, value, step_count=60, coordinates=slice(None)):
    actions = actions.copy()
    actions[:step_count, coordinates] = value
    return actions


def get_error(actions, bounds):
    actions = actions.astype(np.float32)
    low, high = bounds or (actions.min(axis=0), actions.max(axis=0))
    try:
        validate_actions(actions, *(np.full(actions.shape[1], bound, np.float32) for bound in (low, high)))
    except ValueError as error:
        return str(error)
    return None


INVALID_CASES = {
    "padded": (overwrite(SIGNED, -999), (-1, 1), "60 of the 2000 actions in demos, first action 0, have the outlier"),
    "padded, derived bounds": (overwrite(SIGNED, -999), DERIVED, "padding"),
    "padded pixels, derived bounds": (overwrite(512 * UNIT, 999), DERIVED, "padding"),
    "mostly padded, derived bounds": (overwrite(SIGNED, -100, 1500), DERIVED, "padding"),
    "one padded coordinate, derived bounds": (overwrite(SIGNED, -999, coordinates=1), DERIVED, "coordinate 1"),
    "padded scalar, derived bounds": (overwrite(SIGNED[:, :1], -999), DERIVED, "padding"),
    "one padded step, derived bounds": (overwrite(SIGNED, 1e6, 1), DERIVED, "padding"),
    "padded just outside": (overwrite(512 * UNIT, -1), (0, 512), "padding"),
    "one padded pixel coordinate": (overwrite(512 * UNIT, -999, coordinates=0), (0, 512), "padding"),
    "padded pixel scalar": (overwrite(512 * UNIT[:, :1], 999), (0, 512), "padding"),
    "padded scalar": (overwrite(SIGNED[:, :1], -5), (-1, 1), "padding"),
    "padded within the bound tolerance": (overwrite(1024 * UNIT, -1), (0, 1024), "padding"),
    "zero-padded": (overwrite(10 + 20 * UNIT, 0), (10, 30), "padding"),
    "outlier": (overwrite(SIGNED, 40, 1, coordinates=0), (-1, 1), "Action 0 in demos.*far outside"),
    "pixels for normalized": (512 * UNIT, (-1, 1), "outside the action space.*units"),
    "degrees for radians": (180 * SIGNED, (-np.pi, np.pi), "outside the action space.*units"),
    "one of 12 too large": (np.c_[np.tile(SIGNED[:, :1], 11), 3 * SIGNED[:, 1]], (-1, 1), "outside the action space"),
    "normalized for pixels": (UNIT, (0, 512), r"Coordinates \[0, 1\].*units"),
    "signed for pixels": (SIGNED, (0, 512), "units"),
    "radians for degrees": (np.pi * SIGNED, (-180, 180), "units"),
    "meters for millimeters": (0.05 * SIGNED, (-50, 50), "units"),
    "one normalized coordinate": (UNIT, (0, [512, 1]), r"Coordinates \[0\]"),
}
VALID_CASES = {
    "overshoot": (overwrite(SIGNED / 2, [2.04, -1.3], 20), (-1, 1)),
    "saturated": ((1.5 * SIGNED).clip(-1, 1), (-1, 1)),
    "saturated in all coordinates": (overwrite(30 * SIGNED, 100, 600), (-100, 100)),
    "two speeds, derived bounds": (np.where(UNIT[:, [0, 0]] > 0.5, 255, 50), DERIVED),
    "home position at the bounds": (overwrite(300 * UNIT, 512), (0, 512)),
    "small wrist torque": (SIGNED * [40, 1.2], (-87, 87)),
    "modest range": (0.05 * SIGNED, (-1, 1)),
    "narrow absolute positions": (250 + 5 * UNIT, (0, 512)),
    "constant coordinate": (SIGNED * [1, 0], (-1, 1)),
    "constant coordinate, derived bounds": (SIGNED * [1, 0] + [0, 255], DERIVED),
    "nearly constant coordinate": (SIGNED * [1, 1e-4], (-1, 1)),
    "constant action": (np.full((50, 2), 0.001), (-1, 1)),
    "gripper, derived bounds": (np.c_[0.01 * SIGNED, np.where(UNIT[:, 0] > 0.9, 255, 1)], DERIVED),
    "stops, derived bounds": (overwrite(0.8 + 0.2 * UNIT, 0), DERIVED),
    "bang-bang, derived bounds": (100 * SIGNED.round(), DERIVED),
    "heavy tails, derived bounds": (np.tan(np.pi / 2 * SIGNED), DERIVED),
}


@pytest.mark.parametrize("case", INVALID_CASES)
def test_validate_actions_padding_or_other_units_raises(case):
    actions, bounds, message = INVALID_CASES[case]
    assert re.search(message, get_error(actions, bounds) or "")


@pytest.mark.parametrize("case", VALID_CASES)
def test_validate_actions_ordinary_data_passes(case):
    assert get_error(*VALID_CASES[case]) is None


def test_validate_actions_accepts_gripper_with_noisy_closed_level():
    rng = np.random.default_rng(0)
    gripper = np.where(np.arange(400) % 100 < 50, 100, rng.uniform(0, 1.5, 400))
    actions = np.column_stack([rng.normal(0, 30, 400), gripper])
    assert validate_actions(actions, actions.min(axis=0), actions.max(axis=0)) is None
