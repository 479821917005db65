"""Detection of demonstration actions that are padded, or in other units than the action space."""

import numpy as np

# These four are in units of the action space's range.
BOUND_TOLERANCE = 1e-3
MAX_OVERSHOOT = 3  # human Push-T actions overshoot by 0.52
MAX_FREQUENT_OVERSHOOT = 0.1
MAX_REPEATED_OVERSHOOT = 1

MAX_OUT_OF_BOUNDS_FRACTION = 0.1
MIN_MAGNITUDE_FRACTION = 1 / 55  # of the larger bound; actions in radians stay below 1 / 57 of bounds in degrees
MIN_NORMALIZED_RANGE = 0.5  # a coordinate that varies less may be noise around an unused one
MAX_NORMALIZED_MAGNITUDE = 2 * np.pi
MIN_PADDING_COUNT = 3
MIN_PADDING_MAGNITUDE = 9
SENTINEL_MAGNITUDES = (9, 99, 999, 1000, 9999, 10_000, 99_999)
# These three are ratios to the coordinate's largest other magnitude.
MIN_SENTINEL_RATIO = 1.5  # -999 pads pixel coordinates up to 512
MIN_ROW_PADDING_RATIO = 20  # a smaller gap may be saturation, such as both wheels at full speed
MIN_COORDINATE_PADDING_RATIO = 50
MIN_CONTINUOUS_VALUE_COUNT = 20
MAX_SENTINEL_FRACTION = 0.15  # of the steps, for a sentinel in one coordinate

UNITS_HINT = "Convert them to the units that env.step takes."


def validate_actions(actions: np.ndarray, low: np.ndarray, high: np.ndarray) -> None:
    """Raise `ValueError` unless actions (steps, action size) are plausible for the action space `low` to `high`."""
    if actions.shape[1:] != low.shape:
        raise ValueError(f"demos must have actions of shape {low.shape}, as env has, got {actions.shape[1:]}.")
    if len(actions):
        _validate_no_padding(actions, low, high)
        _validate_overshoot(actions, low, high)
        _validate_magnitude(actions, low, high)


def _validate_no_padding(actions: np.ndarray, low: np.ndarray, high: np.ndarray) -> None:
    for coordinate, values in enumerate(actions.T):
        for extreme in (values.min(), values.max()):
            if _is_padding(actions, coordinate, extreme, low[coordinate], high[coordinate]):
                step_indices = np.flatnonzero(values == extreme)
                raise ValueError(
                    f"{len(step_indices)} of the {len(actions)} actions in demos, first action {step_indices[0]}, have "
                    f"the outlier {extreme:g} in coordinate {coordinate}, which indicates padding; expected only "
                    "executed actions. Remove the padded steps and their frames, and pass each episode's true length."
                )


def _is_padding(actions: np.ndarray, coordinate: int, extreme: float, low: np.ndarray, high: np.ndarray) -> bool:
    """Whether a coordinate's extreme value is a sentinel. It may be in bounds, since those can come from the data."""
    is_extreme = actions[:, coordinate] == extreme
    other_values = actions[~is_extreme, coordinate]
    if not other_values.any():
        return False
    fills_rows = actions.shape[1] > 1 and (actions[is_extreme] == extreme).all()
    is_sentinel = abs(extreme) in SENTINEL_MAGNITUDES
    # If most values are out of bounds, a repeated extreme is saturation in other units.
    is_mostly_in_bounds = np.median(_compute_overshoot(other_values, low, high)) <= BOUND_TOLERANCE
    if is_mostly_in_bounds and is_extreme.sum() >= MIN_PADDING_COUNT:
        if extreme == -1 and low >= 0:
            return True
        overshoot = _compute_overshoot(np.asarray(extreme), low, high)
        if overshoot > (BOUND_TOLERANCE if fills_rows or is_sentinel else MAX_REPEATED_OVERSHOOT):
            return True
    if abs(extreme) < MIN_PADDING_MAGNITUDE:
        return False
    if not fills_rows and is_extreme.sum() < MIN_PADDING_COUNT:  # the maximum of a heavy-tailed distribution
        return False
    ratio = abs(float(extreme)) / float(np.abs(other_values).max())
    if fills_rows:
        return ratio > (MIN_SENTINEL_RATIO if is_sentinel else MIN_ROW_PADDING_RATIO)
    if is_extreme.mean() > MAX_SENTINEL_FRACTION and np.ptp(actions[is_extreme], axis=0).any():
        return False  # the robot keeps moving, as it does with an open gripper
    # A discrete coordinate, such as a gripper's, may have one large level.
    return ratio > MIN_COORDINATE_PADDING_RATIO and len(np.unique(other_values)) >= MIN_CONTINUOUS_VALUE_COUNT


def _validate_overshoot(actions: np.ndarray, low: np.ndarray, high: np.ndarray) -> None:
    overshoot = _compute_overshoot(actions, low, high)
    fraction = max((overshoot > BOUND_TOLERANCE).mean(), (overshoot > MAX_FREQUENT_OVERSHOOT).mean(axis=0).max())
    if fraction > MAX_OUT_OF_BOUNDS_FRACTION:
        raise ValueError(
            f"{fraction:.0%} of the actions in demos are outside the action space, {low} to {high}; expected at most "
            f"{MAX_OUT_OF_BOUNDS_FRACTION:.0%}. They range from {actions.min(axis=0)} to {actions.max(axis=0)}. "
            + UNITS_HINT
        )
    step_index, coordinate = np.unravel_index(overshoot.argmax(), overshoot.shape)
    if overshoot[step_index, coordinate] > MAX_OVERSHOOT:
        raise ValueError(
            f"Action {step_index} in demos is {actions[step_index]}, far outside the action space, {low} to {high}. "
            "Remove padding and outliers, or clip the actions if env.step does."
        )


def _validate_magnitude(actions: np.ndarray, low: np.ndarray, high: np.ndarray) -> None:
    minimum = actions.min(axis=0)
    maximum = actions.max(axis=0)
    magnitude = np.maximum(-minimum, maximum)
    is_varying = minimum < maximum
    is_small = is_varying & (magnitude < MIN_MAGNITUDE_FRACTION * np.maximum(-low, high))
    is_normalized = (maximum - minimum >= MIN_NORMALIZED_RANGE) & (magnitude <= MAX_NORMALIZED_MAGNITUDE)
    if not np.array_equal(is_small, is_varying):
        # Coordinates with equal bounds have equal units, as the torques of an arm's shoulder and wrist do.
        has_equal_bounds = (low[:, None] == low) & (high[:, None] == high)
        is_small &= is_normalized & ~(has_equal_bounds & is_varying & ~is_small).any(axis=1)
    if is_small.any():
        raise ValueError(
            f"The actions in demos range only from {minimum} to {maximum}, but the action space from {low} to {high}. "
            f"Coordinates {np.flatnonzero(is_small).tolist()} stay below {MIN_MAGNITUDE_FRACTION:.1%} of their bounds, "
            f"which indicates normalized actions or other units. {UNITS_HINT} If they already are in those, narrow "
            "env.action_space."
        )


def _compute_overshoot(actions: np.ndarray, low: np.ndarray, high: np.ndarray) -> np.ndarray:
    """The distance outside the bounds, in units of their range. It is negative inside."""
    return np.maximum(low - actions, actions - high) / (high - low + 1e-3)
