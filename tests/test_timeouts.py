"""conftest.py gives every test a time limit."""

import subprocess
import sys


def test_every_collected_test_has_a_timeout(request):
    limits = {item.nodeid: item.get_closest_marker("timeout") for item in request.session.items}

    assert [name for name, limit in limits.items() if limit is None] == []


def test_pytest_still_runs_without_the_timeout_plugin(request):
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:timeout", "-p", "no:cacheprovider"]
    command += ["--strict-config", "tests/family/test_install_hints.py"]

    run = subprocess.run(command, cwd=request.config.rootpath, capture_output=True, text=True)

    assert run.returncode == 0, run.stdout + run.stderr
