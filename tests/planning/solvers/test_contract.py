"""What every solver must do: alone, and in the planner on every backend and world model."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from helpers import make_first_observations
from planning_helpers import compute_first_plans, create_policy, load_policy
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

from imwm_agents import PlannerConfig, evaluate
from imwm_agents.planning import planner as planner_module
from imwm_agents.planning.backends.base import Backend, StaticBackend
from imwm_agents.planning.config import SOLVER_NAMES
from imwm_agents.planning.solvers.base import iterate_solver
from imwm_agents.planning.solvers.icem import create_noise_filter
from imwm_agents.planning.solvers.selection import create_solver

BOUNDS = torch.tensor([[-1.0] * 4, [1.0] * 4])
TARGETS = torch.linspace(-1.5, 0.9, 24).view(2, 3, 4)  # some lie outside the bounds


@pytest.fixture(params=SOLVER_NAMES)
def solver(request):
    return request.param


def minimize_distance(config, targets, tolerance=None, backend=None):
    """Return the final state, and the candidates of each call of the objective."""
    solver = create_solver(config, BOUNDS, horizon=3, action_size=2)
    noise = torch.randn(config.num_iterations, 1, config.num_samples, 3, 4, generator=torch.Generator().manual_seed(0))
    scored_candidates = []

    def step(state, targets, *, iteration):
        def compute_objective(candidates):
            scored_candidates.append(candidates)
            errors = (candidates - targets[:, None]).square().mean(dim=(2, 3))
            return errors, errors

        return solver.step(state, compute_objective, noise[iteration].expand(len(targets), -1, -1, -1), iteration)

    state = solver.initialize(torch.zeros_like(targets), targets.square().mean(dim=(1, 2)))
    state = iterate_solver(step, state, (targets,), config.num_iterations, tolerance, backend or Backend())
    return state, scored_candidates


def test_solver_finds_minimum_within_bounds_independently_of_batch(solver):
    config = PlannerConfig(solver=solver, clip_candidates=True)
    state, scored_candidates = minimize_distance(config, TARGETS)
    assert_close(state.solution, TARGETS.clamp(-1, 1), atol=0.12, rtol=0)
    assert_close(state.error, (state.solution - TARGETS).square().mean(dim=(1, 2)), atol=0.02, rtol=0)
    assert max(candidates.abs().max() for candidates in scored_candidates) == 1
    assert_close(minimize_distance(config, TARGETS[1:])[0].solution, state.solution[1:], atol=1e-4, rtol=0)


@pytest.mark.parametrize("backend", [Backend(), StaticBackend()])
def test_solver_keeps_start_that_is_within_tolerance(solver, backend):
    targets = torch.stack([torch.full((3, 4), 0.01), torch.full((3, 4), 0.7)])
    state, _ = minimize_distance(PlannerConfig(solver=solver), targets, 0.2, backend)
    assert not state.solution[0].any()
    assert (state.solution[1] - 0.7).square().mean() < 0.2**2


@pytest.mark.parametrize(("num_samples", "num_elites", "num_iterations"), [(2, 1, 3), (2, 2, 3), (5, 2, 1), (5, 2, 0)])
def test_solver_with_smallest_budget_stays_finite(solver, num_samples, num_elites, num_iterations):
    state, _ = minimize_distance(PlannerConfig(num_samples, num_iterations, num_elites, solver=solver), TARGETS)
    assert state.solution.isfinite().all()
    assert num_iterations or not state.solution.any()


def test_icem_needs_at_most_a_third_of_the_rollouts():
    _, scored_candidates = minimize_distance(PlannerConfig(solver="icem"), TARGETS)
    assert sum(candidates.shape[1] for candidates in scored_candidates) <= 300 * 30 / 3


def test_noise_filter_correlates_steps_but_not_coordinates():
    noise_filter = create_noise_filter(step_count=25, action_size=2)
    covariance = noise_filter.T @ noise_filter
    assert_close(covariance.diagonal(), torch.ones(50))
    assert not covariance[::2, 1::2].any()
    assert covariance.diagonal(2).min() > 0.05
    assert noise_filter.equal(noise_filter.triu())


@pytest.mark.parametrize("planner", ["paper", "fast"])
@pytest.mark.parametrize("world_model", ["compact", pytest.param("lewm", marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    "backend",
    ["static", pytest.param("onnx", marks=pytest.mark.slow), pytest.param("cuda-graph", marks=pytest.mark.gpu)],
)
def test_solver_on_backend_matches_eager_plan(solver, backend, world_model, planner, monkeypatch):
    observation = make_first_observations("tworoom", range(2))
    device = "cuda" if backend == "cuda-graph" else "cpu"
    policy = create_policy(world_model, planner, device=device, solver=solver, num_iterations=3, subgoals=False)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        expected = policy.compute_plan(observation)
        if backend == "static":
            monkeypatch.setattr(planner_module, "select_backend", lambda *_: StaticBackend())
        policy.planner = replace(policy.planner, compiled=True, cuda_graph=True)
        actual = policy.compute_plan(observation)
    np.testing.assert_allclose(np.concatenate(actual.actions), np.concatenate(expected.actions), atol=5e-3)


def test_solver_traces_without_reading_values(solver):
    instance = create_solver(PlannerConfig(8, 2, 2, solver=solver), BOUNDS, horizon=3, action_size=2)

    def solve(actions, noise):
        state = instance.initialize(actions, torch.ones(2))
        for iteration in range(2):
            state = instance.step(state, lambda values: (values.square().mean(dim=(2, 3)),) * 2, noise, iteration)
        return state.solution

    noise = torch.randn(2, 8, 3, 4, generator=torch.Generator().manual_seed(0))
    graph = make_fx(solve, tracing_mode="fake", _allow_non_fake_inputs=True)(0 * TARGETS, 0 * noise)
    assert_close(graph(TARGETS, noise), solve(TARGETS, noise))


@pytest.mark.slow
def test_solver_reaches_pusht_goals(solver):
    policy = load_policy(task="pusht").with_planner(PlannerConfig(solver=solver))
    assert evaluate(policy, "pusht", 16, workers=1).success.count >= 11


def test_gradient_solver_rejects_rollout_without_gradient():
    policy = load_policy(solver="gradient")
    policy.rollout = lambda *arguments: policy.networks.world_model.rollout(*arguments).detach()
    with pytest.raises(ValueError, match="differentiable"):
        compute_first_plans(policy, make_first_observations("tworoom", [0]))


def test_gradient_solver_leaves_no_gradient_in_weights():
    policy = load_policy(solver="gradient")
    compute_first_plans(policy, make_first_observations("tworoom", [0]))
    assert all(parameter.grad is None for parameter in policy.parameters())
