"""Adapters to other libraries. None of them imports its library."""

from imwm_agents.integrations.stable_worldmodel import StableWorldModelPolicy

__all__ = ["StableWorldModelPolicy"]
