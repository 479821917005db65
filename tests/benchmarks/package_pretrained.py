"""Shrink a trained agent for imwm_agents/pretrained/. The rounding is lossy, so evaluate the output file.

Usage: python tests/benchmarks/package_pretrained.py runs/pusht.zip imwm_agents/pretrained/pusht.zip
"""

from pathlib import Path

import torch
import tyro

from imwm_agents import IMWMPolicy
from imwm_agents.models import Networks


def quantize_weights(networks: Networks) -> None:
    """Round weights in place, which halves the file. The dynamics stay exact, and the encoders need float16."""
    bfloat16_modules = (networks.proposal, networks.subgoal_model, networks.encoder_heads)
    for module in bfloat16_modules:
        for tensor in module.state_dict().values():
            tensor.copy_(tensor.to(torch.bfloat16))  # the zip compresses the zeroed low bits
    encoders = (networks.encoder, networks.intuition.encoder)
    for module in (*bfloat16_modules, *encoders, networks.bank, networks.intuition.query_network):
        for tensor in module.state_dict().values():
            tensor.copy_(tensor.to(torch.float16))  # `save` then stores float16


def package_agent(source: Path, destination: Path, /) -> None:
    """Write the agent at `source` to `destination`, with quantized weights."""
    policy = IMWMPolicy.load(source, "cpu")
    quantize_weights(policy.networks)
    policy.save(destination)


if __name__ == "__main__":
    tyro.cli(package_agent)
