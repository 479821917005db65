"""The `meta` directory of a LeRobot dataset, in one form for versions 2 and 3."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from imwm_agents.data.readers.tables import open_parquet

INFO_PATH = "meta/info.json"
MAJOR_VERSIONS = ("v2", "v3")

type EpisodeRecord = dict[str, Any]  # a row of version 3's meta/episodes; version 2 has only the index and the length


class Metadata:
    """The features of a dataset, its episodes in order of their indices, and the paths of their files."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        with add_error_context(INFO_PATH):
            self._info = json.loads((directory / INFO_PATH).read_bytes())
            if not isinstance(self._info, dict):
                raise ValueError(f"Expected a JSON object, got {type(self._info).__name__}.")
        version = self._info.get("codebase_version")
        major_version = str(version).partition(".")[0]
        if major_version not in MAJOR_VERSIONS:
            raise ValueError(f"codebase_version in {INFO_PATH} must be v2.0, v2.1 or v3.0, got {version!r}.")
        self.is_version_2 = major_version == "v2"
        self.fps = self._info["fps"]
        if not isinstance(self.fps, int | float) or not self.fps > 0:
            raise ValueError(f"fps in {INFO_PATH} must be a number > 0, got {self.fps!r}.")
        self.features: dict[str, dict[str, Any]] = self._info["features"]
        records = self._read_version_2_records() if self.is_version_2 else self._read_version_3_records()
        self.episodes = sorted((record for record in records if record["length"]), key=get_episode_index)
        if not self.episodes:
            raise ValueError("Its meta directory lists no episode. If it is being recorded, finalize it first.")
        self._indices: set[int] = set()
        for episode_index in map(get_episode_index, self.episodes):
            if episode_index in self._indices:
                raise ValueError(f"Its meta directory lists episode {episode_index} twice; expected unique indices.")
            self._indices.add(episode_index)

    def is_episode_removed(self, episode_index: int) -> bool:
        """Return whether an episode was recorded but is not listed, so that shared files may still hold it."""
        recorded_count = max(self._info.get("total_episodes") or 0, get_episode_index(self.episodes[-1]) + 1)
        return episode_index < recorded_count and episode_index not in self._indices

    def get_data_path(self, episode: EpisodeRecord) -> Path:
        return self._format_path("data_path", episode, "data")

    def get_video_path(self, episode: EpisodeRecord, key: str) -> Path:
        return self._format_path("video_path", episode, f"videos/{key}", video_key=key)

    def find_data_paths(self) -> list[Path]:
        """Return every file that matches the `data_path` template."""
        return sorted(self.directory.glob(re.sub(r"(\{.*?\})+", "*", self._info["data_path"])))

    def _format_path(self, template_key: str, episode: EpisodeRecord, prefix: str, **fields: Any) -> Path:
        if self.is_version_2:
            fields["episode_index"] = get_episode_index(episode)
            fields["episode_chunk"] = get_episode_index(episode) // (self._info.get("chunks_size") or 1000)
        else:
            for name in ("chunk_index", "file_index"):
                fields[name] = int(get_field(episode, f"{prefix}/{name}"))
        template = self._info.get(template_key)
        try:
            path = Path(str.format(template, **fields))
        except (AttributeError, LookupError, TypeError, ValueError) as error:
            raise ValueError(
                f"{template_key} in {INFO_PATH} must be a template with the fields {list(fields)}, got {template!r}."
            ) from error
        # Symbolic links are not resolved, because every file in huggingface_hub's cache is one.
        if path.anchor or ".." in path.parts:
            raise ValueError(f"{template_key} in {INFO_PATH} must stay inside the dataset's directory, got {path}.")
        return self.directory / path

    def _read_version_2_records(self) -> list[EpisodeRecord]:
        path = self.directory / "meta" / "episodes.jsonl"
        with add_error_context(str(path)):
            return [json.loads(line) for line in path.read_bytes().splitlines() if line.strip()]

    def _read_version_3_records(self) -> list[EpisodeRecord]:
        records = []
        for path in sorted(self.directory.glob("meta/episodes/*/[!.]*.parquet")):
            with add_error_context(str(path)), open_parquet(path) as file:
                names = [name for name in file.schema_arrow.names if not name.startswith("stats/")]
                records += file.read(names).to_pylist()
        return records


def get_episode_index(episode: EpisodeRecord) -> int:
    return episode["episode_index"]


def get_field(episode: EpisodeRecord, name: str) -> Any:
    if episode.get(name) is None:
        raise ValueError(f"Episode {get_episode_index(episode)} has no {name!r} in meta/episodes.")
    return episode[name]


@contextmanager
def add_error_context(location: str) -> Iterator[None]:
    """Raise any file or content error as a ValueError that starts with `location`."""
    try:
        yield
    except FileNotFoundError as error:
        raise ValueError(f"{location}: The file is missing.") from error
    except (OSError, ValueError) as error:
        raise ValueError(f"{location}: {error}") from error
