"""Ways to execute the planner's tensor functions."""
