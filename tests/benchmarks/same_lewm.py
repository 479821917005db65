"""One LeWM of the released size with random weights, behind stable-worldmodel's planner and imwm's."""

import contextlib
import io
import tempfile
from dataclasses import replace
from pathlib import Path

import gymnasium as gym
import stable_worldmodel_reference as reference
import torch
from stable_worldmodel.policy import PlanConfig
from stable_worldmodel.solver import CEMSolver
from timing import make_observations

from imwm_agents import IMWMAgent
from imwm_agents.models import LeWM
from imwm_agents.planning.config import PLANNERS
from imwm_agents.planning.state import create_initial_state
from imwm_envs import GoalEnv

SEED = 8_000_000
ELITE_COUNT = 30


class SameLeWM:
    """The episodes are Push-T's, whose reference visuals need no OpenGL."""

    def __init__(self, device, env_count):
        self.device = device
        self.reference_model = reference.random_lewm(reference.released_config())
        with tempfile.TemporaryDirectory() as directory:
            reference.save_lewm(Path(directory), reference.released_config(), self.reference_model)
            self.model = LeWM.from_pretrained(directory, released="pusht").to(device)
        self.reference_model.to(device)
        self.env = GoalEnv("pusht", visuals="reference")
        self.observation = make_observations(self.env, range(SEED, SEED + env_count))
        self.frames = torch.tensor(self.observation["observation"])
        self.goals = torch.tensor(self.observation["desired_goal"])
        self.candidates = torch.randn(env_count, 300, 5, 10, generator=torch.Generator().manual_seed(0)).to(device)

    def run_reference_solver(self, iteration_count=30, batch_size=1):
        """Plan with stable-worldmodel's `CEMSolver`. The defaults are its own."""
        env_count = len(self.frames)
        solver = CEMSolver(self.reference_model, batch_size, n_steps=iteration_count, device=self.device)
        config = PlanConfig(horizon=5, receding_horizon=5, action_block=5)
        solver.configure(action_space=gym.spaces.Box(-1, 1, (env_count, 2)), n_envs=env_count, config=config)
        info = {
            "pixels": reference.normalize_images(self.frames[:, None]),
            "goal": reference.normalize_images(self.goals[:, None]),
            "action": torch.zeros(env_count, 1, 10),
        }
        with contextlib.redirect_stdout(io.StringIO()):
            solver.solve(info)

    def create_agent(self, **planner_options):
        planner = replace(PLANNERS["world-model"], **planner_options)
        return IMWMAgent(self.env, world_model=self.model, planner=planner, device=self.device)

    @torch.no_grad()
    def compute_cost_difference(self, agent):
        """The largest relative difference between the two libraries' costs, in the first environment."""
        frames = self.frames[:1].to(self.device)
        goals = self.goals[:1].to(self.device)
        expected = reference.compute_costs(self.reference_model, frames[:, None], goals, self.candidates[:1])
        actual = compute_errors(agent, frames, goals, self.candidates[:1]) * self.model.config.latent_size  # it sums
        return float((actual / expected - 1).abs().max())


@torch.inference_mode()
def compute_errors(agent, frames, goals, candidates):
    """The goal errors (B, S) of `candidates`, from the functions that `agent` plans with."""
    networks = agent.policy.networks
    planner = agent.policy._get_scheduler(validate_networks=True).planner
    state = create_initial_state(networks, len(frames))
    batch = planner._encode_observations(frames.to(networks.device), goals.to(networks.device), state, is_start=True)
    return planner._compute_terms(batch, candidates, batch.deadline).error


def count_shared_elites(first_errors, second_errors):
    """For each environment, the number of candidates that are elites by both errors (B, S)."""
    first, second = (errors.topk(ELITE_COUNT, largest=False).indices for errors in (first_errors, second_errors))
    return (first[:, :, None] == second[:, None]).sum(dim=(1, 2))
