import random
from pathlib import Path

import gymnasium as gym
import h5py
import numpy as np
import pytest
from helpers import TWOROOM
from point_env import PointEnv, is_near_target, make_point_task
from stable_baselines3 import PPO
from stable_baselines3.common.monitor import Monitor

from imwm_agents.data import collect, collection, open_demonstrations
from imwm_agents.data.collection import collect_temporarily
from imwm_envs import PerEpisode, PixelGoal, reached_by
from imwm_envs.registry import make_simulator

STATIONARY_ACTION = np.array([20, -2.5, 0])  # of PointEnv


@pytest.fixture
def path(tmp_path):
    return tmp_path / "data.h5"


def read_file(path):
    with h5py.File(path) as file:
        return {name: column[:] for name, column in file.items()}


@pytest.mark.slow
def test_collect_demonstrator_depends_on_seed_but_not_workers(task, tmp_path, monkeypatch):
    monkeypatch.setattr(collection, "EPISODES_PER_JOB", 2)
    for name, seed, workers in (("serial", 0, 1), ("parallel", 0, 2), ("other_seed", 1, 1)):
        collect(task, tmp_path / name, 5, seed=seed, workers=workers)
    np.testing.assert_equal(read_file(tmp_path / "serial"), read_file(tmp_path / "parallel"))
    assert (read_file(tmp_path / "serial")["frames"] != read_file(tmp_path / "other_seed")["frames"]).any()


@pytest.mark.slow
def test_collect_policy_does_not_depend_on_workers(tmp_path, monkeypatch):
    monkeypatch.setattr(collection, "EPISODES_PER_JOB", 2)
    for workers in (1, 2):
        collect(lambda: gym.make(f"imwm_envs:{TWOROOM}"), tmp_path / str(workers), 4, policy="random", workers=workers)
    np.testing.assert_equal(read_file(tmp_path / "1"), read_file(tmp_path / "2"))


@pytest.mark.parametrize("workers", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_collect_with_global_generators_is_reproducible(workers, tmp_path, monkeypatch):
    class GlobalGeneratorEnv(PointEnv):
        def reset(self, *, seed=None, options=None):
            self.position = np.array([np.random.uniform(0.1, 0.9), random.uniform(0.1, 0.9)])  # noqa: NPY002
            return self.position.copy(), {}

        def step(self, action):
            return super().step(action + np.random.normal(size=3))  # noqa: NPY002

    monkeypatch.setattr(collection, "EPISODES_PER_JOB", 2)
    caller_states = (np.random.get_state(), random.getstate())  # noqa: NPY002
    for name, worker_count in (("expected", 1), ("actual", workers)):
        collect(GlobalGeneratorEnv, tmp_path / name, 4, policy="random", episode_length=5, workers=worker_count)
    np.testing.assert_equal(read_file(tmp_path / "actual"), read_file(tmp_path / "expected"))
    assert len(np.unique(read_file(tmp_path / "actual")["frames"][::2], axis=0)) == 4
    if workers == 1:  # a process pool samples names from the global generator
        np.testing.assert_equal((np.random.get_state(), random.getstate()), caller_states)  # noqa: NPY002


def test_collect_demonstrator_actions_connect_frames(task, path):
    collect(task, path, 2)
    simulator = make_simulator(task)
    with h5py.File(path) as file:
        assert (file.attrs["version"], file.attrs["stride"], file.attrs["task"]) == (2, 5, task)
        assert (file["episode_noise"][:] > 0).tolist() == [False, True]
        frame_index = simulator.episode_length // 5 + 1  # the second episode's first frame
        simulator.set_state(file["states"][frame_index])
        for action in file["actions"][simulator.episode_length :][:10]:
            state = simulator.step(action.astype(float))[-1]
        stored_state = file["states"][frame_index + 2]
        np.testing.assert_allclose(state, stored_state, atol=1e-6)
        np.testing.assert_array_equal(simulator.render_state(stored_state, 64), file["frames"][frame_index + 2])


def test_collect_policy_actions_connect_frames(path):
    positions = []

    def act(position):
        positions.append(position)
        return np.array([10 + 20 * position[1], -2, 0])

    collect(PointEnv(), path, 2, policy=act, episode_length=10, image_size=(50, 90))
    columns = read_file(path)
    env = PointEnv()
    env.position = positions[10]
    for action in columns["actions"][10:]:
        env.step(action)
    assert np.abs(env.render() - columns["frames"][-1].astype(int)).max() <= 1
    assert (columns["actions"][:, 1:] == [-2, 0]).all()  # constant components get no noise
    assert columns["episode_noise"][0] == 0 < columns["episode_noise"][1] < 0.4


def collect_actions(path, policy):
    collect(PointEnv(), path, 3, policy=policy, episode_length=12, image_size=(20, 30))
    columns = read_file(path)
    assert columns["frames"].shape == (9, 20, 30, 3)
    assert columns["actions"].shape == (30, 3)
    return columns["actions"]


def test_collect_accepts_random_policy(path):
    assert collect_actions(path, "random")[:, 0].std() > 3


def test_collect_accepts_function(path):
    action = np.array([21, -2.4, 0], np.float32)
    assert (collect_actions(path, lambda _: action) == action).all()


def test_collect_accepts_per_episode_policy(path):
    def make_actor(rng):
        action = np.array([rng.uniform(10, 30), -2, 0])
        return lambda _: action

    assert len(set(collect_actions(path, PerEpisode(make_actor))[:, 0])) == 3


@pytest.mark.slow
def test_collect_accepts_sb3_model(path):
    actions = collect_actions(path, PPO("MlpPolicy", PointEnv(), seed=0, device="cpu"))
    assert (actions[:10, :2] == [10, -2]).all()  # an untrained model's zeros, clipped


@pytest.mark.parametrize(
    ("make_env", "action"),
    [
        (lambda: gym.wrappers.TimeLimit(PointEnv(), 20), STATIONARY_ACTION),
        (lambda: Monitor(gym.wrappers.TimeLimit(PointEnv(), 20)), STATIONARY_ACTION),
        (lambda: Monitor(make_point_task(max_steps=20)), STATIONARY_ACTION),
        (lambda: Monitor(gym.make(TWOROOM, goal_offset=10)), np.zeros(2)),
    ],
    ids=["TimeLimit", "Monitor", "PixelGoal", "GoalEnv"],
)
def test_collect_episode_length_replaces_time_limit(make_env, action, path):
    env = make_env()
    collect(env, path, 2, policy=lambda _: action, episode_length=35)
    assert read_file(path)["episode_lengths"].tolist() == [35, 35]
    env.reset(seed=0)
    assert [env.step(action)[3] for _ in range(20)] == [False] * 19 + [True]  # the limit applies again


class EndingEnv(PointEnv):
    """Terminates or truncates by itself after 10 steps."""

    def __init__(self, terminates):
        super().__init__()
        self.terminates = terminates

    def reset(self, **options):
        self.step_count = 0
        return super().reset(**options)

    def step(self, action):
        self.step_count += 1
        is_last_step = self.step_count == 10
        observation, *_ = super().step(action)
        return observation, 0.0, is_last_step and self.terminates, is_last_step and not self.terminates, {}


def test_collect_warns_of_truncation_inside_environment(path):
    with pytest.warns(UserWarning, match="truncated 3 episodes before episode_length=100") as records:
        collect(EndingEnv(terminates=False), path, 3, policy="random")
    assert records[0].filename == __file__
    assert read_file(path)["episode_lengths"].tolist() == [10] * 3


def test_collect_stops_at_termination(path):
    collect(EndingEnv(terminates=True), path, 3, policy="random")
    assert read_file(path)["episode_lengths"].tolist() == [10] * 3


def test_collect_demonstrator_uses_episode_length_also_with_workspace(path, tmp_path):
    for episode_length, expected in ((None, 100), (130, 130)):
        collect("tworoom", path, 1, episode_length=episode_length, workspace=tmp_path / "workspace")
        assert read_file(path)["episode_lengths"].tolist() == [expected]


def test_collect_seeds_fit_random_state(path):
    class RandomStateEnv(PointEnv):
        def reset(self, *, seed=None, options=None):
            self.position = np.random.RandomState(seed).uniform(0.1, 0.9, 2)
            return self.position.copy(), {}

    collect(RandomStateEnv(), path, 4, policy="random", episode_length=5)
    assert len(np.unique(read_file(path)["frames"][::2], axis=0)) == 4


def transform_images(env, transform):
    def transform_observation(observation):
        return {key: transform(image) for key, image in observation.items()}

    return gym.wrappers.TransformObservation(env, transform_observation, None)


def test_collect_stores_channel_first_observations_channel_last(tmp_path):
    env = make_point_task(image_size=(10, 12))
    channel_first_env = transform_images(env, lambda image: np.moveaxis(image, 2, 0))
    collect(env, tmp_path / "expected", 2, policy="random", episode_length=10)
    collect(channel_first_env, tmp_path / "actual", 2, policy="random", episode_length=10)
    np.testing.assert_equal(read_file(tmp_path / "actual"), read_file(tmp_path / "expected"))


@pytest.mark.parametrize("grey", [False, True])
def test_collect_keeps_depth_channel_as_pixel_goal_does(grey, path):
    class DepthEnv(PointEnv):
        def render(self):
            return np.dstack([super().render(), np.full((50, 90), 77, np.uint8)])

    task = PixelGoal(DepthEnv(), reached_by("random"), is_near_target, grey=grey)
    for env in (DepthEnv(), task):
        collect(env, path, 1, policy="random", episode_length=5, grey=grey)
        frames = read_file(path)["frames"]
        assert frames.shape[1:] == task.observation_space["observation"].shape
        assert (frames[..., -1] == 77).all()


class AlphaEnv(PointEnv):
    """Renders RGBA, with one alpha value at the start of the first seed's episode and another everywhere else."""

    def __init__(self, first_alpha, later_alpha):
        super().__init__()
        self.first_alpha = first_alpha
        self.later_alpha = later_alpha
        self.first_position = None

    def render(self):
        if self.first_position is None:
            self.first_position = self.position
        alpha = self.first_alpha if np.array_equal(self.position, self.first_position) else self.later_alpha
        return np.dstack([super().render(), np.full((50, 90), alpha, np.uint8)])


def test_collect_keeps_depth_channel_of_first_render_in_all_shards(path, monkeypatch):
    monkeypatch.setattr(collection, "EPISODES_PER_JOB", 2)
    collect(AlphaEnv(77, 255), path, 4, policy="random", episode_length=5)
    assert read_file(path)["frames"][:, 0, 0, 3].tolist() == [77] + [255] * 7


def test_collect_rejects_depth_channel_that_first_render_lacks(path):
    with pytest.raises(ValueError, match="gave 4 channels, expected 3 as at first"):
        collect(AlphaEnv(255, 77), path, 2, policy="random", episode_length=5)


def test_collect_expands_home_directory(tmp_path, monkeypatch, in_tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setenv("USERPROFILE", str(tmp_path / "home"))
    collect("tworoom", "~/data.h5", 1, workspace="~/workspace")
    with open_demonstrations("~/data.h5") as demos, collect_temporarily("tworoom", 1, workspace="~/workspace") as copy:
        np.testing.assert_array_equal(copy.actions, demos.actions)
    assert [path.name for path in tmp_path.iterdir()] == ["home"]


@pytest.mark.parametrize(
    ("env", "options", "message"),
    [
        ("tworoom", {"episodes": 0}, "episodes must be an integer from 1 to 1000000, got 0"),
        ("tworoom", {"episodes": 10**9}, "episodes must"),
        ("tworoom", {"episodes": 2.5}, "episodes must"),
        ("tworoom", {"seed": -1}, "seed must"),
        ("tworoom", {"seed": 2**64}, "seed must"),
        ("tworoom", {"stride": 101}, "stride must"),
        ("tworoom", {"episode_length": 10**9}, "episode_length must"),
        ("tworoom", {"image_size": 32}, r"image_size=\(32, 32\), but the task's images are \(64, 64, 3\)"),
        ("tworoom", {"grey": True}, "grey=True"),
        (PointEnv, {"policy": "random", "image_size": (8, 10**9)}, "image_size must"),
        (PointEnv, {"policy": "random", "workspace": "workspace"}, "workspace must be None"),
        (PointEnv, {}, "Pass a policy"),
        (gym.vector.SyncVectorEnv([PointEnv]), {"policy": "random"}, "got SyncVectorEnv"),
        (PointEnv, {"policy": lambda _: np.full(3, np.nan)}, "finite"),
        (lambda: transform_images(make_point_task(), lambda image: image / 255), {"policy": "random"}, "uint8"),
    ],
)
def test_collect_rejects_invalid_arguments(env, options, message, path):
    with pytest.raises(ValueError, match=message):
        collect(env, path, **{"episodes": 2, **options})
    assert not any(path.parent.iterdir())


def test_collect_temporarily_deletes_its_file():
    with collect_temporarily("tworoom", 2, seed=3) as demos:
        path = Path(demos.frames.file.filename)
        assert (len(demos), demos.collection_seed, path.exists()) == (2, 3, True)
    assert not path.parent.exists()


def test_collect_temporarily_reuses_workspace_file(tmp_path, monkeypatch):
    with collect_temporarily("tworoom", 2, workspace=tmp_path) as demos:
        expected = demos.actions
    monkeypatch.setattr(collection, "collect", lambda *_, **__: pytest.fail("collected again"))
    with collect_temporarily("tworoom", 2, workspace=tmp_path) as demos:
        np.testing.assert_array_equal(demos.actions, expected)
