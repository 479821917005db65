"""Keep Two-Room's agent out of a disc, with a cost term on the predicted latents."""

from dataclasses import replace

import numpy as np
import torch
import tyro

from imwm_agents import Candidates, CostTerm, IMWMAgent, Protocol, evaluate
from imwm_envs import GoalEnv

CENTER = np.array([60.0, 110.0])  # in the arena's pixels
RADIUS = 20.0
MARGIN = 8.0  # for the errors of the probe and of the predictions


@torch.no_grad()
def fit_position_probe(agent: IMWMAgent) -> torch.Tensor:
    """A linear map from latents to positions, from calibration images of known positions around the disc."""
    env = GoalEnv("tworoom")
    positions = np.random.default_rng(0).uniform([21, 40], [100, 180], (200, 2))
    images = [env.reset(options={"state": state, "goal_state": state})[0]["observation"] for state in positions]
    latents = agent.world_model.encode(torch.tensor(np.stack(images), device=agent.device)).cpu()
    inputs = np.column_stack([latents, np.ones(len(latents))])
    return torch.tensor(np.linalg.lstsq(inputs, positions, rcond=1e-2)[0], dtype=torch.float32, device=agent.device)


def make_keep_out_term(agent: IMWMAgent) -> CostTerm:
    probe = fit_position_probe(agent)
    center = probe.new_tensor(CENTER)

    def compute_intrusion(candidates: Candidates) -> torch.Tensor:
        start = candidates.start_latent[:, None, None].expand_as(candidates.latents[:, :, :1])
        waypoints = torch.cat([start, candidates.latents], dim=2) @ probe[:-1] + probe[-1]
        # There is one latent per five steps, so the straight path between two is checked as well.
        path = torch.cat([waypoints[:, :, :-1].lerp(waypoints[:, :, 1:], part) for part in (1 / 3, 2 / 3, 1)], dim=2)
        return (1 - (path - center).norm(dim=3) / (RADIUS + MARGIN)).clamp_min(0).sum(dim=2)

    return CostTerm(compute_intrusion, weight=20)


def compute_distances(positions: np.ndarray) -> np.ndarray:
    return np.linalg.norm(positions - CENTER, axis=-1)


class CrossingEnv(GoalEnv):
    """Starts and goals lie on opposite sides of the disc."""

    def __init__(self) -> None:
        super().__init__("tworoom")

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple:
        rng = np.random.default_rng(seed)
        offsets = rng.uniform([-15, 32], [15, 42], (2, 2)) * rng.permutation([[1, 1], [1, -1]])
        return super().reset(seed=seed, options={"state": CENTER + offsets[0], "goal_state": CENTER + offsets[1]})


def main(episodes: int = 200, seed: int = 0, planner: str = "fast") -> None:
    agent = IMWMAgent.load("tworoom", planner=planner)
    for name, terms in (("Without the term", ()), ("With the term", (make_keep_out_term(agent),))):
        agent.policy.planner = replace(agent.policy.planner, cost_terms=terms)
        result = evaluate(agent, Protocol(CrossingEnv, floors=False), episodes, seed=seed, workers=1)
        count = sum(compute_distances(outcome.states).min() < RADIUS for outcome in result.outcomes)
        print(f"{name}: {count} of {episodes} episodes enter the disc. Success: {result.success}")


if __name__ == "__main__":
    tyro.cli(main)
