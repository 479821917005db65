import shutil

import pytest
from helpers import FIXTURE_DIRECTORY

from imwm_agents import IMWMAgent, IMWMPolicy, ModelConfig, TrainingConfig
from imwm_agents.checkpoint.pretrained import get_pretrained_path
from imwm_agents.training.config import TASK_DEFAULTS
from imwm_agents.training.trainer import allocate_steps, create_stages

RECIPE_NAMES = {
    "tworoom": "intuition-dominant",
    "reacher": "forward-only fallback",
    "pusht": "trusted hybrid",
    "cube": "trusted hybrid",
}


def test_pretrained_agent_is_complete_with_default_sizes(task):
    policy = IMWMPolicy.load(task, "cpu")
    networks = policy.networks
    assert policy.metadata.task == task
    assert policy.metadata.visuals == "portable"
    assert networks.config == ModelConfig()
    assert networks.bank.keys.norm(dim=1).tolist() == pytest.approx([1] * 3000, abs=0.01)
    assert networks.subgoal_model.distance_thresholds.min() > 0
    assert policy.gate.recipe.name == RECIPE_NAMES[task]
    assert get_pretrained_path(task).stat().st_size <= 5_000_000


def test_pretrained_agent_records_one_run_with_default_settings(task):
    """This fails if a default changes, after which `imwm train` would no longer reproduce the agent."""
    policy = IMWMPolicy.load(task, "cpu")
    (record,) = policy.metadata.training
    defaults = TASK_DEFAULTS[task]
    config = TrainingConfig()
    assert TrainingConfig(**record.config) == config
    assert record.episodes == defaults.episodes
    assert record.steps == allocate_steps(defaults.steps, create_stages(policy.networks, config), config)
    assert record.steps_done == defaults.steps


@pytest.mark.usefixtures("in_tmp_path")
def test_load_name_that_is_also_a_file_raises():
    shutil.copy(FIXTURE_DIRECTORY / "agent-4.zip", "cube.zip")
    with pytest.raises(ValueError, match=r"pretrained agent 'cube' and the file .*cube\.zip"):
        IMWMAgent.load("cube")
    assert IMWMAgent.load("./cube").task == "tworoom"
    assert IMWMAgent.load("Push-T").task == "pusht"


def test_load_unknown_name_lists_pretrained_agents():
    with pytest.raises(FileNotFoundError, match="tworoom, reacher, pusht, cube"):
        IMWMAgent.load("pong")
