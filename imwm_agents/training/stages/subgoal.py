"""Training the subgoal model on cached features: first the temporal distance, then the policy that reduces it."""

import copy
import math

import torch
from torch import Tensor, nn

from imwm_agents.models import Networks
from imwm_agents.models.layers import compute_cumulative_actions, compute_rms_distance, disable_autocast
from imwm_agents.training.config import TrainingConfig
from imwm_agents.training.losses import compute_winner_takes_all, select_winners
from imwm_agents.training.sampler import WindowSampler
from imwm_agents.training.stages.base import Stage

DISCOUNT = 0.99
TARGET_UPDATE_RATE = 0.1
# A larger `EXPECTILE` or a smaller `MAX_TD_STEPS` underestimates distances across obstacles.
EXPECTILE = 0.8
MAX_TD_STEPS = 5
OVERSAMPLING_FACTOR = 2
INVERSE_TEMPERATURE = 0.6
FEATURE_NOISE_STD = 0.025
HISTORY_PROBABILITY = 0.5
NEIGHBOR_CANDIDATE_COUNT = 256
THRESHOLD_WINDOW_COUNT = 4096
THRESHOLD_QUANTILES = (0.5, 0.99)


class DistanceStage(Stage):
    """Temporal-difference learning with an expectile loss, which stitches segments of different episodes."""

    name = "distance"
    has_stationary_loss = False  # its targets come from its own estimates

    def __init__(self, networks: Networks, config: TrainingConfig) -> None:
        self.config = config
        self.learning_rate = config.distance_learning_rate
        self.max_block_count = min(MAX_TD_STEPS, networks.config.horizon)
        self.distance = networks.subgoal_model.distance
        self.target_network = copy.deepcopy(self.distance).requires_grad_(False)
        self.trainable = nn.ModuleList([self.distance, self.target_network])

    def setup(self, training: WindowSampler) -> None:
        self.target_network.load_state_dict(self.distance.state_dict())

    def compute_losses(self, sampler: WindowSampler, progress: Tensor) -> dict[str, Tensor]:
        starts = sampler.sample_window_starts(self.config.distance_batch_size, self.max_block_count)
        block_counts = sampler.sample_integers(len(starts), self.max_block_count) + 1
        goal_indices = sample_goal_indices(sampler, starts, future_fraction=0.3, neighbor_fraction=0.2)
        goals = sampler.features[goal_indices]
        goal_offsets = goal_indices - starts
        is_reached = (goal_offsets >= 0) & (goal_offsets <= block_counts)
        discounts = (math.log(DISCOUNT) * torch.where(is_reached, goal_offsets, block_counts)).exp()
        remaining = self.target_network(sampler.features[starts + block_counts], goals).clamp(0, 1 / (1 - DISCOUNT))
        targets = (1 - discounts) / (1 - DISCOUNT) + discounts * remaining * ~is_reached
        if torch.is_grad_enabled():  # not on validation batches
            self._update_target_network()
        estimates = self.distance(sampler.features[starts], goals)
        weights = (EXPECTILE - (targets >= estimates).float()).abs()
        return {"loss": (weights * (estimates - targets).square()).mean(), "blocks": estimates.mean()}

    @torch.no_grad()
    def _update_target_network(self) -> None:
        for target, parameter in zip(self.target_network.parameters(), self.distance.parameters(), strict=True):
            target.lerp_(parameter, TARGET_UPDATE_RATE)


class SubgoalPolicyStage(Stage):
    """Imitates recorded chunks, which are sampled by how much they reduce the distance to a goal."""

    name = "moves"

    def __init__(self, networks: Networks, config: TrainingConfig) -> None:
        self.config = config
        self.learning_rate = config.moves_learning_rate
        self.model = networks.subgoal_model
        self.action_size = networks.action_normalizer.action_size
        self.trainable = self.model.policy

    def compute_losses(self, sampler: WindowSampler, progress: Tensor) -> dict[str, Tensor]:
        block_count = self.model.block_count
        starts, goals = self._sample_starts_and_goals(sampler)
        features = sampler.features[starts] + FEATURE_NOISE_STD * sampler.sample_normal(*goals.shape)
        chunks, end_features = self.model(features, sampler.sample_history_features(starts, HISTORY_PROBABILITY), goals)
        targets = sampler.get_action_chunks(starts, block_count)

        paths = compute_cumulative_actions(chunks, self.action_size)
        target_paths = compute_cumulative_actions(targets, self.action_size)
        path_errors = compute_rms_distance(paths, target_paths[:, None])
        path_loss, winner_indices = compute_winner_takes_all(path_errors, self.config.relaxation_weight)
        step_error = compute_rms_distance(select_winners(chunks, winner_indices), targets).mean(dim=1).mean()
        end_targets = sampler.features[starts + block_count]
        end_error = compute_rms_distance(select_winners(end_features, winner_indices), end_targets).mean()
        loss = path_loss + step_error + self.config.end_error_weight * end_error
        return {"loss": loss, "path_error": path_errors.amin(dim=1).mean(), "end_error": end_error}

    @torch.no_grad()
    def _sample_starts_and_goals(self, sampler: WindowSampler) -> tuple[Tensor, Tensor]:
        block_count = self.model.block_count
        batch_size = self.config.moves_batch_size
        starts = sampler.sample_window_starts(OVERSAMPLING_FACTOR * batch_size, block_count)
        # With more easy goals, the policy would move the end effector to its goal position and ignore the object.
        goals = sampler.features[sample_goal_indices(sampler, starts, future_fraction=0.05, neighbor_fraction=0.1)]
        start_distances = self.model.distance(sampler.features[starts], goals)
        end_distances = self.model.distance(sampler.features[starts + block_count], goals)
        advantages = (start_distances - end_distances).clamp_max(block_count + 1)
        selected_indices = sampler.sample_weighted(batch_size, (INVERSE_TEMPERATURE * advantages).softmax(dim=0))
        return starts[selected_indices], goals[selected_indices]


def sample_goal_indices(
    sampler: WindowSampler, starts: Tensor, future_fraction: float, neighbor_fraction: float
) -> Tensor:
    """A goal frame for each start. Those that the two fractions leave are uniform over all frames.

    :param future_fraction: of goals that come later in the start's episode.
    :param neighbor_fraction: of goals from any episode whose features are near the start's. Uniform goals are nearly
        all far, so they would not teach that a similar frame of another episode is at a small distance.
    """
    goal_indices = sampler.sample_window_starts(len(starts), 0)
    future_count = int(future_fraction * len(starts))
    goal_indices[:future_count] = sampler.sample_future_indices(starts[:future_count])
    neighbor_slice = slice(future_count, future_count + int(neighbor_fraction * len(starts)))
    candidate_indices = sampler.sample_window_starts(NEIGHBOR_CANDIDATE_COUNT, 0)
    with disable_autocast(sampler.features):
        distances = torch.cdist(sampler.features[starts[neighbor_slice]], sampler.features[candidate_indices])
    goal_indices[neighbor_slice] = candidate_indices[distances.argmin(dim=1)]
    return goal_indices


@torch.no_grad()
def fit_distance_thresholds(networks: Networks, sampler: WindowSampler) -> None:
    """Store quantiles of the estimated distance that a full plan covers, which only approximates its block count."""
    horizon = networks.config.horizon
    starts = sampler.sample_window_starts(THRESHOLD_WINDOW_COUNT, horizon, noise_free=True)
    distances = networks.subgoal_model.distance(sampler.features[starts], sampler.features[starts + horizon])
    networks.subgoal_model.distance_thresholds.copy_(distances.quantile(distances.new_tensor(THRESHOLD_QUANTILES)))
