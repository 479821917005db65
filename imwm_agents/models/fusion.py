"""Several inputs as one feature vector, and the completion of a goal that lacks some of them."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from imwm_agents.models.config import ModelConfig
from imwm_agents.models.encoders.predictive import PredictiveEncoder
from imwm_agents.models.encoders.vector import VectorEncoder
from imwm_agents.models.layers import MLP, disable_autocast
from imwm_agents.observations import ensure_channel_axis

CHANGE_SCALE = 3  # a goal differs less from the present than two random frames do
COMPLETION_DEPTH = 2
TRUSTED_VARIANCE = 0.02  # an input with this mean squared error has half the weight in the goal error


class InputFusion(nn.Module):
    """The features are those of each part in turn: the first camera, the further inputs, and any setpoint.

    An encoder's output is its input's code. The features are the whitened codes.

    :param input_shapes: the shapes of the further inputs, by key.
    """

    mean: Tensor
    whitening: Tensor
    feature_variances: Tensor
    """(parts,): the sum of each part's variances."""
    prediction_errors: Tensor
    """(parts,): the world model's mean squared error after a full plan, on held-out episodes."""
    completion_errors: Tensor
    """(parts,): that of a completed goal, from the first camera's goal alone."""
    part_masks: Tensor
    """(parts, F): 1 where a feature belongs to a part."""
    one_hot_counts: Tensor

    def __init__(self, input_shapes: Mapping[str, tuple[int, ...]], action_size: int, config: ModelConfig) -> None:
        super().__init__()
        encoders = [
            VectorEncoder(shape[0]) if len(shape) == 1 else PredictiveEncoder(ensure_channel_axis(shape), config)
            for shape in input_shapes.values()
        ]
        self.encoders = nn.ModuleList(encoders)  # a ModuleDict rejects keys with dots
        self.code_sizes = [config.feature_size, *(encoder.output_size for encoder in encoders)]
        self.setpoint_size = action_size if config.setpoint_actions else 0
        self.part_sizes = self.code_sizes + [action_size] * bool(config.setpoint_actions)
        self.output_size = sum(self.part_sizes)
        code_size = sum(self.code_sizes)
        self._completion_sizes = (code_size, self.setpoint_size, config.horizon * action_size)
        input_size = 2 * code_size + len(self.code_sizes) + config.horizon
        self.completion = MLP(input_size, sum(self._completion_sizes), config.width, COMPLETION_DEPTH, None, "silu")
        nn.init.zeros_(self.completion.output_layer.weight)

        part_count = len(self.part_sizes)
        self.register_buffer("mean", torch.zeros(self.output_size))
        self.register_buffer("whitening", torch.eye(self.output_size, device="cpu"))
        self.register_buffer("feature_variances", torch.tensor(self.part_sizes, dtype=torch.float32))
        self.register_buffer("prediction_errors", torch.zeros(part_count))
        self.register_buffer("completion_errors", torch.zeros(part_count))
        part_masks = np.eye(part_count, dtype=np.float32).repeat(self.part_sizes, axis=1)
        self.register_buffer("part_masks", torch.from_numpy(part_masks), persistent=False)
        self.register_buffer("one_hot_counts", torch.eye(config.horizon, device="cpu"), persistent=False)

    def compute_features(self, codes: Tensor) -> Tensor:
        """The codes (B, F) of all parts to features."""
        with disable_autocast(codes):
            return (codes - self.mean) @ self.whitening

    def complete_goal(
        self, codes: Tensor, goal_codes: Tensor, goal_mask: Tensor, block_counts: Tensor, noise: Tensor | None = None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Predict what the demonstrations would show for the inputs whose goal is absent.

        :param codes: (B, codes), of all inputs.
        :param goal_mask: (B, inputs), 1 where `goal_codes` has an input's goal, the first camera's first.
        :param block_counts: (B,), the blocks that remain until the goal.
        :param noise: (B, 2 x codes), added to the network's input in training.
        :return: the goal's codes; the offset of its setpoint's code from that of the setpoint which the known states
            imply; and the cumulative actions (B, H x action size) on the way, which only training uses.
        """
        with disable_autocast(codes):
            is_known = goal_mask @ self.part_masks[: len(self.code_sizes), : self._completion_sizes[0]]
        changes = is_known * (goal_codes - codes)
        inputs = torch.cat([codes, CHANGE_SCALE * changes], dim=1)
        outputs = self.completion(
            inputs if noise is None else inputs + noise, goal_mask, self.one_hot_counts[block_counts - 1]
        )
        code_size, setpoint_size, _ = self._completion_sizes
        completed = codes + changes + (1 - is_known) * outputs[:, :code_size]
        return completed, outputs[:, code_size : code_size + setpoint_size], outputs[:, code_size + setpoint_size :]

    def average_by_part(self, squared_errors: Tensor) -> Tensor:
        """(N, F) to each part's mean (parts,), relative to its variance."""
        return self.part_masks @ squared_errors.mean(dim=0) / (self.feature_variances + 1e-6)

    def compute_goal_weights(self, goal_mask: Tensor, known_only: bool = False) -> Tensor:
        """Each feature's weight (B, F) in the goal error. A solver would exploit a part that is predicted badly.

        :param known_only: give no weight to the parts that `complete_goal` supplies.
        """
        is_known = F.pad(goal_mask, (0, len(self.part_sizes) - len(self.code_sizes)))
        weights = 1 / (TRUSTED_VARIANCE + self.prediction_errors + (1 - is_known) * self.completion_errors)
        if known_only:
            weights = weights * is_known
        total_variances = (weights * self.feature_variances).sum(dim=1, keepdim=True)
        return (self.output_size * weights / (total_variances + 1e-6)) @ self.part_masks
