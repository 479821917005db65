"""Collection, storage and reading of demonstrations. Importing this package does not import torch."""

from imwm_agents.data.collection import collect
from imwm_agents.data.demonstrations import Demonstrations
from imwm_agents.data.readers import open_demonstrations

__all__ = ["Demonstrations", "collect", "open_demonstrations"]
