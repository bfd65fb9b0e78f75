"""The serving benchmark's way to another server."""

import re
import subprocess
import sys

import pytest

from gpu_check.machine import ROOT
from support.serving import serving


def benchmark(*arguments):
    command = [sys.executable, ROOT / "benchmarks/gpu_serving.py", "--dry-run", *arguments]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.slow
def test_a_server_the_engine_and_transformers_get_the_same_prompts(tmp_path):
    benchmark("--model", tmp_path, "--write")

    with serving(str(tmp_path), "--max-model-len", "1024") as server:
        url = str(server.http.base_url)
        printed = benchmark("--model", tmp_path, "--rounds=1", "mmcore", "transformers", url)

    lengths = re.findall(r"prompt tokens: (.+)", printed)
    # [INST] and its end, <s>, and 32 words of which the first is spelt out; then the two images.
    assert lengths == [f"38, {38 + 2 * 3}, {38 + 3 * 5}"] * 3
    assert f"mmcore against {url}" in printed
