import json

import h5py
import numpy as np
import pytest
from dataset_writers import record_episodes, write_npz, write_stable_worldmodel, write_zarr

from imwm_agents import Protocol
from imwm_agents.data import open_demonstrations
from imwm_agents.data.episode_ids import compute_collection_ids, compute_episode_ids
from imwm_agents.evaluation.dataset_starts import sample_dataset_starts


def assert_are_windows(starts, episode_states):
    """Assert that the starts vary, and that each pairs an episode's state with the state 25 steps later."""
    expected = {(*states[step], *states[step + 25]) for states in episode_states for step in range(len(states) - 25)}
    actual = {(*start.options["state"], *start.options["goal_state"]) for start in starts}
    assert len(actual) > 5
    assert actual <= expected


@pytest.mark.slow
def test_released_layout_gives_held_out_starts(task, tmp_path):
    from imwm_agents.cli import main

    episodes = record_episodes(task, (40, 40, 45, 60))
    path = write_stable_worldmodel(tmp_path / "data.h5", episodes, task)
    starts = sample_dataset_starts(path, Protocol(task), range(12))
    assert_are_windows(starts, [episode.states for episode in episodes[2:]])

    options = ["--dataset", str(path), "--planner", "fast", "--episodes", "5", "--output", str(tmp_path / "out.json")]
    main(["evaluate", task, *options])
    result = json.loads((tmp_path / "out.json").read_text())
    assert result["protocol"]["dataset"] == str(path)
    assert result["success"]["count"] >= 4
    assert result["solved_at_start"]["count"] == 0


@pytest.mark.slow
@pytest.mark.parity
@pytest.mark.filterwarnings("ignore")  # stable-worldmodel's environment fails Gymnasium's passive checks
def test_world_collect_pusht_file_gives_starts(tmp_path):
    import stable_worldmodel as swm

    world = swm.World("swm/PushT-v1", num_envs=1, image_shape=(32, 32), max_episode_steps=40)
    world.set_policy(swm.policy.RandomPolicy(seed=0))
    world.collect(tmp_path / "data.h5", episodes=3, seed=0, format="hdf5", progress=False)
    world.close()
    with h5py.File(tmp_path / "data.h5") as file:
        assert "pos_agent" in file
        episode_states = np.split(file["state"][:], file["ep_offset"][1:])
    assert_are_windows(sample_dataset_starts(tmp_path / "data.h5", Protocol("pusht"), range(12)), episode_states[1:])
    with pytest.raises(ValueError, match="not tworoom's"):
        sample_dataset_starts(tmp_path / "data.h5", Protocol("tworoom"), [0])


def test_five_column_pusht_state_starts_at_rest(tmp_path):
    episodes = record_episodes("pusht", (30, 45, 60), image_size=8)
    episodes = [episode._replace(states=episode.states[:, :5].astype(np.float32)) for episode in episodes]
    starts = sample_dataset_starts(write_zarr(tmp_path / "data", episodes), Protocol("pusht"), range(12))
    assert_are_windows(starts, [np.pad(episode.states, ((0, 0), (0, 2))) for episode in episodes[1:]])


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_npz_without_images_gives_starts(save, tmp_path):
    episodes = [episode._replace(frames=episode.states) for episode in record_episodes(image_size=8)]
    starts = sample_dataset_starts(write_npz(tmp_path / "data", episodes, save), Protocol("tworoom"), range(50))
    assert_are_windows(starts, [episode.states for episode in episodes[-2:]])


def test_imwm_file_gives_noise_free_held_out_starts(demos):
    with h5py.File(demos) as file:
        noise_free_states = file["states"][-6 * 21 :].reshape(6, 21, 2)[::2].reshape(-1, 2).tolist()
    for start in sample_dataset_starts(demos, Protocol("tworoom"), range(20)):
        assert start.options["state"].tolist() in noise_free_states


@pytest.mark.parametrize(
    ("protocol", "seeds", "message"),
    [
        (Protocol("reacher"), [0], "no simulator states of reacher"),
        (Protocol("tworoom", 7), [0], "multiple of 5"),
        (Protocol("tworoom", 105), [0], "No held-out episode"),
        (Protocol("tworoom", None), [0], "goal_offset"),
        (Protocol("pusht", challenge="classic"), [0], "challenge=None"),
        (Protocol("tworoom"), range(10**9), "episodes must be at most"),
    ],
)
def test_invalid_request_is_rejected(protocol, seeds, message, demos):
    with pytest.raises(ValueError, match=message):
        sample_dataset_starts(demos, protocol, seeds)


def test_training_episodes_are_rejected_by_origin(demos):
    training_ids = compute_collection_ids("tworoom", 0, np.arange(1900))
    with pytest.raises(ValueError, match=r"trained on 3 of the 3 .*`imwm collect tworoom --seed N`"):
        sample_dataset_starts(demos, Protocol("tworoom"), [0], training_ids)


def test_training_episodes_are_rejected_by_content_in_another_format(tmp_path):
    episodes = record_episodes(image_size=8)
    with open_demonstrations(write_zarr(tmp_path / "training", episodes[::-1])) as training_demos:
        training_ids = compute_episode_ids(training_demos, training_demos.split_episodes()[0]).ravel()
    with pytest.raises(ValueError, match="trained on 2 of the 2"):
        sample_dataset_starts(write_npz(tmp_path / "data", episodes), Protocol("tworoom"), [0], training_ids)


def test_held_out_episodes_of_training_file_are_accepted(demos):
    with open_demonstrations(demos) as training_demos:
        training_ids = compute_episode_ids(training_demos, training_demos.split_episodes()[0]).ravel()
    other_seed_ids = compute_collection_ids("tworoom", 1, np.arange(1900))
    starts = sample_dataset_starts(demos, Protocol("tworoom"), range(3), [*training_ids, *other_seed_ids])
    assert [start.seed for start in starts] == [0, 1, 2]
