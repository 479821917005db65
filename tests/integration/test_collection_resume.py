"""An interrupted command or a full disk destroys no file, and the same command resumes."""

import signal
from pathlib import Path

import h5py
import pytest
from helpers import CLI_SCRIPT, run_python, signal_after_file_exists

from imwm_agents import collect
from imwm_agents.cli import SIGINT_EXIT_CODE, main
from imwm_agents.data import collection

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("in_tmp_path")]

EPISODE_COUNT = 400
COLLECT_COMMAND = ["collect", "tworoom", "--episodes", str(EPISODE_COUNT), "--seed", "0", "--workers", "1"]


def read_hdf5(path):
    with h5py.File(path) as file:
        return dict(file.attrs), {name: column[:].tobytes() for name, column in file.items()}


@pytest.mark.parametrize(
    ("signal_number", "expected_exit_code"), [(signal.SIGKILL, -signal.SIGKILL), (signal.SIGINT, SIGINT_EXIT_CODE)]
)
def test_collect_after_interruption_resumes(signal_number, expected_exit_code, monkeypatch):
    collect("tworoom", "uninterrupted.h5", EPISODE_COUNT, workers=1)
    Path("data.h5").write_text("existing")
    command = [*COLLECT_COMMAND, "--output", "data.h5", "--overwrite"]
    exit_code, errors = signal_after_file_exists(command, ".unfinished-*/tworoom-*", signal_number)
    assert exit_code == expected_exit_code, errors
    assert "Traceback" not in errors
    assert Path("data.h5").read_text() == "existing"

    job_counts = []
    run_jobs = collection.run_jobs

    def count_and_run_jobs(jobs, *args, **kwargs):
        job_counts.append(len(jobs))
        return run_jobs(jobs, *args, **kwargs)

    monkeypatch.setattr(collection, "run_jobs", count_and_run_jobs)
    main(command)
    assert 0 < sum(job_counts) < EPISODE_COUNT // collection.EPISODES_PER_JOB
    assert read_hdf5("data.h5") == read_hdf5("uninterrupted.h5")
    assert {path.name for path in Path().iterdir()} == {"data.h5", "uninterrupted.h5"}


@pytest.mark.parametrize(("name", "max_file_bytes"), [("collect", 30_000), ("collect", 600_000), ("train", 500_000)])
def test_full_disk_prints_error_and_preserves_existing_file(name, max_file_bytes, demos):
    command = COLLECT_COMMAND if name == "collect" else ["train", "tworoom", "--demos", str(demos), "--steps", "3"]
    Path("existing.zip").write_text("existing")
    # A write beyond the limit fails, as on a full disk. `preexec_fn` would run other libraries' fork handlers.
    set_limit = f"import resource; resource.setrlimit(resource.RLIMIT_FSIZE, ({max_file_bytes}, {max_file_bytes}))"
    process = run_python("-c", f"{set_limit}\n{CLI_SCRIPT}", *command, "--output", "existing.zip", "--overwrite")
    assert process.returncode == 1
    assert "File too large" in process.stderr
    assert "Traceback" not in process.stderr
    assert Path("existing.zip").read_text() == "existing"
    assert not any(Path().rglob(".partial-*"))
