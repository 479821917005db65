"""Resolving a pretrained agent's name or a path to a file."""

from pathlib import Path

from imwm_agents.checkpoint.hub import download_agent
from imwm_agents.data.readers.hub import is_hub_uri
from imwm_agents.utils.files import PathLike, ensure_zip_suffix, expand_path
from imwm_envs import TASKS, task_name

PRETRAINED_DIRECTORY = Path(__file__).parents[1] / "pretrained"


def get_pretrained_path(task: str) -> Path:
    return PRETRAINED_DIRECTORY / f"{task}.zip"


def resolve_checkpoint_path(name_or_path: PathLike, revision: str | None = None) -> Path:
    """The file of a pretrained agent's name, of an `hf://` id, or of a path with or without ".zip"."""
    if is_hub_uri(name_or_path):
        return download_agent(str(name_or_path), revision)
    if revision is not None:
        raise ValueError(f"revision={revision!r} requires an hf:// id as path, got {name_or_path}.")
    candidates = (ensure_zip_suffix(name_or_path), expand_path(name_or_path))
    file = next((candidate for candidate in candidates if candidate.is_file()), None)
    try:
        task = task_name(name_or_path) if isinstance(name_or_path, str) else None
    except ValueError:
        task = None
    if task and file:
        raise ValueError(
            f"{name_or_path!r} names both the pretrained agent {task!r} and the file {file.resolve()}. "
            f"Pass './{file}' for the file, or rename it to get the pretrained agent."
        )
    if task:
        return get_pretrained_path(task)
    if not file:
        raise FileNotFoundError(f"{name_or_path} is neither a file nor a pretrained agent ({', '.join(TASKS)}).")
    return file
