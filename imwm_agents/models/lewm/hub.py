"""Resolving a path or a hub id to a weights file, and the action statistics that the released models' files lack."""

import re
from pathlib import Path

import torch

from imwm_agents.models.protocols import ActionStatistics
from imwm_agents.utils.files import PathLike, expand_path
from imwm_envs import task_name

HUB_FILES = ("config.json", "weights.pt")
HUB_ID_PATTERN = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
FILE_SUFFIXES = (".pt", ".pth", ".ckpt", ".json", ".safetensors", ".zip")
RELEASED_TASKS = {
    "quentinll/lewm-tworooms": "tworoom",
    "quentinll/lewm-reacher": "reacher",
    "quentinll/lewm-pusht": "pusht",
    "quentinll/lewm-cube": "cube",
}
# Means and standard deviations of the released datasets, as the project Anguo-star/ContextWorld reports them.
RELEASED_STATISTICS = {
    "tworoom": ((0.00314023, -0.05159458), (0.86757169, 0.86888402)),
    "reacher": ((0.00003573, -0.00050562), (0.57741408, 0.57718268)),
    "pusht": ((-0.00781256, 0.00686069), (0.20846744, 0.20674862)),
    "cube": (
        (0.01088470, -0.00314143, 0.00264658, 0.00042393, 0.15925257),
        (0.28941983, 0.39371696, 0.64313650, 0.39280161, 0.25030735),
    ),
}


def get_released_statistics(task: str) -> ActionStatistics:
    return ActionStatistics(*torch.tensor(RELEASED_STATISTICS[task]))


def resolve_weights_path(name_or_path: PathLike, released: str | None, revision: str | None) -> tuple[Path, str | None]:
    """Find a checkpoint's weights, and download them if `name_or_path` is a hub id.

    :return: the weights file, and the task if the model is a released one.
    """
    task = task_name(released) if released else None
    path = expand_path(name_or_path)
    if path.is_file():
        return path, task
    if path.is_dir():
        return _find_weights(path), task
    if not isinstance(name_or_path, str) or not _is_hub_id(name_or_path):
        raise FileNotFoundError(
            f"{path} does not exist. name_or_path must be a LeWM's .pt file, its directory, or a hub id "
            "'owner/name' whose owner is not a local directory."
        )
    hub_task = RELEASED_TASKS.get(name_or_path.lower(), task)
    if task not in (None, hub_task):
        raise ValueError(f"released must be {hub_task!r} or None for {name_or_path}, got {released!r}.")
    return _find_weights(_download_checkpoint(name_or_path, revision)), hub_task


def _is_hub_id(name: str) -> bool:
    """A relative path such as "runs/lewm" has the same form, so its suffix or its parent directory must tell."""
    if name.lower() in RELEASED_TASKS:
        return True
    if not HUB_ID_PATTERN.fullmatch(name):
        return False
    return not name.endswith(FILE_SUFFIXES) and not Path(name).parent.exists()


def _find_weights(directory: Path) -> Path:
    """stable-worldmodel writes weights.pt by default, and le-wm one weights_epoch_N.pt per epoch."""
    files = sorted(directory.glob("weights*.pt")) or sorted(directory.glob("*.pt"))
    if not files:
        raise FileNotFoundError(f"{directory} has no .pt file; expected weights.pt or weights_epoch_N.pt.")
    if len(files) > 1:
        names = ", ".join(file.name for file in files)
        raise ValueError(f"{directory} has {len(files)} checkpoints ({names}); expected one. Pass one file's path.")
    return files[0]


def _download_checkpoint(hub_id: str, revision: str | None) -> Path:
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(hub_id, revision=revision, allow_patterns=list(HUB_FILES)))
    except (OSError, ValueError) as error:
        raise FileNotFoundError(f"{hub_id} is not a local path, and its download failed: {error}") from error
