"""One module per training stage. `imwm_agents.training.trainer` lists them in order."""
