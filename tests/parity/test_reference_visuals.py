"""The reference visuals and the physics, against stable-worldmodel's environments."""

from itertools import islice

import numpy as np
import pytest

from imwm_envs import GoalEnv

pytestmark = [pytest.mark.parity, pytest.mark.slow, pytest.mark.filterwarnings("ignore")]  # the library's warnings


def make_reference_env(task):
    from stable_worldmodel_reference import Environment

    return Environment(task)


@pytest.mark.parametrize("seed", [6, 8])
def test_states_and_images_match_stable_worldmodel(task, seed):
    env = GoalEnv(task, visuals="reference")
    reference_env = make_reference_env(task)
    # The state is read back, because stable-worldmodel's Push-T runs its physics briefly when it is given a state.
    # With contact, that fills a solver cache that no state holds. These seeds start without contact.
    state = reference_env.reset(env.reset(seed=seed)[1]["state"])
    env.reset(options={"state": state, "goal_state": state})
    simulator = env.simulator
    first_image = reference_env.render().astype(int)
    for step_count, action in enumerate(islice(simulator.demonstrate(np.random.default_rng(seed)), 30), start=1):
        action = action.astype(np.float32).astype(float)
        np.testing.assert_allclose(simulator.step(action)[-1], reference_env.step(action), atol=1e-3, rtol=1e-4)
        if step_count % 15 == 0:
            image = simulator.render_state(simulator.get_state(), 224)
            expected = reference_env.render().astype(int)
            assert np.abs(image - expected).mean() < 1
    # Most of an image is background, so that bound alone would accept an object in the wrong position.
    is_changed = np.abs(expected - first_image).max(axis=2) > 30
    assert np.abs(image - expected)[is_changed].mean() < 0.15 * np.abs(first_image - expected)[is_changed].mean()
    assert env.step(action)[0]["observation"].shape == (224, 224, 3)


def test_render_preserves_dm_control_opengl_context():
    reference_env = make_reference_env("reacher")
    reference_env.reset(np.array([1.0, 1.0, 0, 0]))
    expected = reference_env.render()
    GoalEnv("cube", goal_offset=1, allow_solved_start=True, visuals="reference").reset(seed=0)
    np.testing.assert_array_equal(reference_env.render(), expected)
