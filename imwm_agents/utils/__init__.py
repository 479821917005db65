"""Utilities for files, processes, random generators, devices and argument validation."""
