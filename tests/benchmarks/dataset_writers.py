"""Writers of external dataset formats, for tests and benchmarks. Each uses the format's library, imported on use."""

import json
from functools import partial
from typing import NamedTuple

import gymnasium as gym
import h5py
import hdf5plugin
import numpy as np
import pytest
from lerobot_writer import write_lerobot

from imwm_envs.registry import make_simulator

EPISODE_LENGTHS = (31, 44, 3, 36, 40)


class RecordedEpisode(NamedTuple):
    """One frame, action and state per row. The last action has no successor frame."""

    frames: np.ndarray
    actions: np.ndarray
    states: np.ndarray


def record_episodes(task="tworoom", lengths=EPISODE_LENGTHS, image_size=32):
    simulator = make_simulator(task)
    rng = np.random.default_rng(0)
    episodes = []
    for length in lengths:
        simulator.randomize(rng)
        states = []
        actions = []
        for _, action in zip(range(length), simulator.demonstrate(rng), strict=False):
            states.append(simulator.get_state())
            actions.append(action.astype(np.float32))
            simulator.step(action)
        frames = [simulator.render_state(state, image_size) for state in states]
        episodes.append(RecordedEpisode(np.array(frames), np.array(actions), np.array(states)))
    return episodes


def concatenate_episodes(episodes):
    """Return the flat frames, actions and states."""
    return RecordedEpisode(*map(np.concatenate, zip(*episodes, strict=True)))


def make_end_flags(lengths):
    return np.concatenate([np.arange(length) == length - 1 for length in lengths])


def write_stable_worldmodel(path, episodes, task="tworoom"):
    """Write the released layout: its columns, NaN last actions except in Push-T, and Blosc in chunks of 100 frames."""
    from stable_worldmodel.data.formats.hdf5 import HDF5Writer

    with HDF5Writer(path) as writer:
        for frames, actions, states in episodes:
            qpos_size = 21 if task == "cube" else 2
            mujoco_columns = {"qpos": states[:, :qpos_size], "qvel": states[:, qpos_size:]}
            columns = {
                "tworoom": {"pos_agent": states, "proprio": states, "observation": np.tile(states, 5)},
                "pusht": {"state": states, "proprio": states[:, [0, 1, -2, -1]], "episode_idx": np.zeros(len(states))},
                "reacher": {**mujoco_columns, "success": np.full(len(states), np.nan)},
                "cube": {**mujoco_columns, "privileged_block_0_pos": states[:, 14:17]},
            }[task]
            last_action = actions[-1] if task == "pusht" else np.nan * actions[-1]
            writer.write_episode({"pixels": frames, "action": [*actions[:-1], last_action], **columns})
    with h5py.File(path, "r+") as file:
        pixels = file.pop("pixels")[:]
        file.create_dataset("pixels", data=pixels, chunks=(100, *pixels.shape[1:]), **hdf5plugin.Blosc())
    return path


def write_lance(path, episodes):
    """Write a table with stable-worldmodel's writer, which stores the images as JPEG."""
    from stable_worldmodel.data.formats.lance import LanceWriter

    with LanceWriter(path, "episodes", jpeg_quality=100) as writer:
        writer.write_episodes(
            {"pixels": list(frames), "action": [*actions[:-1], np.nan * actions[-1]], "state": list(states)}
            for frames, actions, states in episodes
        )
    return path / "episodes.lance"


def write_robomimic(path, episodes, validation_indices=(), with_next_obs=False):
    """Write one `data/demo_N` group for each dict of `obs` keys and "actions", whose arrays have one row per frame.

    :param with_next_obs: True stores the last frame only in `next_obs`, and omits the last action.
    """
    with h5py.File(path, "w") as file:
        file.create_group("data").attrs["env_args"] = json.dumps({"env_kwargs": {"control_freq": 20}})
        for episode_index, episode in enumerate(episodes):
            group = file.create_group(f"data/demo_{episode_index}")
            for key, column in episode.items():
                group[key if key == "actions" else f"obs/{key}"] = column[:-1] if with_next_obs else column
                if with_next_obs and key != "actions":
                    group[f"next_obs/{key}"] = column[1:]
        if validation_indices:
            file["mask/valid"] = np.array([f"demo_{index}" for index in validation_indices], "S")
    return path


def write_robomimic_recordings(path, episodes, **options):
    columns = [
        {"agentview_image": frames, "robot0_eef_pos": states, "actions": actions}
        for frames, actions, states in episodes
    ]
    return write_robomimic(path, columns, **options)


def write_lerobot_recordings(path, episodes, **options):
    columns = [
        {"observation.images.top": frames, "observation.state": states, "action": actions}
        for frames, actions, states in episodes
    ]
    return write_lerobot(path, columns, **options)


def write_npz(path, episodes, save=np.savez_compressed):
    frames, actions, states = concatenate_episodes(episodes)
    terminals = make_end_flags([len(episode.frames) for episode in episodes])
    save(path, observations=frames, actions=actions, terminals=terminals, qpos=states[:, :1], qvel=states[:, 1:])
    return path.with_suffix(".npz")


def write_zarr_columns(path, columns, episode_lengths, version=2, zipped=False):
    import zarr

    with zarr.storage.ZipStore(path, mode="w") if zipped else zarr.storage.LocalStore(path) as store:
        root = zarr.create_group(store, zarr_format=version)
        data_group = root.create_group("data")
        for name, column in columns.items():
            data_group.create_array(name, data=column, chunks=(50, *column.shape[1:]))
        root.create_group("meta").create_array("episode_ends", data=np.cumsum(episode_lengths))
    return path


def write_zarr(path, episodes, version=2, zipped=False):
    """Write Diffusion Policy's layout, whose images are floats from 0 to 255."""
    frames, actions, states = concatenate_episodes(episodes)
    columns = {"img": frames.astype(np.float32), "action": actions, "state": states}
    return write_zarr_columns(path, columns, [len(episode.frames) for episode in episodes], version, zipped)


def write_minari(path, episodes, data_format="hdf5", jpeg=False, cameras=()):
    import minari
    from minari.data_collector import EpisodeBuffer

    image_space = gym.spaces.Box(0, 255, episodes[0].frames.shape[1:], np.uint8)
    buffers = []
    for episode_index, (frames, actions, _) in enumerate(episodes):
        flags = [False] * (len(frames) - 1)
        observations = dict.fromkeys(cameras, frames) if cameras else frames
        buffers.append(EpisodeBuffer(episode_index, None, None, observations, actions[:-1], flags, flags, flags))
    with pytest.MonkeyPatch.context() as patch, pytest.warns(UserWarning):  # of the omitted metadata
        patch.setenv("MINARI_DATASETS_PATH", str(path))
        minari.create_dataset_from_buffers(
            "dots-v0",
            buffers,
            observation_space=gym.spaces.Dict(dict.fromkeys(cameras, image_space)) if cameras else image_space,
            action_space=gym.spaces.Box(-1, 1, (2,)),
            data_format=data_format,
            jpeg_encoding=jpeg,
        )
    return path / "dots-v0"


def write_minari_object(path, episodes):
    import minari

    return minari.MinariDataset(write_minari(path, episodes) / "data")


def make_arrays(_path, episodes):
    return [episode.frames for episode in episodes], [episode.actions[:-1] for episode in episodes]


def make_channel_first_arrays(_path, episodes):
    return [np.moveaxis(episode.frames, 3, 1) for episode in episodes], [episode.actions for episode in episodes]


# Each takes a path and episodes, and returns a source for `open_demonstrations`.
WRITERS = {
    "stable-worldmodel": write_stable_worldmodel,
    "lerobot 3": partial(write_lerobot_recordings, codec=None),
    "lerobot 2": partial(write_lerobot_recordings, codec=None, version="v2.1"),
    "robomimic": write_robomimic_recordings,
    "robomimic next_obs": partial(write_robomimic_recordings, with_next_obs=True),
    "npz": write_npz,
    "npz uncompressed": partial(write_npz, save=np.savez),
    "zarr 2": write_zarr,
    "zarr 3": partial(write_zarr, version=3),
    "zarr zip": partial(write_zarr, zipped=True),
    "minari": write_minari,
    "minari file": lambda path, episodes: write_minari(path, episodes) / "data" / "main_data.hdf5",
    "minari object": write_minari_object,
    "minari arrow": partial(write_minari, data_format="arrow", cameras=("observation", "desired_goal")),
    "arrays": make_arrays,
    "arrays channel-first": make_channel_first_arrays,
}
