"""Compiles the sampler's kernels for each kind of card, and interprets them, with no GPU."""

import os
import random
import subprocess
import sys
from itertools import product
from pathlib import Path

import pytest
import torch

triton = pytest.importorskip("triton")
if triton.knobs.runtime.interpret:
    pytest.skip("the interpreter compiles nothing", allow_module_level=True)


from mmcore.worker.sampler import Sampler  # noqa: E402
from mmcore_kernels.cuda import probes  # noqa: E402
from mmcore_kernels.cuda.card import Card  # noqa: E402
from mmcore_kernels.cuda.kernels import CudaKernels  # noqa: E402
from support.compiled_kernels import assert_sound_code, only_compile  # noqa: E402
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
    compiled = only_compile(monkeypatch, architecture)
    monkeypatch.setattr(probes, "agrees", lambda *_: True)  # nothing is computed
    card = Card(divmod(architecture, 10), sm_count=108)
    sampler = Sampler(CudaKernels(torch.device("cpu"), card=card))

    sampler.prepare(16, vocabulary)
    assert set(compiled) == KERNELS
    for rows in 1, 2, 16:
        logits, inputs, in_flight = random_batch(random.Random(rows), rows, vocabulary)
        sampler.choose(logits, inputs, as_tensors(in_flight))

    assert_sound_code(compiled, tmp_path)
    for name, kinds in compiled.items():
        [kernel] = kinds.values()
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
