"""Corrections: short pushes that place the object, wherever they leave the end effector.

Errors are root mean square, in the features' standard deviations.
"""

import torch
from torch import Tensor

from imwm_agents.models import Networks
from imwm_agents.models.layers import select_candidates
from imwm_agents.planning.backends.base import Backend, select_where
from imwm_agents.planning.cost import EPSILON, CostModel, pad_blocks
from imwm_agents.planning.noise import NoiseTable
from imwm_agents.planning.progress import OBJECT_TOLERANCE, has_used_allowance, is_refining, is_stalled
from imwm_agents.planning.state import Mode, PlannerState, PlanningBatch, Selection

MAX_GOAL_ERROR = 0.25  # up to this, a correction need not wait for a stall
MAX_ERROR_RATIO = 0.85  # a correction must be predicted to leave at most this fraction of the error
NOISE_MULTIPLE = 2  # of the contact model's noise: the fine tolerance, and the smallest credible motion

# The proposal has seen few small pushes, so it also gets goals whose object error is enlarged to these.
ENLARGED_ERRORS = (0.0, 0.08, 0.15, 0.3)
# The dynamics are unreliable where no demonstration went. Each block and standard deviation beyond that costs the
# larger of this constant and this fraction of the object's error.
EXCESS_PENALTY = 0.05
RELATIVE_EXCESS_PENALTY = 0.5
PARENT_COUNT = 8
CHILD_COUNT = 12  # per parent
GENERATION_COUNT = 4
MUTATION_STD_RANGE = (0.05, 0.6)
MUTATION_COMPENSATION = 0.8  # the fraction of a block's mutation that the next one undoes
MUTATION_THRESHOLD = -0.5  # a block is mutated where a standard normal value exceeds this


class Corrector:
    """An evolution strategy. It keeps several parents, because pushes on different sides have no useful mean."""

    def __init__(self, networks: Networks, cost_model: CostModel, backend: Backend, refine: bool) -> None:
        assert networks.contact_model is not None
        normalizer = networks.action_normalizer
        self._networks = networks
        self._contact_model = networks.contact_model
        self._cost_model = cost_model
        self._refine = refine
        self._fine_tolerance = min(NOISE_MULTIPLE * float(self._contact_model.noise_std), OBJECT_TOLERANCE)
        self._parent_count = min(PARENT_COUNT, len(ENLARGED_ERRORS) * networks.config.num_proposals)
        noise_shape = (self._parent_count * CHILD_COUNT, networks.config.horizon, normalizer.action_size + 1)
        self._noise_table = NoiseTable(noise_shape, normalizer.action_size, 0, networks.device)
        low, high = MUTATION_STD_RANGE
        stds = low * (high / low) ** torch.linspace(0, 1, CHILD_COUNT, device=networks.device)
        self._mutation_stds = stds.repeat_interleave(self._parent_count).view(-1, 1, 1)
        self._propose_chunks = backend.compile(self.propose_chunks)
        self._compute_costs = backend.compile(self.compute_costs)

    def select_environments(self, batch: PlanningBatch, state: PlannerState) -> Tensor:
        """A mask of the environments whose object is misplaced, and in which no plan of the solver is on its way."""
        is_near = batch.current_error < MAX_GOAL_ERROR**2
        is_due = (is_near | is_stalled(state) | (state.mode == Mode.CORRECTION)) & has_used_allowance(state)
        is_selected = is_due & (batch.object_error > OBJECT_TOLERANCE)
        if self._refine:
            is_selected = is_selected | (is_refining(state) & (batch.object_error > self._fine_tolerance))
        return is_selected & (state.goal_settling_count == 0) & (~batch.is_in_progress | (state.mode == Mode.RECOVERY))

    def search_correction(
        self, selection: Selection, batch: PlanningBatch, state: PlannerState, noise_offsets: Tensor
    ) -> Selection:
        """The best correction, or `selection` where none is predicted to help."""
        normalizer = self._networks.action_normalizer
        chunks = self._propose_chunks(batch, state)
        costs = self._compute_costs(batch, chunks)
        for generation in range(GENERATION_COUNT):
            costs, indices = costs.topk(self._parent_count, dim=1, largest=False)
            parents = chunks.take_along_dim(indices[:, :, None, None], dim=1)
            noise = self._noise_table.read_noise(noise_offsets, generation, selection.arrival, chunks.shape[2])
            shifts = noise[..., 1:] - MUTATION_COMPENSATION * noise[..., 1:].roll(1, dims=2)
            shifts = shifts * (noise[..., :1] > MUTATION_THRESHOLD) * self._mutation_stds
            children = parents.repeat(1, CHILD_COUNT, 1, 1) + shifts.repeat(1, 1, 1, normalizer.block_length)
            children = normalizer.clip_blocks(children)
            chunks = torch.cat([parents, children], dim=1)
            costs = torch.cat([costs, self._compute_costs(batch, children)], dim=1)
        cost, indices = costs.min(dim=1)
        mode = torch.full_like(selection.mode, int(Mode.CORRECTION))
        correction = Selection(select_candidates(chunks, indices), torch.ones_like(mode), cost.square(), mode)
        return select_where(cost < MAX_ERROR_RATIO * batch.object_error, correction, selection)

    def propose_chunks(self, batch: PlanningBatch, state: PlannerState) -> Tensor:
        """The rest of the previous plan, and proposals (B, S, H, A) that move the object toward its goal."""
        networks = self._networks
        direction = (batch.goal_features - batch.features) @ self._contact_model.object_projection
        chunks = [pad_blocks(state.plan[:, None, 1:], batch)]
        for error in ENLARGED_ERRORS:
            scale = (error / (batch.object_error + EPSILON)).clamp_min(1)
            goal = batch.features + scale[:, None] * direction
            chunks.append(networks.proposal(batch.features, batch.history_features, goal, networks.config.horizon))
        return networks.action_normalizer.clip_blocks(torch.cat(chunks, dim=1))

    def compute_costs(self, batch: PlanningBatch, chunks: Tensor) -> Tensor:
        """The least object error (B, S) along each chunk's trajectory, with the penalty up to that block."""
        model = self._contact_model
        latents = self._cost_model.predict_trajectory(batch, chunks)
        features = torch.stack(latents, dim=2)[..., : self._networks.feature_size]
        offsets = (features - batch.features[:, None, None]) @ model.object_projection
        changes = torch.cat([offsets[:, :, :1], offsets[:, :, 1:] - offsets[:, :, :-1]], dim=2)
        # A resting object drifts in the predictions, and a search would wait for that drift to place it.
        squares = changes.square().mean(dim=3, keepdim=True)
        offsets = (changes * (squares / (squares + (NOISE_MULTIPLE * model.noise_std).square()))).cumsum(dim=2)
        errors = model.compute_object_error(offsets + (batch.features - batch.goal_features)[:, None, None])
        penalty = (RELATIVE_EXCESS_PENALTY * batch.object_error).clamp_min(EXCESS_PENALTY)[:, None, None]
        costs = errors + penalty * model.compute_effector_excess(features).cumsum(dim=2)
        return self._cost_model.add_penalties(costs, batch, chunks, latents).amin(dim=2)
