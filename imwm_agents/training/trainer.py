"""The list of training stages, the allocation of gradient steps to them, and the training loop."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
from stable_baselines3.common.logger import Logger

from imwm_agents.data import Demonstrations
from imwm_agents.models.networks import Networks
from imwm_agents.planning.gate import Gate, compute_gate_scores, set_gate
from imwm_agents.training import distributed
from imwm_agents.training.config import SUBGOAL_STAGE_NAMES, TrainingConfig
from imwm_agents.training.contact import fit_contact_model
from imwm_agents.training.early_stopping import WeightSelector
from imwm_agents.training.metrics import is_image_step, is_log_step, record_images, record_metrics
from imwm_agents.training.preparation import fit_action_normalizer, fit_vector_encoders
from imwm_agents.training.resume import TrainingCheckpointer, hash_run_config
from imwm_agents.training.sampler import ENCODING_BATCH_SIZE, WindowSampler
from imwm_agents.training.stage_runner import StageRunner
from imwm_agents.training.stages.base import Stage
from imwm_agents.training.stages.completion import CompletionStage, fit_prediction_errors
from imwm_agents.training.stages.decoder import DecoderStage
from imwm_agents.training.stages.distillation import DistillationStage
from imwm_agents.training.stages.encoder import EncoderStage
from imwm_agents.training.stages.fusion import FusionStage
from imwm_agents.training.stages.intuition import IntuitionStage, ScorerStage, compute_intuition_features
from imwm_agents.training.stages.lewm import LeWMStage
from imwm_agents.training.stages.predictor import PredictorStage
from imwm_agents.training.stages.proposal import ProposalStage
from imwm_agents.training.stages.retrieval import RetrievalStage, build_bank
from imwm_agents.training.stages.subgoal import DistanceStage, SubgoalPolicyStage, fit_distance_thresholds

GATE_WINDOW_COUNT = 1000


def create_stages(networks: Networks, config: TrainingConfig) -> list[Stage]:
    """The stages, in the order in which they run. A frozen world model has none of its own."""
    dynamics_stages: list[Stage] = []
    if networks.compact_dynamics is not None:
        dynamics_stages = [PredictorStage(networks.compact_dynamics, networks.config.horizon, config)]
    elif networks.lewm is not None and networks.frozen_dynamics is None:
        dynamics_stages = [LeWMStage(networks.lewm, config)]
    encoder_stages: list[Stage] = [] if networks.config.predictive_encoder else [EncoderStage(networks, config)]
    if networks.teacher is not None:
        encoder_stages.append(DistillationStage(networks, config))
    if networks.fusion is not None:
        encoder_stages += [FusionStage(networks, config), CompletionStage(networks, config)]
    if networks.change_decoder is not None:
        encoder_stages.append(DecoderStage(networks, config))
    return [
        *encoder_stages,
        *dynamics_stages,
        ProposalStage(networks, config),
        ScorerStage(networks, config),
        RetrievalStage(networks, config),
        *([IntuitionStage(networks, config)] if networks.intuition.encoder is not None else []),
        DistanceStage(networks, config),
        SubgoalPolicyStage(networks, config),
    ]


def allocate_steps(step_count: int, stages: list[Stage], config: TrainingConfig) -> dict[str, int]:
    """The gradient steps of each stage, by name. They add up to `step_count`."""
    names = [stage.name for stage in stages]
    counts = {}
    if "distillation" in names:
        counts["distillation"] = min(int(config.distillation_fraction * step_count), config.distillation_step_limit)
    limited_count = min(step_count - sum(counts.values()), config.subgoal_step_limit)
    counts |= {name: int(config.get_fraction(name) * limited_count) for name in SUBGOAL_STAGE_NAMES}
    other_names = [name for name in names if name not in counts]
    boundaries = np.cumsum([0, *map(config.get_fraction, other_names)])
    other_counts = np.diff(np.round(boundaries / boundaries[-1] * (step_count - sum(counts.values()))))
    counts |= dict(zip(other_names, map(int, other_counts), strict=True))
    return {name: counts[name] for name in names}


class Trainer:
    """One training run of `networks`, from their current weights. The constructor changes no weights.

    :param demos: from `prepare_demonstrations`.
    :param step_count: gradient steps over all stages.
    :param workspace: the directory of the run's checkpoint. With None, the run cannot resume.
    """

    def __init__(
        self,
        networks: Networks,
        demos: Demonstrations,
        config: TrainingConfig,
        step_count: int,
        seed: int,
        workspace: Path | None = None,
    ) -> None:
        self._networks = networks
        self._demos = demos
        self._config = config
        self._step_count = step_count
        self._seed = seed
        self._stages = create_stages(networks, config)
        self.stage_step_counts = allocate_steps(step_count, self._stages, config)
        path = None
        if workspace is not None:
            path = workspace / f"training-{hash_run_config(networks, demos, config, step_count, seed)}.safetensors"
        self.selector = WeightSelector(seed)
        self._checkpointer = TrainingCheckpointer(path, networks, self.selector)
        self.completed_step_count = self._checkpointer.resumed_step or 0

    def train(self, logger: Logger, log_interval: int | None, on_step: Callable[[bool], bool]) -> None:
        """Run the remaining steps, then build the bank and measure the gate.

        :param log_interval: steps of a stage between records of its metrics. With None, nothing is recorded.
        :param on_step: called after each step, with whether metrics were recorded. Returning False stops training.
            The networks can plan and be saved during the call, and are complete during the last.
        """
        resumed_step = self._checkpointer.resumed_step
        fit_action_normalizer(self._networks, self._demos)
        fit_vector_encoders(self._networks, self._demos)
        set_gate(self._networks, None)
        if resumed_step is not None:
            self._checkpointer.restore_networks()
        training, validation = map(self._create_sampler, self._demos.split_episodes())

        steps = range(0)
        for stage in self._stages:
            steps = range(steps.stop, steps.stop + self.stage_step_counts[stage.name])
            stage.prepare_data(training, validation)
            if resumed_step is None or resumed_step < steps.stop:
                stage.setup(training)
                distributed.broadcast_parameters(self._networks)
            if self.completed_step_count < steps.stop:
                runner = self._create_runner(stage, training, steps)
                for step in range(self.completed_step_count, steps.stop):
                    self._checkpointer.save_if_due(step, runner)
                    losses = runner.run_step(self._seed, step + 1, distributed.get_rank())
                    self.completed_step_count = step + 1
                    self.selector.update(stage, validation, step, steps)
                    if is_logged := is_log_step(step, steps, log_interval):
                        record_metrics(logger, runner, losses, validation)
                    if log_interval is not None and is_image_step(step, steps, log_interval):
                        record_images(logger, stage, validation)
                    if self.completed_step_count < self._step_count and not on_step(is_logged):
                        runner.raise_if_diverged()
                        return
            stage.finalize(training, validation)
        self._finalize_networks(training, validation)
        on_step(log_interval is not None)
        for stage in self._stages:
            if isinstance(stage, PredictorStage):
                stage.warn_if_overfitted(training, validation, stage.name in self.selector.selected_steps)

    def _create_sampler(self, episode_indices: np.ndarray) -> WindowSampler:
        networks = self._networks
        sampler = WindowSampler(self._demos, episode_indices, networks.action_normalizer, bool(networks.setpoints))
        sampler.set_seed(self._seed)
        return sampler

    def _create_runner(self, stage: Stage, training: WindowSampler, steps: range) -> StageRunner:
        runner = StageRunner(
            stage,
            training,
            len(steps),
            first_step=self.completed_step_count - steps.start,
            cuda_bfloat16=self._config.cuda_bfloat16,
            cuda_graph=self._config.cuda_graph,
        )
        if self.completed_step_count == self._checkpointer.resumed_step:
            self._checkpointer.restore_stage(runner)
        return runner

    def _finalize_networks(self, training: WindowSampler, validation: WindowSampler) -> None:
        networks = self._networks
        horizon = networks.config.horizon
        build_bank(networks, training)
        if networks.contact_model is not None:
            validation.set_seed(self._seed)
            fit_contact_model(networks.contact_model, training, validation)
        distributed.broadcast_parameters(networks)
        validation.set_seed(self._seed)  # independent of how many validation batches were logged
        fit_distance_thresholds(networks, validation)
        if networks.fusion is not None:
            fit_prediction_errors(networks, validation)
        starts = validation.sample_window_starts(GATE_WINDOW_COUNT, horizon, noise_free=True)
        encode = partial(compute_intuition_features, networks, validation)
        batches = ((encode(indices), encode(indices + horizon)) for indices in starts.split(ENCODING_BATCH_SIZE))
        set_gate(networks, Gate.from_scores(compute_gate_scores(networks, batches, self._seed)))
