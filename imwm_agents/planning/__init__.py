"""The planner. `planner.Planner.replan` is the paper's algorithm, and `scheduler` decides when it runs.

Shapes: B environments, S candidates, H action blocks of A elements, D latent size, F feature size.
Actions are normalized to z-scores.
"""
