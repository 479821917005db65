"""ONNX Runtime plans with the current weights, and exports only when a planner is built."""

import copy
import gc
import sys
import weakref
from collections import OrderedDict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

import pytest
import torch
from helpers import make_first_observations, run_python
from planning_helpers import compute_first_plans, load_policy, run_stateless_episode
from torch import nn
from torch.testing import assert_close

from imwm_agents.planning.backends import onnx as onnx_backend
from imwm_agents.planning.backends.onnx import MAX_CACHED_AGENT_COUNT

pytestmark = pytest.mark.slow
load_compiled_policy = partial(load_policy, task="pusht", compiled=True, num_iterations=1)


@pytest.fixture(scope="module")
def observation():
    return make_first_observations("pusht", [0])


@pytest.fixture
def exports(monkeypatch):
    """A list that gains an element with every export."""
    calls = []
    export = torch.onnx.export

    def record_export(*arguments, **options):
        calls.append(options["input_names"])
        return export(*arguments, **options)

    monkeypatch.setattr(torch.onnx, "export", record_export)
    return calls


@pytest.fixture
def clear_sessions(monkeypatch, tmp_path):
    """Start with empty caches. The returned function clears the one in memory, as a new process would."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(onnx_backend, "_session_cache", OrderedDict())
    return onnx_backend._session_cache.clear


def assert_matches_eager(policy, observation):
    eager_policy = policy.with_planner(replace(policy.planner, compiled=False))
    expected = compute_first_plans(eager_policy, observation)
    assert_close(compute_first_plans(policy, observation), expected, atol=1e-3, rtol=0)


@torch.no_grad()
def negate_weights(networks):
    networks.dynamics.predictor.output_layer.weight.neg_()


def load_negated_weights(networks):
    name = "dynamics.predictor.output_layer.weight"
    networks.load_state_dict({name: -networks.state_dict()[name]}, strict=False)


def replace_parameter(networks):
    networks.intuition.roughness_weight = nn.Parameter(torch.tensor([50.0]))


def replace_layer(networks):
    layer = copy.deepcopy(networks.dynamics.predictor.output_layer)
    layer.weight.data.neg_()
    networks.dynamics.predictor.output_layer = layer


def add_hook(networks):
    networks.dynamics.predictor.register_forward_hook(lambda _, __, output: -output)


def override_method(networks):
    networks.dynamics.scale_latent = lambda latent: latent[..., 5:6]


@pytest.mark.parametrize("planner", ["paper", "fast"])
def test_pretrained_agent_matches_eager(task, planner):
    assert_matches_eager(load_compiled_policy(planner, task=task), make_first_observations(task, range(5)))


@pytest.mark.parametrize(
    "change", [negate_weights, load_negated_weights, replace_parameter, replace_layer, add_hook, override_method]
)
def test_changed_networks_reach_next_episode_and_no_other_agent(change, observation):
    policy = load_compiled_policy()
    other_policy = load_compiled_policy()
    original_plan = compute_first_plans(policy, observation)
    change(policy.networks)
    assert (compute_first_plans(policy, observation) - original_plan).abs().max() > 0.05
    assert_matches_eager(policy, observation)
    assert compute_first_plans(other_policy, observation).equal(original_plan)


def test_data_write_takes_effect_after_compile_planner(observation):
    policy = load_compiled_policy()
    original_plan = compute_first_plans(policy, observation)
    policy.networks.dynamics.predictor.output_layer.weight.data.neg_()
    policy.compile_planner()
    assert (compute_first_plans(policy, observation) - original_plan).abs().max() > 0.05
    assert_matches_eager(policy, observation)


def test_weights_changed_during_episode_reach_no_other_agent(observation, monkeypatch):
    monkeypatch.setattr(onnx_backend, "_session_cache", OrderedDict())
    eager_policy = load_compiled_policy("fast", compiled=False)
    _, expected = run_stateless_episode(eager_policy, 0, 11, "pusht")
    policy = copy.deepcopy(eager_policy).with_planner(replace(eager_policy.planner, compiled=True))
    policy.predict(observation)
    policy.networks.encoder.linear_head.bias.detach().add_(0.3)
    for _ in range(10):
        policy.predict(observation)
    _, actual = run_stateless_episode(load_compiled_policy("fast"), 0, 11, "pusht")
    assert_close(actual, expected, atol=1e-2, rtol=0)


@pytest.mark.parametrize("planner", ["paper", "fast"])
def test_predict_after_load_creates_no_session(planner, monkeypatch):
    monkeypatch.setattr(onnx_backend, "_session_cache", OrderedDict())
    policy = load_policy(planner, compiled=True)
    sessions = policy._scheduler.planner.backend._sessions
    session_keys = set(sessions)
    monkeypatch.delattr(torch.onnx, "export")
    monkeypatch.delattr(onnx_backend, "create_session")
    for seed in range(8):
        run_stateless_episode(policy, seed, 60)
    policy.predict(make_first_observations("tworoom", range(40)))
    assert set(sessions) == session_keys != set()


def test_copied_policy_creates_no_session(observation, monkeypatch):
    policy = load_compiled_policy()
    expected = compute_first_plans(policy, observation)
    monkeypatch.delattr(onnx_backend, "create_session")
    assert compute_first_plans(copy.deepcopy(policy), observation).equal(expected)


def test_warm_disk_cache_serves_other_weights_without_export(observation, exports, clear_sessions):
    original_plan = compute_first_plans(load_compiled_policy(), observation)
    assert exports
    exports.clear()
    clear_sessions()
    policy = load_compiled_policy()
    negate_weights(policy.networks)
    assert (compute_first_plans(policy, observation) - original_plan).abs().max() > 0.05
    assert_matches_eager(policy, observation)
    assert not exports


def test_disk_cache_from_tied_weights_serves_untied_weights(observation, clear_sessions):
    tied_policy = load_compiled_policy(compiled=False)
    predictor = tied_policy.networks.dynamics.predictor
    tied_policy.networks.intuition.key_network.output_layer.bias = (
        tied_policy.networks.intuition.key_network.input_layer.bias
    )
    predictor.expand[0].weight = predictor.expand[-1].weight
    tied_policy.planner = replace(tied_policy.planner, compiled=True)
    assert_matches_eager(tied_policy, observation)
    clear_sessions()
    assert_matches_eager(load_compiled_policy(), observation)


@pytest.mark.parametrize(
    "corrupt",
    [
        lambda content: b"",
        lambda content: content[: len(content) // 2],
        lambda content: content.replace(b"Add", b"Sub"),
    ],
    ids=["empty", "truncated", "altered"],
)
def test_corrupt_cache_file_is_replaced(corrupt, observation, exports, clear_sessions, tmp_path):
    expected = compute_first_plans(load_compiled_policy(), observation)
    export_count = len(exports)
    for path in tmp_path.rglob("*.onnx"):
        path.write_bytes(corrupt(path.read_bytes()))
    for _ in range(2):
        clear_sessions()
        assert compute_first_plans(load_compiled_policy(), observation).equal(expected)
    assert len(exports) == 2 * export_count


def test_read_only_cache_file_is_used(observation, exports, clear_sessions, tmp_path):
    load_compiled_policy()
    for path in tmp_path.rglob("*.onnx"):
        path.chmod(0o444)
    clear_sessions()
    exports.clear()
    assert_matches_eager(load_compiled_policy(), observation)
    assert not exports


def test_unwritable_cache_directory_does_not_prevent_planning(observation, clear_sessions, tmp_path):
    (tmp_path / "imwm").touch()  # unlike missing permissions, a file in its place also stops the root user
    assert_matches_eager(load_compiled_policy(), observation)


def test_outdated_sessions_are_freed(observation):
    policy = load_compiled_policy()
    references = []
    for _ in range(MAX_CACHED_AGENT_COUNT + 1):
        policy.networks.action_normalizer.mean.add_(0.0123)
        compute_first_plans(policy, observation)
        references.append(weakref.ref(next(iter(policy._scheduler.planner.backend._sessions.values()))))
    gc.collect()
    assert references[0]() is None
    assert references[-1]() is not None


@pytest.mark.parametrize("planner", ["paper", "fast"])
def test_thread_count_does_not_change_plans(planner, request):
    policy = load_compiled_policy(planner)
    batch = make_first_observations("pusht", range(9))
    expected = compute_first_plans(policy, batch)
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    for thread_count in (1, 2, 7):
        torch.set_num_threads(thread_count)
        assert_close(compute_first_plans(policy, batch), expected, atol=1e-4, rtol=0)
        assert torch.get_num_threads() == thread_count


def test_concurrent_policies_match_sequential_ones():
    def run_episode(seed):
        return run_stateless_episode(load_compiled_policy("fast"), seed, 15, "pusht")[1].tolist()

    expected = [run_episode(seed) for seed in range(4)]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(run_episode, range(4), timeout=120)) == expected


@pytest.mark.skipif(sys.platform != "linux", reason="requires fork")
def test_predict_works_after_fork_and_after_main_thread_exit():
    program = """
import multiprocessing, threading, torch
from imwm_agents import IMWMAgent
from imwm_envs import GoalEnv
torch.set_num_threads(2)
agent = IMWMAgent.load("tworoom", device="cpu")
observation = GoalEnv("tworoom").reset(seed=0)[0]
def predict_action():
    return agent.predict(observation, None, [True])[0].tolist()
expected = predict_action()
with multiprocessing.get_context("fork").Pool(1) as pool:
    assert pool.apply_async(predict_action).get(60) == expected
def predict_after_main_thread():
    threading.main_thread().join()
    print(predict_action() == expected)
threading.Thread(target=predict_after_main_thread).start()
"""
    process = run_python("-c", program)
    assert process.stdout == "True\n", process.stderr
