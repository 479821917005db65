"""Camera presets, other render styles and other image sizes, in collection, evaluation and the agent."""

import json
from dataclasses import asdict
from functools import partial
from pathlib import Path

import gymnasium as gym
import h5py
import imageio.v3 as iio
import numpy as np
import pytest
import torch
from helpers import FIXTURE_DIRECTORY, REPOSITORY_ROOT, make_first_observations, run_python

from imwm_agents import IMWMAgent, IMWMPolicy, PlannerConfig, Protocol, Result, collect, evaluate
from imwm_agents.cli import main
from imwm_agents.data import collection
from imwm_agents.evaluation.animation import CAPTION_HEIGHT, PANEL_WIDTH, _resize_to_panel, render_episode
from imwm_agents.evaluation.oracle import OracleDynamics, run_oracle_episode
from imwm_agents.evaluation.protocol import EpisodeStart
from imwm_agents.observations import resize_images
from imwm_envs import CAMERA_PRESETS, CameraConfig, CameraPerturbation, GoalEnv
from imwm_envs.spaces import make_observation, make_pixel_goal_space

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("in_tmp_path")]


def read_file(path):
    with h5py.File(path) as file:
        return {name: column[:] for name, column in file.items()}


def make_perturbed_env():
    return CameraPerturbation(GoalEnv("tworoom"), "all")


@pytest.mark.parametrize("policy", [None, "random"])
def test_collect_camera_changes_only_frames_per_episode(policy):
    collect("tworoom", "clean.h5", 4, policy=policy, workers=1)
    collect("tworoom", "gain.h5", 4, policy=policy, camera="gain", workers=1)
    expected = read_file("clean.h5")
    actual = read_file("gain.h5")
    frame_gains = actual.pop("frames").mean(axis=(1, 2, 3)) / expected.pop("frames").mean(axis=(1, 2, 3))
    gains = np.split(frame_gains, np.cumsum(expected["episode_lengths"] // 5 + 1)[:-1])
    np.testing.assert_equal(actual, expected)
    assert max(map(np.ptp, gains)) < 0.002
    assert np.ptp([episode_gains[0] for episode_gains in gains]) > 0.02
    with h5py.File("gain.h5") as file:
        assert CameraConfig(**json.loads(file.attrs["camera"])) == CAMERA_PRESETS["gain"]


@pytest.mark.parametrize(
    "arguments",
    [
        {"env": "tworoom", "camera": "all"},
        {"env": lambda: CameraPerturbation(GoalEnv("tworoom"), "all"), "policy": "random"},
    ],
)
def test_collect_camera_does_not_depend_on_workers(arguments, monkeypatch):
    monkeypatch.setattr(collection, "EPISODES_PER_JOB", 2)
    for workers in (1, 2):
        collect(path=f"{workers}.h5", episodes=4, workers=workers, **arguments)
    np.testing.assert_equal(read_file("1.h5"), read_file("2.h5"))


def test_collect_workspace_resumes_only_equal_camera():
    for camera in (None, "gain", CameraConfig(gain=0.3), CameraConfig(gain=0.2)):
        collect("tworoom", "resumed.h5", 2, camera=camera, workers=1, workspace="jobs")
        collect("tworoom", "expected.h5", 2, camera=camera, workers=1)
        np.testing.assert_equal(read_file("resumed.h5"), read_file("expected.h5"))
    assert len(list(Path("jobs").glob("*.h5"))) == 3


@pytest.mark.parametrize("task", ["tworoom", lambda: gym.make("imwm/TwoRoom-v0")])
def test_evaluate_camera_is_recorded_and_pairs_with_clean_result(task):
    config = CameraConfig(noise=4)
    result = evaluate("random", Protocol(task, camera=config), 3, workers=1)
    clean_result = evaluate("random", task, 3, workers=1)
    assert result.versus(clean_result).ties == 3
    assert result.rates == clean_result.rates
    assert (result.protocol["camera"], result.protocol["camera_config"]) == ("custom", asdict(config))
    result.save("result.json")
    assert Result.load("result.json") == result


def test_evaluate_camera_passes_perturbed_images_to_agent():
    observations = []

    class RecordingAgent:
        def predict(self, observation, *_, **__):
            observations.append(observation)
            return np.zeros(2), None

    evaluate(RecordingAgent(), Protocol("tworoom", camera="all"), 1, seed=5, workers=1)
    np.testing.assert_equal(observations[0], make_perturbed_env().reset(seed=5)[0])


def test_protocol_camera_with_state_observations_raises():
    with pytest.raises(ValueError, match="camera requires obs_type='pixels', got 'state'"):
        Protocol("tworoom", obs_type="state", camera="all")


@torch.no_grad()
def test_oracle_encodes_perturbed_images(agent):
    networks = agent.policy.networks
    env = make_perturbed_env()
    env.reset(seed=0)
    actions = networks.action_normalizer.normalize(torch.zeros(5, 2))
    actual = OracleDynamics(networks, env)(torch.zeros(1, 1), actions.view(1, 1, 1, 10))
    frames = [env.step(np.zeros(2))[0]["observation"] for _ in range(5)]
    torch.testing.assert_close(actual[0], networks.encode(torch.tensor(frames[-1][None])).latent, atol=1e-3, rtol=0)


def test_run_oracle_episode_with_camera_and_other_visuals_succeeds(agent):
    protocol = Protocol("tworoom", visuals="reference", camera="noise")
    assert run_oracle_episode(agent.policy, protocol, EpisodeStart(0))[0].success


def test_render_episode_with_camera_shows_observations(agent):
    (outcome,) = evaluate(agent, Protocol("tworoom", camera="all"), 1, seed=2).outcomes
    frame = render_episode(agent.policy, outcome, "all")[0]
    actual = make_observation(frame.observation[CAPTION_HEIGHT:], frame.goal[CAPTION_HEIGHT:])
    observation, _ = make_perturbed_env().reset(seed=2)
    np.testing.assert_equal(actual, {key: _resize_to_panel(image) for key, image in observation.items()})


def test_commands_name_outputs_after_camera_and_visuals(capsys):
    main(["evaluate", "tworoom", "--planner", "fast", "--episodes", "2", "--camera", "noise", "--visuals", "reference"])
    assert "noise" in capsys.readouterr().out.partition("Wrote")[0]
    result = Result.load("runs/tworoom-fast-reference-noise.json")
    assert (result.protocol["camera"], result.protocol["visuals"], result.success.count) == ("noise", "reference", 2)
    main(["demo", "tworoom", "--planner", "fast", "--episodes", "1", "--camera", "gain"])
    assert iio.imread("runs/tworoom-demo-gain.gif").shape[2] > 2 * PANEL_WIDTH
    main(["collect", "tworoom", "--episodes", "2", "--camera", "all"])
    collect("tworoom", "expected.h5", 2, camera="all", seed=1000)
    np.testing.assert_equal(read_file("runs/tworoom-demos-all.h5"), read_file("expected.h5"))


@pytest.mark.parametrize("command", ["evaluate", "demo", "collect"])
def test_command_unknown_camera_lists_presets_in_one_line(command):
    with pytest.raises(SystemExit, match=", ".join(CAMERA_PRESETS)) as error:
        main([command, "tworoom", "--camera", "dark/room"])
    assert "\n" not in str(error.value)
    assert not list(Path().iterdir())


def test_agent_enlarged_images_give_equal_results(agent):
    observation = make_first_observations("tworoom", range(2))
    enlarged = {
        key: images.repeat(factor, axis=1).repeat(factor, axis=2)
        for (key, images), factor in zip(observation.items(), (3, 2), strict=True)
    }
    predict = partial(agent.predict, episode_start=np.ones(2, bool))
    np.testing.assert_array_equal(predict(enlarged)[0], predict(observation)[0])
    np.testing.assert_array_equal(agent.compute_plan(enlarged)[1].actions, agent.compute_plan(observation)[1].actions)
    assert agent.policy.measure_gate(enlarged) == agent.policy.measure_gate(observation)


def test_lewm_policy_resizes_with_bilinear_filter():
    planner = PlannerConfig(num_samples=8, num_iterations=1, num_elites=2, compiled=False)
    policy = IMWMPolicy.load(FIXTURE_DIRECTORY / "agent-3-lewm.zip", "cpu", planner=planner)
    size = policy.image_shape[:2]
    images = np.random.default_rng(0).integers(256, size=(2, 2 * size[0], 2 * size[1], 3), dtype=np.uint8)
    expected = policy.compute_plan(make_observation(*resize_images(images, size, bilinear=True)))
    np.testing.assert_array_equal(policy.compute_plan(make_observation(*images)).actions, expected.actions)


@pytest.mark.parametrize("make_env", [make_perturbed_env, partial(GoalEnv, "tworoom", visuals="reference")])
def test_load_accepts_perturbed_env_and_other_image_size(make_env, small_planner):
    agent = IMWMAgent.load("tworoom", make_env(), "cpu", planner=small_planner)
    actions, _ = agent.predict(agent.env.reset())
    assert agent.action_space.contains(actions[0])


def test_set_env_other_aspect_ratio_raises(agent):
    env = GoalEnv("tworoom")
    env.observation_space = make_pixel_goal_space((48, 64, 3))
    with pytest.raises(ValueError, match=r"\(48, 64, 3\).*\(64, 64, 3\).*Crop"):
        agent.set_env(env)


def test_learn_perturbed_env_without_demos_raises(agent):
    agent.set_env(make_perturbed_env())
    with pytest.raises(ValueError, match="demos is required"):
        agent.learn(1)


def test_learn_demos_of_other_visuals_raises(agent):
    collect("tworoom", "reference.h5", 1, visuals="reference")
    agent.set_env(GoalEnv("tworoom", visuals="reference"))
    agent.demos = "reference.h5"
    with pytest.raises(ValueError, match="'portable', but that of the demonstrations is 'reference'"):
        agent.learn(1)


@pytest.mark.parity
def test_camera_benchmark_succeeds_on_unchanged_scenes():
    presets = ["clean", "reference", "swm-default"]
    arguments = ["--agent", "tworoom", "--episodes", "3", "--workers", "1", "--presets", *presets]
    process = run_python(REPOSITORY_ROOT / "tests/benchmarks/camera.py", *arguments)
    expected = [f"| tworoom | {preset} | 100.0% [43.9, 100.0] (3 of 3) |" for preset in presets]
    assert process.stdout.splitlines()[-3:] == expected, process.stderr


def test_evaluate_protocol_without_visuals_uses_those_of_agent(agent):
    agent.policy.metadata.visuals = "reference"
    assert evaluate(agent, Protocol("tworoom", floors=False), 1, workers=1).protocol["visuals"] == "reference"
