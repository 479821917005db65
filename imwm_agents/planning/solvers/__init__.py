"""Optimizers over action chunks. They see an objective, and no model."""
