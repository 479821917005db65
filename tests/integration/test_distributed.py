"""Training in two processes under `torchrun`."""

import os
import sys

import pytest
import torch
from helpers import TWOROOM, run_python

from imwm_agents import IMWMAgent

TORCHRUN = ["-m", "torch.distributed.run", "--nproc-per-node", "2", "--master-addr", "127.0.0.1"]
LIBRARY_PROGRAM = """
import os, sys, torch
from imwm_agents import IMWMAgent
torch.distributed.init_process_group("gloo")
IMWMAgent("imwm/TwoRoom-v0", sys.argv[1], device="cpu").learn(30).save(os.environ["RANK"])
torch.distributed.destroy_process_group()
"""


@pytest.mark.slow
def test_two_processes_train_one_agent(demos, tmp_path):
    (tmp_path / "library.py").write_text(LIBRARY_PROGRAM)
    (tmp_path / "cli.py").write_text("from imwm_agents.cli import main; main()")
    variables = os.environ | {"GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0"}
    train_command = ["cli.py", "train", "tworoom", "--demos", str(demos), "--steps", "30", "--device", "cpu"]
    for arguments in (["library.py", str(demos)], train_command):
        process = run_python(*TORCHRUN, *arguments, cwd=tmp_path, env=variables)
        assert process.returncode == 0, process.stderr
    (cli_path,) = (tmp_path / "runs").glob("*.zip")
    assert (tmp_path / "0.zip").read_bytes() == (tmp_path / "1.zip").read_bytes() == cli_path.read_bytes()
    agents = (IMWMAgent(TWOROOM, demos, device="cpu").learn(30), IMWMAgent.load(cli_path, device="cpu"))
    single, parallel = (agent.policy.networks.dynamics.predictor.input_layer.weight for agent in agents)
    assert not torch.allclose(single, parallel, atol=1e-4)
