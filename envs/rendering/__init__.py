"""Rasterizers that the tasks share."""
