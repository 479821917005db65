"""From a planner's settings to its solver."""

from typing import Any

from torch import Tensor

from imwm_agents.planning.config import PlannerConfig
from imwm_agents.planning.solvers.base import Solver
from imwm_agents.planning.solvers.cem import CEMSolver
from imwm_agents.planning.solvers.gradient import GradientSolver
from imwm_agents.planning.solvers.icem import ICEMSolver, create_noise_filter
from imwm_agents.planning.solvers.mppi import MPPISolver


def create_solver(config: PlannerConfig, bounds: Tensor, horizon: int, action_size: int) -> Solver[Any]:
    """:param bounds: (2, A), the lowest and the highest block, on the planner's device."""
    settings = (config.num_elites, config.initial_std)
    optional_bounds = bounds if config.clip_candidates else None
    match config.solver:
        case "icem":
            noise_filter = create_noise_filter(horizon * bounds.shape[1] // action_size, action_size)
            return ICEMSolver(*settings, noise_filter.to(bounds.device), optional_bounds)
        case "mppi":
            return MPPISolver(*settings, config.num_iterations, optional_bounds)
        case "gradient":
            return GradientSolver(*settings, config.num_iterations, bounds)
    return CEMSolver(*settings, optional_bounds)
