import time

import pytest

from imwm_agents.experiments.cache import CachedJobRunner, Job


def test_run_computes_equal_settings_once(tmp_path):
    calls = []

    def make_job(number):
        return Job({"number": number}, lambda: calls.append(number) or 10 * number)

    runner = CachedJobRunner(tmp_path, workers=1)
    assert runner.run([make_job(1), make_job(2), make_job(1)], "") == [10, 20, 10]
    assert runner.run([make_job(3), make_job(2)], "") == [30, 20]
    assert calls == [1, 2, 3]


def test_run_corrupt_entry_names_file(tmp_path):
    runner = CachedJobRunner(tmp_path, workers=1)
    runner.run([Job({}, int)], "")
    (path,) = tmp_path.iterdir()
    path.write_text("{")
    with pytest.raises(ValueError, match=f"{path.name} is corrupt"):
        runner.run([Job({}, int)], "")


@pytest.mark.usefixtures("in_tmp_path")
def test_run_expands_home_directory(tmp_path, monkeypatch):
    for variable in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(variable, str(tmp_path / "home"))
    CachedJobRunner("~/cache", workers=1).run([Job({}, int)], "")
    assert [path.parent for path in tmp_path.rglob("*.json")] == [tmp_path / "home" / "cache"]


@pytest.mark.slow
def test_run_caches_result_although_earlier_job_fails(tmp_path):
    def fail_after_other_job():
        deadline = time.monotonic() + 120
        while not any(tmp_path.glob("[!.]*.json")) and time.monotonic() < deadline:
            time.sleep(0.05)
        raise ZeroDivisionError

    jobs = [Job({"number": 0}, fail_after_other_job), Job({"number": 1}, lambda: 1)]
    with pytest.raises(ZeroDivisionError):
        CachedJobRunner(tmp_path, workers=2).run(jobs, "")
    assert len(list(tmp_path.glob("*.json"))) == 1
