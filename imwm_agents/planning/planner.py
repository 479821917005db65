"""The planner (the paper's section 4.3): encode, initialize, solve, and write the state."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from imwm_agents.models import Networks, Rollout
from imwm_agents.models.encoders.base import GridEncoder
from imwm_agents.observations import ensure_channel_axis
from imwm_agents.planning.arrival import (
    FAILED_PLAN_ERROR,
    HOLD_TOLERANCE,
    RECOVERY_RATIO,
    EarlyArrival,
    can_hold,
    is_hold_preferred,
)
from imwm_agents.planning.backends.base import Backend, StaticBackend, map_tensors, select_where
from imwm_agents.planning.backends.selection import select_backend
from imwm_agents.planning.config import PlannerConfig, resolve_config
from imwm_agents.planning.correction import Corrector
from imwm_agents.planning.cost import CostModel, CostTerms, compute_hybrid_cost, pad_blocks
from imwm_agents.planning.gate import get_gate
from imwm_agents.planning.initialization import Initializer
from imwm_agents.planning.noise import NoiseTable
from imwm_agents.planning.progress import update_progress
from imwm_agents.planning.solvers.base import SolverState, iterate_solver
from imwm_agents.planning.solvers.selection import create_solver
from imwm_agents.planning.state import Mode, PlannerState, PlanningBatch, Selection, create_initial_state
from imwm_agents.planning.subgoals import SubgoalSwitch

FINAL_TOLERANCE_FRACTION = 0.5
MAX_WARM_UP_SAMPLES = 512


class Planner:
    """Holds no episode's state. It reads the gate and the thresholds once, so new weights need a new planner.

    :param rollout: replaces the world model's rollout.
    :param backend: by default, the fastest that supports these networks and settings.
    """

    def __init__(
        self, networks: Networks, config: PlannerConfig, rollout: Rollout | None = None, backend: Backend | None = None
    ) -> None:
        config = resolve_config(config, get_gate(networks))
        if not networks.subgoal_model.distance_thresholds.any():  # an agent of format 1 has no subgoal model
            config = replace(config, subgoals=False)
        if networks.contact_model is None or not networks.contact_model.has_object or not config.subgoals:
            config = replace(config, object_first=False)
        assert config.recipe is not None
        normalizer = networks.action_normalizer
        self.networks = networks
        self.config = config
        self.backend = backend or select_backend(networks, config, rollout)
        has_mixed_arrivals = isinstance(self.backend, StaticBackend) and config.replan_every_block
        self.cost_model = CostModel(
            networks, config.recipe, rollout, config.bfloat16, has_mixed_arrivals, config.cost_terms
        )
        self.initializer = Initializer(networks, config, self.cost_model)
        self._recipe = config.recipe
        self._subgoal_switch = SubgoalSwitch(networks, self.cost_model, config.object_first)
        self._bounds = normalizer.normalized_bounds
        self._solver = create_solver(config, self._bounds, networks.config.horizon, normalizer.action_size)
        noise_shape = (config.num_samples, networks.config.horizon, normalizer.block_size)
        self._noise_table = NoiseTable(noise_shape, normalizer.action_size, config.balanced_noise, networks.device)

        self._encode_observations = self.initializer.encode_observations
        if not any(encoder.is_resizing for encoder in networks.modules() if isinstance(encoder, GridEncoder)):
            # The antialiased resize has no ONNX operator.
            self._encode_observations = self.backend.compile(self._encode_observations)
        self._select_initial_chunk = self.backend.compile(self.initializer.select_initial_chunk)
        self._compute_terms = self.backend.compile(self.cost_model.compute_terms)
        early_arrival = EarlyArrival(networks, self.cost_model)
        self._retime_plan = self.backend.compile(early_arrival.retime_plan)
        self._select_hold = self.backend.compile(early_arrival.select_hold)
        self._apply_subgoal_policy = self.backend.compile(self._subgoal_switch.apply_subgoal_policy)
        self._corrector = None
        if config.object_first and networks.can_correct:
            self._corrector = Corrector(networks, self.cost_model, self.backend, config.refine)
        self._captured_replan = self.backend.capture(self.replan)

    @torch.inference_mode()
    def __call__(
        self, images: Tensor, noise_offsets: Tensor, state: PlannerState, *inputs: Tensor, is_start: bool
    ) -> PlannerState:
        """`replan` on the backend. `images`, `noise_offsets` and `inputs` may be on the host."""
        with self.backend.activate():
            return self._captured_replan(images, noise_offsets, state, *inputs, is_start=is_start)

    def replan(
        self, images: Tensor, noise_offsets: Tensor, state: PlannerState, *inputs: Tensor, is_start: bool
    ) -> PlannerState:
        """Make a new plan for each environment.

        :param images: uint8 (B, 2, height, width, channels), each environment's frame and goal.
        :param noise_offsets: (B,), each environment's position in the noise table.
        :param inputs: see `Networks.encode_with_goals`.
        :param is_start: whether the episodes begin here, in which case `state` is `create_initial_state`'s.
        """
        frames, goals = images.to(self.networks.device, non_blocking=True).unbind(dim=1)
        noise_offsets = noise_offsets.to(self.networks.device, non_blocking=True)
        inputs = tuple(tensor.to(self.networks.device, non_blocking=True) for tensor in inputs)
        batch = self._encode_observations(frames, goals, state, *inputs, is_start=is_start)
        selection = _create_selection(state, batch)
        if not self.config.subgoals:
            return self._write_state(state, batch, self._select_plan(selection, batch, noise_offsets))
        if is_start:
            selection = self._select_plan(selection, batch, noise_offsets)
            is_far = self._subgoal_switch.select_at_start(batch, selection.error)
        else:
            is_far = self._subgoal_switch.select_later(batch, state)
            needs_plan = ~is_far
            if self._corrector is not None:
                is_misplaced = self._corrector.select_environments(batch, state)
                search = self._corrector.search_correction
                selection = self.backend.update_where(is_misplaced, search, selection, batch, state, noise_offsets)
                is_uncorrected = selection.mode != Mode.CORRECTION
                needs_plan, is_far = needs_plan & is_uncorrected, is_far & is_uncorrected
            selection = self.backend.update_where(needs_plan, self._select_plan, selection, batch, noise_offsets)
        state = self._write_state(state, batch, selection)
        return self.backend.update_where(is_far, self._apply_subgoal_policy, state, batch)

    def encode_start(self, frames: Tensor, goals: Tensor, *inputs: Tensor) -> PlanningBatch:
        """Encode the first observations of episodes, so that a caller can evaluate candidates with `cost_model`."""
        state = create_initial_state(self.networks, len(frames))
        return self.initializer.encode_observations(frames, goals, state, *inputs, is_start=True)

    def _select_plan(self, selection: Selection, batch: PlanningBatch, noise_offsets: Tensor) -> Selection:
        """Search, unless the environment is at its goal and can hold still."""
        if not self.config.early_arrival:
            return self._search(selection, batch, noise_offsets)
        hold = self.backend.update_where(can_hold(batch), self._select_hold, selection, batch)
        needs_search = hold.error > HOLD_TOLERANCE**2
        searched = self.backend.update_where(needs_search, self._search, selection, batch, noise_offsets)
        return self.backend.update_where(
            is_hold_preferred(hold, searched), lambda _, preferred: preferred, searched, hold
        )

    def _search(self, selection: Selection, batch: PlanningBatch, noise_offsets: Tensor) -> Selection:
        """Choose an initial chunk and its arrival, then refine the chunk with the solver."""
        if self.config.num_proposals or self.config.tolerance:
            selection = self._update_by_arrival(self._select_initial_chunk, selection, batch)
        if self.config.early_arrival:
            has_failed = batch.is_in_progress & (selection.error > FAILED_PLAN_ERROR**2)
            selection = self.backend.update_where(has_failed, self._recover, selection, batch)
            retime_plan = partial(self._update_by_arrival, self._retime_plan)
            selection = self.backend.update_where(selection.mode == Mode.SEARCH, retime_plan, selection, batch)
        return self._update_by_arrival(self._run_solver, selection, batch, noise_offsets)

    def _recover(self, selection: Selection, batch: PlanningBatch) -> Selection:
        """Abandon a plan that no longer arrives, if one of the full horizon is clearly better."""
        horizon = self.networks.config.horizon
        arrival = torch.full_like(selection.arrival, horizon)
        restarted = selection._replace(arrival=arrival, mode=torch.full_like(selection.mode, Mode.RECOVERY))
        restarted = self._select_initial_chunk(restarted, batch, block_count=horizon)
        return select_where(restarted.error < RECOVERY_RATIO**2 * selection.error, restarted, selection)

    def _update_by_arrival(
        self, function: Callable[..., Selection], selection: Selection, *arguments: Any
    ) -> Selection:
        """Call `function` on each group of environments, with the `block_count` that its rollouts need."""
        for block_count, mask in self.backend.group_by_value(selection.arrival, self.networks.config.horizon):
            selection = self.backend.update_where(
                mask, partial(function, block_count=block_count), selection, *arguments
            )
        return selection

    def _run_solver(
        self, selection: Selection, batch: PlanningBatch, noise_offsets: Tensor, *, block_count: int
    ) -> Selection:
        config = self.config
        state = self._solver.initialize(selection.plan[:, :block_count], selection.error)
        arguments = (batch, selection.arrival, noise_offsets)
        tolerance = None
        if config.tolerance:  # the last block decides the precision, and is the cheapest to search
            tolerance = config.tolerance * torch.where(selection.arrival == 1, FINAL_TOLERANCE_FRACTION, 1.0)
        state = iterate_solver(self._step_solver, state, arguments, config.num_iterations, tolerance, self.backend)
        return selection._replace(plan=pad_blocks(state.solution, batch), error=state.error)

    def _step_solver(
        self, state: SolverState, batch: PlanningBatch, arrival: Tensor, noise_offsets: Tensor, *, iteration: int
    ) -> SolverState:
        def compute_objective(candidates: Tensor) -> tuple[Tensor, Tensor]:
            compute_terms = self._compute_differentiable_terms if candidates.requires_grad else self._compute_terms
            terms = compute_terms(batch, candidates, arrival)
            return compute_hybrid_cost(terms, self._recipe, self.config.z_scored_cost), terms.error

        noise = self._noise_table.read_noise(noise_offsets, iteration, arrival, state.solution.shape[1])
        return self._solver.step(state, compute_objective, noise, iteration)

    def _compute_differentiable_terms(self, batch: PlanningBatch, candidates: Tensor, arrival: Tensor) -> CostTerms:
        """Eager, since a compiled function has no gradient. Autograd cannot save the planner's inference tensors."""
        terms = self.cost_model.compute_terms(map_tensors(torch.clone, batch), candidates, arrival.clone())
        if self._recipe.rollout_weight and not terms.error.requires_grad:
            raise ValueError(
                "solver='gradient' requires a world model whose rollout is differentiable in its actions, got a "
                "result without a gradient. Use 'cem', 'icem' or 'mppi'."
            )
        return terms

    def _write_state(self, state: PlannerState, batch: PlanningBatch, selection: Selection) -> PlannerState:
        state = state._replace(
            plan=selection.plan.clamp(*self._bounds.unbind()),
            arrival=selection.arrival,
            mode=selection.mode,
            search_attempt_count=state.search_attempt_count + 1,
            features=batch.features,
            latent=batch.latent,
        )
        return update_progress(state, batch) if self.config.object_first else state

    @torch.inference_mode()
    def compile(self) -> None:
        """Run every compiled function once for one environment, so that no later call waits for a compilation.

        Agents with equal weights share ONNX sessions, so none may be built later, from weights that have changed.
        """
        if type(self.backend) is Backend:
            return
        images = torch.zeros(1, 2, *self.networks.image_shape, dtype=torch.uint8)
        state = create_initial_state(self.networks, 1)
        inputs = _create_example_inputs(self.networks)
        for is_start in (True, False):
            if isinstance(self.backend, StaticBackend):
                self(images, torch.zeros(1, dtype=torch.int64), state, *inputs, is_start=is_start)
                continue
            frames, goals = images.unbind(dim=1)
            with self.backend.activate():
                self._run_every_step(state, self._encode_observations(frames, goals, state, *inputs, is_start=is_start))

    def _run_every_step(self, state: PlannerState, batch: PlanningBatch) -> None:
        config = self.config
        horizon = self.networks.config.horizon
        for block_count in range(1 if config.replan_every_block else horizon, horizon + 1):
            selection = _create_selection(state, batch)._replace(arrival=torch.full_like(state.arrival, block_count))
            candidates = state.plan[:, None, :block_count].repeat(1, min(config.num_samples, MAX_WARM_UP_SAMPLES), 1, 1)
            self._compute_terms(batch, candidates, selection.arrival)
            if config.num_proposals or config.tolerance:
                self._select_initial_chunk(selection, batch, block_count=block_count)
            if config.early_arrival:
                self._retime_plan(selection, batch, block_count=block_count)
        if config.early_arrival:
            self._select_hold(selection, batch)
        if self._corrector is not None:
            self._corrector.search_correction(selection, batch, state, state.arrival)
        if config.subgoals:
            self._apply_subgoal_policy(state, batch)


def _create_selection(state: PlannerState, batch: PlanningBatch) -> Selection:
    """The previous plan, not yet evaluated. A recovery lasts until the goal is reached or the subgoal policy acts."""
    mode = torch.where(state.mode == Mode.RECOVERY, state.mode, Mode.SEARCH)
    return Selection(batch.previous_plan, batch.deadline, torch.full_like(batch.current_error, torch.inf), mode)


def _create_example_inputs(networks: Networks) -> list[Tensor]:
    """One environment's `inputs`."""
    if not networks.input_shapes:
        return []
    pairs = [
        torch.zeros(1, 2, *shape) if len(shape) == 1 else torch.zeros(1, 2, *ensure_channel_axis(shape)).byte()
        for shape in networks.input_shapes.values()
    ]
    return [*pairs, torch.ones(1, 1 + len(pairs)), torch.zeros(1, networks.action_normalizer.action_size)]
