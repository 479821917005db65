"""Training each method, and the report that compares them."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from matplotlib.axes import Axes
from matplotlib.ticker import EngFormatter
from torch.utils.tensorboard import SummaryWriter

from imwm_agents.checkpoint.pretrained import get_pretrained_path
from imwm_agents.evaluation.evaluator import evaluate, hash_agent
from imwm_agents.evaluation.protocol import MAX_EPISODES, Protocol
from imwm_agents.evaluation.results import Result
from imwm_agents.experiments.baselines.behavior_cloning import train_behavior_cloning, train_imwm
from imwm_agents.experiments.baselines.sb3 import train_ppo, train_sac, train_sac_with_her
from imwm_agents.experiments.baselines.training_run import BaselineBudget, TrainingRun
from imwm_agents.experiments.cache import CachedJobRunner, Job
from imwm_agents.experiments.report import COLORS, MarkdownReport, create_subplots, describe_hardware
from imwm_agents.planning.config import describe_config
from imwm_agents.policy import IMWMPolicy
from imwm_agents.training.config import TASK_DEFAULTS
from imwm_agents.utils.devices import resolve_device
from imwm_agents.utils.files import PathLike, expand_path
from imwm_agents.utils.seeding import fork_global_rng
from imwm_agents.utils.validation import validate_integer
from imwm_envs import TASKS, task_name
from imwm_envs.goal_env import DEFAULT_OFFSET, MAX_GOAL_OFFSET
from imwm_envs.registry import make_simulator


class Method(NamedTuple):
    title: str
    train: Callable[[TrainingRun], Any]
    """Returns an object with SB3's `predict`."""
    budget_fields: tuple[str, ...]
    """The fields of `BaselineBudget` that limit the training."""
    description: str
    """A format string that follows `title` in the report, with the fields `minutes` and `steps`."""
    obs_type: str = "pixels"


ONLINE_TRAINING = "trains online for {minutes} minutes"
METHODS = {
    "ppo": Method("PPO", train_ppo, ("minutes",), f"{ONLINE_TRAINING}, from pixels."),
    "sac": Method("SAC", train_sac, ("minutes",), f"{ONLINE_TRAINING}, from pixels."),
    "her": Method(
        "SAC with HER (privileged)",
        train_sac_with_her,
        ("minutes",),
        f"{ONLINE_TRAINING}, from the simulator's state.",
        "state",
    ),
    "gcbc": Method(
        "Behavior cloning",
        train_behavior_cloning,
        ("minutes", "steps"),
        "has {minutes} minutes to record as many demonstrations as IMWM, and to learn from their pixels.",
    ),
    "imwm": Method(
        "IMWM, trained here",
        train_imwm,
        ("steps",),
        "takes {steps} gradient steps. Its time includes recording the demonstrations.",
    ),
}
PRETRAINED_KEY = "shipped"  # public, as part of a result file's name
PRETRAINED_TITLE = "IMWM, pretrained"
METHOD_COLORS = dict(zip([*METHODS, PRETRAINED_KEY], COLORS, strict=False))
MAX_SEED = 2**32 - 1  # SB3 seeds NumPy's global generator
TABLE_HEADER = (
    "Method",
    "Success, %",
    "Minus the pretrained agent",
    "Environment steps",
    "Training, minutes",
    "Per action, ms",
)


class MethodRecord(NamedTuple):
    """A method's evaluation on one task, and the cost of its training."""

    result: Result
    seconds: float | None
    """None for the pretrained agent."""
    environment_steps: int
    curve: list[dict[str, float]]


def compare(
    tasks: Sequence[str],
    methods: Sequence[str],
    budget: BaselineBudget,
    runner: CachedJobRunner,
    output_directory: PathLike,
    command: Sequence[str],
    *,
    episodes: int = 200,
    seed: int = 0,
    device: str = "auto",
    goal_offset: int = DEFAULT_OFFSET,
) -> MarkdownReport:
    """Train the methods, and evaluate them and the pretrained agent on the same episodes.

    :param methods: keys of `METHODS`.
    :param output_directory: receives the report, each method's result and the TensorBoard curves.
    :param command: the command line that the report cites.
    :param seed: seeds the training, and is the first episode's seed.
    :param goal_offset: the distance of all goals, in training too. A small one is an easy case for every method.
    """
    tasks = list(dict.fromkeys(map(task_name, tasks)))
    if not tasks:
        raise ValueError(f"tasks must have at least one of {list(TASKS)}, got none.")
    if unknown_names := sorted(set(methods) - set(METHODS)):
        raise ValueError(f"Unknown methods {unknown_names}; expected a subset of {list(METHODS)}.")
    validate_integer("episodes", episodes, 1, MAX_EPISODES)
    validate_integer("seed", seed, 0, MAX_SEED)
    validate_integer("goal_offset", goal_offset, 1, MAX_GOAL_OFFSET)
    directory = expand_path(output_directory)
    device = str(resolve_device(device))
    protocols = {task: Protocol(task, goal_offset) for task in tasks}
    records = _run_methods(protocols, methods, budget, runner, episodes, seed, device)

    report = MarkdownReport("IMWM and baselines", command, tasks, device)
    report.add_text(_format_introduction(methods, budget, episodes))
    figure, axes = create_subplots(3, len(tasks), panel_size=(4, 3.1))
    for task, (bar_panel, time_panel, step_panel) in zip(tasks, axes, strict=True):
        report.add_text(f"## {TASKS[task].title}")
        report.add_table(TABLE_HEADER, _build_rows(records[task]))
        _plot_methods(bar_panel, time_panel, step_panel, records[task])
        bar_panel.set_title(TASKS[task].title)
        for name, record in records[task].items():
            record.result.save(directory / "results" / f"{task}-{name}.json")
            _log_curve(directory / "tensorboard" / task / name, record.curve)
    planner_note = " Until its last point, IMWM plans with its world model alone." if "imwm" in methods else ""
    report.add_section(
        "All tasks",
        "The dotted line is the success of random actions. The dashed line and the cross are the pretrained agent's. "
        f"Each point of a curve is {budget.curve_episodes} other episodes.{planner_note} "
        "A method that learns from demonstrations has all its environment steps from the start.",
    )
    report.add_figure("comparison", figure, "Success after training, and during it")
    report.write(directory)
    return report


def _run_methods(
    protocols: dict[str, Protocol],
    methods: Sequence[str],
    budget: BaselineBudget,
    runner: CachedJobRunner,
    episodes: int,
    seed: int,
    device: str,
) -> dict[str, dict[str, MethodRecord]]:
    """Return the records by task and method, with the pretrained agent's last."""
    common_settings: dict[str, Any] = {"episodes": episodes, "seed": seed, "device": device}
    common_settings |= {"hardware": describe_hardware(device), "workers": runner.workers, "ray": runner.ray}  # timings
    jobs = {}
    for task, protocol in protocols.items():
        common_settings["goal_offset"] = protocol.goal_offset
        limits = asdict(replace(budget, steps=budget.steps or TASK_DEFAULTS[task].steps))
        for name in methods:
            settings = {"kind": "training", "task": task, "method": name, **common_settings}
            settings |= {field: limits[field] for field in (*METHODS[name].budget_fields, "curve_episodes")}
            compute = partial(_train_and_evaluate, name, protocol, budget, episodes, seed, device)
            jobs[task, name] = Job(settings, compute, (task,))
        policy = IMWMPolicy.load(get_pretrained_path(task), device, planner="fast")
        settings = {"kind": "pretrained", "weights": hash_agent(policy), "planner": describe_config(policy.planner)}
        compute = partial(_evaluate_pretrained, policy, protocol, episodes, seed)
        jobs[task, PRETRAINED_KEY] = Job(settings | common_settings, compute, (task,))
    outputs = runner.limit_workers(device).run(list(jobs.values()), "Training and evaluating")
    records: dict[str, dict[str, MethodRecord]] = {task: {} for task in protocols}
    for (task, name), output in zip(jobs, outputs, strict=True):
        records[task][name] = MethodRecord(Result.from_json(output.pop("result")), **output)
    return records


def _train_and_evaluate(
    name: str, protocol: Protocol, budget: BaselineBudget, episodes: int, seed: int, device: str
) -> dict[str, Any]:
    method = METHODS[name]
    run = TrainingRun(replace(protocol, obs_type=method.obs_type, floors=False), budget, seed, device)
    with fork_global_rng(seed, resolve_device(device)):
        agent = method.train(run)
    training_seconds = run.seconds
    result = evaluate(agent, run.protocol, episodes, seed=seed, name=method.title, workers=1)
    return {
        "result": result.to_json(),
        "seconds": training_seconds,
        "environment_steps": run.environment_steps,
        "curve": run.curve,
    }


def _evaluate_pretrained(policy: IMWMPolicy, protocol: Protocol, episodes: int, seed: int) -> dict[str, Any]:
    episode_count = max(record.episodes for record in policy.metadata.training)
    step_count = episode_count * make_simulator(str(protocol.task)).episode_length
    result = evaluate(policy, protocol, episodes, seed=seed, name=PRETRAINED_TITLE, workers=1)
    return {"result": result.to_json(), "seconds": None, "environment_steps": step_count, "curve": []}


def _format_introduction(methods: Sequence[str], budget: BaselineBudget, episodes: int) -> str:
    steps = f"{budget.steps:,}" if budget.steps else "the default number of"
    descriptions = [
        f"- **{METHODS[name].title}** {METHODS[name].description.format(minutes=f'{budget.minutes:g}', steps=steps)}\n"
        for name in dict.fromkeys(methods)
    ]
    return (
        f"Every method runs the same {episodes} episodes per task, none solved at the start, after one training run. "
        "Methods run and are timed in parallel, one per worker.\n\n"
        f"{''.join(descriptions)}- **IMWM** reads pixels, and uses the fast planner.\n\n"
        "This compares the methods at one budget. It does not show what a baseline would reach with more training. "
        "Brackets hold 95% intervals: Wilson's for success, and a paired bootstrap over episodes for a difference, "
        "which is followed by wins/ties/losses."
    )


def _build_rows(records: dict[str, MethodRecord]) -> list[list[Any]]:
    pretrained_result = records[PRETRAINED_KEY].result
    rows = []
    for name, record in records.items():
        result = record.result
        rows.append(
            [
                result.agent,
                result.success.format_interval(),
                "" if name == PRETRAINED_KEY else result.versus(pretrained_result),
                f"{record.environment_steps:,}",
                "not timed here" if record.seconds is None else f"{record.seconds / 60:.1f}",
                f"{1000 * result.seconds_per_action:.2f}",
            ]
        )
    for title, rate_name in (("Random actions", "random_actions"), ("Zero actions", "doing_nothing")):
        rows.append([title, pretrained_result.rates[rate_name].format_interval(), "", "", "", ""])
    return rows


def _plot_methods(bar_panel: Axes, time_panel: Axes, step_panel: Axes, records: dict[str, MethodRecord]) -> None:
    for name, record in records.items():
        success = record.result.success
        lower_error = 100 * max(success.proportion - success.low, 0)
        upper_error = 100 * max(success.high - success.proportion, 0)
        color = METHOD_COLORS[name]
        bar_panel.barh(record.result.agent, 100 * success.proportion, xerr=[[lower_error], [upper_error]], color=color)
        rates = [100 * point["success"] for point in record.curve]
        # Cloning has the same environment steps as IMWM, so its markers are rings around IMWM's.
        style: dict[str, Any] = {"color": color, "marker": "."}
        if name == "gcbc":
            style |= {"marker": "o", "markersize": 8, "fillstyle": "none"}
        time_panel.plot([point["seconds"] / 60 for point in record.curve], rates, **style)
        step_panel.plot([point["environment_steps"] for point in record.curve], rates, **style)
    pretrained = records[PRETRAINED_KEY]
    pretrained_rate = 100 * pretrained.result.success.proportion
    time_panel.axhline(pretrained_rate, color=METHOD_COLORS[PRETRAINED_KEY], linestyle="--", linewidth=1, zorder=0)
    step_panel.plot(pretrained.environment_steps, pretrained_rate, color=METHOD_COLORS[PRETRAINED_KEY], marker="x")
    random_rate = pretrained.result.rates["random_actions"]
    bar_panel.axvline(100 * random_rate.proportion, color="black", linestyle=":", linewidth=1)
    bar_panel.set(xlabel="Success, %", xlim=(0, 100))
    bar_panel.invert_yaxis()
    time_panel.set(xlabel="Minutes of training", ylabel="Success, %", ylim=(-3, 103), xlim=(0, None))
    step_panel.set(xlabel="Environment steps", ylim=(-3, 103), xlim=(0, None))
    step_panel.xaxis.set_major_formatter(EngFormatter(sep=""))


def _log_curve(directory: Path, curve: list[dict[str, float]]) -> None:
    for event_file in directory.glob("events.out.tfevents.*"):  # of an earlier report that this one overwrites
        event_file.unlink()
    if curve:
        with SummaryWriter(str(directory)) as writer:
            for point in curve:
                writer.add_scalar("success/by_environment_steps", point["success"], point["environment_steps"])
                writer.add_scalar("success/by_seconds", point["success"], round(point["seconds"]))
