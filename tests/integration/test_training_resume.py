"""An interrupted training run resumes, and ends with the weights of an uninterrupted one."""

import signal
from dataclasses import replace
from pathlib import Path

import pytest
from helpers import CLI_SCRIPT, TINY_MODEL, TWOROOM, signal_after_file_exists

from imwm_agents import IMWMAgent, TrainingConfig
from imwm_agents.cli import SIGINT_EXIT_CODE, main
from imwm_agents.models import LeWMConfig
from imwm_agents.models.networks import hash_weights
from imwm_agents.training import resume

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("in_tmp_path")]

STEP_COUNT = 24
CONFIG = TrainingConfig(encoder_batch_size=8, lewm_batch_size=8, intuition_batch_size=8, intuition_fraction=0.3)
SHORT_INTERVAL_SCRIPT = "from imwm_agents.training import resume; resume.CHECKPOINT_INTERVAL_SECONDS = 0.05"


@pytest.fixture(autouse=True)
def save_at_every_step(monkeypatch):
    monkeypatch.setattr(resume, "CHECKPOINT_INTERVAL_SECONDS", 0)


def train_until_stopped(demos, max_step_count, *, step_count=STEP_COUNT, workspace="work", **options):
    """Return the agent, and the numbers of the steps that this call took."""
    agent = IMWMAgent(TWOROOM, demos, **{"model": TINY_MODEL, "training": CONFIG, "device": "cpu"} | options)
    steps = []

    def on_step(*_):
        steps.append(agent.num_timesteps)
        return len(steps) < max_step_count

    return agent.learn(step_count, on_step, workspace=workspace), steps


@pytest.mark.parametrize(
    ("world_model", "stride"), [(None, 2), (replace(LeWMConfig.small(), dropout=0.1), 7)], ids=["compact", "lewm"]
)
def test_learn_with_repeated_stops_ends_with_same_weights(demos, world_model, stride):
    for expected_first_step in range(1, STEP_COUNT, stride):  # each run repeats the last step of the one before
        agent, steps = train_until_stopped(demos, stride + 1, world_model=world_model)
        assert steps[0] == expected_first_step
    uninterrupted, _ = train_until_stopped(demos, STEP_COUNT, workspace=None, world_model=world_model)
    assert agent.gate is not None
    assert hash_weights(agent.policy) == hash_weights(uninterrupted.policy)


def test_learn_ignores_checkpoint_of_other_run(demos):
    train_until_stopped(demos, 3)
    assert train_until_stopped(demos, 1, seed=1)[1] == [1]
    assert train_until_stopped(demos, 1, training=replace(CONFIG, drift_weight=1))[1] == [1]
    assert train_until_stopped(demos, 1)[1] == [3]


def test_learn_corrupt_checkpoint_raises(demos):
    train_until_stopped(demos, 1)
    (path,) = Path("work").iterdir()
    path.write_bytes(path.read_bytes()[:1000])
    with pytest.raises(ValueError, match=r"is corrupt.*Delete it"):
        train_until_stopped(demos, 1)


@pytest.mark.parametrize(
    ("signal_number", "expected_exit_code"), [(signal.SIGKILL, -signal.SIGKILL), (signal.SIGINT, SIGINT_EXIT_CODE)]
)
def test_train_command_after_interruption_resumes(signal_number, expected_exit_code, demos):
    script = SHORT_INTERVAL_SCRIPT + CLI_SCRIPT
    command = ["train", "tworoom", "--demos", str(demos), "--steps", "50", "--device", "cpu", "--output"]
    pattern = ".unfinished-*/training-*"
    exit_code, errors = signal_after_file_exists([*command, "agent"], pattern, signal_number, script)
    assert exit_code == expected_exit_code, errors
    assert "Traceback" not in errors
    assert not Path("agent.zip").exists()
    main([*command, "agent"])
    main([*command, "uninterrupted"])
    assert Path("agent.zip").read_bytes() == Path("uninterrupted.zip").read_bytes()
    assert not any(Path().glob(".*"))


@pytest.mark.gpu
def test_learn_with_cuda_graph_resumes(demos):
    options = {"training": replace(CONFIG, cuda_graph=True), "device": "cuda", "step_count": 200}
    train_until_stopped(demos, 20, **options)
    resumed, steps = train_until_stopped(demos, 200, **options)
    uninterrupted, _ = train_until_stopped(demos, 200, workspace=None, **options)
    assert steps[0] == 20
    actual, expected = (
        agent.policy.networks.dynamics.predictor.output_layer.weight for agent in (resumed, uninterrupted)
    )
    assert (actual - expected).norm() < 0.05 * expected.norm()  # CUDA's kernels are not deterministic
