import numpy as np
import pytest
from dataset_writers import EPISODE_LENGTHS

from imwm_agents.data import open_demonstrations
from imwm_agents.data.resampling import resample_to_blocks


@pytest.mark.parametrize(("small_step_count", "offset_count"), [(0, 1), (1000, 5)])
def test_resampling_preserves_alignment_and_split(small_step_count, offset_count, monkeypatch):
    monkeypatch.setattr("imwm_agents.data.resampling.SMALL_DATASET_STEP_COUNT", small_step_count)
    episodes = np.split(np.arange(sum(EPISODE_LENGTHS), dtype=np.uint8), np.cumsum(EPISODE_LENGTHS)[:-1])
    source = ([labels.reshape(-1, 1, 1) for labels in episodes], [labels[:, None] for labels in episodes])
    with open_demonstrations(source) as demos, resample_to_blocks(demos, 5, lambda key, frames: frames) as blocks:
        assert len(blocks) == len(EPISODE_LENGTHS) * offset_count
        for episode_index in range(len(blocks)):
            observations, actions = blocks.get_episode(episode_index)
            frames = observations["observation"]
            assert actions.ravel().tolist() == list(range(frames[0].item(), frames[-1].item()))
            assert len(actions) == 5 * (len(frames) - 1)
            assert (frames[0].item() >= sum(EPISODE_LENGTHS[:3])) == (episode_index in blocks.split_episodes()[1])


def test_resampling_keeps_layout_of_frames_lower_than_their_channel_count():
    source = (np.zeros((3, 6, 16, 32, 9), np.uint8), np.zeros((3, 5, 2)))
    with open_demonstrations(source) as demos, resample_to_blocks(demos, 5, lambda key, x: x[:, ::2, ::2]) as blocks:
        assert blocks.frames.shape[1:] == (8, 16, 9)


def test_resampling_rejects_stride_that_does_not_divide_block(demos):
    with (
        open_demonstrations(demos) as source,
        pytest.raises(ValueError, match="stride 5, got 7"),
        resample_to_blocks(source, 7, lambda key, frames: frames),
    ):
        pass
