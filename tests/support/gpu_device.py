"""Where the GPU kernels' tests run: on a GPU, or else in Triton's interpreter."""

import os
import random
from functools import cache

import pytest
import torch

from mmcore_kernels.cuda.card import Card

TOLERANCES = {torch.float32: 3e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}


@cache
def device_and_dtypes():
    """Skips the calling module if there is neither."""
    dtypes = [torch.float32, torch.float16]
    if os.environ.get("TRITON_INTERPRET") == "1":
        from support import gpu_interpreter

        gpu_interpreter.install()
        if os.environ.get("INTERPRET_BFLOAT16") == "1":
            from support import interpreted_bfloat16

            interpreted_bfloat16.install()
            dtypes = [torch.bfloat16]
        return torch.device("cpu"), dtypes
    if not torch.cuda.is_available():
        pytest.skip("test_cuda_interpreter.py runs these", allow_module_level=True)
    newer = [torch.bfloat16] if torch.cuda.get_device_capability() >= (8, 0) else []
    return torch.device("cuda", 0), dtypes + newer


def triton_kernels(flash=None, pretended=(8, 0)):
    """Interpreted too, with a real card's blocks, so that small cases span several."""
    device, _ = device_and_dtypes()
    if Card.of(device).capability < (8, 0):
        pytest.skip("this card is too old for Triton")
    from mmcore_kernels.cuda.kernels import CudaKernels

    return CudaKernels(device, flash, Card(pretended, 6) if device.type == "cpu" else None)


def seeded(seed):
    torch.manual_seed(seed)
    return random.Random(seed)
