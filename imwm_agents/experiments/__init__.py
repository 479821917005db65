"""Applications of the evaluator: the paper's experiments and the baselines."""
