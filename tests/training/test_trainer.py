from dataclasses import replace

import pytest
import torch
from helpers import TINY_MODEL, TWOROOM
from package_pretrained import package_agent

from imwm_agents import IMWMAgent, TrainingConfig
from imwm_agents.data import open_demonstrations
from imwm_agents.models import LeWMConfig
from imwm_agents.models.networks import hash_weights
from imwm_agents.training.resume import hash_run_config
from imwm_agents.training.trainer import Trainer, allocate_steps, create_stages


def create_networks(robust_encoder=True, **options):
    model = replace(TINY_MODEL, robust_encoder=robust_encoder)
    return IMWMAgent(TWOROOM, model=model, device="cpu", **options).policy.networks


def get_allocation(step_count, networks, config):
    return allocate_steps(step_count, create_stages(networks, config), config)


@pytest.mark.parametrize("step_count", [1, 7, 999, 96_000])
def test_allocate_steps_adds_up(step_count):
    assert sum(get_allocation(step_count, create_networks(), TrainingConfig()).values()) == step_count


def test_allocate_steps_follows_fractions_and_subgoal_limit():
    config = TrainingConfig(encoder_fraction=0.48, predictor_fraction=0, scorer_fraction=0.16, subgoal_step_limit=1000)
    expected = {"encoder": 960, "predictor": 0, "proposal": 620, "scorer": 320, "retrieval": 90, "intuition": 10}
    expected |= {"distance": 300, "moves": 200}
    assert get_allocation(2500, create_networks(robust_encoder=False), config) == expected
    assert get_allocation(3571, create_networks(), config) == expected | {"distillation": 1071}
    limited_config = replace(config, distillation_step_limit=100)
    assert get_allocation(2600, create_networks(), limited_config) == expected | {"distillation": 100}


def test_create_stages_trains_dynamics_unless_frozen():
    trained = create_networks(world_model=LeWMConfig.small())
    frozen = create_networks(world_model=trained.lewm, action_statistics=([0, 0], [1, 1]))
    third_stages = [create_stages(networks, TrainingConfig())[2] for networks in (create_networks(), trained, frozen)]
    assert [stage.name for stage in third_stages] == ["predictor", "lewm", "proposal"]


def test_trainer_constructor_changes_no_weights(demos):
    networks = create_networks()
    expected = hash_weights(networks)
    with open_demonstrations(demos) as dataset:
        Trainer(networks, dataset, TrainingConfig(), 10, 0)
    assert hash_weights(networks) == expected


def test_hash_run_config_covers_each_input(demos):
    networks = create_networks()
    config = TrainingConfig()
    with open_demonstrations(demos) as dataset:
        hashes = [
            hash_run_config(networks, dataset, config, 10, 0),
            hash_run_config(create_networks(seed=1), dataset, config, 10, 0),
            hash_run_config(networks, replace(dataset, actions=-dataset.actions), config, 10, 0),
            hash_run_config(networks, dataset, TrainingConfig(drift_weight=0.1), 10, 0),
            hash_run_config(networks, dataset, config, 11, 0),
            hash_run_config(networks, dataset, config, 10, 1),
        ]
        assert hash_run_config(create_networks(), dataset, config, 10, 0) == hashes[0]
    assert len(set(hashes)) == len(hashes)


def test_package_agent_shrinks_file_and_keeps_dynamics_exact(tmp_path):
    agent = IMWMAgent(TWOROOM, device="cpu")
    networks = agent.policy.networks
    networks.gate_statistics.fill_(1)
    agent.save(tmp_path / "full.zip")
    package_agent(tmp_path / "full.zip", tmp_path / "small.zip")
    packaged = IMWMAgent.load(tmp_path / "small.zip", device="cpu").policy.networks
    assert (tmp_path / "small.zip").stat().st_size < 0.6 * (tmp_path / "full.zip").stat().st_size
    assert hash_weights(packaged.dynamics) == hash_weights(networks.dynamics)
    torch.testing.assert_close(packaged.state_dict(), networks.state_dict(), rtol=2**-7, atol=1e-7)


@pytest.mark.parametrize("field", ["distillation_fraction", "distillation_step_limit"])
def test_create_stages_rejects_untrained_encoder_without_distillation(field):
    with pytest.raises(ValueError, match=r"must be > 0 for a new robust encoder.*robust_encoder=False"):
        create_stages(create_networks(), TrainingConfig(**{field: 0}))
