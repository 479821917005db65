"""Output paths."""

from pathlib import Path

import pytest

from imwm_agents.cli import main
from imwm_agents.cli.options import OutputOptions
from imwm_agents.cli.outputs import reserve_output_directory

pytestmark = pytest.mark.usefixtures("in_tmp_path")


def test_output_created_by_another_run_is_not_overwritten(monkeypatch):
    def collect_while_another_run_finishes(task, path, *_, **__):
        Path("data.h5").write_text("other run")
        path.write_text("this run")

    monkeypatch.setattr("imwm_agents.data.collect", collect_while_another_run_finishes)
    main(["collect", "cube", "--output", "data.h5"])
    contents = {path.name: path.read_text() for path in Path().iterdir()}
    assert contents == {"data.h5": "other run", "data-2.h5": "this run"}


def test_identical_concurrent_command_is_rejected(monkeypatch):
    def collect_while_another_run_starts(task, path, *_, **__):
        path.write_text("first run")
        with pytest.raises(SystemExit, match="already running"):
            main(["collect", "cube"])

    monkeypatch.setattr("imwm_agents.data.collect", collect_while_another_run_starts)
    main(["collect", "cube"])
    assert [path.read_text() for path in Path("runs").iterdir()] == ["first run"]


def test_reserve_output_directory_default_is_unique_and_removed_if_empty():
    with reserve_output_directory(OutputOptions(), "report") as directory:
        (directory / "README.md").touch()
    with reserve_output_directory(OutputOptions(), "report") as second_directory:
        assert second_directory == Path("runs/report-2")
    assert list(Path("runs").iterdir()) == [directory]
    with pytest.raises(FileExistsError, match="--overwrite"), reserve_output_directory(OutputOptions(directory), ""):
        pass


@pytest.mark.slow
def test_every_path_expands_home_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    for command in (
        "collect tworoom --episodes 40 --workers 1 --output=~/data.h5",
        "train --demos=~/data.h5 --steps 10 --output=~/agent",
        "evaluate ~/agent --planner fast --episodes 1 --dataset=~/data.h5 --output=~/result.json",
        "demo ~/agent --planner fast --episodes 1 --output=~/demo.gif",
        "reproduce ~/agent --experiments gate --cells 1 --episodes 3 --workers 1 --cache=~/cache --output=~/report",
    ):
        main(command.split())
    assert list(tmp_path.iterdir()) == [tmp_path / "home"]
    names = {path.name for path in (tmp_path / "home").iterdir()}
    assert names >= {"data.h5", "agent.zip", "tensorboard", "result.json", "demo.gif", "report"}
    with pytest.raises(SystemExit, match="exists"):
        main(["collect", "tworoom", "--output=~/data.h5"])
