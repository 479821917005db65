"""Validation of an agent on recorded episodes, without a simulator."""
