"""Compiles the sampler's kernels for each kind of card, and interprets them, with no GPU."""

import os
import random
import re
import subprocess
import sys
from collections import defaultdict
from itertools import product
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

triton = pytest.importorskip("triton")
if triton.knobs.runtime.interpret:
    pytest.skip("the interpreter compiles nothing", allow_module_level=True)

from triton.backends.compiler import GPUTarget  # noqa: E402
from triton.runtime import jit  # noqa: E402

from mmcore.worker.sampler import Sampler  # noqa: E402
from mmcore_kernels.cuda import probes  # noqa: E402
from mmcore_kernels.cuda.card import Card  # noqa: E402
from mmcore_kernels.cuda.kernels import CudaKernels  # noqa: E402
from support.sampling_cases import as_tensors, random_batch  # noqa: E402

KERNELS = {"_adjust", "_find_threshold", "_weigh_groups", "_numpy_noise", "_choose"}


@pytest.mark.parametrize(
    ("architecture", "vocabulary"),
    [
        pytest.param(*case, marks=[] if case == (90, 131072) else pytest.mark.slow)
        for case in [*product([80, 89, 90, 100], [131072, 262208]), (90, 32003), (75, 151936)]
    ],
)
def test_start_up_compiles_all_that_any_batch_needs_without_spills(
    architecture, vocabulary, monkeypatch, tmp_path
):
    driver = SimpleNamespace(
        get_current_device=lambda: f"sm_{architecture}",
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", architecture, 32),
    )
    compiled, run = defaultdict(dict), jit.JITFunction.run

    def compile_only(self, *arguments, grid, warmup, **options):
        kernel = run(self, *arguments, grid=grid, warmup=True, **options)
        compiled[self.__name__][kernel.hash] = kernel

    monkeypatch.setattr(jit, "driver", SimpleNamespace(active=driver))
    monkeypatch.setattr(jit.JITFunction, "run", compile_only)
    monkeypatch.setattr(probes, "agrees", lambda *_: True)  # nothing is computed
    card = Card(divmod(architecture, 10), sm_count=108)
    sampler = Sampler(CudaKernels(torch.device("cpu"), card=card))

    sampler.prepare(16, vocabulary)
    assert set(compiled) == KERNELS
    for rows in 1, 2, 16:
        logits, inputs, in_flight = random_batch(random.Random(rows), rows, vocabulary)
        sampler.choose(logits, inputs, as_tensors(in_flight))

    for name, kinds in compiled.items():
        [kernel] = kinds.values()
        (tmp_path / "kernel").write_bytes(kernel.asm["cubin"])
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", tmp_path / "kernel"]
        usage = subprocess.check_output(command, text=True)
        assert int(re.search(r"STACK:(\d+)", usage)[1]) == 0, (name, usage)
        assert kernel.metadata.shared <= 48 * 1024, name


def test_every_kernel_equals_its_reference_in_the_interpreter():
    """Triton chooses its interpreter as it is imported, so that needs a process of its own."""
    tests = Path(__file__).with_name("test_cuda_sampling.py")
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "--noconftest", "-q", "-p", "no:cacheprovider", tests],
        env=os.environ | {"TRITON_INTERPRET": "1"},
        capture_output=True,
        text=True,
    )

    assert done.returncode == 0, done.stdout[-6000:] + done.stderr[-6000:]
    assert "skipped" not in done.stdout.splitlines()[-1]
