"""Episode boundaries and row alignment in flat columns. Every value encodes its episode index and its step."""

import h5py
import numpy as np
import pytest
from dataset_writers import make_end_flags, write_zarr_columns

from imwm_agents.data import open_demonstrations
from imwm_agents.data.readers import open_without_images

STEP_COUNTS = np.array([5, 3, 8, 1, 6, 4])


def make_labels(lengths):
    return np.array([(index, step) for index, length in enumerate(lengths) for step in range(length)], np.uint8)


def make_columns(action_lengths, frame_lengths):
    labels = make_labels(frame_lengths)
    pixels = np.tile(np.pad(labels, ((0, 0), (0, 1)))[:, None, None], (1, 4, 4, 1))
    return {"pixels": pixels, "action": make_labels(action_lengths), "state": labels}


def write_npz(path, columns, lengths):
    np.savez(path / "data.npz", terminals=make_end_flags(lengths), **columns)
    return path / "data.npz"


def write_hdf5(path, columns, lengths, offsets=None):
    with h5py.File(path / "data.h5", "w") as file:
        file.update(columns, ep_len=lengths, ep_offset=np.cumsum(lengths) - lengths if offsets is None else offsets)
    return path / "data.h5"


@pytest.fixture(params=[write_npz, write_hdf5, lambda path, *arguments: write_zarr_columns(path / "data", *arguments)])
def write_columns(request, tmp_path):
    return lambda columns, lengths: request.param(tmp_path, columns, lengths)


def assert_is_aligned(path, episode_indices=None):
    episode_indices = episode_indices or range(len(STEP_COUNTS))
    with open_demonstrations(path) as demos, open_without_images(path) as state_demos:
        assert len(demos) == len(state_demos) == len(episode_indices)
        for position, episode_index in enumerate(episode_indices):
            expected = [[episode_index, step] for step in range(STEP_COUNTS[episode_index] + 1)]
            observations, actions = demos.get_episode(position)
            frames = observations["observation"]
            assert frames[:, 0, 0, :2].tolist() == expected
            assert actions.tolist() == state_demos.get_episode_actions(position).tolist() == expected[:-1]
            assert demos.read_states(position).tolist() == state_demos.read_states(position).tolist() == expected


@pytest.mark.parametrize(
    ("action_lengths", "stored_lengths"),
    [(STEP_COUNTS + 1, STEP_COUNTS + 1), (STEP_COUNTS, STEP_COUNTS), (STEP_COUNTS, STEP_COUNTS + 1)],
    ids=["equal row counts", "lengths count actions", "lengths count frames"],
)
def test_columns_are_aligned(write_columns, action_lengths, stored_lengths):
    assert_is_aligned(write_columns(make_columns(action_lengths, STEP_COUNTS + 1), stored_lengths))


def test_offsets_that_count_frames_are_aligned(tmp_path):
    offsets = np.cumsum(STEP_COUNTS + 1) - (STEP_COUNTS + 1)
    assert_is_aligned(write_hdf5(tmp_path, make_columns(STEP_COUNTS, STEP_COUNTS + 1), STEP_COUNTS, offsets))


def test_offsets_may_select_and_reorder_episodes(tmp_path):
    lengths = STEP_COUNTS + 1
    offsets = np.cumsum(lengths) - lengths
    episode_indices = [4, 0, 2]
    path = write_hdf5(tmp_path, make_columns(lengths, lengths), lengths[episode_indices], offsets[episode_indices])
    assert_is_aligned(path, episode_indices)


def test_offsets_that_fit_no_column_are_rejected(tmp_path):
    path = write_hdf5(tmp_path, make_columns(STEP_COUNTS, STEP_COUNTS + 1), STEP_COUNTS, np.arange(6))
    with pytest.raises(ValueError, match="ep_offset must be"), open_demonstrations(path):
        pass


@pytest.mark.parametrize("key", ["pixels", "action", "state"])
@pytest.mark.parametrize("row_change", [-2, 1])
def test_column_with_wrong_row_count_is_rejected(write_columns, key, row_change):
    columns = make_columns(STEP_COUNTS, STEP_COUNTS)
    row_count = STEP_COUNTS.sum() + row_change
    columns[key] = np.resize(columns[key], (row_count, *columns[key].shape[1:]))
    path = write_columns(columns, STEP_COUNTS)
    with pytest.raises(ValueError, match=f"row counts.*'{key}': {row_count}"), open_demonstrations(path):
        pass


def test_unindexed_row_per_episode_in_all_columns_is_rejected(write_columns):
    path = write_columns(make_columns(STEP_COUNTS + 1, STEP_COUNTS + 1), STEP_COUNTS)
    with pytest.raises(ValueError, match="row counts"), open_demonstrations(path):
        pass


END_FLAGS = make_end_flags(STEP_COUNTS + 1)
EPISODE_INDICES = make_labels(STEP_COUNTS + 1)[:, 0]
TERMINALS = END_FLAGS & (EPISODE_INDICES % 3 == 0)


@pytest.mark.parametrize(
    "markers",
    [
        {"terminals": TERMINALS, "timeouts": END_FLAGS & ~TERMINALS},
        {"terminations": TERMINALS, "truncations": END_FLAGS & ~TERMINALS},
        {"terminals": TERMINALS, "episode_starts": np.roll(END_FLAGS, 1)},
        {"terminals": TERMINALS, "episode_idx": EPISODE_INDICES},
        {"terminals": END_FLAGS, "episode_starts": np.flatnonzero(np.roll(END_FLAGS, 1))},
        {"terminateds": TERMINALS, "truncateds": END_FLAGS & ~TERMINALS},
        {"terminals": TERMINALS, "episode_id": EPISODE_INDICES},
        {"terminals": TERMINALS, "step_idx": make_labels(STEP_COUNTS + 1)[:, 1]},
        {"terminals": TERMINALS, "episode_lengths": STEP_COUNTS + 1},
        {"timeouts": END_FLAGS[:, None].astype(np.float32)},
        {"episode_ends": np.cumsum(STEP_COUNTS + 1)},
    ],
    ids=" ".join,
)
def test_every_marker_column_ends_episodes(markers, tmp_path):
    np.savez(tmp_path / "data.npz", **make_columns(STEP_COUNTS + 1, STEP_COUNTS + 1), **markers)
    assert_is_aligned(tmp_path / "data.npz")


@pytest.mark.parametrize(
    ("markers", "message"),
    [
        ({}, "no episode boundaries"),
        ({"terminals": END_FLAGS, "timeouts": END_FLAGS[1:]}, "equal row counts"),
        ({"terminals": TERMINALS, "episode_starts": np.flatnonzero(np.roll(END_FLAGS, 1))}, "has 6 rows.*3 episodes"),
        ({"episode_ends": [9, 4, 33]}, "lengths must be >= 1, got -5"),
    ],
)
def test_invalid_markers_are_rejected(markers, message, tmp_path):
    np.savez(tmp_path / "data.npz", **make_columns(STEP_COUNTS + 1, STEP_COUNTS + 1), **markers)
    with pytest.raises(ValueError, match=message), open_demonstrations(tmp_path / "data.npz"):
        pass


def test_non_numeric_actions_are_rejected(tmp_path):
    columns = make_columns(STEP_COUNTS, STEP_COUNTS)
    path = write_npz(tmp_path, columns | {"action": columns["action"].astype(str)}, STEP_COUNTS)
    with pytest.raises(ValueError, match="actions must be real numbers"), open_demonstrations(path):
        pass
