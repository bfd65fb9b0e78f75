import os
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

CHECK = Path(__file__).with_name("check.py")
ABSENT = ("mmcore", "__editable__", "hypothesis", "_hypothesis", "openai", "fastapi", "uvicorn")
ABSENT += ("skimage", "scikit_image", "mistral_common", "pillow_heif", "ray")
ABSENT += ("llguidance", "greenery", "prometheus_client", "pypdfium2", "pikepdf", "pytest_timeout")
ABSENT += ("torchvision", "av", "psutil", "num2words")


def test_without_a_gpu_it_says_so_and_fails(tmp_path):
    hidden = os.environ | {"CUDA_VISIBLE_DEVICES": ""}

    command = [sys.executable, CHECK, "--out", tmp_path]
    run = subprocess.run(command, env=hidden, capture_output=True, text=True)

    assert run.returncode != 0
    assert "no GPU" in run.stderr


@pytest.mark.slow
def test_the_dry_run_passes_where_neither_mmcore_nor_its_tools_are_installed(tmp_path):
    venv.create(tmp_path, symlinks=True)
    [packages] = tmp_path.glob("lib/*/site-packages")
    for entry in Path(sysconfig.get_path("purelib")).iterdir():
        if not entry.name.startswith(ABSENT) and entry.suffix != ".pth":
            (packages / entry.name).symlink_to(entry)

    command = [tmp_path / "bin/python", CHECK, "--dry-run", "--out", tmp_path / "out"]
    run = subprocess.run(command, capture_output=True, text=True, timeout=1800)

    assert run.returncode == 0, run.stdout + run.stderr
    report = (tmp_path / "out/report.md").read_text()
    for expected in (
        "needs mistral-common",
        "first token",
        "of the bandwidth",
        "against transformers",
    ):
        assert expected in report


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["kernel"], "choose from first, kernels"),
        (["--minutes", "0"], "above 0"),
        (["serving", "--url", "http://127.0.0.1:1"], "--url needs --model"),
    ],
)
def test_bad_arguments_are_refused_before_anything_runs(arguments, message):
    run = subprocess.run([sys.executable, CHECK, *arguments], capture_output=True, text=True)

    assert run.returncode == 2 and message in run.stderr
