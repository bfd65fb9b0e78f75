import subprocess
import sys
from pathlib import Path

import pytest
import torch


@pytest.mark.skipif(torch.cuda.is_available(), reason="a real GPU runs the real thing")
def test_the_gpus_host_code_passes_under_fake_cuda_tensors():
    tests = Path(__file__).with_name("under_fake_cuda.py")

    run = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", tests], capture_output=True, text=True, timeout=900
    )

    assert run.returncode == 0, run.stdout + run.stderr
