"""Saving and loading agents (docs/formats.md). Nothing here unpickles."""
