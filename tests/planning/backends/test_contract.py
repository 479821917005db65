"""Every backend gives the plans that the eager one gives for each environment alone."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import torch
from helpers import stack_observations
from planning_helpers import FAR_GOAL_STATE, START_STATE, create_policy

from imwm_agents.planning import planner as planner_module
from imwm_agents.planning.backends.base import Backend, StaticBackend
from imwm_agents.planning.backends.cuda_graph import CudaGraphBackend
from imwm_agents.planning.backends.onnx import OnnxBackend
from imwm_envs import GoalEnv

STEP_COUNT = 31
RESTART_STEPS = (None, None, 5, 7, None)  # so that batches of new, continuing and waiting environments occur
BACKENDS = {
    "eager": (Backend, "cpu", {}),
    "static": (StaticBackend, "cpu", {}),
    "onnx": (OnnxBackend, "cpu", {"compiled": True}),
    "eager-cuda": (Backend, "cuda", {"cuda_graph": False}),
    "cuda-graph": (CudaGraphBackend, "cuda", {"cuda_graph": True}),
}


@pytest.fixture(autouse=True)
def disable_tf32():
    """The rounding of TF32 convolutions depends on the batch size."""
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


@cache
def record_episode(world_model, planner, device, env_index):
    """Each step's observation, start flag, action and state on the eager backend. Environment 1 has a far goal."""
    policy = create_policy(world_model, planner, device=device, cuda_graph=False)
    env = GoalEnv("tworoom")
    options = {"state": START_STATE, "goal_state": FAR_GOAL_STATE} if env_index == 1 else None
    steps = []
    state = None
    for step in range(STEP_COUNT):
        is_start = step in (0, RESTART_STEPS[env_index])
        if is_start:
            observation, _ = env.reset(seed=100 * step + env_index, options=options)
        action, state = policy.predict(observation, state, [is_start])
        steps.append((observation, is_start, action, state))
        observation = env.step(action)[0]
    return steps


@pytest.mark.parametrize("batch_size", [1, len(RESTART_STEPS)])
@pytest.mark.parametrize("planner", ["paper", "fast"])
@pytest.mark.parametrize("world_model", ["compact", pytest.param("lewm", marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    "backend",
    [
        "eager",
        "static",
        pytest.param("onnx", marks=pytest.mark.slow),
        pytest.param("eager-cuda", marks=pytest.mark.gpu),
        pytest.param("cuda-graph", marks=pytest.mark.gpu),
    ],
)
def test_backend_matches_eager_plans(backend, world_model, planner, batch_size, monkeypatch):
    backend_type, device, options = BACKENDS[backend]
    episodes = [record_episode(world_model, planner, device, index) for index in range(batch_size)]
    if backend == "static":
        monkeypatch.setattr(planner_module, "select_backend", lambda *_: StaticBackend())
    policy = create_policy(world_model, planner, device=device)
    policy.planner = replace(policy.planner, **options)
    state = None
    for steps in zip(*episodes, strict=True):
        observations, start_flags, expected_actions, expected_states = zip(*steps, strict=True)
        actions, state = policy.predict(stack_observations(observations), state, start_flags)
        np.testing.assert_allclose(actions, expected_actions, atol=2e-3)
        assert state.arrival.tolist() == [expected.arrival.item() for expected in expected_states]
        assert state.mode.tolist() == [expected.mode.item() for expected in expected_states]
    assert type(policy._scheduler.planner.backend) is backend_type
