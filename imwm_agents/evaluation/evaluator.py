"""`evaluate`, which runs any agent on a protocol's episodes and records how the result was produced."""

import pickle
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from functools import cache
from importlib.metadata import version
from typing import Any

import cv2
import gymnasium as gym
import joblib
import torch

from imwm_agents.evaluation.dataset_starts import sample_dataset_starts
from imwm_agents.evaluation.protocol import MAX_EPISODES, EpisodeStart, Protocol, validate_episode_range
from imwm_agents.evaluation.results import Result
from imwm_agents.evaluation.rollout import run_episodes
from imwm_agents.models.networks import hash_weights
from imwm_agents.planning.config import describe_config, resolve_config
from imwm_agents.policy import IMWMPolicy
from imwm_agents.utils.files import PathLike
from imwm_agents.utils.sb3 import extract_inference_policy
from imwm_agents.utils.validation import validate_integer
from imwm_envs import TASKS, CameraConfig
from imwm_envs.camera.config import get_camera_config
from imwm_envs.spaces import PROPRIO_KEY

AGENT_LIBRARIES = ("imwm", "torch", "onnxruntime", "numpy", "gymnasium", "stable-baselines3")


def evaluate(
    agent: Any,
    task: str | Callable[[], gym.Env] | Protocol,
    episodes: int | Sequence[EpisodeStart] = 200,
    *,
    seed: int = 0,
    dataset: PathLike | None = None,
    name: str | None = None,
    workers: int = -1,
    ray: str | None = None,
    progress_bar: bool = False,
) -> Result:
    """Run the episodes with the seeds `seed`, `seed + 1` and so on, which are the same for every agent.

    :param agent: anything with SB3's `predict`, or one of the trivial baselines "random" and "nothing".
    :param task: a built-in task's name, a function that creates a goal environment, or a `Protocol`.
    :param episodes: the number of episodes, or their starts.
    :param dataset: sample a built-in task's starts and goals from this file's held-out episodes. Raises `ValueError`
        if an IMWM agent was trained on them.
    :param name: the agent's name in the result; by default its class name.
    :param workers: the number of processes, or -1 for one per core. With more than one, the agent must be picklable.
    :param ray: the address of a Ray cluster that runs the episodes.
    """
    if name is None:
        name = agent if isinstance(agent, str) else type(agent).__name__
    agent = extract_inference_policy(agent)
    protocol = resolve_protocol(task if isinstance(task, Protocol) else Protocol(task), agent)
    starts = _resolve_starts(agent, protocol, episodes, seed, dataset)
    outcomes = run_episodes(agent, protocol, starts, workers, ray, progress_bar)
    return Result(
        agent=name,
        agent_hash=hash_agent(agent),
        protocol=_describe_protocol(protocol, dataset),
        device=str(getattr(agent, "device", "cpu")),
        versions=get_library_versions(protocol.task) if isinstance(protocol.task, str) else get_library_versions(),
        outcomes=outcomes,
        **_describe_policy(agent) if isinstance(agent, IMWMPolicy) else {},
    )


def resolve_protocol(protocol: Protocol, agent: Any) -> Protocol:
    """Fill in the fields that default to an IMWM agent's own, and validate the agent's task and first camera."""
    if not isinstance(agent, IMWMPolicy) or not isinstance(protocol.task, str):
        return replace(protocol, visuals=protocol.visuals or "portable", proprio=bool(protocol.proprio))
    metadata = agent.metadata
    agent.validate_task("evaluation", protocol.task, visuals=None)  # any render style may be evaluated
    cameras = protocol.cameras or metadata.cameras
    metadata.validate_cameras("evaluation", protocol.task, cameras)
    return replace(
        protocol,
        visuals=protocol.visuals or metadata.visuals or "portable",
        cameras=cameras,
        proprio=PROPRIO_KEY in agent.observation_keys if protocol.proprio is None else protocol.proprio,
    )


def hash_agent(agent: Any) -> str | None:
    """Return the SHA-256 of a torch module's weights, a hash of any other agent's pickle, or None if it has none."""
    if isinstance(agent, torch.nn.Module):
        return hash_weights(agent)
    try:
        return joblib.hash(agent)
    except pickle.PicklingError, TypeError, AttributeError:
        return None


def get_library_versions(*tasks: str) -> dict[str, str]:
    """Return the versions of the libraries that an agent and the built-in `tasks` use, and of no other."""
    names = list(AGENT_LIBRARIES)
    for task in tasks:
        names += TASKS[task].libraries
    # OpenCV has several distribution names.
    return {name: _get_distribution_version(name) for name in names} | {"opencv": cv2.__version__}


@cache
def _get_distribution_version(name: str) -> str:
    return version(name)


def _resolve_starts(
    agent: Any, protocol: Protocol, episodes: int | Sequence[EpisodeStart], seed: int, dataset: PathLike | None
) -> Sequence[EpisodeStart]:
    if isinstance(episodes, Sequence):
        validate_integer("len(episodes)", len(episodes), 1, MAX_EPISODES)
        if not all(isinstance(start, EpisodeStart) for start in episodes):
            raise ValueError(f"episodes must be an integer or a sequence of EpisodeStart, got {episodes!r:.80}.")
        if dataset is not None:
            raise ValueError("dataset requires episodes to be an integer, got a sequence of starts.")
        return episodes
    validate_episode_range(episodes, seed)
    seeds = range(seed, seed + episodes)
    if dataset is None:
        return [EpisodeStart(episode_seed) for episode_seed in seeds]
    if not isinstance(protocol.task, str):
        raise ValueError(f"dataset requires a built-in task, got {protocol.task!r}.")
    training_episode_ids = agent.metadata.training_episode_ids if isinstance(agent, IMWMPolicy) else ()
    return sample_dataset_starts(dataset, protocol, seeds, training_episode_ids)


def _describe_protocol(protocol: Protocol, dataset: PathLike | None) -> dict[str, Any]:
    camera = _describe_camera(protocol.camera)
    if isinstance(protocol.task, str):
        cameras = None if protocol.cameras is None else list(protocol.cameras)  # as JSON stores it
        return asdict(protocol) | camera | {"cameras": cameras, "dataset": None if dataset is None else str(dataset)}
    task_name = getattr(protocol.task, "__qualname__", type(protocol.task).__name__)
    settings = {name: getattr(protocol, name) for name in ("action_noise", "floors", "image_goal_only")}
    return {"task": task_name} | settings | camera


def _describe_camera(camera: str | CameraConfig | None) -> dict[str, Any]:
    """A preset's strengths are stored beside its name, since a later release may change them."""
    if camera is None:
        return {"camera": None, "camera_config": None}
    name = camera if isinstance(camera, str) else "custom"
    return {"camera": name, "camera_config": asdict(get_camera_config(camera))}


def _describe_policy(policy: IMWMPolicy) -> dict[str, Any]:
    gate = policy.gate
    description = {"agent_seed": policy.seed, "planner": describe_config(resolve_config(policy.planner, gate))}
    if gate is not None:
        description["gate"] = {
            "r_inv": gate.r_inv,
            "r_lag": gate.r_lag,
            "concentration": gate.concentration,
            "recipe": gate.recipe.name,
            "used": policy.planner.recipe is None,
        }
    return description
