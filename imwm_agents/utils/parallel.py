"""Parallel execution of jobs, in local processes or on a Ray cluster."""

import pickle
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext, suppress
from itertools import batched
from numbers import Integral
from typing import TYPE_CHECKING, Any

import cloudpickle
import gymnasium as gym
from gymnasium.envs.registration import EnvSpec
from joblib import Parallel, cpu_count, delayed
from rich.progress import track

from imwm_agents.utils.imports import import_optional

if TYPE_CHECKING:
    import torch

MAX_WORKERS = 10_000
JOBS_PER_WORKER = 2  # in one batch of Ray jobs
PICKLING_ERRORS = (pickle.PicklingError, TypeError, AttributeError, ValueError, RuntimeError)


def validate_workers(workers: int, name: str = "workers") -> None:
    if not isinstance(workers, Integral) or not (workers == -1 or 1 <= workers <= MAX_WORKERS):
        raise ValueError(f"{name} must be an integer from 1 to {MAX_WORKERS}, or -1 for one per core, got {workers!r}.")


def limit_workers(workers: int, device: torch.device | str) -> int:
    """Return `workers` for jobs on the CPU, and 1 on a GPU, where each process would need its own CUDA context.

    :param device: a resolved device, not "auto".
    """
    validate_workers(workers)
    return workers if str(device).startswith("cpu") else 1


def run_jobs[T](
    jobs: Sequence[Callable[[], T]],
    workers: int = -1,
    ray: str | None = None,
    label: str | None = None,
    ordered: bool = True,
) -> Iterator[T]:
    """Yield each job's result. Workers are processes, and have this process's Gymnasium registry.

    :param workers: the number of processes, or -1 for one per core.
    :param ray: the address of a Ray cluster that runs the jobs.
    :param label: the label of a progress bar; None shows no bar.
    :param ordered: whether results must be in the order of `jobs`.
    """
    validate_workers(workers)
    if ray and workers == 1:  # joblib would run every job in this process
        raise ValueError(f"ray={ray!r} requires workers > 1 or -1 and an agent on the CPU, got workers=1.")
    results = _run_on_ray(jobs, workers, ray) if ray and jobs else _run_locally(jobs, workers, ordered)
    yield from track(results, label, total=len(jobs)) if label else results


def _run_locally[T](jobs: Sequence[Callable[[], T]], workers: int, ordered: bool) -> Iterator[T]:
    core_count = cpu_count()
    process_count = core_count if workers == -1 else min(workers, max(len(jobs), core_count))
    if process_count == 1 or len(jobs) <= 1:
        return (job() for job in jobs)
    parallel = _create_parallel(process_count, "loky", return_as="generator" if ordered else "generator_unordered")
    return parallel(_serialize_jobs(jobs))


def _run_on_ray[T](jobs: Sequence[Callable[[], T]], workers: int, address: str) -> Iterator[T]:
    ray = import_optional("ray", "Running on a cluster")
    import_optional("ray.util.joblib", "Running on a cluster").register_ray()
    with nullcontext() if ray.is_initialized() else ray.init(address):  # a caller's connection stays open
        worker_count = int(ray.cluster_resources()["CPU"]) if workers == -1 else workers
        with _create_parallel(worker_count, "ray", ray_remote_args={"num_cpus": 1}) as parallel:
            # Ray's backend cannot stream results, so batches let the caller save them before the last job ends.
            for batch in batched(jobs, JOBS_PER_WORKER * worker_count, strict=False):
                yield from parallel(_serialize_jobs(batch))


def _create_parallel(worker_count: int, backend: str, **options: Any) -> Parallel:
    """Override a caller's `joblib.parallel_config`: jobs seed the global generators, which threads would share."""
    return Parallel(worker_count, backend, prefer=None, require=None, **options)


def _serialize_jobs(jobs: Sequence[Callable[[], Any]]) -> Iterator[Any]:
    """Pickle each job to bytes, because joblib and Ray would pass its large arrays as read-only shared memory."""
    pickled_specs = _serialize_registry()
    for job in jobs:
        try:
            pickled_job = cloudpickle.dumps(job)
        except PICKLING_ERRORS as error:
            raise ValueError(
                f"Worker processes require a picklable agent and environment ({error}). Pass workers=1."
            ) from error
        yield delayed(_run_serialized_job)(pickled_job, pickled_specs)


def _serialize_registry() -> list[bytes]:
    """Pickle each registered spec separately, so that an unpicklable one does not fail jobs that do not use it."""
    pickled_specs = []
    for spec in list(gym.registry.values()):
        with suppress(*PICKLING_ERRORS):
            pickled_specs.append(cloudpickle.dumps((spec, _get_main_entry_points(spec))))
    return pickled_specs


def _get_main_entry_points(spec: EnvSpec) -> dict[str, Any]:
    """Resolve entry points of the form "__main__:name". A worker's `__main__` is not the caller's script."""
    entry_points = [spec.entry_point, spec.vector_entry_point]
    entry_points += [wrapper.entry_point for wrapper in spec.additional_wrappers]
    names = [text.partition(":")[2] for text in entry_points if isinstance(text, str) and text.startswith("__main__:")]
    return {name: getattr(sys.modules["__main__"], name) for name in names}


def _run_serialized_job(pickled_job: bytes, pickled_specs: list[bytes]) -> Any:
    with warnings.catch_warnings():
        # A package that the job imports registers its environments again.
        warnings.filterwarnings("ignore", ".*Overriding environment")
        for pickled_spec in pickled_specs:
            with suppress(ImportError):  # a cluster node may lack a package that the job does not use
                spec, main_entry_points = pickle.loads(pickled_spec)
                vars(sys.modules["__main__"]).update(main_entry_points)
                gym.registry[spec.id] = spec
        return pickle.loads(pickled_job)()
