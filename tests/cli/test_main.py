"""The program's errors, warnings and imports."""

import shlex
import warnings
from pathlib import Path

import pytest
from helpers import run_python

from imwm_agents.cli import COMMANDS, main
from imwm_agents.cli.options import format_command

pytestmark = pytest.mark.usefixtures("in_tmp_path")

HELP_SCRIPT = """
import contextlib, sys
from imwm_agents.cli import COMMANDS, main
for name in COMMANDS:
    with contextlib.suppress(SystemExit):
        main([name, "--help"])
sys.exit("torch" in sys.modules)
"""


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("collect cube --output existing.zip", "--overwrite"),
        ("collect cube --output .", "is a directory"),
        ("collect cube --episodes 1000000000", "--episodes must be an integer from 1 to 1000000,"),
        ("collect cube --workers 1000000000", "--workers"),
        ("collect cube --seed -1", "--seed"),
        ("train", "a task or --demos"),
        ("train pong", "Unknown task"),
        ("train cube --output existing", "existing.zip exists"),
        ("train cube --output existing.zip/agent", "Not a directory"),
        ("train cube --demos missing.h5", "missing.h5"),
        ("train --demos existing.zip", "existing.zip"),
        ("train cube --steps 0", "--steps"),
        ("train cube --steps 1000000000", "--steps"),
        ("train cube --released", "--released requires --world-model"),
        ("train pusht --observation-keys wrist", "--observation-keys requires --demos"),
        ("train cube --world-model lewm --block-length 257", "--block-length must be.* 256"),
        ("train cube --image-key top", "--image-key requires --demos"),
        ("train --demos existing.zip --visuals reference", "--visuals requires a task"),
        ("evaluate existing.zip", "existing.zip"),
        ("evaluate cube --episodes 0", "--episodes"),
        ("evaluate cube --episodes 1000000000", "--episodes must be an integer from 1 to 100000,"),
        ("evaluate cube --workers 0", "--workers"),
        ("demo --episodes 1000000000", "--episodes"),
        ("demo --device gpu", "Unknown device"),
        ("demo --planner quick", "planner.*quick"),
        ("reproduce cube --experiments all", "Unknown experiments"),
        ("reproduce tworoom Two-Room", "agent"),
        ("reproduce --episodes 1000000000", "--episodes"),
        ("reproduce --oracle-episodes 1000000000", "--oracle-episodes"),
        ("compare cube --methods dqn", "methods.*ppo"),
        ("compare cube --steps 1000000000", "--steps"),
        ("compare cube --curve-episodes 1000000000", "--curve-episodes"),
    ],
)
def test_cli_error_is_one_line_and_preserves_existing_files(command, message):
    Path("existing.zip").write_text("existing")
    with pytest.raises(SystemExit, match=rf"\Aimwm: .*{message}.*\Z"):
        main(shlex.split(command))
    assert [path.read_text() for path in Path().rglob("*") if path.is_file()] == ["existing"]


@pytest.mark.filterwarnings("default::UserWarning")
def test_cli_warning_is_one_line(monkeypatch, capsys):
    def warn() -> None:
        warnings.warn("First line.\nSecond line.", stacklevel=1)

    monkeypatch.setitem(COMMANDS, "demo", warn)
    show_warning = warnings.showwarning
    main(["demo"])
    assert capsys.readouterr().err == "imwm: warning: First line. Second line.\n"
    assert warnings.showwarning is show_warning


@pytest.mark.slow
def test_cli_help_does_not_import_torch():
    process = run_python("-c", HELP_SCRIPT)
    assert process.stdout.count("usage:") == len(COMMANDS)
    assert process.returncode == 0, process.stderr


def test_format_command_omits_defaults():
    words = format_command("compare", COMMANDS["compare"], tasks=("cube", "pusht"), seed=0, curve_episodes=2)
    assert words == ["imwm", "compare", "cube", "pusht", "--curve-episodes", "2"]
