"""The Lance reader."""

import numpy as np
import pytest
from dataset_writers import record_episodes, write_lance

from imwm_agents.data import open_demonstrations
from imwm_agents.data.readers import open_without_images

pytestmark = pytest.mark.slow


def write_table(path, **columns):
    import lance
    import pyarrow as pa

    lance.write_dataset(pa.table(columns), path)
    return path


@pytest.mark.parity
def test_reader_returns_episodes_of_stable_worldmodel_writer(tmp_path):
    episodes = record_episodes(image_size=64)
    path = write_lance(tmp_path, episodes)
    with open_demonstrations(tmp_path) as demos, open_without_images(path) as state_demos:
        assert (len(demos), demos.frame_name, demos.default_keys) == (len(episodes), "pixels", ())
        for index in (4, 0, 2, 1, 3):
            observations, actions = demos.get_episode(index)
            assert np.abs(observations["observation"] - episodes[index].frames.astype(int)).mean() < 3
            np.testing.assert_array_equal(actions, episodes[index].actions[:-1])
            np.testing.assert_array_equal(state_demos.read_states(index), np.float32(episodes[index].states))


def test_reader_decodes_only_selected_camera(tmp_path):
    import cv2

    image = np.random.default_rng(0).integers(256, size=(6, 8, 3), dtype=np.uint8)
    path = write_table(
        tmp_path / "data.lance",
        episode_idx=[3, 3, 5, 5, 5],
        pixels=[cv2.imencode(".png", image[..., ::-1])[1].tobytes()] * 5,
        pixels_wrist=[b"corrupt"] * 5,
        terminated=[np.nan, 0, np.nan, 0, 0],
        action=[[0.0, 1.0]] * 5,
    )
    with open_demonstrations(path) as demos:
        np.testing.assert_array_equal(demos.episode_lengths, [1, 2])
        np.testing.assert_array_equal(demos.frames[:], [image] * 5)
    message = "Episode 3, camera 'pixels_wrist'.*corrupt"
    with pytest.raises(ValueError, match=message), open_demonstrations(path, "pixels_wrist"):
        pass


@pytest.mark.parametrize(
    ("columns", "message"), [({"step": [0]}, "no column episode_idx"), ({"episode_idx": [0, 1, 0]}, "at row 2")]
)
def test_reader_rejects_invalid_episode_indices(columns, message, tmp_path):
    with pytest.raises(ValueError, match=message), open_demonstrations(write_table(tmp_path / "data.lance", **columns)):
        pass
