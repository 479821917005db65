"""`IMWMAgent`: its arguments, SB3's contract, and short training runs."""

import io
import warnings
from dataclasses import asdict, replace
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from helpers import TINY_MODEL, TWOROOM, make_first_observations
from PIL import Image
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env

from imwm_agents import IMWMAgent, TrainingConfig, collect
from imwm_agents.data import open_demonstrations
from imwm_agents.data.episode_ids import match_episode_ids
from imwm_agents.models import LeWM, LeWMConfig
from imwm_agents.models.networks import hash_weights

SMALL_BATCHES = TrainingConfig(encoder_batch_size=4, lewm_batch_size=4, intuition_batch_size=4)


class DarkenImages(gym.Wrapper):
    def reset(self, **options):
        observation, info = self.env.reset(**options)
        return {key: image // 2 for key, image in observation.items()}, info


@pytest.fixture(scope="module")
def few_demos(tmp_path_factory):
    path = tmp_path_factory.mktemp("data") / "few.h5"
    collect("tworoom", path, 8, workers=1)
    return path


def create_agent(demos=None, env=TWOROOM, **options):
    return IMWMAgent(env, demos, **{"model": TINY_MODEL, "training": SMALL_BATCHES, "device": "cpu"} | options)


def create_lewm(image_size=64, block_size=10, task=None):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        lewm = LeWM(LeWMConfig.small(), (image_size, image_size, 3), block_size)
    lewm.task = task
    return lewm


@pytest.mark.parametrize(
    ("make_options", "message"),
    [
        (lambda: {"env": None}, "env or demos is required"),
        (lambda: {"env": gym.make(TWOROOM, obs_type="state")}, "uint8 image"),
        (lambda: {"training": {"drift_weight": 1}}, "training must be a TrainingConfig"),
        (lambda: {"action_statistics": ([0, 0], [1, 1])}, "requires a frozen world_model"),
        (lambda: {"world_model": create_lewm()}, "lacks the action statistics"),
        (lambda: {"world_model": create_lewm(image_size=224)}, "visuals='reference'"),
        (lambda: {"world_model": create_lewm(task="pusht")}, "world model is 'pusht'"),
        (lambda: {"world_model": create_lewm(block_size=25)}, "actions of size 2"),
        (lambda: {"world_model": create_lewm(), "action_statistics": ([0, 0, 0], [1, 1, 1])}, "must have 2 means"),
        (lambda: {"world_model": create_lewm(), "action_statistics": ([0, 0], [1, 0])}, "positive std"),
        (lambda: {"world_model": "directory"}, "world_model must have the members"),
    ],
)
def test_constructor_invalid_argument_raises(make_options, message):
    with pytest.raises(ValueError, match=message):
        create_agent(**make_options())


@pytest.mark.parametrize(
    ("name", "value"),
    [("total_timesteps", 0), ("total_timesteps", 10**9), ("total_timesteps", float("inf")), ("log_interval", 0)],
)
def test_learn_count_out_of_range_raises(name, value):
    with pytest.raises(ValueError, match=f"{name} must be an integer from 1 to 100000000, got {value}"):
        create_agent().learn(**{name: value})


@pytest.mark.parametrize(
    ("get_changes", "message"),
    [
        (lambda data: {"actions": data.actions[:, :1]}, "actions of shape"),
        (lambda data: {"frames": data.frames[:][:, ::2]}, "frames of shape"),
        (lambda data: {"frames": 0 * data.frames[:]}, "frames that differ"),
        (lambda data: {"episode_noise": data.episode_noise + 1}, "too few or too short"),
        (lambda data: {"actions": 256 + 99 * data.actions}, "outside the action space"),
        (lambda data: {"actions": np.where(np.arange(800)[:, None] % 33, data.actions, -999)}, "padding"),
        (lambda data: {"task": "reacher"}, "'tworoom', but that of the demonstrations is 'reacher'"),
    ],
)
def test_learn_mismatched_demonstrations_raises(few_demos, get_changes, message):
    with open_demonstrations(few_demos) as data, pytest.raises(ValueError, match=message):
        create_agent(replace(data, **get_changes(data))).learn(10)


def test_learn_altered_env_requires_demos():
    env = DarkenImages(gym.make(TWOROOM))
    new_agent = create_agent(env=env)
    assert new_agent.task is None
    for agent in (new_agent, IMWMAgent.load("tworoom", env)):
        with pytest.raises(ValueError, match=r"demos is required.*wrapper.*collect\("):
            agent.learn(10)


def test_learn_altered_env_with_demos_of_other_task_raises(few_demos):
    with pytest.raises(ValueError, match="'reacher', but that of the demonstrations is 'tworoom'"):
        create_agent(few_demos, DarkenImages(gym.make("imwm/Reacher-v0"))).learn(10)


@pytest.mark.slow
def test_learn_records_config_and_training_episodes(few_demos, tmp_path):
    create_agent(few_demos).learn(1e1).save(tmp_path / "agent")
    loaded = IMWMAgent.load(tmp_path / "agent")
    (record,) = loaded.policy.metadata.training
    assert (record.steps_done, record.episodes) == (10, 8)
    assert record.config == asdict(SMALL_BATCHES) | {"disabled_augmentations": []}  # JSON has no tuples
    assert loaded.training_config == SMALL_BATCHES
    assert IMWMAgent.load(tmp_path / "agent", training=TrainingConfig()).training_config == TrainingConfig()
    with open_demonstrations(few_demos) as data:
        is_known = match_episode_ids(data, np.arange(8), loaded.policy.metadata.training_episode_ids)
    assert is_known.tolist() == [True] * 6 + [False] * 2


@pytest.mark.slow
def test_learn_zero_learning_rate_freezes_only_that_stage(few_demos):
    agent = create_agent(few_demos, training=replace(SMALL_BATCHES, proposal_learning_rate=0))
    modules = (agent.policy.networks.proposal, agent.policy.networks.dynamics)
    initial_hashes = list(map(hash_weights, modules))
    agent.learn(10)
    assert hash_weights(modules[0]) == initial_hashes[0]
    assert hash_weights(modules[1]) != initial_hashes[1]


@pytest.mark.slow
@pytest.mark.parametrize("planner", ["paper", "fast"])
def test_learn_callback_can_predict_and_save_at_every_step(few_demos, planner, tmp_path):
    agent = create_agent(few_demos, planner=planner)
    agent.policy.planner = replace(agent.policy.planner, compiled=False, num_iterations=2)
    observation = make_first_observations("tworoom", [0])
    has_gate = []

    def on_step(*_):
        assert agent.action_space.contains(agent.predict(observation)[0][0])
        agent.save(tmp_path / "agent")
        with warnings.catch_warnings(action="ignore"):  # that training has not finished
            has_gate.append(IMWMAgent.load(tmp_path / "agent").gate is not None)
        return True

    agent.learn(12, on_step)
    assert has_gate == [False] * 11 + [True]


@pytest.mark.slow
def test_learn_fires_documented_hooks_and_stops_on_false(few_demos):
    events = []

    class RecordingCallback(BaseCallback):
        def _on_step(self):
            events.append(self.num_timesteps)
            return self.num_timesteps < 3

    callback = RecordingCallback()
    for hook in ("training_start", "rollout_start", "rollout_end", "training_end"):
        setattr(callback, f"_on_{hook}", partial(events.append, hook))
    agent = create_agent(few_demos).learn(100, callback)
    assert events == ["training_start", 1, 2, 3, "training_end"]
    assert (agent.num_timesteps, agent.gate) == (3, None)


@pytest.mark.slow
@pytest.mark.parametrize("log_interval", [None, 100])
def test_learn_logs_unless_log_interval_is_none(few_demos, log_interval, capsys):
    create_agent(few_demos, verbose=1).learn(5, log_interval=log_interval)
    assert ("r_inv" in capsys.readouterr().out) == (log_interval is not None)


@pytest.mark.slow
def test_learn_expands_home_directory(few_demos, in_tmp_path, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setattr("imwm_agents.training.resume.CHECKPOINT_INTERVAL_SECONDS", 0)
    create_agent(few_demos, tensorboard_log="~/logs").learn(3, workspace="~/work").logger.close()
    assert [path.name for path in tmp_path.iterdir()] == ["home"]
    assert len(list(tmp_path.glob("home/work/training-*"))) == 1
    assert len(list(tmp_path.glob("home/logs/IMWM_1/events*"))) == 1


@pytest.mark.slow
def test_learn_divergence_raises(few_demos):
    agent = create_agent(few_demos)
    agent.policy.networks.dynamics.predictor.input_layer.bias.data.fill_(torch.nan)
    with pytest.raises(FloatingPointError, match="step 1 of the predictor stage"):
        agent.learn(20, log_interval=None)


@pytest.mark.slow
@pytest.mark.parametrize("is_frozen", [False, True])
def test_learn_with_lewm_resizes_frames_of_other_size(few_demos, is_frozen):
    with open_demonstrations(few_demos) as data:
        large_frames = data.frames[:].repeat(3, axis=1).repeat(2, axis=2)
        resized_frames = np.stack([Image.fromarray(frame).resize((64, 64), Image.BILINEAR) for frame in large_frames])
        networks = []
        for frames in (large_frames, resized_frames):
            world_model = create_lewm() if is_frozen else LeWMConfig.small()
            networks.append(
                create_agent(replace(data, frames=frames), world_model=world_model).learn(10).policy.networks
            )
    actual, expected = networks
    assert (actual.teacher.background.int() - expected.teacher.background).abs().max() <= 1
    assert actual.dynamics.latent_scale.item() == pytest.approx(expected.dynamics.latent_scale.item(), rel=0.02)
    assert actual.gate_statistics[0] == 1


def test_compute_plan_returns_plan_of_policy(agent):
    observation, _ = gym.make(TWOROOM).reset(seed=0)
    np.testing.assert_array_equal(
        agent.compute_plan(observation).actions, agent.policy.compute_plan(observation).actions
    )


def test_save_and_load_accept_buffer(agent, small_planner):
    buffer = io.BytesIO()
    agent.save(buffer)
    assert hash_weights(IMWMAgent.load(buffer, planner=small_planner).policy) == hash_weights(agent.policy)


def test_set_parameters_copies_training_episode_ids(agent, small_planner):
    untrained = IMWMAgent(TWOROOM, planner=small_planner)
    untrained.set_parameters("tworoom")
    expected_ids = agent.policy.metadata.training_episode_ids
    assert len(expected_ids) > 0
    np.testing.assert_array_equal(untrained.policy.metadata.training_episode_ids, expected_ids)


@pytest.mark.parametrize("as_dict", [False, True])
@pytest.mark.parametrize("robust_encoder", [False, True])
def test_set_parameters_adopts_other_encoder_type(small_planner, tmp_path, robust_encoder, as_dict):
    source, target = (
        IMWMAgent(TWOROOM, model=replace(TINY_MODEL, robust_encoder=flag), planner=small_planner, seed=seed)
        for seed, flag in enumerate((robust_encoder, not robust_encoder))
    )
    source.policy.networks.gate_statistics.fill_(1)
    source.save(tmp_path / "source")
    target.set_parameters(source.get_parameters() if as_dict else tmp_path / "source")
    target.save(tmp_path / "target")
    loaded = IMWMAgent.load(tmp_path / "target", planner=small_planner)
    assert hash_weights(loaded.policy) == hash_weights(target.policy) == hash_weights(source.policy)


def test_set_parameters_copies_gate(agent, tmp_path):
    agent.save(tmp_path / "agent")
    for source in (agent.get_parameters(), tmp_path / "agent"):
        untrained = IMWMAgent(TWOROOM)
        untrained.set_parameters(source)
        assert untrained.gate == agent.gate is not None
    with pytest.raises(ValueError, match="saved agent is 'pusht'"):
        agent.set_parameters("pusht")


@pytest.mark.parametrize(
    ("make_options", "message"),
    [
        (lambda: {"env": gym.make("imwm/Reacher-v0")}, "'pusht', but that of the environment is 'reacher'"),
        (lambda: {"env": DarkenImages(gym.make(TWOROOM))}, "'pusht', but that of the environment is 'tworoom'"),
        (lambda: {"planner": "quick"}, "planner.*quick"),
        (lambda: {"device": "cuda"}, "cuda"),
        (lambda: {"seed": -1}, "seed must be"),
        (lambda: {"custom_objects": {"action_space": gym.spaces.Box(0, 512, (2,))}}, "cannot be replaced"),
    ],
)
def test_load_invalid_argument_raises(make_options, message, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(ValueError, match=message):
        IMWMAgent.load("pusht", **make_options())


def test_load_applies_sb3_arguments(tmp_path, capsys):
    env = make_vec_env(TWOROOM, 2)
    agent = IMWMAgent.load(
        path="tworoom",
        env=env,
        device="cpu",
        custom_objects={"seed": 7, "observation_space": env.observation_space, "action_space": env.action_space},
        print_system_info=True,
        force_reset=False,
        tensorboard_log=tmp_path,
        verbose=1,
    )
    assert (agent.policy.seed, agent.n_envs, agent.tensorboard_log, agent.verbose) == (7, 2, str(tmp_path), 1)
    assert "Stable-Baselines3" in capsys.readouterr().out


def test_load_unused_custom_object_warns():
    with pytest.warns(UserWarning, match="'learning_rate'. has no effect"):
        IMWMAgent.load("tworoom", custom_objects={"learning_rate": 0.0})


def test_load_invalid_stored_config_raises(agent, tmp_path):
    agent.policy.metadata.training[-1].config = {"unknown_weight": 1}
    agent.save(tmp_path / "agent")
    with pytest.raises(ValueError, match=r"invalid training config.*unknown_weight"):
        IMWMAgent.load(tmp_path / "agent")


def test_save_exclude_and_include_are_honored_or_raise(agent, tmp_path):
    agent.save(tmp_path / "default")
    agent.save(path=tmp_path / "agent", exclude=["env", "demos"], include=["policy", "replay_buffer"])
    assert (tmp_path / "agent.zip").read_bytes() == (tmp_path / "default.zip").read_bytes()
    with pytest.raises(ValueError, match=r"exclude must not contain \['seed'\]"):
        agent.save(tmp_path / "agent", exclude=["seed"])
    with pytest.raises(ValueError, match=r"include must not contain \['env'\]"):
        agent.save(tmp_path / "agent", include=["env"])
