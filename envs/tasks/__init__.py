"""The simulators of the built-in tasks."""
