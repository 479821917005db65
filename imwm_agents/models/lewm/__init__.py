"""LeWM, the paper's world model: a vision transformer, and a causal transformer that predicts its next latent."""

from imwm_agents.models.lewm.config import LeWMConfig
from imwm_agents.models.lewm.model import LeWM

__all__ = ["LeWM", "LeWMConfig"]
