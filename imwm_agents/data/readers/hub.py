"""Datasets on the Hugging Face Hub, and incomplete clones of them."""

import glob
from pathlib import Path
from typing import Any

URI_PREFIX = "hf://"
LFS_POINTER_PREFIX = b"version https://git-lfs.github.com/spec/"


def is_hub_uri(source: Any) -> bool:
    return isinstance(source, str) and source.startswith(URI_PREFIX)


def download_dataset(uri: str) -> Path:
    """Download `hf://[datasets/]user/name[@revision][/path]` into huggingface_hub's cache, and return its path."""
    from huggingface_hub import parse_hf_uri, snapshot_download

    identifier = uri.removeprefix(URI_PREFIX).removeprefix("datasets/").rstrip("/")
    location = parse_hf_uri(f"{URI_PREFIX}datasets/{identifier}")
    pattern = glob.escape(location.path_in_repo)
    try:
        directory = snapshot_download(
            location.id,
            repo_type="dataset",
            revision=location.revision,
            allow_patterns=[pattern, f"{pattern}/*"] if pattern else None,
        )
    except OSError as error:
        raise ValueError(f"Cannot download {uri}: {' '.join(str(error).split())}") from error
    path = Path(directory, location.path_in_repo)
    if not path.exists():
        raise ValueError(f"The repository {location.id} has no file or directory {location.path_in_repo!r}.")
    return path


def reject_lfs_pointer(path: Path) -> None:
    """Raise ValueError for the placeholder that a clone without Git LFS has instead of a large file."""
    with path.open("rb") as file:
        if file.read(len(LFS_POINTER_PREFIX)) == LFS_POINTER_PREFIX:
            raise ValueError("It is a Git LFS pointer; run `git lfs pull` to download its content.")
