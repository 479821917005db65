"""Agents on the Hugging Face Hub."""

import io
from pathlib import Path

from imwm_agents.checkpoint.serialization import Checkpoint, save_checkpoint
from imwm_agents.data.readers.hub import URI_PREFIX

AGENT_FILE_NAME = "agent.zip"


def download_agent(uri: str, revision: str | None) -> Path:
    """Download `hf://user/name[@revision][/file.zip]` into huggingface_hub's cache, and return its path."""
    from huggingface_hub import hf_hub_download, parse_hf_uri

    location = parse_hf_uri(uri.rstrip("/"))
    if revision and location.revision not in (None, revision):
        raise ValueError(f"revision={revision!r} contradicts the revision in {uri}. Pass only one.")
    try:
        path = hf_hub_download(
            location.id,
            location.path_in_repo or AGENT_FILE_NAME,
            repo_type=location.type,
            revision=revision or location.revision,
        )
    except OSError as error:
        raise FileNotFoundError(f"Cannot download {uri}: {' '.join(str(error).split())}") from error
    return Path(path)


def parse_repo_id(name: str) -> str:
    """Validate "user/name" or "hf://user/name", and return the former."""
    from huggingface_hub.utils import validate_repo_id

    repo_id = str(name).removeprefix(URI_PREFIX)
    validate_repo_id(repo_id)
    if "/" not in repo_id:
        raise ValueError(f"repo_id must have the form 'user/name', got {name!r}.")
    return repo_id


def upload_agent(
    repo_id: str, checkpoint: Checkpoint, model_card: str, private: bool, commit_message: str, token: str | None
) -> str:
    """Create the repository if it does not exist, and commit both files at once. Returns the commit's `hf://` id."""
    from huggingface_hub import CommitOperationAdd, HfApi

    archive = io.BytesIO()
    save_checkpoint(archive, checkpoint)
    api = HfApi(token=token)
    api.create_repo(repo_id, private=private, exist_ok=True)
    operations = [
        CommitOperationAdd(AGENT_FILE_NAME, archive.getvalue()),
        CommitOperationAdd("README.md", model_card.encode()),
    ]
    commit = api.create_commit(repo_id, operations, commit_message=commit_message)
    return f"{URI_PREFIX}{repo_id}@{commit.oid}"
