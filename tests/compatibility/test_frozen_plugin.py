"""The plugin that `mmcore plugin new` wrote in release 1.0 works, unchanged, on this core."""

import os
import shutil
import subprocess
import sys
from importlib import import_module
from pathlib import Path

import pytest

from mmcore.testing import check_plugin
from support.scaffolded import QUICK_CHECKS, checked_here, installed

FROZEN = Path(__file__).parent / "release_1_0/mmcore-heron"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    copy = shutil.copytree(FROZEN, tmp_path_factory.mktemp("frozen") / FROZEN.name)
    with installed(copy):
        yield copy


@pytest.fixture(scope="module")
def checkpoint(folder):
    tiny = import_module("mmcore_heron.tiny")
    assert Path(tiny.__file__).is_relative_to(folder)
    return str(tiny.write(folder / "tiny"))


def test_it_passes_the_quick_checks(checkpoint):
    verdicts = checked_here(checkpoint, *QUICK_CHECKS)

    assert [str(one) for one in verdicts.values() if one.status != "passed"] == []


@pytest.mark.slow
def test_it_passes_the_whole_kit(checkpoint):
    assert set(check_plugin(checkpoint).values()) == {"passed"}


@pytest.mark.slow
def test_its_own_tests_pass(folder):
    path = os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))
    command, env = [sys.executable, "-m", "pytest", "-q"], os.environ | {"PYTHONPATH": path}

    run = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True)

    assert run.returncode == 0 and "4 passed" in run.stdout, run.stdout + run.stderr
