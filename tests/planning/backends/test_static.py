"""What a CUDA graph requires of the planner, as far as it can be shown without a GPU."""

import warnings

import numpy as np
import pytest
import torch
from helpers import make_first_observations, stack_observations
from joint_robot import HIGH, JointRobot
from planning_helpers import FAR_GOAL_STATE, NEAR_GOAL_STATE, create_policy, load_policy, make_tworoom_observation
from torch.fx.experimental.proxy_tensor import make_fx
from torch.overrides import TorchFunctionMode
from torch.testing import assert_close
from torch.utils._pytree import tree_map

from imwm_agents.observations import read_inputs
from imwm_agents.planning import planner as planner_module
from imwm_agents.planning.backends.base import Backend, StaticBackend
from imwm_agents.planning.cost import make_block_mask
from imwm_agents.planning.planner import Planner
from imwm_agents.planning.scheduler import Scheduler
from imwm_agents.planning.state import Mode, PlannerState, create_initial_state

HOST_READS = {"cpu", "item", "tolist", "nonzero", "__bool__", "__int__", "__float__", "__index__"}
# Operators that read a value, have a data-dependent shape, upload a constant, or use a generator.
UNCAPTURABLE_TAGS = {torch.Tag.data_dependent_output, torch.Tag.nondeterministic_seeded}
UNCAPTURABLE_OPERATORS = {torch.ops.aten.lift_fresh_copy.default}


class HostReadRecorder(TorchFunctionMode):
    """Records the calls that would wait for a GPU."""

    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_function__(self, function, types, arguments=(), keywords=None):
        if function.__name__ in HOST_READS:
            self.names.append(function.__name__)
        return function(*arguments, **(keywords or {}))


def make_images(observation):
    return torch.from_numpy(np.stack([observation["observation"], observation["desired_goal"]], axis=1))


def trace_replan(planner, inputs, is_start):
    """Trace with fake tensors, which have shapes and no values."""

    def replan(images, noise_offsets, *state):
        return tuple(planner.replan(images, noise_offsets, PlannerState(*state), is_start=is_start))

    return make_fx(replan, tracing_mode="fake", _allow_non_fake_inputs=True)(*[tensor.clone() for tensor in inputs])


def mask_plan(state):
    """Zero the blocks after the arrival, which are never executed."""
    return state._replace(plan=state.plan * make_block_mask(state.arrival, state.plan.shape[1])[:, 0])


@pytest.mark.slow
@pytest.mark.parametrize("is_start", [True, False])
@pytest.mark.parametrize("planner_name", ["paper", "fast"])
@pytest.mark.parametrize("world_model", ["compact", "lewm"])
@torch.no_grad()
def test_replan_traces_as_one_graph_with_eager_result(world_model, planner_name, is_start):
    policy = create_policy(world_model, planner_name, num_iterations=2)
    eager_planner = Planner(policy.networks, policy.planner, backend=Backend())
    observations = [make_tworoom_observation(goal) for goal in (NEAR_GOAL_STATE, FAR_GOAL_STATE, [80, 150])]
    images = make_images(stack_observations(observations))
    noise_offsets = torch.tensor([5, 50_000, 900_000])
    state = create_initial_state(policy.networks, 3)
    # The graph is traced with other values than it is run with.
    example_inputs = [torch.zeros_like(tensor) for tensor in (images, noise_offsets, *state)]
    graph = trace_replan(Planner(policy.networks, policy.planner, backend=StaticBackend()), example_inputs, is_start)

    nodes = [node for node in graph.graph.nodes if isinstance(node.target, torch._ops.OpOverload)]
    assert not {node.target for node in nodes} & UNCAPTURABLE_OPERATORS
    tagged_operators = {node.target for node in nodes if UNCAPTURABLE_TAGS.intersection(node.target.tags)}
    assert not {operator for operator in tagged_operators if "attention" not in str(operator)}  # it has no dropout
    values = [node.meta["val"] for node in nodes if isinstance(node.meta.get("val"), torch.Tensor)]
    assert {type(size) for value in values for size in value.shape} == {int}

    if not is_start:
        state = eager_planner.replan(images, noise_offsets + 1, state, is_start=True)
    actual = PlannerState(*graph(images, noise_offsets, *state))
    expected = eager_planner.replan(images, noise_offsets, state, is_start=is_start)
    assert_close(mask_plan(actual), mask_plan(expected), atol=1e-3, rtol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("planner_name", ["paper", "fast"])
@pytest.mark.parametrize("world_model", ["compact", "lewm"])
def test_replan_stays_on_networks_device(world_model, planner_name):
    """On the meta device, mixing in a CPU tensor or reading a value is an error."""
    policy = create_policy(world_model, planner_name, num_iterations=1)
    networks = policy.networks
    gate_statistics = networks.gate_statistics
    distance_thresholds = networks.subgoal_model.distance_thresholds
    networks.contact_model = None
    networks.to("meta")
    networks.gate_statistics = gate_statistics  # the constructor reads these two, once
    networks.subgoal_model.distance_thresholds = distance_thresholds
    planner = Planner(networks, policy.planner, backend=StaticBackend())
    state = create_initial_state(networks, 3)
    for is_start in (True, False):
        state = planner(torch.zeros(3, 2, 64, 64, 3, dtype=torch.uint8), torch.arange(3), state, is_start=is_start)
        assert all(tensor.is_meta for tensor in state)
        assert state.plan.shape == (3, 5, 10)


@pytest.mark.slow
@torch.no_grad()
def test_replan_with_corrections_traces_as_one_graph_with_eager_result():
    policy = load_policy("fast", "pusht")
    eager_planner = Planner(policy.networks, policy.planner, backend=Backend())
    images = make_images(make_first_observations("pusht", range(3)))
    inputs = (images, torch.tensor([5, 50_000, 900_000]))
    state = eager_planner.replan(*inputs, create_initial_state(policy.networks, 3), is_start=True)
    state = state._replace(arrival=torch.ones(3, dtype=torch.int64), refinement_count=torch.tensor([0, 10, 10]))
    example_inputs = [torch.zeros_like(tensor) for tensor in (*inputs, *state)]
    graph = trace_replan(Planner(policy.networks, policy.planner, backend=StaticBackend()), example_inputs, False)
    assert not {node.target for node in graph.graph.nodes} & UNCAPTURABLE_OPERATORS
    expected = eager_planner.replan(*inputs, state, is_start=False)
    assert set(expected.mode.tolist()) > {Mode.CORRECTION}
    assert_close(mask_plan(PlannerState(*graph(*inputs, *state))), mask_plan(expected), atol=1e-3, rtol=1e-3)


@pytest.mark.slow
@torch.no_grad()
def test_replan_with_several_inputs_traces_as_one_graph_with_eager_result(robot_agent):
    networks = robot_agent.policy.networks
    config = robot_agent.policy.planner
    robots = [JointRobot(np.random.default_rng(seed)) for seed in range(3)]
    observation = stack_observations([robot.observe() | robot.observe_goal(HIGH) for robot in robots])
    eager_planner = Planner(networks, config, backend=Backend())
    inputs = Scheduler(eager_planner).convert_inputs(read_inputs(observation, networks.input_shapes, 3))
    arguments = (make_images(observation), torch.arange(3), create_initial_state(networks, 3), *inputs)
    static_planner = Planner(networks, config, backend=StaticBackend())

    def replan(images, noise_offsets, state, camera, joints, goal_mask, setpoints):
        return static_planner.replan(images, noise_offsets, state, camera, joints, goal_mask, setpoints, is_start=True)

    graph = make_fx(replan, tracing_mode="fake", _allow_non_fake_inputs=True)(*tree_map(torch.zeros_like, arguments))
    assert not {node.target for node in graph.graph.nodes} & UNCAPTURABLE_OPERATORS
    expected = eager_planner.replan(*arguments, is_start=True)
    assert_close(mask_plan(graph(*arguments)), mask_plan(expected), atol=1e-3, rtol=1e-3)


def run_staggered_episodes(policy, count_reads):
    """For each call, its number of device reads, and whether any environment replans."""
    observation = make_first_observations("tworoom", range(4))
    state = None
    read_counts = []
    replan_flags = []
    for step in range(27):
        episode_start = [step == 0] * 3 + [step in (0, 7, 25)]
        (_, state), read_count = count_reads(policy.predict, observation, state, episode_start)
        read_counts.append(read_count)
        replan_flags.append(int(1 in state.action_index))
    return read_counts, replan_flags


def count_host_reads(function, *arguments):
    with HostReadRecorder() as recorder:
        return function(*arguments), len(recorder.names)


@pytest.mark.parametrize("planner_name", ["paper", "fast"])
@pytest.mark.parametrize("world_model", ["compact", pytest.param("lewm", marks=pytest.mark.slow)])
def test_predict_reads_device_once_per_replan(world_model, planner_name, monkeypatch):
    monkeypatch.setattr(planner_module, "select_backend", lambda *_: StaticBackend())
    policy = create_policy(world_model, planner_name)
    policy.compile_planner()
    read_counts, replan_flags = run_staggered_episodes(policy, count_host_reads)
    assert read_counts == replan_flags
    assert set(read_counts) == {0, 1}


def count_synchronizations(function, *arguments):
    with warnings.catch_warnings(record=True, action="always") as records:
        torch.cuda.set_sync_debug_mode("warn")
        try:
            result = function(*arguments)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    return result, sum("called a synchronizing" in str(record.message) for record in records)


@pytest.mark.gpu
@pytest.mark.parametrize("planner_name", ["paper", "fast"])
def test_predict_on_cuda_graph_synchronizes_once_per_replan(planner_name):
    policy = create_policy("compact", planner_name, device="cuda", cuda_graph=True)
    run_staggered_episodes(policy, count_synchronizations)  # captures the graph of each batch size
    read_counts, replan_flags = run_staggered_episodes(policy, count_synchronizations)
    assert read_counts == replan_flags
