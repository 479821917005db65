"""The evaluator: protocols, episode rollouts, results and their statistics."""
