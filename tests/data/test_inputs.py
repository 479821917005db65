"""Collection and storage of further cameras and vectors."""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from helpers import FIXTURE_DIRECTORY
from point_env import PointEnv, make_point_task

from imwm_agents.cli import main
from imwm_agents.data import collect, collection, open_demonstrations, writer
from imwm_agents.data.demonstrations import Episode
from imwm_envs.registry import make_simulator

ALL_INPUTS = {"cameras": ("front", "wrist"), "proprio": True}
FIXTURE_PATH = FIXTURE_DIRECTORY / "demonstrations-2.h5"
collect_cube = partial(collect, "cube", episodes=2, episode_length=5, workers=1)


def read_observations(path, episode_index=-1, image_key=None):
    with open_demonstrations(path, image_key) as demos:
        return demos.get_episode(episode_index).observations


def make_episode(level, **inputs):
    frames = np.full((3, 8, 8, 3), level, np.uint8)
    return Episode(frames, np.zeros((2, 1), np.float32), 0.0, inputs=inputs)


def test_concatenate_files_keeps_input_keys_order_and_values(tmp_path):
    rng = np.random.default_rng(0)
    paths = [tmp_path / "first.h5", tmp_path / "second.h5"]
    for path in paths:
        inputs = {f"z/{index}.x": rng.normal(size=(3, 2)).astype(np.float32) for index in range(11)}
        inputs["frames"] = rng.integers(256, size=(3, 6, 7, 1), dtype=np.uint8)
        writer.write_episodes(path, [[make_episode(1, **inputs)]], stride=1)
    writer.concatenate_files(tmp_path / "all.h5", paths)
    with open_demonstrations(tmp_path / "all.h5") as demos:
        assert list(demos.inputs) == list(inputs)
        assert demos.default_keys == ("frames",)
    np.testing.assert_equal(read_observations(tmp_path / "all.h5"), {"observation": make_episode(1).frames, **inputs})


def test_write_episodes_differing_input_keys_raise(tmp_path):
    batches = [[make_episode(0)], [make_episode(0, proprio=np.zeros((3, 2)))]]
    with pytest.raises(ValueError, match=r"must have the inputs \[\], got \['proprio'\]"):
        writer.write_episodes(tmp_path / "data.h5", batches, stride=1)


@pytest.mark.parametrize("version", range(1, writer.VERSION + 1))
def test_imwm_reader_opens_every_version(version):
    frames = read_observations(FIXTURE_DIRECTORY / f"demonstrations-{version}.h5")["observation"]
    assert frames.shape[1:] == (64, 64, 3)
    assert (frames[0] != frames[-1]).any()


def test_imwm_reader_version_2_has_inputs():
    with open_demonstrations(FIXTURE_PATH) as demos:
        assert (demos.task, demos.cameras, demos.default_keys) == ("cube", ("front", "wrist"), ("wrist", "proprio"))
        assert demos.inputs["wrist"].shape == (4, 64, 64, 3)
        np.testing.assert_array_equal(demos.inputs["proprio"][:2, :6], demos.read_states(0)[:, :6].astype(np.float32))


def test_imwm_reader_image_key_selects_first_camera():
    stored = read_observations(FIXTURE_PATH)
    expected = {"observation": stored["wrist"], "front": stored["observation"], "proprio": stored["proprio"]}
    with open_demonstrations(FIXTURE_PATH, "wrist") as demos:
        assert (demos.cameras, demos.default_keys) == (("wrist", "front"), ("front", "proprio"))
        np.testing.assert_equal(demos.get_episode(-1).observations, expected)
    with pytest.raises(ValueError, match=r"one of \['front', 'wrist'\], got 'top'"):
        read_observations(FIXTURE_PATH, image_key="top")


def test_collect_workspace_separates_inputs_and_resumes(tmp_path, monkeypatch):
    monkeypatch.setattr(collection, "EPISODES_PER_JOB", 1)
    collect_cube(tmp_path / "default.h5", workspace=tmp_path)
    collect_cube(tmp_path / "first.h5", workspace=tmp_path, **ALL_INPUTS)
    monkeypatch.delattr(collection, "record_demonstration")
    collect_cube(tmp_path / "resumed.h5", workspace=tmp_path, **ALL_INPUTS)
    observations = read_observations(tmp_path / "resumed.h5")
    with open_demonstrations(tmp_path / "default.h5") as demos:
        expected = make_simulator("cube").observe_state(demos.read_states(1)[-1], **ALL_INPUTS)
    np.testing.assert_equal({key: rows[-1] for key, rows in observations.items()}, expected)


def test_collect_temporarily_workspace_separates_inputs(tmp_path):
    for arguments, expected in (({}, []), ({"cameras": ("wrist",), "proprio": True}, ["proprio"])):
        with collection.collect_temporarily("cube", 1, stride=100, workers=1, workspace=tmp_path, **arguments) as demos:
            assert (list(demos.inputs), demos.cameras) == (expected, arguments.get("cameras"))


def test_collect_camera_preset_perturbs_every_camera_and_no_vector(tmp_path):
    collect_cube(tmp_path / "clean.h5", **ALL_INPUTS)
    collect_cube(tmp_path / "front.h5", camera="all")
    collect_cube(tmp_path / "both.h5", camera="all", **ALL_INPUTS)
    clean, front, both = (read_observations(tmp_path / f"{name}.h5") for name in ("clean", "front", "both"))
    np.testing.assert_array_equal(both["observation"], front["observation"])
    np.testing.assert_array_equal(both["proprio"], clean["proprio"])
    assert (both["wrist"] != clean["wrist"]).mean() > 0.9


def test_collect_policy_on_named_task_stores_inputs(tmp_path):
    collect_cube(tmp_path / "data.h5", policy="random", **ALL_INPUTS)
    assert list(read_observations(tmp_path / "data.h5")) == ["observation", "wrist", "proprio"]


def test_collect_pixel_goal_env_stores_inputs_without_goals(tmp_path):
    def add_keys(observation):
        further_keys = {"achieved_goal": observation["observation"], "depth": np.zeros((9, 9))}
        return observation | further_keys | {"side": np.moveaxis(observation["observation"], 2, 0)}

    task = make_point_task(inputs={"position": lambda _, position: position})
    env = gym.wrappers.TransformObservation(task, add_keys, None)
    with pytest.warns(UserWarning, match=r"does not store the observation keys \['depth'\]"):
        collect(env, tmp_path / "data.h5", 1, policy=lambda _: np.array([21, -2.5, 0]), episode_length=2, stride=1)
    with open_demonstrations(tmp_path / "data.h5") as demos:
        assert (list(demos.inputs), demos.default_keys) == (["position", "side"], ("side",))
        np.testing.assert_array_equal(demos.inputs["side"], demos.frames)
        np.testing.assert_allclose(np.diff(demos.inputs["position"], axis=0), [[0.005, 0]] * 2, atol=1e-6)


@pytest.mark.parametrize(("env", "message"), [("pusht", "no proprioception"), (PointEnv, "built-in task's name")])
def test_collect_unsupported_inputs_raise(env, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        collect(env, tmp_path / "data.h5", 1, policy="random", proprio=True)


def test_collect_command_stores_inputs_under_their_name(in_tmp_path):
    main(["collect", "cube", "--cameras", "front", "wrist", "--proprio", "--episodes", "1", "--workers", "1"])
    assert list(read_observations("runs/cube-demos-front-wrist-proprio.h5")) == ["observation", "wrist", "proprio"]


@pytest.mark.parametrize(
    ("flags", "message"), [(["--camera", "wrist"], "Use --cameras wrist"), (["--cameras", "all"], "(--camera)")]
)
def test_collect_command_confused_camera_flags_name_the_other(flags, message, in_tmp_path, capsys):
    with pytest.raises(SystemExit) as exit_info:
        main(["collect", "cube", *flags])
    assert message in capsys.readouterr().err + str(exit_info.value)
