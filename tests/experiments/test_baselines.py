from pathlib import Path

import numpy as np
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from imwm_agents import Protocol, Result
from imwm_agents.cli import main
from imwm_agents.experiments.baselines import BaselineBudget, compare
from imwm_agents.experiments.baselines.behavior_cloning import train_behavior_cloning
from imwm_agents.experiments.baselines.extractors import KeypointPairExtractor
from imwm_agents.experiments.baselines.sb3 import ContinueAfterSuccess, make_training_envs
from imwm_agents.experiments.baselines.training_run import TrainingRun
from imwm_agents.experiments.cache import CachedJobRunner
from imwm_agents.training.stage_runner import StageRunner
from imwm_envs import GoalEnv
from imwm_envs.spaces import OBSERVATION_KEYS

pytestmark = pytest.mark.usefixtures("in_tmp_path")
BUDGET = BaselineBudget(minutes=1, steps=1, curve_episodes=1)


def test_continue_after_success_ends_only_at_time_limit():
    run = TrainingRun(Protocol("tworoom", obs_type="state"), BUDGET, 0, "cpu")
    envs = make_training_envs(run, 1, ContinueAfterSuccess)
    observation = envs.reset()
    transitions = []
    for _ in range(50):
        observation, rewards, dones, _ = envs.step((observation["desired_goal"] - observation["achieved_goal"]) / 5)
        transitions.append((rewards[0], dones[0]))
    assert transitions[-3:] == [(1, False), (1, False), (1, True)]


def test_untrained_keypoint_features_determine_pusher_displacement():
    env = GoalEnv("pusht", 5)
    observations, infos = zip(*(env.reset(seed=seed) for seed in range(250)), strict=True)
    images = {key: np.stack([observation[key] for observation in observations]) for key in OBSERVATION_KEYS}
    displacements = np.array([info["goal_state"][:2] - info["state"][:2] for info in infos])
    torch.manual_seed(0)
    extractor = KeypointPairExtractor(env.observation_space, [images])
    features = extractor({key: torch.tensor(batch).permute(0, 3, 1, 2) / 255 for key, batch in images.items()})
    features = features.detach().numpy()
    weights = np.linalg.lstsq(features[:200], displacements[:200], rcond=0.01)[0]
    errors = np.abs(features[200:] @ weights - displacements[200:])
    assert np.median(errors) < 8 < np.median(np.abs(displacements)) / 3  # a pixel is 8 units wide


@pytest.mark.parametrize("value", [0, 10**9, float("nan")])
@pytest.mark.parametrize("name", ["minutes", "steps", "curve_episodes"])
def test_budget_invalid_value_names_field(name, value):
    with pytest.raises(ValueError, match=f"^{name} must be .* got {value}"):
        BaselineBudget(**vars(BUDGET) | {name: value})


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"tasks": []}, "tasks must have at least one"),
        ({"methods": ["ppo", "dqn"]}, r"Unknown methods \['dqn'\]"),
        ({"episodes": 10**9}, "episodes must be"),
        ({"goal_offset": 0}, "goal_offset must be"),
        ({"seed": 2**32}, "seed must be"),
    ],
)
def test_compare_invalid_argument_raises(overrides, message):
    arguments = {"tasks": ["tworoom"], "methods": []} | overrides
    with pytest.raises(ValueError, match=message):
        compare(budget=BUDGET, runner=CachedJobRunner("cache"), output_directory="report", command=[], **arguments)


@pytest.mark.slow
def test_behavior_cloning_uses_its_time_when_steps_become_faster(monkeypatch):
    step_durations = []
    run_step = StageRunner.run_step

    def run_timed_step(*arguments):
        step_durations.append(6 if len(step_durations) < 5 else 2)
        return run_step(*arguments)

    monkeypatch.setattr(StageRunner, "run_step", run_timed_step)
    monkeypatch.setattr(TrainingRun, "seconds", property(lambda _: sum(step_durations)))
    run = TrainingRun(Protocol("tworoom"), BUDGET, 0, "cpu")
    train_behavior_cloning(run)
    assert [point["seconds"] for point in run.curve] == [12, 24, 36, 48, 60]


@pytest.mark.slow
def test_compare_writes_results_report_and_curves():
    command = "compare Two-Room --minutes 0.005 --steps 20 --episodes 6 --curve-episodes 1 --workers 1"
    main(command.split())
    directory = Path("runs/comparison")
    results = {path.stem: Result.load(path) for path in (directory / "results").iterdir()}
    assert set(results) == {f"tworoom-{name}" for name in ("ppo", "sac", "her", "gcbc", "imwm", "shipped")}
    assert results["tworoom-shipped"].versus(results["tworoom-ppo"]).mean > 0.3
    assert [name for name, result in results.items() if result.protocol["obs_type"] == "state"] == ["tworoom-her"]
    assert "| SAC with HER (privileged) |" in (directory / "README.md").read_text()
    assert (directory / "comparison.png").exists()
    events = EventAccumulator(str(directory / "tensorboard" / "tworoom" / "gcbc")).Reload()
    assert [event.step for event in events.Scalars("success/by_environment_steps")] == [5000] * 5


@pytest.mark.slow
def test_compare_on_manipulation_task_describes_only_its_methods():
    command = "compare pusht --methods ppo sac her --minutes 0.005 --episodes 2 --curve-episodes 1 --workers 1"
    main(command.split())
    report = Path("runs/comparison/README.md").read_text()
    assert report.count("trains online for 0.005 minutes") == 3
    assert "Behavior cloning" not in report
    assert "gradient steps" not in report
