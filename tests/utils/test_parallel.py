"""Jobs in worker processes. They are lambdas, because a worker cannot import this module."""

import os
import sys
import threading

import gymnasium as gym
import joblib
import numpy as np
import pytest
import torch
from gymnasium.envs.registration import EnvSpec
from helpers import run_python

from imwm_agents.utils.parallel import limit_workers, run_jobs

REGISTERING_SCRIPT = """
import threading
import gymnasium as gym
from gymnasium.envs.classic_control import PendulumEnv
from imwm_agents.utils.parallel import run_jobs

class ScriptEnv(PendulumEnv):
    pass

gym.register("ByClass-v0", ScriptEnv, kwargs={"g": 1})
gym.register("ByName-v0", "__main__:ScriptEnv", kwargs={"g": 2})
gym.register("Unpicklable-v0", ScriptEnv, kwargs={"g": threading.Lock()})
jobs = [lambda name=name: gym.make(name).unwrapped.g for name in ("ByClass-v0", "ByName-v0")]
print(list(run_jobs(jobs, workers=2)))
"""


@pytest.fixture(params=["local", pytest.param("ray", marks=pytest.mark.filterwarnings("ignore"))])
def ray_address(request):
    """None, or the address of a Ray cluster on loopback."""
    return request.getfixturevalue("cluster_address") if request.param == "ray" else None


@pytest.mark.parametrize(("device", "expected"), [("cpu", -1), (torch.device("cpu"), -1), ("cuda:1", 1), ("mps", 1)])
def test_limit_workers_gpu_gives_one_worker(device, expected):
    assert limit_workers(-1, device) == expected


@pytest.mark.parametrize("workers", [0, -2, 10**9, 1.5, None])
def test_run_jobs_invalid_workers_raises(workers):
    with pytest.raises(ValueError, match=f"workers must be .* got {workers}"):
        list(run_jobs([int], workers))


def test_run_jobs_without_ray_installed_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(ValueError, match=r"pip install .*\[ray\]"):
        list(run_jobs([int], ray="127.0.0.1:1"))


@pytest.mark.slow
@pytest.mark.parametrize(
    "config",
    [{"backend": "threading"}, {"backend": "multiprocessing"}, {"prefer": "threads"}, {"require": "sharedmem"}],
)
def test_run_jobs_ignores_callers_joblib_config(config):
    with joblib.parallel_config(**config):
        results = list(run_jobs([lambda index=index: (index, os.getpid()) for index in range(4)], workers=2))
    assert [index for index, _ in results] == [0, 1, 2, 3]
    assert os.getpid() not in [process_id for _, process_id in results]


@pytest.mark.slow
def test_run_jobs_workers_get_writable_arrays_and_current_registry(ray_address, monkeypatch):
    array = np.zeros(10**6)
    jobs = [lambda: np.add(array, 1, out=array).sum(), lambda: gym.make("Custom-v0").unwrapped.g]
    for gravity in (1, 2):  # local workers are reused, and must not keep the first spec
        spec = EnvSpec("Custom-v0", "gymnasium.envs.classic_control:PendulumEnv", kwargs={"g": gravity})
        monkeypatch.setitem(gym.registry, spec.id, spec)
        assert list(run_jobs(jobs, workers=2, ray=ray_address)) == [10**6, gravity]
    assert not array.any()


@pytest.mark.slow
def test_run_jobs_workers_get_environments_of_the_main_script(tmp_path):
    (tmp_path / "script.py").write_text(REGISTERING_SCRIPT)
    process = run_python(tmp_path / "script.py")
    assert (process.stdout, process.stderr) == ("[1, 2]\n", "")


@pytest.mark.slow
def test_run_jobs_unpicklable_job_raises():
    lock = threading.Lock()
    with pytest.raises(ValueError, match=r"picklable.*workers=1"):
        list(run_jobs([lambda: lock.locked()] * 2, workers=2))
