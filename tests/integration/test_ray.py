"""Jobs on a Ray cluster give the results of local jobs. The cluster is the test's own, on the loopback interface."""

import json
from pathlib import Path

import pytest

from imwm_agents import collect
from imwm_agents.cli import main
from imwm_agents.experiments.cache import CachedJobRunner
from imwm_agents.experiments.reproduction import Study, reproduce
from imwm_agents.utils.parallel import run_jobs

pytestmark = [
    pytest.mark.slow,
    pytest.mark.usefixtures("in_tmp_path"),
    pytest.mark.filterwarnings("ignore"),  # Ray's deprecation and resource warnings
]


def read_step_counts(cache_directory):
    step_counts = []
    for path in sorted(Path(cache_directory).glob("*.json")):
        result = json.loads(path.read_text())["result"]
        if "episodes" in result:
            step_counts.append([episode["steps"] for episode in result["episodes"]])
    return step_counts


def test_reproduce_on_open_connection_equals_local(cluster_address, small_planner):
    import ray

    def run_study(runner):
        settings = {"cells": 2, "episodes": 3, "oracle_episodes": {"tworoom": 2}, "planner": small_planner}
        return reproduce(Study(["tworoom"], runner, device="cpu", **settings), ["oracle"], ["imwm"])

    with ray.init(cluster_address):
        actor_ids = list(run_jobs([lambda: ray.get_runtime_context().get_actor_id()] * 5, ray=cluster_address))
        assert len(actor_ids) == 5
        assert all(actor_ids)
        remote_report = run_study(CachedJobRunner("remote", ray=cluster_address))
        assert ray.is_initialized()
    assert remote_report.markdown == run_study(CachedJobRunner("local", workers=1)).markdown
    assert read_step_counts("remote") == read_step_counts("local") != []


def test_collect_on_ray_equals_local_and_disconnects(cluster_address, monkeypatch):
    import ray

    monkeypatch.setattr("imwm_agents.data.collection.EPISODES_PER_JOB", 2)
    main(["collect", "pusht", "--episodes", "10", "--seed", "0", "--ray", cluster_address, "--output", "remote.h5"])
    assert not ray.is_initialized()
    collect("pusht", "local.h5", 10, seed=0, workers=1)
    assert Path("remote.h5").read_bytes() == Path("local.h5").read_bytes()
