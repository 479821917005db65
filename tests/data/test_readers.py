"""The contract of every reader, and format detection."""

import json
import shutil
import sys
import tracemalloc

import h5py
import numpy as np
import pytest
from dataset_writers import (
    WRITERS,
    concatenate_episodes,
    make_end_flags,
    record_episodes,
    write_minari,
    write_npz,
    write_stable_worldmodel,
    write_zarr,
    write_zarr_columns,
)
from helpers import FIXTURE_DIRECTORY, run_python

from imwm_agents.data import open_demonstrations, writer
from imwm_agents.data.resampling import resample_to_blocks


def mark_slow_formats(names):
    return [
        pytest.param(name, marks=pytest.mark.slow) if name.startswith(("stable", "minari")) else name for name in names
    ]


MAIN_FORMATS = ["stable-worldmodel", "npz", "zarr 2", "minari"]


@pytest.fixture(scope="module")
def episodes():
    return record_episodes()


def assert_has_episodes(source, episodes, image_key=None, tolerance=0):
    with open_demonstrations(source, image_key) as demos:
        assert len(demos) == len(episodes)
        for episode_index, expected in enumerate(episodes):
            observations, actions = demos.get_episode(episode_index)
            frames = observations["observation"]
            assert frames.shape == expected.frames.shape
            assert np.abs(frames - expected.frames.astype(int)).mean() <= tolerance
            np.testing.assert_array_equal(actions, expected.actions[:-1])
            if demos.read_states:
                np.testing.assert_array_equal(demos.read_states(episode_index), expected.states)


def assert_rejects(source, message, image_key=None):
    with pytest.raises(ValueError, match=message), open_demonstrations(source, image_key):
        pass


@pytest.mark.parametrize("name", mark_slow_formats(WRITERS))
def test_reader_returns_written_episodes(name, episodes, tmp_path):
    source = WRITERS[name](tmp_path / "mes données", episodes)
    assert_has_episodes(source, episodes)
    with open_demonstrations(source) as demos:
        assert (demos.read_states is not None) == name.startswith(("stable", "npz", "zarr"))


@pytest.mark.slow
@pytest.mark.parametrize("name", MAIN_FORMATS)
def test_train_command_reads_format(name, episodes, tmp_path):
    import gymnasium as gym

    from imwm_agents import IMWMAgent
    from imwm_agents.cli import main
    from imwm_envs import PixelGoal

    source = WRITERS[name](tmp_path / "mes données", episodes)
    main(["train", "--demos", str(source), "--steps", "12", "--output", str(tmp_path / "agent")])
    agent = IMWMAgent.load(tmp_path / "agent", planner="fast")
    frames = episodes[0].frames
    env = gym.make("imwm/TwoRoom-v0", render_mode="rgb_array")
    agent.set_env(PixelGoal(env, [frames[9]], lambda *_: False, image_size=32))
    action, _ = agent.predict({"observation": frames[0], "desired_goal": frames[9]})
    assert agent.gate is not None
    assert agent.action_space.contains(action)


@pytest.mark.slow
def test_stable_worldmodel_reader_reads_released_layout(task, tmp_path):
    episodes = record_episodes(task, (40, 40, 45, 60))
    assert_has_episodes(write_stable_worldmodel(tmp_path / "data.h5", episodes, task), episodes)


@pytest.mark.slow
@pytest.mark.parity
def test_npz_reader_matches_ogbench_loader(episodes, tmp_path, monkeypatch):
    import ogbench

    path = write_npz(tmp_path / "data", episodes)
    with np.load(path) as npz_file, open_demonstrations(path) as demos:
        monkeypatch.setattr(np, "load", lambda _path: npz_file)  # OGBench never closes its file
        expected = ogbench.load_dataset(path, ob_dtype=np.uint8)
        np.testing.assert_array_equal(demos.actions, expected["actions"])
        next_frames = np.concatenate(
            [demos.get_episode(index).observations["observation"][1:] for index in range(len(demos))]
        )
        np.testing.assert_array_equal(next_frames, expected["next_observations"])


@pytest.mark.parametrize("order", ["C", "F"])
@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_npz_reader_interleaved_random_reads_return_file_rows(save, order, tmp_path):
    rng = np.random.default_rng(0)
    qpos, qvel = rng.normal(size=(2, 40, 100, 9))
    frames = rng.integers(256, size=(40, 100, 6, 6, 3), dtype=np.uint8)
    save(
        tmp_path / "data.npz",
        observations=np.concatenate(frames),
        actions=np.zeros((4000, 2)),
        terminals=make_end_flags([100] * 40),
        qpos=np.asarray(np.concatenate(qpos), order=order),
        qvel=np.concatenate(qvel),
    )
    with open_demonstrations(tmp_path / "data.npz") as demos:
        for index in rng.integers(40, size=50):
            np.testing.assert_array_equal(demos.read_states(index), np.hstack([qpos[index], qvel[index]]))
            np.testing.assert_array_equal(demos.get_episode(index).observations["observation"], frames[index])


@pytest.mark.parametrize("image_key", ["pixels", "front_camera"])
def test_npz_reader_finds_images_beside_other_columns(image_key, episodes, tmp_path):
    frames, actions, states = concatenate_episodes(episodes)
    terminals = make_end_flags([len(episode.frames) for episode in episodes])
    other_columns = {"observations": states, "info": np.array([{}]), "fps": 10}
    np.savez(tmp_path / "data.npz", actions=actions, terminals=terminals, **{image_key: frames}, **other_columns)
    assert_has_episodes(tmp_path / "data.npz", episodes)


@pytest.mark.slow
def test_minari_reader_selects_camera_and_decodes_jpeg(tmp_path):
    episodes = record_episodes(image_size=64)
    path = write_minari(tmp_path, episodes, jpeg=True, cameras=("front", "wrist"))
    assert_rejects(path, r"\['front', 'wrist'\] with --image-key")
    assert_rejects(path, "no images under image_key='top'", "top")
    assert_has_episodes(path, episodes, "wrist", tolerance=8)


@pytest.mark.slow
def test_minari_reader_rejects_metadata_without_spaces(episodes, tmp_path):
    metadata_path = write_minari(tmp_path, episodes) / "data" / "metadata.json"
    metadata_path.write_text(metadata_path.read_text().replace('"action_space"', '"other"'))
    assert_rejects(metadata_path.parent, r"lacks \['action_space'\]")


@pytest.mark.parametrize("version", [2, 3])
@pytest.mark.parametrize("base_directory", ["pusht", "pusht/replay.zarr"])
def test_zarr_reader_opens_zip_with_top_level_directory(base_directory, version, episodes, tmp_path):
    write_zarr(tmp_path / base_directory, episodes, version)
    assert_has_episodes(shutil.make_archive(tmp_path / "data", "zip", tmp_path, "pusht"), episodes)


@pytest.mark.parametrize("zipped", [False, True])
@pytest.mark.parametrize("version", [2, 3])
def test_zarr_reader_ignores_unknown_codec_of_unused_camera(version, zipped, episodes, tmp_path):
    frames, actions, _ = concatenate_episodes(episodes)
    lengths = [len(episode.frames) for episode in episodes]
    path = write_zarr_columns(tmp_path / "data", {"img": frames, "wrist": frames, "action": actions}, lengths, version)
    metadata_path = path / "data" / "wrist" / (".zarray" if version == 2 else "zarr.json")
    metadata = json.loads(metadata_path.read_text())
    if version == 2:
        metadata["compressor"] = {"id": "imagecodecs_jpeg2k"}
    else:
        metadata["codecs"][-1] = {"name": "imagecodecs_jpeg2k"}
    metadata_path.write_text(json.dumps(metadata))
    source = shutil.make_archive(path, "zip", path) if zipped else path
    assert_has_episodes(source, episodes)
    assert_rejects(source, "cannot open data/wrist.*imagecodecs_jpeg2k", "wrist")


@pytest.mark.parametrize("name", ["npz", "zarr 2"])
def test_open_demonstrations_directory_with_one_dataset_opens_it(name, episodes, tmp_path):
    WRITERS[name](tmp_path / "data", episodes)
    (tmp_path / "README.md").write_text("Recorded on Monday.")
    assert_has_episodes(tmp_path, episodes)


def test_open_demonstrations_directory_requires_exactly_one_dataset(tmp_path):
    assert_rejects(tmp_path, "holds no dataset")
    (tmp_path / "metadata.json").write_text("{}")
    shutil.copy(FIXTURE_DIRECTORY / "demonstrations-1.h5", tmp_path / "first.h5")
    with open_demonstrations(tmp_path) as demos:
        assert len(demos) == 3
    shutil.copy(tmp_path / "first.h5", tmp_path / "second.h5")
    assert_rejects(tmp_path, r"2 datasets, \['first.h5', 'second.h5'\]")


def test_imwm_reader_opens_version_1():
    with open_demonstrations(FIXTURE_DIRECTORY / "demonstrations-1.h5") as demos:
        observations, actions = demos.get_episode(2)
        frames = observations["observation"]
        assert (demos.task, len(demos), frames.shape, actions.shape) == ("tworoom", 3, (21, 64, 64, 3), (100, 2))
        assert (frames[0] != frames[-1]).any()


@pytest.fixture
def imwm_path(tmp_path):
    return shutil.copy(FIXTURE_DIRECTORY / "demonstrations-1.h5", tmp_path / "data.h5")


def test_imwm_reader_rejects_newer_version(imwm_path):
    with h5py.File(imwm_path, "r+") as file:
        file.attrs["version"] = writer.VERSION + 1
    assert_rejects(imwm_path, "Upgrade imwm")


@pytest.mark.parametrize("column", ["frames", "actions", "states", "episode_noise"])
def test_imwm_reader_rejects_wrong_row_count(column, imwm_path):
    with h5py.File(imwm_path, "r+") as file:
        file[column] = file.pop(column)[:-1]
    assert_rejects(imwm_path, rf"{column} has \d+ rows")


def test_imwm_reader_transposes_channel_first_frames(imwm_path):
    with h5py.File(imwm_path, "r+") as file:
        expected = file.pop("frames")[:]
        file["frames"] = np.moveaxis(expected, 3, 1)
    with open_demonstrations(imwm_path) as demos, resample_to_blocks(demos, 5, lambda key, frames: frames) as blocks:
        np.testing.assert_array_equal(demos.frames[:], expected)
        np.testing.assert_array_equal(blocks.frames[:], expected)


def test_open_demonstrations_rejects_invalid_files(episodes, imwm_path, tmp_path):
    imwm_path.write_bytes(imwm_path.read_bytes()[:5000])
    assert_rejects(imwm_path, "corrupt, incomplete")
    npz_path = write_npz(tmp_path / "data", episodes)
    npz_path.write_bytes(npz_path.read_bytes()[:3000])
    assert_rejects(npz_path, "truncated")
    h5py.File(tmp_path / "empty.h5", "w").close()
    assert_rejects(tmp_path / "empty.h5", "no actions")
    with pytest.raises(FileNotFoundError, match="imwm collect"), open_demonstrations(tmp_path / "absent"):
        pass


def test_open_demonstrations_rejects_dataset_without_images(episodes, tmp_path):
    episode = episodes[0]
    assert_rejects(write_npz(tmp_path / "data", [episode._replace(frames=episode.states)]), "dataset has none")


def test_open_demonstrations_rejects_nan_action(episodes, tmp_path):
    actions = episodes[1].actions.copy()
    actions[7] = np.nan
    path = write_npz(tmp_path / "data", [episodes[0], episodes[1]._replace(actions=actions)])
    assert_rejects(path, "Action 7 of episode 1 is NaN")


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (([np.zeros((44, 8, 8), np.uint8)], [np.zeros((9, 2))]), "44 frames for 9 actions"),
        ((np.zeros((9, 8, 8), np.uint8), np.zeros((9, 2))), r"per episode, got shape \(2,\)"),
        (([], [np.zeros((9, 2))]), "got 0 and 1"),
        (([], []), "0 steps"),
        (7, "got int"),
    ],
)
def test_open_demonstrations_rejects_invalid_object(source, message):
    assert_rejects(source, message)


@pytest.mark.slow
@pytest.mark.parametrize("name", [*MAIN_FORMATS, "lerobot 3", "robomimic"])
def test_reader_memory_does_not_grow_with_frames(name, tmp_path, monkeypatch):
    monkeypatch.setattr("imwm_agents.data.resampling.FRAMES_PER_WRITE", 32)
    episodes = record_episodes(lengths=[50] * 6, image_size=64)
    peak_bytes = []
    for repeat_count in (1, 10):
        path = WRITERS[name](tmp_path / str(repeat_count), episodes * repeat_count)
        tracemalloc.start()
        with open_demonstrations(path) as demos, resample_to_blocks(demos, 5, lambda key, frames: frames):
            peak_bytes.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    added_bytes = 9 * sum(episode.frames.nbytes for episode in episodes)
    # zarr's threads may release a decoded float32 chunk only after the next one is allocated.
    chunk_bytes = 4 * episodes[0].frames.nbytes if name == "zarr 2" else 0
    assert peak_bytes[1] - peak_bytes[0] < 0.05 * added_bytes + chunk_bytes


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak memory from /proc")
def test_hdf5_reader_single_row_chunks_need_little_memory(tmp_path):
    """stable-worldmodel writes such chunks. One read of all of them would take 330 MB."""
    row_count = 50_000
    with h5py.File(tmp_path / "long.h5", "w") as file:
        file["pixels"] = np.zeros((row_count, 4, 4, 3), np.uint8)
        file.update(ep_len=[100] * 500, ep_offset=range(0, row_count, 100))
        file.create_dataset("action", data=np.arange(row_count, dtype=np.float32)[:, None], chunks=(1, 1))
    program = """
import sys
from imwm_agents.data import open_demonstrations
def get_peak_megabytes():
    return int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]) // 1024
initial_megabytes = get_peak_megabytes()
with open_demonstrations(sys.argv[1]) as demos:
    print(get_peak_megabytes() - initial_megabytes, int(demos.actions.sum(dtype=float)))
"""
    megabytes, action_sum = map(int, run_python("-c", program, tmp_path / "long.h5", check=True).stdout.split())
    assert megabytes < 100
    assert action_sum == sum(row for row in range(row_count) if row % 100 != 99)


@pytest.mark.slow
def test_data_and_observations_do_not_import_torch():
    program = """
import importlib, pkgutil, sys
import imwm_agents.data, imwm_agents.observations
for module in pkgutil.walk_packages(imwm_agents.data.__path__, "imwm_agents.data."):
    importlib.import_module(module.name)
print("torch" in sys.modules)
"""
    assert run_python("-c", program, check=True).stdout.strip() == "False"
