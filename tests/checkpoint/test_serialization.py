import json
import shutil
import tracemalloc
import warnings
import zipfile
from dataclasses import replace

import gymnasium as gym
import numpy as np
import pytest
import safetensors.torch
import torch
from helpers import FIXTURE_DIRECTORY, TINY_MODEL, TWOROOM, make_first_observations, run_python
from stable_baselines3 import PPO

from imwm_agents import IMWMAgent, IMWMPolicy, ModelConfig
from imwm_agents.checkpoint.archive import DESCRIPTION_NAME, VERSION, WEIGHTS_NAME
from imwm_agents.checkpoint.pretrained import get_pretrained_path
from imwm_agents.models.networks import hash_weights
from imwm_agents.planning.config import PLANNERS
from imwm_agents.planning.gate import Gate, set_gate
from imwm_envs.spaces import make_pixel_goal_space

COMPACT_AGENT = FIXTURE_DIRECTORY / "agent-4.zip"
LEWM_AGENT = FIXTURE_DIRECTORY / "agent-3-lewm.zip"


def read_members(path):
    with zipfile.ZipFile(path) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def write_members(path, members):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return path


def write_edited_copy(source, directory, edit):
    """Copy an agent, after `edit(description, tensors)` has changed it."""
    members = read_members(source)
    description = json.loads(members[DESCRIPTION_NAME])
    tensors = safetensors.torch.load(members[WEIGHTS_NAME])
    edit(description, tensors)
    members = {DESCRIPTION_NAME: json.dumps(description), WEIGHTS_NAME: safetensors.torch.save(tensors)}
    return write_members(directory / "edited.zip", members)


@pytest.fixture
def forbid_building(monkeypatch):
    """Fail the test if loading allocates the networks."""
    monkeypatch.setattr(
        "imwm_agents.checkpoint.serialization.build_networks", lambda *_: pytest.fail("The networks were allocated.")
    )


@pytest.mark.parametrize("name", ["agent", "agent.zip", "new directory/modèle v1.5"])
def test_save_then_load_predicts_equal_actions(agent, small_planner, tmp_path, name):
    observations = make_first_observations("tworoom", range(3))
    agent.set_random_seed(5)
    set_gate(agent.policy.networks, Gate(0.7, 0.6, 0.5))
    agent.save(tmp_path / name)
    expected_actions, _ = agent.predict(observations)
    for loader in (IMWMAgent, IMWMPolicy):
        loaded = loader.load(str(tmp_path / name), device="cpu", planner=small_planner)
        assert loaded.gate == agent.gate
        np.testing.assert_array_equal(loaded.predict(observations)[0], expected_actions)
    (file,) = (path for path in tmp_path.rglob("*") if path.is_file())
    assert list(read_members(file)) == ["agent.json", "weights.safetensors"]


@pytest.mark.parametrize("seed", range(5))
def test_save_then_load_random_policy_is_equal(tmp_path, seed):
    rng = np.random.default_rng(seed)
    image_shape = (*rng.integers(12, 51, size=2).tolist(), int(rng.choice([1, 3])))
    low = rng.normal(size=rng.integers(1, 6)).astype(np.float32)
    action_space = gym.spaces.Box(low, low + rng.uniform(0.1, 500, len(low)).astype(np.float32))
    config = ModelConfig(  # NumPy integers, which JSON cannot store
        num_keypoints=rng.integers(1, 7),
        resolution=rng.integers(8, 41),
        width=rng.integers(4, 21),
        depth=rng.integers(1, 3),
        block_length=rng.integers(2, 5),
        horizon=rng.integers(1, 6),
        bank_size=rng.integers(1, 21),
        num_proposals=rng.integers(1, 5),
    )
    planner = replace(PLANNERS["fast"], compiled=False)
    policy = IMWMPolicy(make_pixel_goal_space(image_shape), action_space, config, planner, int(rng.integers(2**62)))
    set_gate(policy.networks, Gate(*rng.normal(size=3)))
    policy.networks.subgoal_model.distance_thresholds.fill_(rng.choice([1e-3, 1e3]))
    policy.save(tmp_path / "agent")
    loaded = IMWMPolicy.load(tmp_path / "agent", "cpu", planner=planner)
    assert hash_weights(loaded) == hash_weights(policy)
    assert loaded.action_space == action_space
    goal = rng.integers(256, size=image_shape, dtype=np.uint8)
    for _ in range(10):
        observation = {"observation": rng.integers(256, size=image_shape, dtype=np.uint8), "desired_goal": goal}
        action, _ = loaded.predict(observation)
        assert action_space.contains(action)
        np.testing.assert_array_equal(action, policy.predict(observation)[0])


@pytest.mark.usefixtures("in_tmp_path")
def test_save_and_load_expand_home_directory(tmp_path, monkeypatch):
    for variable in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(variable, str(tmp_path / "home"))
    agent = IMWMAgent.load(COMPACT_AGENT, device="cpu")
    agent.save("~/agent")
    assert sorted(tmp_path.rglob("*")) == [tmp_path / "home", tmp_path / "home" / "agent.zip"]
    for name in ("~/agent", "~/agent.zip"):
        assert hash_weights(IMWMAgent.load(name, device="cpu").policy) == hash_weights(agent.policy)


def test_save_failure_preserves_existing_file(tmp_path, monkeypatch):
    def raise_disk_full(*_):
        raise OSError("No space left on device")

    path = shutil.copy(LEWM_AGENT, tmp_path / "agent.zip")
    monkeypatch.setattr(zipfile.ZipFile, "writestr", raise_disk_full)
    with pytest.raises(OSError, match="No space"):
        IMWMPolicy.load(COMPACT_AGENT, "cpu").save(path)
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [LEWM_AGENT.read_bytes()]


def test_load_untrained_agent_warns(tmp_path):
    IMWMAgent(TWOROOM, model=TINY_MODEL, device="cpu").save(tmp_path / "agent")
    with pytest.warns(UserWarning, match="saved before training"):
        IMWMAgent.load(tmp_path / "agent")


@pytest.mark.slow
@pytest.mark.parametrize("source", [None, COMPACT_AGENT], ids=["new", "fine-tuned"])
def test_load_checkpoint_saved_during_training_warns(demos, tmp_path, source):
    if source is None:
        agent = IMWMAgent(TWOROOM, model=TINY_MODEL, device="cpu")
    else:
        agent = IMWMAgent.load(source, gym.make(TWOROOM), device="cpu")
    agent.demos = demos

    def save_checkpoint(*_):
        if agent.num_timesteps in (19, 20):
            agent.save(tmp_path / str(agent.num_timesteps))
        return True

    agent.learn(20, save_checkpoint)
    with pytest.warns(UserWarning, match="during training, at step 19 of 20"):
        assert IMWMAgent.load(tmp_path / "19").gate is None
    with warnings.catch_warnings(action="error"):
        assert IMWMAgent.load(tmp_path / "20").gate == agent.gate


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda description, _: description.update(version=VERSION + 1), "Upgrade imwm"),
        (lambda description, _: description.pop("model"), "corrupt.*model"),
        (lambda description, _: description["model"].update(predictor_activation="tanh"), "predictor_activation must"),
        (lambda description, _: description.update(world_model=None), "corrupt"),
        (lambda description, _: description.update(image_shape=[0, 0, 3]), "image_shape must"),
        (lambda _, tensors: tensors.pop("subgoal_model.distance_thresholds"), "subgoal_model.distance_thresholds"),
        (lambda _, tensors: tensors.pop("bank.keys"), "bank.keys"),
        (lambda _, tensors: tensors.update(extra=torch.ones(1)), "extra"),
        (lambda _, tensors: tensors["bank.keys"].fill_(torch.nan), "bank.keys .* NaN"),
    ],
)
def test_load_edited_file_raises(tmp_path, edit, message):
    with pytest.raises(ValueError, match=message):
        IMWMAgent.load(write_edited_copy(COMPACT_AGENT, tmp_path, edit))


@pytest.mark.usefixtures("forbid_building")
@pytest.mark.parametrize(
    ("sizes", "message"),
    [
        ({"width": 10**6}, "width must be an integer from 1 to"),
        ({"width": 1, "depth": 10**9}, "depth must be"),
        ({"bank_size": 10**10}, "bank_size must be"),
        ({"horizon": 1000, "block_length": 100}, "horizon must be"),
        ({"width": 16_384, "depth": 16}, r"width=16384.* requires [\d,]+ weights"),
        ({"bank_size": 4_000_000}, r"bank_size=4000000.* requires [\d,]+ weights"),
    ],
)
def test_load_huge_model_sizes_raises_before_allocation(tmp_path, sizes, message):
    path = write_edited_copy(COMPACT_AGENT, tmp_path, lambda description, _: description["model"].update(sizes))
    with pytest.raises(ValueError, match=message):
        IMWMAgent.load(path)


@pytest.mark.usefixtures("forbid_building")
@pytest.mark.parametrize(
    ("sizes", "message"),
    [
        ({"encoder_depth": 10**9}, "encoder_depth must be"),
        ({"predictor_mlp": 10**9}, "predictor_mlp must be"),
        ({"encoder_width": 16_384}, r"encoder_width=16384.* requires [\d,]+ weights"),
    ],
)
def test_load_huge_lewm_sizes_raises_before_allocation(tmp_path, sizes, message):
    path = write_edited_copy(
        LEWM_AGENT, tmp_path, lambda description, _: description["world_model"]["sizes"].update(sizes)
    )
    with pytest.raises(ValueError, match=message):
        IMWMAgent.load(path)


@pytest.mark.usefixtures("forbid_building")
@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda description, _: description.update(image_shape=[10**5, 10**5, 3]), "image_shape must"),
        (lambda description, _: description["training"][0].update(episodes=10**12), "episodes"),
    ],
)
def test_load_huge_counts_raises_before_allocation(tmp_path, edit, message):
    with pytest.raises(ValueError, match=message):
        IMWMAgent.load(write_edited_copy(LEWM_AGENT, tmp_path, edit))


@pytest.mark.parametrize("member", [DESCRIPTION_NAME, WEIGHTS_NAME])
def test_load_oversized_member_raises_without_unpacking(tmp_path, member):
    members = read_members(COMPACT_AGENT)
    members[member] += b" " * 30_000_000
    path = write_members(tmp_path / "agent.zip", members)
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match=f"{member} .* unpacks to 30,"):
            IMWMAgent.load(path)
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak_bytes < 10_000_000


def test_load_truncated_file_raises(tmp_path):
    (tmp_path / "agent.zip").write_bytes(get_pretrained_path("cube").read_bytes()[:100_000])
    with pytest.raises(ValueError, match="corrupt"):
        IMWMAgent.load(tmp_path / "agent")


@pytest.mark.slow
def test_load_sb3_file_raises(tmp_path):
    PPO("MlpPolicy", "CartPole-v1", device="cpu").save(tmp_path / "ppo")
    with pytest.raises(ValueError, match="not an imwm agent"):
        IMWMAgent.load(tmp_path / "ppo")


@pytest.mark.slow
def test_load_imports_neither_dynamo_nor_triton():
    """Their import takes seconds, and many operators on the meta device trigger it."""
    program = """
import sys
from imwm_agents import IMWMAgent
for path in sys.argv[1:]:
    IMWMAgent.load(path, device="cpu")
print(sorted({"torch._dynamo", "triton"} & set(sys.modules)))
"""
    assert run_python("-c", program, COMPACT_AGENT, LEWM_AGENT, check=True).stdout == "[]\n"
