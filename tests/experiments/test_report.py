import pytest

from imwm_agents.experiments.report import MarkdownReport


def test_add_task_table_has_one_column_per_task():
    report = MarkdownReport("Title", ["imwm"], ["tworoom", "pusht"])
    report.add_task_table([{"a": 1, "b": "x|y"}, {"a": 3, "b": 4}])
    assert report.markdown.endswith("|  | Two-Room | Push-T |\n| --- | --- | --- |\n| a | 1 | 3 |\n| b | x\\|y | 4 |\n")


@pytest.mark.usefixtures("in_tmp_path")
def test_write_expands_home_directory(tmp_path, monkeypatch):
    for variable in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(variable, str(tmp_path / "home"))
    report = MarkdownReport("Title", ["imwm"], [])
    report.write("~/report")
    assert (tmp_path / "home" / "report" / "README.md").read_text() == report.markdown
