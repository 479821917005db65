"""The gradient step. What a CUDA graph requires of it is checked on the CPU, by recording its operators."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from helpers import TINY_MODEL, TWOROOM
from joint_robot import ROBOT_MODEL, create_robot_agent, make_demonstrations, record_episodes
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from imwm_agents import IMWMAgent, TrainingConfig
from imwm_agents.data import open_demonstrations
from imwm_agents.models import LeWMConfig
from imwm_agents.training.preparation import fit_action_normalizer, prepare_demonstrations
from imwm_agents.training.sampler import WindowSampler
from imwm_agents.training.stage_runner import StageRunner, compute_learning_rate_factor
from imwm_agents.training.trainer import create_stages

ROBOT_STAGE_NAMES = ("fusion", "completion", "decoder")
STAGE_NAMES = (
    *ROBOT_STAGE_NAMES,
    "encoder",
    "distillation",
    "predictor",
    "lewm",
    "proposal",
    "scorer",
    "retrieval",
    "intuition",
    "distance",
    "moves",
)
HOST_METHODS = {"cpu", "numpy", "tolist", "__array__"}  # on the CPU, these dispatch no operator
# These synchronize, have a data-dependent shape, or upload host memory.
UNCAPTURABLE_OPERATORS = {"_local_scalar_dense", "equal", "nonzero", "masked_select", "multinomial", "lift_fresh"}
FACTORIES = {"arange", "empty", "eye", "full", "linspace", "ones", "rand", "randint", "randn", "randperm", "zeros"}


class HostAccessRecorder(TorchFunctionMode):
    """Records reads on the host, and tensors that would be created there instead of on the device."""

    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if function.__name__ in HOST_METHODS or (function.__name__ in FACTORIES and "device" not in kwargs):
            self.names.append(function.__name__)
        return function(*args, **kwargs)


class OperatorRecorder(TorchDispatchMode):
    """Records what a graph would freeze: each operator, its tensors' shapes and its Python numbers."""

    def __init__(self):
        super().__init__()
        self.calls = []
        self.uncapturable_names = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        name = operator.overloadpacket.__name__
        leaves = tree_leaves((args, kwargs))
        shapes = [leaf.shape for leaf in leaves if isinstance(leaf, torch.Tensor)]
        self.calls.append((name, shapes, [leaf for leaf in leaves if isinstance(leaf, int | float)]))
        indices = args[1] if name in ("index", "index_put", "index_put_") else []
        if name in UNCAPTURABLE_OPERATORS or any(index is not None and index.dtype == torch.bool for index in indices):
            self.uncapturable_names.append(name)
        return operator(*args, **(kwargs or {}))


def create_robot_runner(stage_name, device, **options):
    demos = make_demonstrations(record_episodes(3))
    model = replace(ROBOT_MODEL, predictive_encoder=True, setpoint_actions=True)
    networks = create_robot_agent(demos, model=model, device=device).policy.networks
    stages = {stage.name: stage for stage in create_stages(networks, TrainingConfig())}
    with prepare_demonstrations(demos, networks, False, None) as resampled:
        fit_action_normalizer(networks, resampled)
        sampler = WindowSampler(resampled, np.arange(len(resampled)), networks.action_normalizer, has_setpoints=True)
        sampler.cache_images()
    sampler.set_seed(0)
    for stage in (stages["fusion"], stages[stage_name]):
        stage.prepare_data(sampler, sampler)
        stage.setup(sampler)
    stages["fusion"].finalize(sampler, sampler)
    return StageRunner(stages[stage_name], sampler, 10, **options)


def create_runner(demos_path, stage_name, device="cpu", **options):
    if stage_name in ROBOT_STAGE_NAMES:
        return create_robot_runner(stage_name, device, **options)
    lewm_config = replace(LeWMConfig.small(), dropout=0.1) if stage_name == "lewm" else None
    networks = IMWMAgent(TWOROOM, model=TINY_MODEL, world_model=lewm_config, device=device).policy.networks
    config = TrainingConfig(
        encoder_batch_size=4,
        distillation_batch_size=16,
        lewm_batch_size=4,
        intuition_batch_size=8,
        scorer_batch_size=64,
    )
    stages = {stage.name: stage for stage in create_stages(networks, config)}
    stage = stages[stage_name]
    with open_demonstrations(demos_path) as demos:
        sampler = WindowSampler(demos, demos.split_episodes()[1], networks.action_normalizer)
        sampler.cache_images()
    sampler.set_seed(0)
    stages["encoder"].prepare_data(sampler, sampler)
    stages["encoder"].finalize(sampler, sampler)
    stage.setup(sampler)
    return StageRunner(stage, sampler, 10, **options)


@pytest.mark.slow
@pytest.mark.parametrize("stage_name", STAGE_NAMES)
def test_update_weights_has_fixed_operators_and_no_host_access(demos, stage_name):
    runner = create_runner(demos, stage_name)
    recorded_calls = []
    for step in range(2):
        runner.run_step(0, step)  # changes the seed, the progress and the learning rate
        with HostAccessRecorder() as host_accesses, OperatorRecorder() as operators:
            runner.update_weights()
        assert host_accesses.names == []
        assert operators.uncapturable_names == []
        recorded_calls.append(operators.calls)
    assert "_fused_adamw_" in [name for name, _, _ in recorded_calls[0]]
    assert recorded_calls[0] == recorded_calls[1]


@pytest.mark.slow
def test_run_step_applies_schedule_and_increments_versions(demos):
    runner = create_runner(demos, "proposal", first_step=3)
    versions = {parameter: parameter._version for parameter in runner.stage.trainable.parameters()}
    runner.run_step(0)
    assert all(parameter._version > version for parameter, version in versions.items())
    learning_rates = [optimizer.param_groups[0]["lr"].item() for optimizer in runner.optimizers]
    assert learning_rates == pytest.approx([8e-3 * 5 / 50] * 2)


def test_learning_rate_factor_warms_up_and_decays():
    factors = [compute_learning_rate_factor(step, 1000) for step in (0, 49, 300, 650, 1000)]
    assert factors == pytest.approx([0.02, 1, 1, 0.5, 0])


@pytest.mark.gpu
@pytest.mark.parametrize("cuda_bfloat16", [False, True])
@pytest.mark.parametrize("stage_name", STAGE_NAMES)
def test_cuda_graph_matches_eager_steps(demos, stage_name, cuda_bfloat16):
    losses = {}
    updates = {}
    for cuda_graph in (False, True):
        runner = create_runner(demos, stage_name, "cuda", cuda_graph=cuda_graph, cuda_bfloat16=cuda_bfloat16)
        parameters = list(runner.stage.trainable.parameters())
        initial = torch.cat([parameter.detach().flatten() for parameter in parameters])
        losses[cuda_graph] = [runner.run_step(0, step)["loss"].item() for step in range(10)]
        updates[cuda_graph] = torch.cat([parameter.detach().flatten() for parameter in parameters]) - initial
    assert losses[True] == pytest.approx(losses[False], rel=0.02)
    assert (updates[True] - updates[False]).norm() < 0.1 * updates[False].norm()


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:Synchronization debug mode is a prototype")
@pytest.mark.parametrize("cuda_graph", [False, True])
@pytest.mark.parametrize("stage_name", STAGE_NAMES)
def test_run_step_on_cuda_does_not_synchronize(demos, stage_name, cuda_graph):
    runner = create_runner(demos, stage_name, "cuda", cuda_graph=cuda_graph)
    for step in range(5):
        runner.run_step(0, step)
    torch.cuda.set_sync_debug_mode("error")
    try:
        loss = runner.run_step(0, 5)["loss"]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert loss.isfinite()
