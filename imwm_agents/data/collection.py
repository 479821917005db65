"""Collection of demonstrations: argument validation, parallel jobs, and resumption after an interruption."""

import hashlib
import json
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager, nullcontext
from dataclasses import asdict
from functools import partial
from tempfile import TemporaryDirectory
from typing import Any

import gymnasium as gym

from imwm_agents.data.demonstrations import Demonstrations, Episode
from imwm_agents.data.readers import open_demonstrations
from imwm_agents.data.recording import FrameFormat, perturb_episode, record_demonstration, record_policy_episode
from imwm_agents.data.writer import concatenate_files, write_episodes
from imwm_agents.utils.files import PathLike, expand_path
from imwm_agents.utils.parallel import run_jobs
from imwm_agents.utils.validation import validate_integer
from imwm_envs import CameraConfig, GoalEnv
from imwm_envs.camera.config import get_camera_config
from imwm_envs.camera.episode import create_generator
from imwm_envs.images import Size, parse_image_size
from imwm_envs.policy_adapter import validate_action_space
from imwm_envs.registry import make_simulator, parse_cameras, task_name, validate_proprio
from imwm_envs.simulator import SeedStream

DEFAULT_STRIDE = 5
DEFAULT_EPISODE_LENGTH = 100
EPISODES_PER_JOB = 50  # even, because an episode with action noise takes its scale from the preceding episode
MAX_EPISODES = 1_000_000
MAX_EPISODE_LENGTH = 100_000
MAX_SEED = 2**64 - 1  # the largest integer that an HDF5 attribute holds


def collect(
    env: str | gym.Env | Callable[[], gym.Env],
    path: PathLike,
    episodes: int,
    *,
    policy: Any = None,
    episode_length: int | None = None,
    image_size: Size | None = None,
    grey: bool = False,
    visuals: str = "portable",
    cameras: Sequence[str] | None = None,
    proprio: bool = False,
    camera: str | CameraConfig | None = None,
    stride: int = DEFAULT_STRIDE,
    seed: int = 0,
    workers: int = -1,
    ray: str | None = None,
    progress_bar: bool = False,
    workspace: PathLike | None = None,
) -> None:
    """Record demonstrations into an HDF5 file. The data depends on `seed`, and not on `workers` or `ray`.

    :param env: a built-in task's name, an environment, or a function that creates one, which allows parallel workers.
        A pixel goal task's images and vectors are stored without their goals; of any other, the results of `render()`.
    :param episodes: the number of episodes, at most 1,000,000.
    :param policy: an SB3 model, a function of `env`'s observation, a `PerEpisode`, or "random".
        None means a built-in task's demonstrator.
    :param episode_length: the steps in an episode that does not terminate, at most 100,000. It replaces the
        environment's time limit. None means 100 for a policy, and the task's own length for a demonstrator.
    :param image_size: the side, or the height and the width, to which rendered frames are resized. None means 64.
    :param grey: whether to convert rendered frames to grayscale.
    :param visuals: the render style of a task that is given by name.
    :param cameras: the cameras of a task that is given by name, as in `GoalEnv`.
    :param proprio: whether to store that task's joint positions, as in `GoalEnv`.
    :param camera: a perturbation preset's name or a config, whose effects are sampled per episode and camera, and
        applied to the stored images. The actions and states are those of a collection without it.
    :param stride: the steps from one stored frame to the next. It must divide the agent's block length.
    :param workers: the number of processes; -1 means one per core.
    :param ray: the address of a Ray cluster that runs the jobs.
    :param workspace: a directory for a demonstrator's finished jobs, from which an interrupted call resumes.
    """
    if not isinstance(env, str | gym.Env) and not callable(env):
        raise ValueError(
            f"env must be a task's name, a gymnasium.Env or a function that creates one, got {type(env).__name__}. "
            "For a vector environment, pass a function that creates one of its sub-environments."
        )
    validate_integer("episodes", episodes, 1, MAX_EPISODES)
    validate_integer("seed", seed, 0, MAX_SEED)
    if episode_length is not None:
        validate_integer("episode_length", episode_length, 1, MAX_EPISODE_LENGTH)
    validate_integer("stride", stride, 1, episode_length or DEFAULT_EPISODE_LENGTH)

    task = task_name(env) if isinstance(env, str) else None
    if task is not None:
        cameras = parse_cameras(task, cameras)
        validate_proprio(task, proprio)
    elif cameras is not None or proprio:
        raise ValueError(
            f"cameras={cameras!r} and proprio={proprio} require a built-in task's name as env, got {env}. "
            "Omit them: every image and vector of a pixel goal environment is stored."
        )
    frame_format = FrameFormat(None if image_size is None else parse_image_size(image_size), grey)
    camera_config = None if camera is None else get_camera_config(camera)
    record_shard: Callable[[range], list[Episode]]
    if policy is None:
        if task is None:
            raise ValueError(
                f"policy=None requires a built-in task's name as env, got {env}. Pass a policy, or policy='random'."
            )
        record_shard = partial(
            _record_demonstrator_shard, task, visuals, cameras, proprio, episode_length, frame_format, stride, seed
        )
    else:
        if workspace:
            raise ValueError(
                f"workspace must be None with a policy, got {workspace}: saved episodes do not identify their policy."
            )
        if hasattr(policy, "predict"):
            from imwm_agents.utils.sb3 import extract_inference_policy  # imports torch

            policy = extract_inference_policy(policy)
        env_source = (
            partial(GoalEnv, task, visuals=visuals, training=True, cameras=cameras, proprio=proprio) if task else env
        )
        episode_length = episode_length or DEFAULT_EPISODE_LENGTH
        record_shard = partial(_record_policy_shard, env_source, policy, episode_length, frame_format, stride, seed)
    camera_json = None
    if camera_config is not None:
        camera_json = json.dumps(asdict(camera_config))
        record_shard = partial(_record_perturbed_shard, record_shard, camera_config, stride, seed)
    if isinstance(env, gym.Env):  # an instance cannot be shared between processes
        workers = 1
        ray = None

    def record_shards(shards: list[range]) -> Iterator[list[Episode]]:
        jobs = [partial(record_shard, shard) for shard in shards]
        return run_jobs(jobs, workers, ray, "Collecting" if progress_bar else None)

    write = partial(
        write_episodes,
        task=task,
        visuals=visuals if task else None,
        cameras=list(cameras) if cameras else None,
        camera=camera_json,
        stride=stride,
        seed=seed,
    )
    shards = [range(start, min(start + EPISODES_PER_JOB, episodes)) for start in range(0, episodes, EPISODES_PER_JOB)]
    if not workspace:
        write(path, _warn_of_truncation(record_shards(shards), episode_length))
        return
    prefix = f"{task}-{visuals}-{stride}-{seed}" + (f"-length{episode_length}" if episode_length else "")
    prefix += format_input_suffix(cameras, proprio)
    if camera_json is not None:
        prefix += f"-camera{hashlib.sha256(camera_json.encode()).hexdigest()[:16]}"
    shard_paths = {shard: expand_path(workspace) / f"{prefix}-{shard.start}-{shard.stop}.h5" for shard in shards}
    missing_shards = [shard for shard in shards if not shard_paths[shard].exists()]
    for shard, batch in zip(missing_shards, record_shards(missing_shards), strict=True):
        write(shard_paths[shard], [batch])
    concatenate_files(path, list(shard_paths.values()))


@contextmanager
def collect_temporarily(
    task: str,
    episodes: int,
    *,
    visuals: str = "portable",
    cameras: Sequence[str] | None = None,
    proprio: bool = False,
    stride: int = DEFAULT_STRIDE,
    seed: int = 0,
    workers: int = -1,
    progress_bar: bool = False,
    workspace: PathLike | None = None,
) -> Iterator[Demonstrations]:
    """Collect a built-in task's demonstrations into a temporary directory, and open them.

    :param workspace: a directory to use instead. The file stays there, and a call with equal arguments reuses it.
    """
    suffix = format_input_suffix(parse_cameras(task, cameras), proprio)
    name = f"demonstrations-{task_name(task)}-{visuals}-{stride}-{seed}-{episodes}{suffix}.h5"
    with nullcontext(workspace) if workspace else TemporaryDirectory(prefix="imwm-") as directory:
        path = expand_path(directory) / name
        if not path.exists():
            collect(
                task,
                path,
                episodes,
                visuals=visuals,
                cameras=cameras,
                proprio=proprio,
                stride=stride,
                seed=seed,
                workers=workers,
                progress_bar=progress_bar,
                workspace=workspace,
            )
        with open_demonstrations(path) as demos:
            yield demos


def format_input_suffix(cameras: Sequence[str] | None, proprio: bool) -> str:
    """Return the part of a file name that distinguishes these inputs. It is empty for the defaults."""
    return "".join(f"-{name}" for name in cameras or ()) + ("-proprio" if proprio else "")


def _record_demonstrator_shard(
    task: str,
    visuals: str,
    cameras: Sequence[str] | None,
    proprio: bool,
    episode_length: int | None,
    frame_format: FrameFormat,
    stride: int,
    seed: int,
    episode_indices: range,
) -> list[Episode]:
    simulator = make_simulator(task, visuals)
    episodes = []
    for episode_index in episode_indices:
        rng = SeedStream.TRAINING.create_generator(seed, episode_index)
        episode = record_demonstration(
            simulator, rng, stride, _has_action_noise(episode_index), episode_length, cameras, proprio
        )
        frame_format.validate_frame(episode.frames[0])
        episodes.append(episode)
    return episodes


def _record_policy_shard(
    env_source: Any,
    policy: Any,
    episode_length: int,
    frame_format: FrameFormat,
    stride: int,
    seed: int,
    episode_indices: range,
) -> list[Episode]:
    episodes: list[Episode] = []
    with nullcontext(env_source) if isinstance(env_source, gym.Env) else closing(env_source()) as env:
        validate_action_space(env.action_space)
        # Every shard uses episode 0's generator here, so that all store the same channels.
        capture_frame = frame_format.make_frame_capture(env, SeedStream.TRAINING.create_generator(seed, 0))
        for episode_index in episode_indices:
            rng = SeedStream.TRAINING.create_generator(seed, episode_index)
            noise_reference = episodes[-1].actions if _has_action_noise(episode_index) else None
            episode = record_policy_episode(env, policy, rng, stride, episode_length, capture_frame, noise_reference)
            frame_format.validate_frame(episode.frames[0])
            episodes.append(episode)
    return episodes


def _record_perturbed_shard(
    record_shard: Callable[[range], list[Episode]], camera: CameraConfig, stride: int, seed: int, episode_indices: range
) -> list[Episode]:
    return [
        perturb_episode(episode, camera, create_generator(seed, "collection", episode_index), stride)
        for episode_index, episode in zip(episode_indices, record_shard(episode_indices), strict=True)
    ]


def _has_action_noise(episode_index: int) -> bool:
    return episode_index % 2 == 1


def _warn_of_truncation(batches: Iterable[list[Episode]], episode_length: int | None) -> Iterator[list[Episode]]:
    """Yield `batches`, then warn once in this process if the environment truncated any episode."""
    truncated_count = 0
    for batch in batches:
        truncated_count += sum(episode.is_truncated for episode in batch)
        yield batch
    if truncated_count:
        warnings.warn(
            f"The environment truncated {truncated_count} episodes before episode_length={episode_length}. collect "
            "overrides TimeLimit wrappers, but not a limit inside the environment; raise that for longer episodes.",
            stacklevel=4,  # the caller of collect
        )
