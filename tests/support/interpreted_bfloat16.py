"""Teaches Triton's interpreter bfloat16, whose bits it otherwise computes with as integers."""

import numpy as np
import torch
import triton.language as tl
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle


def _is_bfloat16(handle):
    return handle.dtype.scalar == tl.bfloat16


def _widened(handle):
    if not _is_bfloat16(handle):
        return handle
    return TensorHandle((handle.data.astype(np.uint32) << 16).view(np.float32), tl.float32)


def _rounded(handle):
    bits = torch.from_numpy(np.array(handle.data, np.float32)).bfloat16().view(torch.int16)
    return TensorHandle(bits.numpy().view(np.uint16), tl.bfloat16)


def install():
    binary, dot = InterpreterBuilder.binary_op, InterpreterBuilder.create_dot
    cast = InterpreterBuilder.cast_impl

    def binary_op(self, left, right, operation):
        result = binary(self, _widened(left), _widened(right), operation)
        return _rounded(result) if _is_bfloat16(left) and result.data.dtype != bool else result

    def create_dot(self, left, right, *rest):
        return dot(self, _widened(left), _widened(right), *rest)

    def cast_impl(self, source, wanted):
        if wanted.scalar == tl.bfloat16:
            return _rounded(_widened(source))
        return cast(self, _widened(source), wanted)

    for method in binary_op, create_dot, cast_impl:
        setattr(InterpreterBuilder, method.__name__, method)
