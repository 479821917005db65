"""The planner's settings, and the named planners."""

import math
from dataclasses import KW_ONLY, asdict, dataclass, replace
from typing import Any

from imwm_agents.planning.cost_terms import CostTerm
from imwm_agents.planning.gate import Gate
from imwm_agents.planning.recipe import FALLBACK, Recipe
from imwm_agents.utils.validation import validate_integer

SOLVER_NAMES = ("cem", "icem", "mppi", "gradient")
MAX_SAMPLE_COUNT = 100_000
MAX_ITERATION_COUNT = 10_000


@dataclass(frozen=True)
class PlannerConfig:
    """The defaults are the paper's."""

    num_samples: int = 300
    """Candidates per solver iteration."""
    num_iterations: int = 30
    """Solver iterations per plan. With 0, the initial chunk is executed unchanged."""
    num_elites: int = 30
    """The lowest-cost candidates, to which the next iteration's distribution is fitted."""
    initial_std: float = 1.0
    """The first iteration's standard deviation, in standard deviations of the demonstrations' actions."""
    recipe: Recipe | None = None
    """A fixed recipe. None leaves the choice to the gate."""
    continuous_weights: bool = False
    """Let the gate blend the recipes' weights, as in the paper's appendix C.10, instead of choosing one recipe."""
    balanced_noise: float = 0.0
    """Fraction of the temporal mean subtracted from each noise sequence; reduces the variance of the summed actions."""
    num_proposals: int = 0
    """Start from the best of this many learned chunks, the rest of the previous plan, and any retrieved chunk."""
    z_scored_cost: bool = True
    """Weight z-scores, as the paper does. Otherwise the cost terms are the score and the logarithm of the error."""
    replan_every_block: bool = False
    """Execute one block, then replan the remaining blocks. Otherwise the whole plan is executed."""
    use_history: bool = False
    """Give the world model the previous frame and the block executed since."""
    clip_candidates: bool = False
    """Clip candidates to the action space before scoring them."""
    tolerance: float = 0.0
    """Stop searching once the predicted root-mean-square latent error is at most this."""
    subgoals: bool = False
    """While the goal is beyond the horizon, follow the subgoal policy, one block at a time."""
    shared_encoder: bool = False
    """Give the intuition model the world model's features, which nearly equal its own, to encode each image once."""
    bfloat16: bool = False
    """Run the rollouts' hidden layers in bfloat16, which is faster on hardware that supports it."""
    compiled: bool = True
    """On a CPU, run the networks on ONNX Runtime."""
    _: KW_ONLY
    solver: str = "cem"
    """The optimizer: "cem", "icem", "mppi" or "gradient"."""
    cost_terms: tuple[CostTerm, ...] = ()
    """Your own weighted penalties on the candidates' actions and predicted latents."""
    early_arrival: bool = False
    """Execute each plan as fast as the world model predicts that it still arrives, and hold still at the goal."""
    object_first: bool = False
    """Where an object moves only through contact, place it before the end effector, with corrective pushes."""
    refine: bool = False
    """With `object_first`: after six blocks at the goal, leave it to place the object as precisely as it is seen."""
    cuda_graph: bool = False
    """On a GPU, capture the whole search as one CUDA graph per batch size."""
    fuse_kernels: bool = False
    """Compile the captured search with `torch.compile`, which takes up to minutes and needs a C compiler."""

    def __post_init__(self) -> None:
        validate_integer("num_samples", self.num_samples, 2, MAX_SAMPLE_COUNT)
        validate_integer("num_iterations", self.num_iterations, 0, MAX_ITERATION_COUNT)
        validate_integer("num_elites", self.num_elites, 1, self.num_samples)
        validate_integer("num_proposals", self.num_proposals, 0, MAX_SAMPLE_COUNT)
        if self.solver not in SOLVER_NAMES:
            raise ValueError(f"solver must be one of {list(SOLVER_NAMES)}, got {self.solver!r}.")
        terms = self.cost_terms
        if not isinstance(terms, tuple | list) or not all(isinstance(term, CostTerm) for term in terms):
            raise ValueError(f"cost_terms must be a sequence of CostTerm(function, weight), got {terms!r}.")
        object.__setattr__(self, "cost_terms", tuple(terms))
        if not 0 < self.initial_std < math.inf:
            raise ValueError(f"initial_std must be finite and > 0, got {self.initial_std!r}.")
        if not 0 <= self.tolerance < math.inf:
            raise ValueError(f"tolerance must be finite and >= 0, got {self.tolerance!r}.")
        if not 0 <= self.balanced_noise < 1:
            raise ValueError(f"balanced_noise must be >= 0 and < 1, got {self.balanced_noise!r}.")
        if not isinstance(self.recipe, Recipe | None):
            raise ValueError(f"recipe must be a Recipe or None, got {self.recipe!r}.")
        if self.continuous_weights and self.recipe:
            raise ValueError(f"recipe must be None with continuous_weights=True, got {self.recipe!r}.")
        for name in ("use_history", "subgoals"):
            if getattr(self, name) and not self.replan_every_block:
                raise ValueError(f"{name}=True requires replan_every_block=True, got False.")


PLANNERS = {
    "paper": PlannerConfig(),
    "fast": PlannerConfig(
        num_samples=64,
        num_iterations=3,
        num_elites=3,
        initial_std=1.1,
        recipe=Recipe("fast", intuition_weight=0, rollout_weight=2.5, retrieval=False),
        balanced_noise=0.85,
        num_proposals=24,
        z_scored_cost=False,
        replan_every_block=True,
        use_history=True,
        clip_candidates=True,
        tolerance=0.06,
        subgoals=True,
        shared_encoder=True,
        early_arrival=True,
        object_first=True,
        refine=True,
    ),
    "world-model": PlannerConfig(recipe=FALLBACK),
}


def resolve_config(config: PlannerConfig, gate: Gate | None) -> PlannerConfig:
    """The settings with the recipe chosen. Without a gate, training has not finished: only the world model is used."""
    if gate is None:
        config = replace(config, recipe=FALLBACK, continuous_weights=False, num_proposals=0, subgoals=False)
        return replace(config, early_arrival=False, object_first=False)
    recipe = config.recipe or (gate.continuous_recipe if config.continuous_weights else gate.recipe)
    # Early arrival compares the predicted errors of proposals, block by block.
    can_arrive_early = bool(config.replan_every_block and config.num_proposals and recipe.rollout_weight)
    early_arrival = config.early_arrival and can_arrive_early
    return replace(config, recipe=recipe, continuous_weights=False, early_arrival=early_arrival)


def describe_config(config: PlannerConfig) -> dict[str, Any]:
    """The settings as JSON values. A cost term is reduced to its name and its weight."""
    terms = [{"name": term.name, "weight": float(term.weight)} for term in config.cost_terms]
    return asdict(replace(config, cost_terms=())) | {"cost_terms": terms}


def get_planner_config(planner: str | PlannerConfig) -> PlannerConfig:
    if isinstance(planner, PlannerConfig):
        return planner
    if not isinstance(planner, str) or planner not in PLANNERS:
        raise ValueError(f"Unknown planner {planner!r}; expected one of {list(PLANNERS)} or a PlannerConfig.")
    return PLANNERS[planner]
