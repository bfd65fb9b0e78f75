"""The examples in the plugin docs run as they are written."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from support.plugins import install_plugin
from support.scaffolded import QUICK_CHECKS, checked_here

DOCS = Path(__file__).parents[2] / "docs"


def examples(page):
    return "\n\n".join(re.findall(r"```python\n(.*?)```", (DOCS / page).read_text(), re.DOTALL))


def test_the_guides_examples_make_a_plugin_that_passes_the_kit(tiny_heron, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(install_plugin(tmp_path, "guide", examples("plugins.md")))

    verdicts = checked_here(tiny_heron, *QUICK_CHECKS, plugin="guide")

    assert [str(one) for one in verdicts.values() if one.status != "passed"] == []


@pytest.mark.slow
def test_the_example_tests_pass(heron):
    (heron / "test_examples.py").write_text(examples("plugin-testing.md"))
    path = os.pathsep.join(filter(None, [str(heron), os.environ.get("PYTHONPATH")]))
    command = [sys.executable, "-m", "pytest", "-q", "test_examples.py"]

    run = subprocess.run(
        command, cwd=heron, env=os.environ | {"PYTHONPATH": path}, capture_output=True, text=True
    )

    assert run.returncode == 0 and "5 passed" in run.stdout, run.stdout + run.stderr
