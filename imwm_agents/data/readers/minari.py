"""The reader of Minari datasets, as a path or a `MinariDataset`."""

from pathlib import Path
from typing import Any

import numpy as np

from imwm_agents.data.demonstrations import Demonstrations
from imwm_agents.data.readers.context import ReadContext
from imwm_agents.data.readers.frames import read_episodes, select_image_key
from imwm_agents.utils.imports import import_optional

DEFAULT_IMAGE_KEYS = ("observation",)
HDF5_FILE_NAME = "main_data.hdf5"
FIRST_ARROW_DIRECTORY_NAME = "0"


def can_read(source: Any) -> bool:
    if isinstance(source, Path):
        return _find_data_directory(source) is not None
    return hasattr(source, "iterate_episodes")


def read(source: Any, context: ReadContext) -> Demonstrations:
    dataset = _open_dataset(source) if isinstance(source, Path) else source

    def read_frames(episode_index: int) -> np.ndarray:
        observations = dataset[episode_index].observations
        if isinstance(observations, dict):
            return observations[select_image_key(observations, context.image_key, DEFAULT_IMAGE_KEYS)]
        return observations

    actions = [episode.actions for episode in dataset.iterate_episodes()]
    return read_episodes(read_frames if context.with_images else None, actions)


def _find_data_directory(path: Path) -> Path | None:
    for directory in [path.parent] if path.name == HDF5_FILE_NAME else [path / "data", path]:
        has_episodes = (directory / HDF5_FILE_NAME).is_file() or (directory / FIRST_ARROW_DIRECTORY_NAME).is_dir()
        if has_episodes and (directory / "metadata.json").is_file():
            return directory
    return None


def _open_dataset(path: Path) -> Any:
    minari = import_optional("minari", "Reading a Minari dataset")
    directory = _find_data_directory(path)
    metadata = minari.dataset.minari_storage.MinariStorage.read_raw_metadata(directory)
    # Without the spaces, Minari would create the environment that the file names, which runs arbitrary code.
    if missing_keys := [key for key in ("observation_space", "action_space") if key not in metadata]:
        raise ValueError(f"Its metadata lacks {missing_keys}. If you trust it, pass minari.load_dataset(id) instead.")
    return minari.MinariDataset(directory)
