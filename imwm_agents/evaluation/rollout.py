"""Episode rollouts for any agent that has SB3's `predict`."""

import time
import zlib
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial
from itertools import batched, chain
from typing import Any

import gymnasium as gym
import numpy as np

from imwm_agents.evaluation.protocol import EpisodeStart, Protocol
from imwm_agents.policy import IMWMPolicy
from imwm_agents.utils.parallel import limit_workers, run_jobs
from imwm_agents.utils.seeding import fork_global_rng
from imwm_envs import CameraPerturbation, GoalEnv
from imwm_envs.policy_adapter import Actor, make_actor, validate_action
from imwm_envs.wrappers.image_goal_only import ImageGoalOnly

EPISODES_PER_JOB = 20
MAX_EPISODE_STEPS = 1_000_000
TRIVIAL_BASELINES = ("random", "nothing")
# The second entropy word of an episode's generators; the first is its seed.
NOISE_STREAM = 0
POLICY_STREAM = 1


@dataclass(frozen=True, kw_only=True)
class EpisodeResult:
    """The outcome of one episode. The fields that `repr` shows are the keys of an episode in a result file."""

    seed: int
    solved_at_start: bool
    """The `is_success` of the reset info; False if the environment does not report it there."""
    success: bool
    steps: int
    planning_seconds: float
    """The total time in the agent's `predict`."""
    random_success: bool | None = None
    """The success of uniform random actions from the same start; None if `Protocol.floors` is off."""
    nothing_success: bool | None = None
    """The success of zero actions from the same start; None if `Protocol.floors` is off."""
    start_hash: str = ""
    """A checksum of the start and the goal, with which `Result.versus` validates a pairing."""
    best_coverage: float | None = None
    """The highest coverage of the episode, in the classic Push-T challenge."""
    states: np.ndarray = field(default_factory=lambda: np.empty(0), repr=False, compare=False)
    """A built-in task's simulator states, of shape (steps + 1, state size)."""
    goal_state: np.ndarray = field(default_factory=lambda: np.empty(0), repr=False, compare=False)


def run_episodes(
    agent: Any,
    protocol: Protocol,
    starts: Sequence[EpisodeStart],
    workers: int = -1,
    ray: str | None = None,
    progress_bar: bool = False,
) -> list[EpisodeResult]:
    """Return one result per start. Episodes run one at a time, so none depends on a batch or on its worker."""
    if agent not in TRIVIAL_BASELINES and not hasattr(agent, "predict"):
        raise ValueError(f"agent must have SB3's predict method or be one of {TRIVIAL_BASELINES}, got {agent!r}.")
    workers = limit_workers(workers, getattr(agent, "device", "cpu"))
    jobs = [partial(_run_job, agent, protocol, batch) for batch in batched(starts, EPISODES_PER_JOB, strict=False)]
    return list(chain.from_iterable(run_jobs(jobs, workers, ray, "Evaluating" if progress_bar else None)))


def _run_job(agent: Any, protocol: Protocol, starts: Sequence[EpisodeStart]) -> list[EpisodeResult]:
    if isinstance(agent, IMWMPolicy):  # a worker receives the policy without its compiled planner
        agent.compile_planner(force=False)
    with closing(protocol.make_env()) as env:
        # The trivial baselines ignore observations, so a built-in task need not render for them.
        baseline_env = protocol.make_env("state") if isinstance(protocol.task, str) else env
        return [run_episode(agent, protocol, start, env, baseline_env) for start in starts]


def run_episode(
    agent: Any, protocol: Protocol, start: EpisodeStart, env: gym.Env, baseline_env: gym.Env
) -> EpisodeResult:
    """Run `agent` in `env`, and then the trivial baselines in `baseline_env` from the same start."""
    space = env.action_space
    if not isinstance(space, gym.spaces.Box):
        raise ValueError(f"The environment's action_space must be a Box, got {space}.")
    # A start's hash depends neither on the camera nor on the goal keys, so that such results can be paired.
    camera_env = env.env if isinstance(env, ImageGoalOnly) else env
    observation, reset_info = _reset_env(camera_env, start)
    clean_env = camera_env.env if isinstance(camera_env, CameraPerturbation) else camera_env
    clean_observation = camera_env.clean_observation if isinstance(camera_env, CameraPerturbation) else observation
    if isinstance(env, ImageGoalOnly):
        observation = env.observation(observation)
    snapshot = clean_env.snapshot() if isinstance(clean_env, GoalEnv) else None
    start_hash = _hash_episode_start(clean_observation if snapshot is None else _select_states(reset_info))

    with fork_global_rng(start.seed):
        actor = _TimedActor(agent, space, start.seed, protocol.action_noise)
        infos = _run_until_done(env, observation, actor)

    optional_fields: dict[str, Any] = {}
    if protocol.floors:
        optional_fields["random_success"] = _run_baseline("random", baseline_env, space, start, snapshot)
        optional_fields["nothing_success"] = _run_baseline("nothing", baseline_env, space, start, snapshot)
    if snapshot is not None:
        optional_fields["states"] = np.array([info["state"] for info in (reset_info, *infos)])
        optional_fields["goal_state"] = reset_info["goal_state"]
        if "coverage" in reset_info:
            optional_fields["best_coverage"] = max(info["coverage"] for info in infos)
    return EpisodeResult(
        seed=start.seed,
        solved_at_start=bool(reset_info.get("is_success", False)),
        success=bool(infos[-1]["is_success"]),
        steps=len(infos),
        planning_seconds=actor.seconds,
        start_hash=start_hash,
        **optional_fields,
    )


class _TimedActor:
    """One episode's action function. It times the agent, then validates the action and adds the protocol's noise."""

    def __init__(self, agent: Any, space: gym.spaces.Box, seed: int, action_noise: float = 0.0) -> None:
        policy = (lambda _: np.zeros(space.shape)) if agent == "nothing" else agent
        self._select_action = make_actor(policy, space, np.random.default_rng([seed, POLICY_STREAM]))
        self._space = space
        self._noise_rng = np.random.default_rng([seed, NOISE_STREAM])
        self._noise_std = action_noise * _get_action_std(agent).reshape(space.shape) if action_noise else None
        self.seconds = 0.0

    def __call__(self, observation: Any) -> np.ndarray:
        start_time = time.perf_counter()
        action = self._select_action(observation)
        self.seconds += time.perf_counter() - start_time
        action = validate_action(action, self._space)
        if self._noise_std is None:
            return action
        return self._noise_rng.normal(action, self._noise_std).clip(self._space.low, self._space.high)


def _reset_env(env: gym.Env, start: EpisodeStart) -> tuple[Any, dict[str, Any]]:
    with fork_global_rng(start.seed):  # for an environment that samples its start from the global generators
        return env.reset(seed=start.seed, options=start.options)


def _run_baseline(name: str, env: gym.Env, space: gym.spaces.Box, start: EpisodeStart, snapshot: Any) -> bool:
    """Return whether a trivial baseline succeeds. Restoring `snapshot` avoids sampling the start again."""
    if snapshot is not None and isinstance(env, GoalEnv):
        observation, _ = env.restore(snapshot)
    else:
        observation, _ = _reset_env(env, start)
    with fork_global_rng(start.seed):
        infos = _run_until_done(env, observation, _TimedActor(name, space, start.seed))
    return bool(infos[-1]["is_success"])


def _run_until_done(env: gym.Env, observation: Any, actor: Actor) -> list[dict[str, Any]]:
    """Return each step's info, up to the episode's end or its first success."""
    infos = []
    for _ in range(MAX_EPISODE_STEPS):
        observation, _, terminated, truncated, info = env.step(actor(observation))
        infos.append(info)
        if terminated or truncated or info.get("is_success"):
            if "is_success" not in info:  # SB3's convention requires it only on the last step
                raise ValueError(
                    f"The info of an episode's last step must contain 'is_success', got the keys {list(info)}. "
                    "Add it, or wrap the environment in imwm_envs.PixelGoal."
                )
            return infos
    raise ValueError(
        f"An episode must end within {MAX_EPISODE_STEPS} steps. Wrap the environment in gymnasium.wrappers.TimeLimit."
    )


def _get_action_std(agent: Any) -> np.ndarray:
    if not hasattr(agent, "networks"):
        raise ValueError(f"action_noise requires an IMWM agent, whose action statistics scale it, got {agent!r}.")
    return agent.networks.action_normalizer.std.cpu().numpy()


def _select_states(info: dict[str, Any]) -> dict[str, np.ndarray]:
    return {"state": info["state"], "goal_state": info["goal_state"]}


def _hash_episode_start(start: Any) -> str:
    """Return the CRC-32 of an array or a string, or of nested dictionaries and tuples of them."""
    return f"{zlib.crc32(_serialize_start(start)):08x}"


def _serialize_start(start: Any) -> bytes:
    if isinstance(start, dict | tuple):
        return b"".join(map(_serialize_start, start.values() if isinstance(start, dict) else start))
    if isinstance(start, str):
        return start.encode()
    rounded = np.ravel(start).astype(float).round(4) + 0.0  # adding zero turns -0.0 into 0.0
    return rounded.tobytes()
