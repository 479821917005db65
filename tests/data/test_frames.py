"""The layout and value range of external images."""

from unittest.mock import Mock

import numpy as np
import pytest

from imwm_agents.data import open_demonstrations
from imwm_agents.data.readers.frames import EpisodeFrames


def make_frames(channel_count=3):
    """Three episodes of four frames."""
    return np.random.default_rng(0).integers(256, size=(3, 4, 10, 12, channel_count), dtype=np.uint8)


def read_frames(frames, index=slice(None)):
    with open_demonstrations((frames, np.zeros((3, 3, 2)))) as demos:
        return demos.frames[index]


@pytest.mark.parametrize("channel_axis", [2, 4])
@pytest.mark.parametrize("channel_count", [1, 2, 3, 4, 6, 9])
def test_frames_have_channels_last(channel_count, channel_axis):
    frames = make_frames(channel_count)
    np.testing.assert_array_equal(read_frames(np.moveaxis(frames, 4, channel_axis)), np.concatenate(frames))


@pytest.mark.parametrize("index", [5, -1, slice(4, 8), slice(2, 6), slice(1, None, 5), slice(9, 2, -2), slice(3, 3)])
def test_frames_index_like_an_array(index):
    frames = make_frames()
    np.testing.assert_array_equal(read_frames(frames, index), np.concatenate(frames)[index])


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
@pytest.mark.parametrize("divisor", [1, 255])
def test_float_frames_convert_exactly(divisor, dtype):
    frames = make_frames()
    np.testing.assert_array_equal(read_frames((frames / divisor).astype(dtype)), np.concatenate(frames))


@pytest.mark.parametrize("dtype", [np.float32, bool, np.int64])
def test_binary_frames_become_black_and_white(dtype):
    masks = make_frames() > 127
    np.testing.assert_array_equal(read_frames(masks.astype(dtype)), 255 * np.concatenate(masks))


@pytest.mark.parametrize("dark_episode", [0, 2])
def test_dark_episode_keeps_range_of_dataset(dark_episode):
    frames = make_frames()
    frames[dark_episode] %= 2
    np.testing.assert_array_equal(read_frames(frames.astype(np.float32)), np.concatenate(frames))


@pytest.mark.parametrize(
    "frames",
    [
        make_frames() / 127.5 - 1,
        make_frames() / 50,
        make_frames() * 4.0,
        make_frames() * np.nan,
        make_frames() / np.reshape([255, 1, 1], (3, 1, 1, 1, 1)),
    ],
    ids=["signed", "fractions above 1", "above 255", "NaN", "mixed ranges"],
)
def test_frames_with_unknown_range_are_rejected(frames):
    with pytest.raises(ValueError, match="Store them as uint8"):
        read_frames(frames)


def test_frames_consecutive_slices_read_each_episode_once():
    episodes = make_frames()
    read_frames = Mock(side_effect=episodes.__getitem__)
    frames = EpisodeFrames(read_frames, np.array([4, 4, 4]))
    np.testing.assert_array_equal([frames[index] for index in range(12)], np.concatenate(episodes))
    assert read_frames.call_count == 3
