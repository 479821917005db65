import os
import sys

import pytest
import torch
from joint_robot import EAGER_FAST, create_robot_agent, make_demonstrations, record_episodes

from imwm_agents import IMWMAgent, PlannerConfig
from imwm_agents.data import collect
from imwm_envs import TASKS
from imwm_envs.rendering.triton_import import import_triton

if sys.platform == "linux":
    os.environ.setdefault("MUJOCO_GL", "egl")  # for other people's environments; MuJoCo is not imported yet
# Ray is to listen on loopback alone, and to report nothing.
os.environ.update(RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0", RAY_USAGE_STATS_ENABLED="0")
import_triton()  # other libraries' environments load Mesa, after which a plain import of Triton crashes


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("requires CUDA")


@pytest.fixture(scope="session", autouse=True)
def cache_directory(tmp_path_factory):
    """Keep the tests and their subprocesses out of the user's cache."""
    directory = tmp_path_factory.mktemp("cache")
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setenv("XDG_CACHE_HOME", str(directory))
        yield directory


@pytest.fixture
def in_tmp_path(tmp_path, monkeypatch):
    """Make an empty directory the working directory."""
    monkeypatch.chdir(tmp_path)


@pytest.fixture(params=TASKS)
def task(request):
    return request.param


@pytest.fixture
def env_id(task):
    return TASKS[task].env_id


@pytest.fixture(scope="session")
def small_planner():
    """The paper's planner with a small budget, on the eager backend."""
    return PlannerConfig(num_samples=40, num_iterations=4, num_elites=8, compiled=False)


@pytest.fixture(scope="session")
def demos(tmp_path_factory):
    path = tmp_path_factory.mktemp("data") / "tworoom.h5"
    collect("tworoom", path, 120, workers=1)
    return path


@pytest.fixture
def agent(small_planner):
    return IMWMAgent.load("tworoom", device="cpu", planner=small_planner)


@pytest.fixture(scope="module")
def cluster_address():
    """The address of a new Ray cluster on the loopback interface."""
    from ray.cluster_utils import Cluster

    options = {"num_cpus": 2, "node_ip_address": "127.0.0.1", "include_dashboard": False, "object_store_memory": 2**27}
    cluster = Cluster(initialize_head=True, head_node_args=options)
    try:
        assert cluster.address.startswith("127.0.0.1:")
        yield cluster.address
    finally:
        cluster.shutdown()


@pytest.fixture(scope="session")
def robot_demos():
    return make_demonstrations(record_episodes(8))


@pytest.fixture(scope="session")
def robot_agent_path(robot_demos, tmp_path_factory):
    """A briefly trained agent with two cameras, joint angles and setpoint actions."""
    path = tmp_path_factory.mktemp("agents") / "robot.zip"
    create_robot_agent(robot_demos).learn(40, log_interval=None).save(path)
    return path


@pytest.fixture
def robot_agent(robot_agent_path):
    return IMWMAgent.load(robot_agent_path, device="cpu", planner=EAGER_FAST)
