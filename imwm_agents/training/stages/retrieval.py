"""Training the space that retrieval searches, and selecting the windows that the bank stores."""

import torch
from torch import Tensor

from imwm_agents.models import Networks
from imwm_agents.models.layers import compute_cumulative_actions, disable_autocast
from imwm_agents.models.retrieval import compute_retrieval_key
from imwm_agents.training.config import TrainingConfig
from imwm_agents.training.sampler import ENCODING_BATCH_SIZE, WindowSampler
from imwm_agents.training.stages.base import Stage
from imwm_agents.training.stages.intuition import compute_intuition_features

ENTRIES_PER_QUERY = 3
INVERSE_TEMPERATURE = 30
WINDOWS_PER_ENTRY = 32
CLUSTERING_ITERATION_COUNT = 3
ASSIGNMENT_BATCH_SIZE = 1024


class RetrievalStage(Stage):
    """Trains the projector, so that windows with similar keys have similar cumulative actions."""

    name = "retrieval"

    def __init__(self, networks: Networks, config: TrainingConfig) -> None:
        self.config = config
        self.learning_rate = config.retrieval_learning_rate
        self.networks = networks
        self.trainable = networks.intuition.projector

    def compute_losses(self, sampler: WindowSampler, progress: Tensor) -> dict[str, Tensor]:
        query_count = self.config.retrieval_batch_size
        window_count = (1 + ENTRIES_PER_QUERY) * query_count
        starts = sampler.sample_window_starts(window_count, self.networks.config.horizon, noise_free=True)
        keys, paths = compute_keys_and_paths(self.networks, sampler, starts)
        with disable_autocast(keys):
            probabilities = (INVERSE_TEMPERATURE * keys[:query_count] @ keys[query_count:].T).softmax(dim=1)
            return {"loss": (probabilities * torch.cdist(paths[:query_count], paths[query_count:])).sum(dim=1).mean()}


def compute_keys_and_paths(networks: Networks, sampler: WindowSampler, starts: Tensor) -> tuple[Tensor, Tensor]:
    """The windows' retrieval keys, from cached features, and their cumulative actions."""
    intuition = networks.intuition
    horizon = networks.config.horizon
    projected_starts = intuition.projector(sampler.features[starts])
    projected_goals = intuition.projector(sampler.features[starts + horizon])
    paths = compute_cumulative_actions(sampler.get_action_chunks(starts, horizon), intuition.action_size)
    return compute_retrieval_key(projected_starts, projected_goals), paths


@torch.no_grad()
def build_bank(networks: Networks, sampler: WindowSampler) -> None:
    """Store in each entry of the bank the most typical of the windows that would retrieve it."""
    intuition = networks.intuition
    horizon = networks.config.horizon
    bank_size = networks.config.bank_size
    available_count = len(sampler.get_window_starts(horizon, noise_free=True))
    window_count = max(bank_size, min(WINDOWS_PER_ENTRY * bank_size, available_count))
    starts = sampler.sample_window_starts(window_count, horizon, noise_free=True)
    keys, paths = compute_keys_and_paths(networks, sampler, starts)
    starts = starts[_select_medoids(keys.cpu(), paths.cpu(), bank_size)]  # CUDA's scatter is not deterministic

    def project_frames(frame_indices: Tensor) -> Tensor:
        batches = frame_indices.split(ENCODING_BATCH_SIZE)
        return torch.cat(
            [intuition.projector(compute_intuition_features(networks, sampler, batch)) for batch in batches]
        )

    chunks = sampler.get_action_chunks(starts, horizon)
    networks.bank.set_entries(project_frames(starts), project_frames(starts + horizon), chunks)


def _select_medoids(keys: Tensor, paths: Tensor, cluster_count: int) -> Tensor:
    """Cluster the windows by key, and return the index of each cluster's nearest to its mean key and path."""
    points = torch.cat([values / (values.std(dim=0, correction=0).norm() + 1e-8) for values in (keys, paths)], dim=1)
    medoids = torch.arange(cluster_count)
    for _ in range(CLUSTERING_ITERATION_COUNT):
        clusters = torch.cat([(batch @ keys[medoids].T).argmax(dim=1) for batch in keys.split(ASSIGNMENT_BATCH_SIZE)])
        sums = points.new_zeros(cluster_count, points.shape[1]).index_add_(0, clusters, points)
        centroids = sums / clusters.bincount(minlength=cluster_count)[:, None]
        distances = (points - centroids[clusters]).norm(dim=1)
        min_distances = distances.new_full((cluster_count,), torch.inf).scatter_reduce_(0, clusters, distances, "amin")
        nearest_indices = (distances == min_distances[clusters]).nonzero()[:, 0]
        medoids.scatter_reduce_(0, clusters[nearest_indices], nearest_indices, "amin", include_self=False)
    return medoids
