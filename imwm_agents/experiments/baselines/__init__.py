"""Baselines and IMWM, trained on a stated budget and evaluated on the same episodes."""

from imwm_agents.experiments.baselines.report import compare
from imwm_agents.experiments.baselines.training_run import BaselineBudget

__all__ = ["BaselineBudget", "compare"]
