"""The README of an agent on the Hugging Face Hub."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from imwm_agents.models.networks import WorldModelKind, hash_weights
from imwm_agents.planning.config import PLANNERS, describe_config, resolve_config
from imwm_agents.policy import IMWMPolicy
from imwm_agents.utils.markdown import escape_text, format_table
from imwm_envs import TASKS

if TYPE_CHECKING:
    from imwm_agents.evaluation.results import Result

FRONT_MATTER = """\
---
library_name: imwm
pipeline_tag: robotics
tags: [imwm, world-model, goal-conditioned, stable-baselines3]
---"""
# The card is published, so it omits `dataset`, which is a local path.
PROTOCOL_DEFAULTS = {
    "goal_offset": None,
    "challenge": None,
    "success_rule": "standard",
    "allow_solved_start": False,
    "visuals": "portable",
    "camera": None,
    "action_noise": 0,
    "image_goal_only": False,
}


def format_model_card(policy: IMWMPolicy, repo_id: str, results: Sequence[Result]) -> str:
    """Raises `ValueError` for a result of other weights than those of `policy`."""
    weights_hash = hash_weights(policy)
    for index, result in enumerate(results):
        if getattr(result, "agent_hash", None) != weights_hash:
            raise ValueError(
                f"results[{index}] must be a Result of this agent's present weights, got {result!r:.80}. "
                "Call evaluate(agent, ...) again."
            )
    networks = policy.networks
    metadata = policy.metadata
    task = f"the built-in task {TASKS[metadata.task].title}" if metadata.task in TASKS else "a task of its author's"
    shapes = zip(policy.observation_keys, (policy.image_shape, *networks.input_shapes.values()), strict=True)
    model_argument = ", world_model=..." if networks.kind is WorldModelKind.CUSTOM else ""
    sections = [
        FRONT_MATTER,
        f"# {escape_text(repo_id)}",
        f"An IMWM agent for {task}. It reaches a goal image by planning with a world model.",
        "```python\nfrom imwm_agents import IMWMAgent\n\n"
        f'agent = IMWMAgent.load("hf://{repo_id}", planner="fast"{model_argument})\n'
        "action, state = agent.predict(observation)\n```",
        "## Inputs and actions",
        format_table(("Observation key", "Shape"), list(shapes)),
        f"The goal image has the key `desired_goal`. Actions have the shape {policy.action_space.shape}.",
        "## Training",
        format_table(
            ("Episodes", "Gradient steps", "Seed", "imwm"),
            [(record.episodes, record.steps_done, record.seed, record.imwm) for record in metadata.training],
        ),
        "## Results",
        _format_results(policy, results) if results else "No evaluation was supplied with this agent.",
    ]
    return "\n\n".join(sections) + "\n"


def _format_results(policy: IMWMPolicy, results: Sequence[Result]) -> str:
    presets = {name: describe_config(resolve_config(config, policy.gate)) for name, config in PLANNERS.items()}
    rows = []
    for result in results:
        protocol = result.protocol
        settings = [
            f"{name}={protocol[name]}"
            for name, default in PROTOCOL_DEFAULTS.items()
            if protocol.get(name, default) != default
        ]
        planner = next((name for name, preset in presets.items() if preset == result.planner), "custom")
        random_rate = result.rates["random_actions"]
        rows.append(
            (
                protocol["task"],
                ", ".join(settings),
                planner,
                result.outcomes[0].seed,
                result.success,
                random_rate if random_rate.episodes else "not run",
            )
        )
    table = format_table(("Task", "Protocol", "Planner", "First seed", "Success", "Random actions"), rows)
    return f"{table}\n\nBrackets hold 95% Wilson intervals."
