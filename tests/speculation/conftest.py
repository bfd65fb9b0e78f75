import pytest
import torch

from mmcore_kernels import select_kernels


@pytest.fixture(scope="module")
def same_bits_in_any_batch():
    """On AMX, bfloat16 rounds in one way for a few rows and in another for more."""
    with pytest.MonkeyPatch.context() as patch:
        if select_kernels(torch.device("cpu"))._most_rows_like_one(torch.bfloat16):
            patch.setenv("MMCORE_CPU_ISA", "avx512_bf16")
        yield
