"""A disk cache of job results, so that an interrupted run resumes."""

import hashlib
import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, Self

from imwm_agents.evaluation.evaluator import get_library_versions
from imwm_agents.utils.files import PathLike, atomic_write, expand_path
from imwm_agents.utils.parallel import limit_workers, run_jobs


class Job(NamedTuple):
    settings: dict[str, Any]
    """Everything that the result depends on. It is the cache key, with the library versions."""
    compute: Callable[[], Any]
    """Returns a JSON-serializable result."""
    tasks: tuple[str, ...] = ()
    """The built-in tasks that it simulates."""


@dataclass(frozen=True)
class CachedJobRunner:
    """Runs the jobs whose results are not cached, locally or on a Ray cluster."""

    directory: PathLike
    """The cache. Only this process accesses it, so cluster nodes need not share it."""
    workers: int = -1
    """The number of processes, or -1 for one per core."""
    ray: str | None = None
    """The address of a Ray cluster."""
    progress_bar: bool = False

    def limit_workers(self, device: str) -> Self:
        """A runner with as many workers as jobs on `device` allow."""
        return replace(self, workers=limit_workers(self.workers, device))

    def run(self, jobs: Sequence[Job], label: str) -> list[Any]:
        """Return each job's result. Jobs with equal settings run once."""
        directory = expand_path(self.directory)
        paths = []
        pending_jobs = {}
        for job in jobs:
            key = json.dumps({**job.settings, "versions": get_library_versions(*job.tasks)}, sort_keys=True)
            path = directory / f"{hashlib.sha256(key.encode()).hexdigest()[:32]}.json"
            paths.append(path)
            if not path.exists():
                pending_jobs[path] = partial(_compute_entry, path, key, job.compute)
        progress_label = label if self.progress_bar and pending_jobs else None
        entries = run_jobs(list(pending_jobs.values()), self.workers, self.ray, progress_label, ordered=False)
        for path, content in entries:
            with atomic_write(path) as temporary_path:
                temporary_path.write_text(content, encoding="utf-8")
        return [_read_result(path) for path in paths]


def _compute_entry(path: Path, key: str, compute: Callable[[], Any]) -> tuple[Path, str]:
    """Results arrive out of order, so each is returned with its path."""
    return path, json.dumps({"settings": json.loads(key), "result": compute()})


def _read_result(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())["result"]
    except (ValueError, KeyError, TypeError) as error:
        raise ValueError(f"{path} is corrupt. Delete it to compute the result again.") from error
