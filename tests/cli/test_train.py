"""`imwm train`."""

import json
from dataclasses import replace
from pathlib import Path

import pytest

from imwm_agents import IMWMAgent, PlannerConfig, collect
from imwm_agents.cli import main
from imwm_agents.cli.train import make_training_env
from imwm_agents.data import open_demonstrations
from imwm_agents.models import LeWM, LeWMConfig
from imwm_agents.models.networks import hash_weights
from imwm_envs import GoalEnv

pytestmark = pytest.mark.usefixtures("in_tmp_path")


@pytest.fixture
def dataset(demos):
    with open_demonstrations(demos) as opened:
        yield opened


def make_lewm(image_size):
    return LeWM(LeWMConfig.small(), (image_size, image_size, 3), block_size=10)


@pytest.mark.slow
def test_collect_train_evaluate_pipeline():
    main(["collect", "reacher", "--episodes", "20", "--output", "my data.h5"])
    main(["train", "--demos", "my data.h5", "--steps", "20", "--output", "runs/reacher"])  # the file names its task
    (record,) = IMWMAgent.load("runs/reacher.zip").policy.metadata.training
    assert (record.episodes, record.steps_done) == (20, 20)
    assert any(Path("runs/tensorboard").rglob("events.*"))
    main(["evaluate", "runs/reacher.zip", "--planner", "fast", "--episodes", "3", "--seed", "7"])
    result = json.loads(Path("runs/reacher-fast.json").read_text())
    assert [episode["seed"] for episode in result["episodes"]] == [7, 8, 9]
    assert result["success"]["count"] == sum(episode["success"] for episode in result["episodes"])


@pytest.mark.slow
def test_train_block_length_sets_lewm_frame_skip():
    import stable_worldmodel_reference as reference

    config = reference.small_config(block_size=4)  # two steps of Two-Room actions
    directory = reference.save_lewm(Path("lewm"), config, reference.random_lewm(config))
    collect("tworoom", "data.h5", 4, visuals="reference", stride=2, workers=1)
    command = ["train", "--demos", "data.h5", "--world-model", str(directory), "--steps", "10", "--output", "agent"]
    with pytest.raises(SystemExit, match=r"blocks of 4 elements, but --block-length 5"):
        main(command)
    main([*command, "--block-length", "2"])
    assert IMWMAgent.load("agent", planner="fast").world_model.block_length == 2


@pytest.mark.parametrize(("image_size", "visuals"), [(64, "portable"), (224, "reference")])
def test_make_training_env_selects_visuals_by_lewm_image_size(image_size, visuals):
    env = make_training_env("tworoom", None, None, make_lewm(image_size))
    assert (env.task, env.visuals) == ("tworoom", visuals)


def test_make_training_env_without_task_has_lewm_image_shape_and_recorded_action_bounds(dataset):
    env = make_training_env(None, None, replace(dataset, task=None, visuals=None), make_lewm(32))
    assert env.observation_space["observation"].shape == (32, 32, 3)
    assert env.action_space.low.tolist() == dataset.actions.min(axis=0).tolist()
    assert env.action_space.high.tolist() == dataset.actions.max(axis=0).tolist()


def test_make_training_env_lewm_size_that_the_task_cannot_render_warns(dataset):
    with pytest.warns(UserWarning, match=r"\(32, 32, 3\), but tworoom renders \(64, 64, 3\)"):
        env = make_training_env(None, None, dataset, make_lewm(32))
    assert env.observation_space["observation"].shape == (32, 32, 3)
    assert env.action_space == GoalEnv("tworoom").action_space


def test_make_training_env_demos_of_another_task_raises(dataset):
    with pytest.raises(ValueError, match="'pusht', but that of --demos is 'tworoom'"):
        make_training_env("pusht", None, dataset, None)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:--world-model takes images")
def test_train_resizes_dataset_to_lewm_images(demos, monkeypatch):
    monkeypatch.setattr(LeWM, "from_pretrained", lambda *_, **__: make_lewm(32))
    main(["train", "--demos", str(demos), "--world-model", "lewm", "--steps", "10", "--output", "agent"])
    agent = IMWMAgent.load("agent", planner="fast")
    assert (agent.policy.image_shape, agent.task) == ((32, 32, 3), None)


@pytest.mark.slow
def test_train_disable_augmentation_changes_encoder_and_is_recorded(demos):
    agents = []
    for name, flags in (("default", []), ("disabled", ["--disable-augmentation", "color", "pose"])):
        main(["train", "--demos", str(demos), "--steps", "10", "--output", name, *flags])
        agents.append(IMWMAgent.load(name, planner=PlannerConfig(compiled=False)))
    assert [agent.training_config.disabled_augmentations for agent in agents] == [(), ("color", "pose")]
    default, disabled = (agent.policy.networks for agent in agents)
    assert hash_weights(default.teacher) == hash_weights(disabled.teacher)
    assert hash_weights(default.encoder) != hash_weights(disabled.encoder)
