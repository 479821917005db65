"""Oracle dynamics (the paper's section 2.1): the same solver and cost, with the simulator as the predictor."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor

from imwm_agents.evaluation.evaluator import resolve_protocol
from imwm_agents.evaluation.protocol import EpisodeStart, Protocol
from imwm_agents.evaluation.rollout import EpisodeResult, run_episode
from imwm_agents.models import History
from imwm_agents.models.networks import Networks
from imwm_agents.observations import resize_images
from imwm_agents.policy import IMWMPolicy
from imwm_envs import CameraPerturbation, GoalEnv
from imwm_envs.registry import make_simulator
from imwm_envs.spaces import FRAME_KEY
from imwm_envs.wrappers.image_goal_only import ImageGoalOnly

ENCODING_BATCH_SIZE = 64


class OracleStatistics(NamedTuple):
    """The simulated outcome of one solver iteration's candidates."""

    reaching: int
    """The number of candidates that satisfy the success rule at some step."""
    first_rank: int | None
    """The lowest rank of such a candidate, from 0, in order of latent goal error."""


class OracleDynamics:
    """A rollout function for one environment. It steps separate simulators, so it does not change the episode."""

    def __init__(self, networks: Networks, env: gym.Env) -> None:
        env = env.env if isinstance(env, ImageGoalOnly) else env
        self._perturbation = env if isinstance(env, CameraPerturbation) else None
        env = env if self._perturbation is None else self._perturbation.env
        if not isinstance(env, GoalEnv):
            raise ValueError(f"Oracle dynamics require a built-in task, got {env}.")
        self._networks = networks
        self._env = env
        # In a worker, torch's thread count is that worker's fraction of the cores.
        thread_count = min(env.simulator.max_thread_count, torch.get_num_threads())
        self._simulators = [make_simulator(env.task, env.visuals) for _ in range(thread_count)]
        self.populations: dict[int, OracleStatistics] = {}
        """The statistics of each replan's last iteration, by environment step."""

    def __call__(self, latent: Tensor, actions: Tensor, history: History | None = None) -> Tensor:
        """Encode each candidate's simulated final image: actions (1, S, H, A) -> latents (1, S, D)."""
        if len(latent) != 1:
            raise ValueError(f"Oracle dynamics require a batch size of 1, got {len(latent)}.")
        simulator = self._simulators[0]
        snapshot = self._env.snapshot()
        normalizer = self._networks.action_normalizer
        step_actions = normalizer.denormalize(actions.reshape(actions.shape[1], -1, simulator.action_size))
        step_actions = step_actions.clamp(*normalizer.bounds)
        trajectories = self._simulate_candidates(snapshot.physics, step_actions.double().cpu().numpy())

        final_step = snapshot.steps + step_actions.shape[1]
        latents = self._encode_images(
            self._render_images(trajectories[:, -1], snapshot.goal_state, final_step), latent.device
        )
        final_latents = latents[None, :-1]
        goal_errors = self._networks.compute_goal_error(final_latents, latents[-1:])[0]

        coordinates = simulator.goal_coordinates
        is_at_goal = simulator.is_goal_reached(trajectories[..., coordinates], snapshot.goal_state[coordinates])
        reaches_goal = np.asarray(is_at_goal.any(axis=1))
        ranks = np.flatnonzero(reaches_goal[goal_errors.argsort().cpu().numpy()])
        self.populations[snapshot.steps] = OracleStatistics(len(ranks), int(ranks[0]) if len(ranks) else None)
        return final_latents

    def _simulate_candidates(self, physics: Any, actions: np.ndarray) -> np.ndarray:
        shards = np.array_split(actions, min(len(self._simulators), len(actions)))
        with ThreadPoolExecutor(len(shards)) as pool:
            futures = [
                pool.submit(simulator.simulate_candidates, physics, shard)
                for simulator, shard in zip(self._simulators, shards, strict=False)
            ]
            return np.concatenate([future.result() for future in futures])

    def _render_images(self, states: np.ndarray, goal_state: np.ndarray, step: int) -> np.ndarray:
        """Return the images that the agent would observe of `states` at `step`, and then of the goal."""
        simulator = self._simulators[0]
        cameras = None if self._env.cameras is None else self._env.cameras[:1]
        *frames, goal = (simulator.observe_state(state, cameras)[FRAME_KEY] for state in (*states, goal_state))
        if self._perturbation is not None and (camera := self._perturbation.camera) is not None:
            frames = [camera.perturb_frame(frame, step) for frame in frames]
            goal = camera.perturb_goal(goal)
        return np.array([*frames, goal])

    def _encode_images(self, images: np.ndarray, device: torch.device) -> Tensor:
        images = resize_images(images, self._networks.image_shape[:2], bilinear=self._networks.lewm is not None)
        batches = torch.from_numpy(images).split(ENCODING_BATCH_SIZE)
        return torch.cat([self._networks.encode(batch.to(device)).latent for batch in batches])


def run_oracle_episode(
    policy: IMWMPolicy, protocol: Protocol, start: EpisodeStart
) -> tuple[EpisodeResult, list[OracleStatistics]]:
    """Run one episode of a built-in task with oracle dynamics.

    :return: its result, and the statistics of each replan's last iteration.
    """
    if len(policy.observation_keys) > 1:
        raise ValueError(f"Oracle dynamics require an agent with one camera, got the keys {policy.observation_keys}.")
    protocol = resolve_protocol(protocol, policy)
    with closing(protocol.make_env()) as env:
        oracle = OracleDynamics(policy.networks, env)
        oracle_policy = policy.with_planner(policy.planner, rollout=oracle)
        result = run_episode(oracle_policy, protocol, start, env, protocol.make_env("state"))
    return result, list(oracle.populations.values())
