"""The robomimic reader."""

import h5py
import numpy as np
import pytest
from dataset_writers import write_robomimic

from imwm_agents.data import open_demonstrations

WRIST = "robot0_eye_in_hand_image"
POSITION_KEYS = ("robot0_eef_pos", "robot0_eef_quat", "robot0_gripper_qpos", "robot0_joint_pos")
OTHER_KEYS = ("object", "robot0_eef_vel_lin", "robot0_gripper_qvel", "robot0_joint_pos_cos", "robot0_joint_vel")


def make_episodes(episode_count, vector_keys=POSITION_KEYS + OTHER_KEYS):
    """Return episodes of 4 frames, whose values are 10 times the episode's index plus the frame's index."""
    episodes = []
    for episode_index in range(episode_count):
        values = 10 * episode_index + np.arange(4)
        frames = np.broadcast_to(np.uint8(values)[:, None, None, None], (4, 40, 48, 3))
        vectors = dict.fromkeys(("actions", *vector_keys), np.column_stack([values, values]) * 1.0)
        depths = np.ones((4, 40, 48, 1), np.float32)
        episodes.append({"sideview_image": frames, WRIST: 255 - frames, "sideview_depth": depths, **vectors})
    return episodes


def get_episode_numbers(demos):
    return [int(demos.get_episode_actions(index)[0, 0]) // 10 for index in range(len(demos))]


def assert_rejects(source, message, image_key=None):
    with pytest.raises(ValueError, match=message), open_demonstrations(source, image_key):
        pass


@pytest.mark.parametrize("with_next_obs", [False, True])
def test_reader_returns_cameras_and_robot_state(with_next_obs, tmp_path):
    episodes = make_episodes(12)
    with open_demonstrations(write_robomimic(tmp_path / "data.hdf5", episodes, with_next_obs=with_next_obs)) as demos:
        assert (demos.frame_name, demos.default_keys) == ("sideview_image", (WRIST, *POSITION_KEYS))
        assert (demos.steps_per_second, demos.read_states) == (20, None)
        assert get_episode_numbers(demos) == list(range(12))
        observations, actions = demos.get_episode(10)
        np.testing.assert_array_equal(demos.frames[42:45][:, 0, 0, 0], [102, 103, 110])
    np.testing.assert_array_equal(actions, episodes[10]["actions"][:-1])
    np.testing.assert_array_equal(observations.pop("observation"), episodes[10]["sideview_image"])
    np.testing.assert_equal(observations, {key: episodes[10][key] for key in (WRIST, *POSITION_KEYS, *OTHER_KEYS)})


def test_reader_without_angles_defaults_to_sines_and_cosines(tmp_path):
    keys = ("robot1_joint_pos_cos", "robot1_joint_pos_sin")
    with open_demonstrations(write_robomimic(tmp_path / "data.hdf5", make_episodes(1, keys)), WRIST) as demos:
        assert demos.default_keys == ("sideview_image", *keys)


@pytest.mark.parametrize(("episode_count", "expected_count"), [(5, 2), (37, 6), (100, 10), (240, 12)])
def test_reader_holds_out_more_of_small_dataset(episode_count, expected_count, tmp_path):
    episodes = [{"image": np.zeros((2, 4, 4, 3), np.uint8), "actions": np.zeros((2, 1))}] * episode_count
    with open_demonstrations(write_robomimic(tmp_path / "data.hdf5", episodes)) as demos:
        assert len(demos.split_episodes()[1]) == expected_count


def test_reader_holds_out_validation_mask(tmp_path):
    with open_demonstrations(write_robomimic(tmp_path / "data.hdf5", make_episodes(12), [10, 0, 9, 50])) as demos:
        assert get_episode_numbers(demos) == [1, 2, 3, 4, 5, 6, 7, 8, 11, 0, 9, 10]
        assert demos.held_out_count == 3
    assert_rejects(write_robomimic(tmp_path / "all.hdf5", make_episodes(2), [0, 1]), "mask/valid lists all 2")


def test_reader_converts_channel_first_float_images(tmp_path):
    frames = np.random.default_rng(0).integers(256, size=(4, 10, 12, 3), dtype=np.uint8)
    episode = {"image": np.moveaxis(frames, 3, 1) / 255, "actions": np.zeros((4, 1))}
    with open_demonstrations(write_robomimic(tmp_path / "data.hdf5", [episode])) as demos:
        np.testing.assert_array_equal(demos.frames[:], frames)


@pytest.mark.parametrize("key", ["sideview_image", "robot0_eef_pos"])
def test_reader_rejects_wrong_row_count(key, tmp_path):
    episodes = make_episodes(3)
    episodes[2][key] = episodes[2][key][:-1]
    path = write_robomimic(tmp_path / "data.hdf5", episodes)
    assert_rejects(path, rf"Episode demo_2, observation '{key}'.*shape \(3, .*expected \(4, ")


def test_reader_invalid_unused_observations_are_no_error(tmp_path):
    episodes = make_episodes(3)
    del episodes[2][WRIST]
    episodes[1]["object"] = np.zeros((4, 7))
    with open_demonstrations(write_robomimic(tmp_path / "data.hdf5", episodes)) as demos:
        assert "object" not in demos.inputs
        with pytest.raises(ValueError, match=f"Episode demo_2.*obs/{WRIST} is missing"):
            demos.inputs[WRIST][:1]


def test_reader_rejects_files_without_images(tmp_path):
    path = write_robomimic(tmp_path / "data.hdf5", make_episodes(1))
    assert_rejects(path, "is a depth map", "sideview_depth")
    with h5py.File(path, "r+") as file:
        del file["data/demo_0/obs/sideview_image"], file[f"data/demo_0/obs/{WRIST}"]
    assert_rejects(path, "the dataset has none")
    assert_rejects(write_robomimic(path, [{"actions": np.zeros((4, 1))}]), "no obs group.*dataset_states_to_obs")
    path.write_text("version https://git-lfs.github.com/spec/v1\n")
    assert_rejects(path, "git lfs pull")
