"""The container of a saved agent: one zip of versioned JSON and safetensors."""

import json
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from io import BufferedIOBase
from typing import Any

import safetensors.torch
from safetensors import SafetensorError
from torch import Tensor

from imwm_agents.utils.files import PathOrBuffer, atomic_write, ensure_zip_suffix

FORMAT = "imwm-agent"
VERSION = 7
DESCRIPTION_NAME = "agent.json"
WEIGHTS_NAME = "weights.safetensors"
MAX_JSON_BYTES = 2**22  # of agent.json and of the safetensors header: parsing takes over 20 times as much memory
MAX_WEIGHT_BYTES = 2**31


def write_archive(path: PathOrBuffer, description: dict[str, Any], tensors: dict[str, Tensor]) -> None:
    """Write the archive to a buffer, or atomically to a path, to which ".zip" is appended if it lacks that."""
    members = {
        DESCRIPTION_NAME: json.dumps({"format": FORMAT, "version": VERSION, **description}, indent=2).encode(),
        WEIGHTS_NAME: safetensors.torch.save({name: downcast_if_lossless(tensors[name].cpu()) for name in tensors}),
    }
    destination = nullcontext(path) if isinstance(path, BufferedIOBase) else atomic_write(ensure_zip_suffix(path))
    with destination as file, zipfile.ZipFile(file, "w") as archive:
        for name, content in members.items():
            # A bare ZipInfo has a fixed date, so equal agents give equal files.
            archive.writestr(zipfile.ZipInfo(name), content, zipfile.ZIP_DEFLATED)


def read_description(path: PathOrBuffer) -> dict[str, Any]:
    """Read agent.json, and check its format and version."""
    with _report_corruption(path):
        description = json.loads(_read_member(path, DESCRIPTION_NAME, MAX_JSON_BYTES))
    if not isinstance(description, dict) or description.get("format") != FORMAT:
        raise ValueError(f"{path} is not an imwm agent: the format in {DESCRIPTION_NAME} is not {FORMAT!r}.")
    if (version := description.get("version")) not in range(1, VERSION + 1):
        raise ValueError(f"{path} has format version {version}; expected 1 to {VERSION}. Upgrade imwm.")
    return description


def read_tensors(path: PathOrBuffer, max_bytes: int) -> dict[str, Tensor]:
    """Read the weights, unless they unpack to more than `max_bytes` plus the largest header."""
    with _report_corruption(path):
        content = _read_member(path, WEIGHTS_NAME, min(max_bytes + MAX_JSON_BYTES, MAX_WEIGHT_BYTES))
        if (header_size := int.from_bytes(content[:8], "little")) > MAX_JSON_BYTES:
            raise SafetensorError(f"the header has {header_size:,} bytes; expected at most {MAX_JSON_BYTES:,}")
        tensors = safetensors.torch.load(content)
    for name, tensor in tensors.items():
        if not tensor.isfinite().all():
            raise ValueError(f"{name} in {path} is NaN or infinite; expected finite weights. Train the agent again.")
    return tensors


def downcast_if_lossless(tensor: Tensor) -> Tensor:
    """Convert to float16 if that changes no value."""
    is_lossless = tensor.is_floating_point() and tensor.half().to(tensor.dtype).equal(tensor)
    return (tensor.half() if is_lossless else tensor).contiguous()


def _read_member(path: PathOrBuffer, name: str, max_bytes: int) -> bytes:
    with zipfile.ZipFile(path) as archive:
        if name not in archive.namelist():
            raise ValueError(f"{path} is not an imwm agent: it lacks {name}.")
        size = archive.getinfo(name).file_size
        if size > max_bytes:
            raise ValueError(f"{name} in {path} unpacks to {size:,} bytes; expected at most {max_bytes:,}.")
        with archive.open(name) as member:
            return member.read(size)  # with no size, zipfile would unpack past a false one


@contextmanager
def _report_corruption(path: PathOrBuffer) -> Iterator[None]:
    try:
        yield
    except (
        zipfile.BadZipFile,
        zlib.error,
        json.JSONDecodeError,
        UnicodeError,
        RecursionError,
        SafetensorError,
    ) as error:
        raise ValueError(f"{path} is corrupt or is not an imwm agent ({error}). Copy or save it again.") from error
