"""`imwm reproduce` resumes from its cache after SIGKILL."""

import signal
from pathlib import Path

import pytest
from helpers import run_python

from imwm_agents.cli import main

COMMAND = "reproduce tworoom --experiments grid --cells 3 --episodes 3"
FINISHED_JOB_COUNT = 8
# The process kills itself in the middle of a cache write, so the test does not depend on timing.
PROGRAM = f"""
import os, signal, sys
from pathlib import Path
from imwm_agents.cli import main

def kill_before_rename(event, arguments):
    if event == "os.rename" and len(list(Path("runs/cache").glob("[!.]*.json"))) == {FINISHED_JOB_COUNT}:
        os.kill(os.getpid(), signal.SIGKILL)

sys.addaudithook(kill_before_rename)
main(sys.argv[1:])
"""


def get_cache_mtimes():
    return {path.name: path.stat().st_mtime_ns for path in Path("runs/cache").glob("[!.]*.json")}


@pytest.mark.slow
@pytest.mark.usefixtures("in_tmp_path")
def test_reproduce_after_kill_computes_only_missing_jobs():
    arguments = [*COMMAND.split(), "--workers", "1"]
    process = run_python("-c", PROGRAM, *arguments)
    assert process.returncode == -signal.SIGKILL, process.stderr
    finished_mtimes = get_cache_mtimes()
    assert len(finished_mtimes) == FINISHED_JOB_COUNT

    main(arguments)
    assert finished_mtimes.items() < get_cache_mtimes().items()
    (report_path,) = Path("runs").glob("*/README.md")
    assert f"`imwm {COMMAND}`" in report_path.read_text(encoding="utf-8")
    with pytest.raises(SystemExit, match="--overwrite"):
        main([*arguments, "--output", str(report_path.parent)])
