import threading
from dataclasses import replace

import pytest
from helpers import FIXTURE_DIRECTORY
from huggingface_hub import ModelCard, constants
from mock_hub import MockHub
from planning_helpers import TEST_PLANNERS

from imwm_agents import IMWMAgent, evaluate
from imwm_agents.model_card import format_model_card
from imwm_agents.models.networks import hash_weights

pytestmark = pytest.mark.filterwarnings("ignore:Use 'content=:DeprecationWarning")  # within huggingface_hub
PLANNER = TEST_PLANNERS["paper"]


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with MockHub() as server:
        settings = {
            "ENDPOINT": server.url,
            "HUGGINGFACE_CO_URL_TEMPLATE": server.url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path),
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
            "HF_HUB_DISABLE_TELEMETRY": True,
            "HF_HUB_DISABLE_XET": True,
            "HF_HUB_ETAG_TIMEOUT": 10,
            "HF_HUB_OFFLINE": False,
        }
        for name, value in settings.items():
            monkeypatch.setattr(constants, name, value)
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def load_agent(path, **options):
    return IMWMAgent.load(path, device="cpu", planner=PLANNER, **options)


def test_push_then_load_restores_each_revision(hub):
    first, second = (load_agent(FIXTURE_DIRECTORY / f"agent-{version}.zip") for version in (4, 7))
    first_uri = first.push_to_hub("user/agent")
    second.push_to_hub("hf://user/agent", private=False)
    assert hub.visibilities == {"user/agent": "private"}
    assert hash_weights(load_agent("hf://user/agent").policy) == hash_weights(second.policy)
    for agent in (load_agent(first_uri), load_agent("hf://user/agent", revision=first_uri.partition("@")[2])):
        assert hash_weights(agent.policy) == hash_weights(first.policy)
        assert agent.policy.metadata == first.policy.metadata


def test_pushed_card_has_task_inputs_and_results_but_no_path(hub, agent):
    result = evaluate(agent, "tworoom", 3, name="/home/user/agent.zip", workers=1)
    result.protocol["dataset"] = "/home/user/demos.h5"
    agent.push_to_hub("user/agent", results=[result], private=False)
    (files,) = hub.commits["user/agent"].values()
    card = ModelCard(files["README.md"].decode())
    assert hub.visibilities == {"user/agent": "public"}
    assert card.data.library_name == "imwm"
    for expected in ("Two-Room", "| observation | (64, 64, 3) |", f"({result.success.count} of 3)", "offset=25"):
        assert expected in card.text
    assert "/home" not in card.text


def test_card_keeps_user_text_as_text(robot_agent):
    policy = robot_agent.policy
    policy.networks.input_shapes = {"a|b\n# <img src=x> [c](d)": (3,)}
    assert r"| a\|b \# \<img src=x\> \[c\](d) | (3,) |" in format_model_card(policy, "user/agent", ())


def test_push_rejects_invalid_arguments_before_any_request(hub, agent):
    result = evaluate(agent, "tworoom", 1, workers=1)
    with pytest.raises(ValueError, match=r"results\[0\]"):
        agent.push_to_hub("user/agent", results=[replace(result, agent_hash="other")])
    for repo_id in ("agent", 'user/a"b', "a/b/c"):
        with pytest.raises(ValueError, match=r"(?i)repo.id"):
            agent.push_to_hub(repo_id)
    assert not hub.visibilities


@pytest.mark.parametrize("uri", ["hf://user/other", "hf://user/agent@v2", "hf://user/agent/other.zip"])
def test_load_missing_file_names_id(hub, uri):
    load_agent(FIXTURE_DIRECTORY / "agent-4.zip").push_to_hub("user/agent")
    with pytest.raises(FileNotFoundError, match=f"Cannot download {uri}"):
        load_agent(uri)


@pytest.mark.parametrize("path", ["tworoom", "hf://user/agent@v1"])
def test_load_rejects_inapplicable_revision(hub, path):
    with pytest.raises(ValueError, match="revision='v2'"):
        load_agent(path, revision="v2")
