"""The check's own machinery, on tests and scripts that misbehave."""

import os
import time

import pytest

from gpu_check import running
from gpu_check.machine import Machine, environment
from gpu_check.results import Results
from gpu_check.running import Part, Runner, Script, run_parts

MISBEHAVING = """
import os, pathlib, sys, time, types, pytest

def test_crashes(): os.abort()
def test_hangs(): time.sleep(600)
def test_fails(): assert pathlib.Path(__file__).with_name("mended").exists()
def test_skips(): pytest.skip("one card")

def test_leaves_the_device_in_error():
    def synchronize(): raise RuntimeError("illegal memory access")
    cuda = types.SimpleNamespace(is_initialized=lambda: True, synchronize=synchronize)
    sys.modules["torch"] = types.SimpleNamespace(cuda=cuda)

@pytest.mark.parametrize("number", range(3))
def test_passes(number):
    with pathlib.Path(__file__).with_name("runs").open("a") as runs:
        runs.write(str(number))
"""


@pytest.fixture
def runner(tmp_path, monkeypatch):
    monkeypatch.setattr(running, "ROOT", tmp_path)
    (tmp_path / "check_it.py").write_text(MISBEHAVING)
    results = Results(tmp_path / "out", ["one", "two"], tmp_path / "copy")
    variables = environment(tmp_path, results.tuning, dry_run=True)
    return Runner(Machine("a test", 2, True), variables, tmp_path, results, test_seconds=2)


def part(name, *steps, minutes=0):
    return Part(name, "", minutes, steps)


def python(source):
    return Script("script", ["-c", source])


def outcomes(runner, name="one"):
    return {test.rpartition("::")[2]: one for test, one in runner.results[name].tests.items()}


def test_a_crash_a_hang_or_a_lost_device_costs_one_test(runner, tmp_path):
    runner.run(part("one", running.Tests(["check_it.py"])))

    found = outcomes(runner)
    assert sorted((tmp_path / "runs").read_text()) == ["0", "1", "2"]
    assert runner.results["one"].summary.startswith("failed (4 failed, 3 passed, 1 skipped;")
    assert "SIGABRT" in found["test_crashes"]["detail"]
    assert "in test_hangs" in found["test_hangs"]["detail"]
    assert "illegal memory access" in found["test_leaves_the_device_in_error"]["detail"]
    report = (tmp_path / "copy/report.md").read_text()
    assert "Skipped 1: one card" in report and "check_it.py::test_fails" in report


def test_resuming_runs_what_has_not_passed(runner, tmp_path):
    tests = running.Tests(["check_it.py::test_fails", "check_it.py::test_passes"], alone=True)
    run_parts(runner, [part("one", tests)], resume=False)
    assert runner.results["one"].verdict == "failed"
    (tmp_path / "mended").touch()

    run_parts(runner, [part("one", tests)], resume=True)

    assert runner.results["one"].verdict == "passed"
    assert (tmp_path / "runs").read_text() == "012"


def test_a_test_that_is_gone_or_cannot_be_imported_fails(runner, tmp_path):
    (tmp_path / "check_broken.py").write_text("import not_installed")
    targets = ["check_broken.py", "check_it.py::test_pass", "check_it.py::test_passes[1]"]

    runner.run(part("one", running.Tests(targets, alone=True)))

    statuses = {name: one["status"] for name, one in outcomes(runner).items()}
    assert statuses == {
        "check_broken.py": "failed",
        "test_pass": "failed",
        "test_passes[1]": "passed",
    }


def test_a_part_ends_at_its_deadline_with_what_it_had_and_the_next_runs(runner, monkeypatch):
    monkeypatch.setattr(running, "PART_SECONDS", 3)
    stuck = "import os, time; print(os.getpid()); time.sleep(600)"

    run_parts(runner, [part("one", python(stuck)), part("two", python("pass"))], resume=False)

    [pid] = runner.results["one"].figures
    assert [runner.results[name].verdict for name in ("one", "two")] == ["failed", "passed"]
    with pytest.raises(ProcessLookupError):
        os.kill(int(pid), 0)


def test_a_benchmark_that_would_not_fit_is_left_for_the_next_run(runner):
    parts = [part("one", python("pass")), part("two", python("pass"), minutes=5)]

    run_parts(runner, parts, resume=False, deadline=time.monotonic() + 120)
    assert runner.results["two"].verdict == "not run"

    run_parts(runner, parts, resume=True, deadline=time.monotonic() + 120)
    assert runner.results["two"].verdict == "passed"


def test_an_earlier_pass_does_not_count_in_a_new_run(runner):
    run_parts(runner, [part("one", python("print('fast')"))], resume=False)
    run_parts(runner, [part("one", python("raise SystemExit('no room')"))], resume=False)

    assert runner.results["one"].verdict == "failed" and not runner.results["one"].figures
    assert "no room" in outcomes(runner)["script"]["detail"]
