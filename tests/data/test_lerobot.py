"""The LeRobot reader, and datasets on the Hugging Face Hub."""

import json
import os
import shutil
import sys
from unittest.mock import Mock, create_autospec

import av
import huggingface_hub
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import run_python
from huggingface_hub.errors import LocalEntryNotFoundError
from lerobot_writer import write_lerobot, write_video

from imwm_agents.data import open_demonstrations
from imwm_agents.data.readers import open_without_images, video

TOP = "observation.images.top"
WRIST = "observation.images.wrist"
LENGTHS = (21, 30, 1, 26, 9)
RECORDS_PATH = "meta/episodes/chunk-000/file-000.parquet"
LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n"


def make_episode(episode_index, length):
    """Return frames whose white column identifies the frame, and whose background identifies the episode."""
    frames = np.zeros((length, 64, 80, 3), np.uint8)
    frames[..., 0] = 30 * episode_index
    for frame_index, frame in enumerate(frames):
        frame[:, 2 * frame_index : 2 * frame_index + 2] = 255
    rng = np.random.default_rng(episode_index)
    return {
        WRIST: 255 - frames,
        TOP: frames,
        "observation.state": rng.random((length, 3), np.float32),
        "action": rng.random((length, 2), np.float32),
    }


EPISODES = [make_episode(episode_index, length) for episode_index, length in enumerate(LENGTHS)]


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    return {version: write_lerobot(tmp_path_factory.mktemp("data"), EPISODES, version) for version in ("v3.0", "v2.1")}


@pytest.fixture
def directory(originals, tmp_path):
    return shutil.copytree(originals["v3.0"], tmp_path / "data")


def get_video_path(directory, key=TOP, file_index=1):
    """File 0 holds episodes 0 to 2, and file 1 episodes 3 and 4."""
    return directory / f"videos/{key}/chunk-000/file-{file_index:03d}.mp4"


def update_info(directory, features=(), **fields):
    info = json.loads((directory / "meta/info.json").read_text()) | fields
    for key in features:
        info["features"][key] |= features[key]
    (directory / "meta/info.json").write_text(json.dumps(info))


def read_records(directory):
    return pq.read_table(directory / RECORDS_PATH).to_pylist()


def write_records(directory, records):
    pq.write_table(pa.Table.from_pylist(records), directory / RECORDS_PATH)


def write_features(directory, keys):
    """Write one episode with a camera, and with vectors whose values are their index in `keys`."""
    vectors = {key: np.full((3, 2), index) for index, key in enumerate(keys)}
    return write_lerobot(directory, [{TOP: EPISODES[0][TOP][:3], **vectors}], codec=None)


def assert_same_frames(frames, expected):
    assert frames.shape == expected.shape
    assert np.abs(frames - expected.astype(int)).mean(axis=(1, 2, 3)).max() < 4  # neighboring frames differ by 10


def assert_has_episodes(source, episodes=EPISODES):
    with open_demonstrations(source) as demos:
        assert len(demos) == len(episodes)
        for episode_index, expected in enumerate(episodes):
            observations, actions = demos.get_episode(episode_index)
            assert_same_frames(observations["observation"], expected[TOP])
            assert_same_frames(observations[WRIST], expected[WRIST])
            np.testing.assert_array_equal(observations["observation.state"], expected["observation.state"])
            np.testing.assert_array_equal(actions, expected["action"][:-1])


def assert_rejects(source, message, image_key=None):
    with pytest.raises(ValueError, match=message), open_demonstrations(source, image_key):
        pass


@pytest.mark.parametrize(
    ("version", "codec"),
    [
        ("v3.0", "h264"),
        ("v3.0", None),
        ("v2.1", None),
        ("v2.0", "h264"),
        pytest.param("v3.0", "av1", marks=pytest.mark.slow),
    ],
)
def test_reader_returns_frames_in_any_order(version, codec, tmp_path):
    assert_has_episodes(write_lerobot(tmp_path, EPISODES, version, codec))
    expected = np.concatenate([episode[TOP] for episode in EPISODES])
    with open_demonstrations(tmp_path) as demos:
        assert (demos.frame_name, demos.default_keys) == (TOP, (WRIST, "observation.state"))
        assert (demos.steps_per_second, demos.held_out_count, demos.read_states) == (30, 2, None)
        for index in np.random.default_rng(0).permutation(len(expected)):
            assert_same_frames(demos.frames[index : index + 2], expected[index : index + 2])


def test_reader_sequential_slices_decode_each_frame_once(directory, monkeypatch):
    decoded_frames = []

    class RecordingContainer:
        def __init__(self, path):
            self.path = path
            self.container = av.open(path)

        def __getattr__(self, name):
            return getattr(self.container, name)

        def __enter__(self):
            return self.container

        def __exit__(self, *_):
            self.container.close()

        def decode(self, stream):
            for frame in self.container.decode(stream):
                decoded_frames.append((self.path, frame.pts))
                yield frame

    monkeypatch.setattr(video, "_open_container", RecordingContainer)
    with open_demonstrations(directory) as demos:
        assert len(decoded_frames) == 1
        for episode_index in range(len(demos)):
            rows = demos.get_frame_slice(episode_index)
            for column in (demos.frames, demos.inputs[WRIST]):
                for start in range(rows.start, rows.stop, 8):
                    column[start : min(start + 8, rows.stop)]
    assert len(decoded_frames) == len(set(decoded_frames)) == 2 * sum(LENGTHS)


@pytest.mark.skipif(sys.platform != "linux", reason="scheduling policies are per thread only on Linux")
def test_write_video_keeps_scheduling_policy(tmp_path):
    write_video(tmp_path / "video.mp4", EPISODES[0][TOP], "av1")
    assert os.sched_getscheduler(0) not in (os.SCHED_FIFO, os.SCHED_RR)


def test_reader_video_with_twice_the_rate_selects_by_timestamp(directory):
    frames = np.concatenate([episode[TOP] for episode in EPISODES[3:]])
    write_video(get_video_path(directory), [image for frame in frames for image in (frame, 0 * frame)], fps=60)
    assert_has_episodes(directory)


@pytest.mark.parametrize("removed_index", range(5))
def test_reader_skips_unlisted_episode(removed_index, directory):
    write_records(
        directory, [record for record in read_records(directory)[::-1] if record["episode_index"] != removed_index]
    )
    assert_has_episodes(directory, EPISODES[:removed_index] + EPISODES[removed_index + 1 :])


def test_reader_accepts_converted_metadata(directory):
    records = read_records(directory)
    for record in records:
        record["data/file_index"] = 0
        record[f"videos/{TOP}/to_timestamp"] -= 1 / 30
    write_records(directory, records)
    update_info(directory, {WRIST: {"shape": [3, 64, 80]}})
    assert_has_episodes(directory)


def test_reader_opens_parent_directory_with_tilde(directory, monkeypatch):
    monkeypatch.setenv("HOME", str(directory.parent))
    assert_has_episodes("~")


def test_reader_missing_video_fails_only_at_first_use(directory):
    get_video_path(directory, WRIST).unlink()
    with open_demonstrations(directory) as demos:
        assert_same_frames(demos.select_inputs([]).get_episode(3).observations["observation"], EPISODES[3][TOP])
        with pytest.raises(ValueError, match=f"Episode 3, camera '{WRIST}', file .*file-001.mp4: The file is missing"):
            demos.inputs[WRIST][:1]
    assert_rejects(directory, "Episode 3.*missing", WRIST)
    shutil.rmtree(directory / "videos")
    with open_without_images(directory) as demos:
        assert len(demos.actions) == sum(LENGTHS) - len(LENGTHS)


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda content: content[:-10], "Episode 4.*file-001.mp4: The video has 34 frames; expected 35"),
        (lambda content: content[:100], "Episode 3.*file-001.mp4: The (video is truncated|file has no)"),
        (lambda content: b"", "Episode 3.*file-001.mp4: The video is truncated"),
        (lambda content: LFS_POINTER, "Episode 3.*git lfs pull"),
    ],
)
def test_reader_rejects_corrupt_video(corrupt, message, directory):
    path = get_video_path(directory)
    path.write_bytes(corrupt(path.read_bytes()))
    assert_rejects(directory, message)


@pytest.mark.parametrize(("frame_count", "episode_index"), [(25, 3), (26, 4), (34, 4), (36, 4)])
def test_reader_rejects_wrong_frame_count(frame_count, episode_index, directory):
    write_video(get_video_path(directory), [EPISODES[0][TOP][0]] * frame_count)
    assert_rejects(directory, f"Episode {episode_index}, camera '{TOP}'.*has {frame_count} frames; expected 35")


@pytest.mark.parametrize("frame_count", [25, 27])
def test_reader_version_2_rejects_wrong_frame_count(frame_count, originals, tmp_path):
    directory = shutil.copytree(originals["v2.1"], tmp_path / "data")
    write_video(directory / f"videos/chunk-000/{TOP}/episode_000003.mp4", EPISODES[1][TOP][:frame_count])
    assert_rejects(directory, f"Episode 3.*has {frame_count} frames; expected 26")


def test_reader_rejects_video_without_frame_at_timestamp(directory):
    write_video(get_video_path(directory), [EPISODES[0][TOP][0]] * 35, frame_indices=[*range(30), *range(31, 36)])
    with open_demonstrations(directory) as demos:
        with pytest.raises(ValueError, match=r"Episode 4.*no frame at 1\.000 s"):
            demos.get_episode(4)
        assert_same_frames(demos.get_episode(1).observations["observation"], EPISODES[1][TOP])


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"length": 29}, "Episode 1.*30 rows; expected its length, 29"),
        ({"episode_index": 7}, "Episode 7.*No data file has rows"),
        ({"episode_index": 0}, "episode 0 twice"),
        ({"data/file_index": 5}, "Episode 1.*file-005.parquet: The file is missing"),
        ({f"videos/{TOP}/to_timestamp": 1.0}, "Episode 1.*span 9 frames"),
        ({f"videos/{TOP}/from_timestamp": 20 / 30, f"videos/{TOP}/to_timestamp": 50 / 30}, "Episode 0.*next episode"),
        ({f"videos/{TOP}/file_index": None}, "Episode 1 has no 'videos/"),
    ],
)
def test_reader_rejects_invalid_episode_record(fields, message, directory):
    records = read_records(directory)
    records[1] |= fields
    write_records(directory, records)
    assert_rejects(directory, message)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"codebase_version": "v1.6"}, "must be v2.0, v2.1 or v3.0, got 'v1.6'"),
        ({"fps": 0}, "fps.*got 0"),
        ({"data_path": "../data/data/chunk-000/file-000.parquet"}, "data_path.*must stay inside"),
        ({"video_path": "/{video_key}.mp4"}, "video_path.*must stay inside"),
        ({"video_path": "{camera}.mp4"}, "video_path.*must be a template"),
        ({"video_path": None}, "video_path.*must be a template"),
        ({"features": {TOP: {"shape": [48, 80, 3]}}}, r"Episode 0.*\(64, 80\), but meta/info.json states \(48, 80\)"),
    ],
)
def test_reader_rejects_invalid_info(fields, message, directory):
    update_info(directory, **fields)
    assert_rejects(directory, message)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("data/chunk-000/file-001.parquet", LFS_POINTER, "Episode 3.*git lfs pull"),
        ("data/chunk-000/file-001.parquet", b"PAR1", "Episode 3.*truncated or corrupt"),
        (RECORDS_PATH, LFS_POINTER, "meta/episodes.*git lfs pull"),
        ("meta/info.json", b"{", "meta/info.json: Expecting"),
    ],
)
def test_reader_rejects_corrupt_file(name, content, message, directory):
    (directory / name).write_bytes(content)
    assert_rejects(directory, message)


@pytest.mark.parametrize("module_name", ["av", "pyarrow"])
def test_reader_without_library_names_extra(module_name, directory, monkeypatch):
    monkeypatch.setitem(sys.modules, module_name, None)
    assert_rejects(directory, rf"requires {module_name}.*\[lerobot\]")


@pytest.mark.parametrize("codec", ["h264", None])
def test_reader_gray_and_depth_cameras_are_not_defaults(codec, tmp_path):
    gray_frames = EPISODES[0][TOP][..., 1:2]
    episode = {"gray": gray_frames, "range": gray_frames, "top_depth": EPISODES[0][TOP], **EPISODES[0]}
    update_info(write_lerobot(tmp_path, [episode], codec=codec), {"range": {"info": {"is_depth_map": True}}})
    with open_demonstrations(tmp_path) as demos:
        assert list(demos.inputs) == ["gray", "top_depth", WRIST, "observation.state"]
        assert demos.default_keys == (WRIST, "observation.state")
        assert_same_frames(demos.inputs["gray"][:], gray_frames)
    assert_rejects(tmp_path, "is a depth map", "range")
    assert_rejects(tmp_path, "no images under image_key='side'", "side")


@pytest.mark.parametrize(
    ("default_keys", "other_keys"),
    [
        (["observation.state"], ["observation.environment_state", "observation.joint_positions"]),
        (["state"], ["states", "object"]),
        (
            ["observation.state.left_arm", "observation.eefPose", "gripper_position"],
            ["observation.joint_velocities", "door_joint_pos", "gripper_to_cube_pos", "observation.qpos"],
        ),
    ],
)
def test_reader_defaults_to_robot_state(default_keys, other_keys, tmp_path):
    excluded_keys = ["action", "action.joint_position", "next.reward", "next.done", "task_index", "desired_goal"]
    with open_demonstrations(write_features(tmp_path, [*default_keys, *other_keys, *excluded_keys])) as demos:
        assert list(demos.default_keys) == default_keys
        assert list(demos.inputs) == default_keys + other_keys


def test_reader_state_with_object_components_is_not_default(directory):
    update_info(directory, {"observation.state": {"names": ["shoulder", "elbow", "cube_x"]}})
    with open_demonstrations(directory) as demos:
        assert demos.default_keys == (WRIST,)


def test_reader_concatenates_split_actions(tmp_path):
    with open_demonstrations(write_features(tmp_path / "split", ["action.right", "state", "action.left"])) as demos:
        np.testing.assert_array_equal(demos.actions, [[0, 0, 2, 2]] * 2)
    assert_rejects(write_features(tmp_path / "absent", ["command"]), "no actions.*'command'")


def test_reader_rejects_action_of_varying_size(tmp_path):
    episodes = [EPISODES[0], EPISODES[1] | {"action": np.zeros((30, 5))}]
    assert_rejects(write_lerobot(tmp_path, episodes, "v2.1", codec=None), "Episode 1.*'action'.*one size")


@pytest.mark.parametrize(
    ("uri", "revision", "allow_patterns"),
    [
        ("hf://user/name", None, None),
        ("hf://datasets/user/name/", None, None),
        ("hf://user/name@v3.0", "v3.0", None),
        ("hf://datasets/user/name@refs/pr/3/data", "refs/pr/3", ["data", "data/*"]),
    ],
)
def test_hub_uri_opens_snapshot(uri, revision, allow_patterns, originals, tmp_path, monkeypatch):
    # huggingface_hub's snapshots consist of symbolic links to files outside them.
    shutil.copytree(originals["v3.0"], tmp_path / "data", copy_function=os.symlink)
    download = create_autospec(huggingface_hub.snapshot_download, return_value=str(tmp_path))
    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    assert_has_episodes(uri)
    download.assert_called_once_with("user/name", repo_type="dataset", revision=revision, allow_patterns=allow_patterns)


def test_hub_uri_failed_download_raises_value_error(monkeypatch):
    error = LocalEntryNotFoundError("Not cached.\nRetry.")
    monkeypatch.setattr(huggingface_hub, "snapshot_download", Mock(side_effect=error))
    assert_rejects("hf://user/name", "Cannot download hf://user/name: Not cached. Retry.")
    assert_rejects("hf://name", "hf://datasets/name")


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak memory from /proc")
@pytest.mark.parametrize("codec", ["h264", None])
def test_reader_memory_does_not_grow_with_episode_length(codec, tmp_path):
    program = """
import sys
from imwm_agents.data import open_demonstrations
for path in sys.argv[1:]:
    with open_demonstrations(path) as demos:
        for start in range(0, demos.frames.shape[0], 64):
            demos.frames[start : start + 64]
    print(int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]) // 1024)
"""
    # Rows of noise make each image distinct, so that Parquet's dictionary does not store them once.
    frames = np.zeros((1280, 192, 240, 3), np.uint8)
    frames[:, :64] = np.random.default_rng(0).integers(256, size=(1280, 64, 240, 3), dtype=np.uint8)
    paths = []
    for length in (128, 1280):  # 18 and 177 MB of frames
        episode = {TOP: frames[:length], "action": np.zeros((length, 2))}
        paths.append(write_lerobot(tmp_path / str(length), [episode], codec=codec))
    short_megabytes, long_megabytes = map(int, run_python("-c", program, *paths, check=True).stdout.split())
    assert long_megabytes - short_megabytes < 30
