"""Whole training runs on Two-Room, with each kind of world model."""

import shutil
from dataclasses import replace

import gymnasium as gym
import h5py
import numpy as np
import pytest
import torch
from helpers import TINY_MODEL, TWOROOM, run_python
from stable_baselines3.common.callbacks import CheckpointCallback, EvalCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import VecTransposeImage

from imwm_agents import IMWMAgent, TrainingConfig, collect, evaluate
from imwm_agents.cli import main
from imwm_agents.models import LeWM, LeWMConfig
from imwm_agents.models.networks import WorldModelKind, hash_weights

pytestmark = pytest.mark.slow


class RedDotModel:
    """A world model that is not a torch module. It locates Two-Room's dot, in kilopixels, and ignores walls."""

    image_shape = (64, 64, 3)
    block_length = 5
    action_statistics = (torch.zeros(2), torch.ones(2))

    def encode(self, images):
        redness = (images[..., 0].float() - images[..., 1]) + 1e-9
        coordinates = torch.arange(64.0) * 3.5 / 1000
        moments = torch.stack([redness.sum(dim=1) @ coordinates, redness.sum(dim=2) @ coordinates], dim=1)
        return moments / redness.sum(dim=(1, 2))[:, None]

    def rollout(self, latent, actions, history=None):
        return latent[:, None] + 5 / 1000 * actions.unflatten(3, (5, 2)).clamp(-1, 1).sum(dim=(2, 3))


def measure_success(agent):
    return evaluate_policy(agent, make_vec_env(TWOROOM, seed=0), n_eval_episodes=30)[0]


def test_learn_with_sb3_callbacks_solves_task(demos, small_planner, tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    agent = IMWMAgent(TWOROOM, demos, planner=small_planner, tensorboard_log=tmp_path, device="cpu")
    assert measure_success(agent) < 0.6
    evaluation_env = VecTransposeImage(make_vec_env(TWOROOM))
    evaluation = EvalCallback(evaluation_env, eval_freq=300, best_model_save_path=str(tmp_path), verbose=0)
    agent.learn(1500, callback=[evaluation, CheckpointCallback(300, str(tmp_path))]).logger.close()
    assert agent.num_timesteps == evaluation.n_calls == 1500
    assert measure_success(agent) > 0.85

    with pytest.warns(UserWarning, match="during training, at step 300 of 1,500"):
        early = IMWMAgent.load(tmp_path / "rl_model_300_steps", device="cpu")
    assert (early.gate, early.num_timesteps) == (None, 300)
    last = IMWMAgent.load(tmp_path / "rl_model_1500_steps", device="cpu")
    assert hash_weights(last.policy) == hash_weights(agent.policy)
    assert last.gate is not None
    assert (tmp_path / "best_model.zip").exists()
    networks = agent.policy.networks
    assert not networks.intuition.encoder.patch_conv.weight.equal(networks.encoder.patch_conv.weight)

    logged_tags = EventAccumulator(str(tmp_path / "IMWM_1")).Reload().Tags()
    assert set(logged_tags["images"]) == {
        f"{stage_name}/{name}"
        for stage_name in ("encoder", "distillation")
        for name in ("keypoints", "reconstructions")
    }
    tags = set(logged_tags["scalars"])
    stage_names = (
        "encoder",
        "distillation",
        "predictor",
        "proposal",
        "scorer",
        "retrieval",
        "intuition",
        "distance",
        "moves",
    )
    assert tags >= {f"{stage_name}/{name}" for stage_name in stage_names for name in ("loss", "held_out_loss")}
    assert tags >= {"gate/r_inv", "gate/r_lag", "eval/success_rate"}


def test_learn_depends_on_seed_but_not_on_states_or_held_out_episodes(demos, tmp_path):
    def train_networks(path, seed=0, **options):
        return IMWMAgent(TWOROOM, path, model=TINY_MODEL, seed=seed, device="cpu").learn(40, **options).policy.networks

    with h5py.File(shutil.copy(demos, tmp_path / "altered.h5"), "r+") as file:
        del file["states"]
        file["frames"][-6 * 21 :] //= 2
        file["actions"][-6 * 100 :] *= -1
    original = train_networks(demos)
    altered = train_networks(tmp_path / "altered.h5", log_interval=3)
    expected = original.state_dict()
    changed_names = {name for name, tensor in altered.state_dict().items() if not tensor.equal(expected[name])}
    assert changed_names == {"gate_statistics", "subgoal_model.distance_thresholds"}  # measured on held-out episodes
    assert hash_weights(train_networks(demos, seed=1)) != hash_weights(original)


def test_second_learn_starts_from_current_weights(small_planner):
    agent = IMWMAgent.load("tworoom", gym.make(TWOROOM), planner=small_planner)
    initial_step_count = agent.num_timesteps
    initial_hash = hash_weights(agent.policy)
    agent.learn(30, reset_num_timesteps=False)  # collects its own demonstrations
    assert agent.num_timesteps == initial_step_count + 30
    assert hash_weights(agent.policy) != initial_hash
    assert measure_success(agent) > 0.8


def test_frozen_lewm_is_unchanged_and_saved_with_agent(small_planner, in_tmp_path, tmp_path):
    from stable_worldmodel_reference import random_lewm, save_lewm, small_config

    directory = save_lewm(tmp_path / "lewm", small_config(), random_lewm(small_config()))
    collect("tworoom", "demos.h5", 8, visuals="reference")
    lewm = LeWM.from_pretrained(directory)
    initial_hash = hash_weights(lewm)
    env = gym.make(TWOROOM, visuals="reference")
    agent = IMWMAgent(env, "demos.h5", world_model=lewm, model=TINY_MODEL, planner=small_planner, device="cpu")
    assert 0.7 < agent.policy.networks.action_normalizer.std.min() < 1  # that of the demonstrations
    agent.learn(30).save("agent")
    assert agent.gate is not None
    assert agent.world_model is lewm
    assert hash_weights(lewm) == initial_hash

    observation, _ = env.reset(seed=0)
    loaded = IMWMAgent.load("agent", env, "cpu", planner=small_planner)
    np.testing.assert_array_equal(loaded.predict(observation)[0], agent.predict(observation)[0])
    loaded.demos = "demos.h5"
    assert hash_weights(loaded.learn(10).world_model) == initial_hash

    arguments = ["--world-model", str(directory), "--released", "--demos", "demos.h5", "--steps", "10"]
    main(["train", "tworoom", *arguments, "--output", "released"])
    normalizer = IMWMAgent.load("released").policy.networks.action_normalizer
    assert normalizer.mean.tolist() == pytest.approx([0.00314023, -0.05159458])
    main(["demo", "released", "--planner", "fast", "--episodes", "1", "--output", "demo.gif"])
    assert (tmp_path / "demo.gif").exists()


def test_lewm_trains_reproducibly_and_serves_another_agent(demos, tmp_path):
    def create_agent():
        lewm_config = replace(LeWMConfig.small(), dropout=0.1)
        return IMWMAgent(TWOROOM, demos, world_model=lewm_config, model=TINY_MODEL, device="cpu")

    rng_state = torch.get_rng_state()
    agent = create_agent().learn(20)
    assert torch.get_rng_state().equal(rng_state)
    parameter_pairs = zip(agent.world_model.parameters(), create_agent().world_model.parameters(), strict=True)
    assert not any(trained.equal(untrained) for trained, untrained in parameter_pairs)
    assert hash_weights(create_agent().learn(20, log_interval=2).policy) == hash_weights(agent.policy)
    agent.save(tmp_path / "agent")
    loaded = IMWMAgent.load(tmp_path / "agent", device="cpu")
    assert hash_weights(loaded.policy) == hash_weights(agent.policy)
    assert loaded.policy.networks.kind is WorldModelKind.TRAINED_LEWM
    for owner in (agent, loaded):
        second_agent = IMWMAgent(TWOROOM, world_model=owner.world_model, device="cpu")
        assert second_agent.policy.networks.action_normalizer.std.equal(agent.policy.networks.action_normalizer.std)


def test_custom_world_model_plans(demos, tmp_path):
    agent = IMWMAgent(TWOROOM, demos, world_model=RedDotModel(), model=TINY_MODEL, device="cpu")
    agent.learn(30).save(tmp_path / "agent")
    with pytest.raises(ValueError, match="must be a RedDotModel"):
        IMWMAgent.load(tmp_path / "agent")
    for planner in ("world-model", "fast"):
        agent = IMWMAgent.load(tmp_path / "agent", device="cpu", planner=planner, world_model=RedDotModel())
        assert evaluate(agent, "tworoom", 20, workers=1).success.count >= 15


def test_learn_after_user_renders_with_opengl(demos):
    program = """
import sys
import mujoco
model = mujoco.MjModel.from_xml_string("<mujoco/>")
with mujoco.Renderer(model, 16, 16) as renderer:
    renderer.update_scene(mujoco.MjData(model))
    renderer.render()
from imwm_agents import IMWMAgent
print(IMWMAgent("imwm/TwoRoom-v0", sys.argv[1], device="cpu").learn(3).num_timesteps)
"""
    process = run_python("-c", program, str(demos))
    assert (process.returncode, process.stdout) == (0, "3\n"), process.stderr


@pytest.mark.gpu
@pytest.mark.parametrize("cuda_graph", [False, True])
@pytest.mark.parametrize("cuda_bfloat16", [False, True])
def test_learn_on_cuda_solves_task(demos, tmp_path, cuda_bfloat16, cuda_graph):
    config = TrainingConfig(cuda_bfloat16=cuda_bfloat16, cuda_graph=cuda_graph)
    IMWMAgent(TWOROOM, demos, training=config, device="cuda").learn(900).save(tmp_path / "agent")
    agent = IMWMAgent.load(tmp_path / "agent", device="cpu", planner="fast")
    agent.policy.planner = replace(agent.policy.planner, compiled=False)
    assert evaluate(agent, "tworoom", 20, workers=1).success.count >= 17


@pytest.mark.gpu
def test_learn_on_cuda_divergence_raises(demos):
    agent = IMWMAgent(TWOROOM, demos, model=TINY_MODEL, training=TrainingConfig(cuda_graph=True), device="cuda")
    agent.policy.networks.dynamics.predictor.input_layer.bias.data.fill_(torch.nan)
    with pytest.raises(FloatingPointError, match="predictor stage"):
        agent.learn(60, log_interval=None)
