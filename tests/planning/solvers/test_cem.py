import numpy as np
import pytest
import torch
from torch import tensor
from torch.testing import assert_close

from imwm_agents.planning.backends.base import Backend, StaticBackend
from imwm_agents.planning.solvers.base import iterate_solver
from imwm_agents.planning.solvers.cem import CEMSolver


def sample_noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


def minimize_distance(solver, start, targets, noise, tolerance=0.0, backend=None, scored_candidates=None):
    """Minimize the mean squared distance to `targets`. `noise` is (B, iterations, S, H, A)."""

    def step(state, targets, noise, *, iteration):
        def compute_objective(candidates):
            if scored_candidates is not None:
                scored_candidates.append(candidates)
            errors = (candidates - targets[:, None]).square().mean(dim=(2, 3))
            return errors, errors

        return solver.step(state, compute_objective, noise[:, iteration], iteration)

    state = solver.initialize(start, (start - targets).square().mean(dim=(1, 2)))
    return iterate_solver(step, state, (targets, noise), noise.shape[1], tolerance or None, backend or Backend())


def test_cem_matches_numpy():
    noise = sample_noise(1, 3, 20, 3, 2)
    mean = np.full((3, 2), 0.5)
    std = 2.0
    for iteration_noise in noise[0].numpy():
        candidates = mean + std * iteration_noise
        candidates[0] = mean
        elites = candidates[np.argsort(((candidates - 3) ** 2).sum(axis=(1, 2)))[:5]]
        mean = elites.mean(axis=0)
        std = elites.std(axis=0, ddof=1)
    state = minimize_distance(CEMSolver(5, 2.0), torch.full((1, 3, 2), 0.5), torch.full((1, 3, 2), 3.0), noise)
    np.testing.assert_allclose(state.solution[0], mean, atol=1e-5)
    np.testing.assert_allclose(state.std[0], std, atol=1e-5)
    np.testing.assert_allclose(state.error[0], ((elites - 3) ** 2).mean(), rtol=1e-5)


def test_cem_with_paper_settings_finds_every_minimum():
    targets = sample_noise(3, 5, 2)
    state = minimize_distance(CEMSolver(30, 1.0), torch.zeros(3, 5, 2), targets, sample_noise(3, 30, 300, 5, 2))
    assert_close(state.solution, targets, atol=0.05, rtol=0)


def test_cem_with_one_elite_stays_finite():
    state = minimize_distance(
        CEMSolver(1, 1.0), torch.zeros(1, 1, 1), torch.ones(1, 1, 1), sample_noise(1, 3, 50, 1, 1)
    )
    assert_close(state.solution, torch.ones(1, 1, 1), atol=0.2, rtol=0)


@pytest.mark.parametrize(("backend", "batch_size"), [(Backend(), 1), (StaticBackend(), 2)])
def test_cem_clips_and_stops_each_environment_at_tolerance(backend, batch_size):
    solver = CEMSolver(30, 1.0, tensor([[-1.0, -1.0], [1.0, 1.0]]))
    targets = tensor([[[0.5, 0.5]], [[3.0, 3.0]]])
    scored_candidates = []
    noise = sample_noise(2, 4, 300, 1, 2)
    state = minimize_distance(solver, torch.full((2, 1, 2), 0.51), targets, noise, 0.02, backend, scored_candidates)
    assert_close(state.solution[:, 0, 0], tensor([0.51, 1.0]))
    assert_close(state.error, tensor([0.01**2, 2.0**2]))
    assert [len(candidates) for candidates in scored_candidates] == [batch_size] * 4
    assert torch.stack(scored_candidates).abs().max() == 1


@pytest.mark.parametrize("seed", range(6))
def test_cem_random_problem_improves_within_bounds_independently_of_batch(seed):
    rng = np.random.default_rng(seed)
    batch_size, horizon, block_size = rng.integers([2, 1, 1], [6, 5, 7]).tolist()
    bounds = tensor(rng.uniform(0.5, 2, (2, block_size)) * [[-1], [1]]).float()
    targets = tensor(rng.normal(size=(batch_size, horizon, block_size))).float().clamp(*bounds)
    solver = CEMSolver(20, 1.0, bounds)
    inputs = (torch.zeros_like(targets), targets, sample_noise(batch_size, 12, 200, horizon, block_size))
    tolerance = 0.05 * (seed % 2)
    scored_candidates = []
    solution = minimize_distance(solver, *inputs, tolerance, scored_candidates=scored_candidates).solution
    assert (solution - targets).square().mean() < 0.1 * targets.square().mean()
    assert all(candidates.equal(candidates.clamp(*bounds)) for candidates in scored_candidates)
    assert_close(minimize_distance(solver, *[values[-1:] for values in inputs], tolerance).solution, solution[-1:])
