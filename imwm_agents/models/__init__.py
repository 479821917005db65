"""The learned models. `Networks` holds all of an agent's.

Shapes: B environments, S candidates, H action blocks of A elements, T earlier frames, D latent size, F feature size.
"""

from imwm_agents.models.config import ModelConfig
from imwm_agents.models.lewm import LeWM, LeWMConfig
from imwm_agents.models.networks import Networks
from imwm_agents.models.protocols import ActionStatistics, Encoder, Encoding, History, Rollout, WorldModel

__all__ = [
    "ActionStatistics",
    "Encoder",
    "Encoding",
    "History",
    "LeWM",
    "LeWMConfig",
    "ModelConfig",
    "Networks",
    "Rollout",
    "WorldModel",
]
