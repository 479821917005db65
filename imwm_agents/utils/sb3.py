"""Extraction of an SB3 model's policy, without the environments, buffers and log files that cannot be pickled."""

import copy
from typing import Any

from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.vec_env import VecNormalize
from torch import nn


def extract_inference_policy(agent: Any) -> Any:
    """Return an SB3 model's policy, with its observation normalization. Any other agent is returned unchanged."""
    if not isinstance(agent, BaseAlgorithm) or type(agent).predict is not BaseAlgorithm.predict:
        return agent
    normalizer = agent.get_vec_normalize_env()
    if normalizer is None or not normalizer.norm_obs:
        return agent.policy
    return NormalizedPolicy(agent.policy, normalizer)


class NormalizedPolicy(nn.Module):
    """A policy that was trained under `VecNormalize`, adapted to unnormalized observations."""

    def __init__(self, policy: BasePolicy, normalizer: VecNormalize) -> None:
        super().__init__()
        self.policy = policy
        self.device = policy.device
        # Only the statistics are copied, because an unpickled VecNormalize cannot be pickled again.
        self._statistics = copy.deepcopy(normalizer.obs_rms)
        self._epsilon = normalizer.epsilon
        self._clip_limit = normalizer.clip_obs

    def predict(self, observation: Any, *args: Any, **kwargs: Any) -> Any:
        return self.policy.predict(self._normalize_observation(observation, self._statistics), *args, **kwargs)

    def _normalize_observation(self, observation: Any, statistics: Any) -> Any:
        if isinstance(statistics, dict):
            normalized = {key: self._normalize_observation(observation[key], statistics[key]) for key in statistics}
            return observation | normalized
        standardized = (observation - statistics.mean) / (statistics.var + self._epsilon) ** 0.5
        return standardized.clip(-self._clip_limit, self._clip_limit)
