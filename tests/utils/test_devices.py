"""Device selection."""

import pytest
import torch

from imwm_agents.utils.devices import resolve_device


@pytest.fixture(autouse=True)
def disable_cuda(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)


def test_resolve_device_auto_without_gpu_selects_cpu():
    assert resolve_device("auto") == torch.device("cpu")


@pytest.mark.parametrize(("device", "message"), [("gpu", "Unknown device 'gpu'"), ("cuda:1", "sees no GPU")])
def test_resolve_device_unavailable_device_raises(device, message):
    with pytest.raises(ValueError, match=message):
        resolve_device(device)
