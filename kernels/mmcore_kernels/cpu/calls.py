"""The binary form of a kernel call. Mirrors `Call` in src/native.cpp."""

from __future__ import annotations

import struct
from typing import Any

import torch

VERSION = 4
CALL_BYTES = 32 * 8
DTYPES = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2}
ACTIVATIONS = {None: 0, "silu": 1, "gelu": 2, "gelu_tanh": 3, "quick_gelu": 4, "sigmoid": 5}

# A packed call, and then whatever owns the memory that it points to.
Call = tuple[Any, ...]


class CallFormat:
    def __init__(self, kind: int, fields: str) -> None:
        self._kind = kind
        self._struct = struct.Struct(f"=q{fields}{CALL_BYTES - 8 - struct.calcsize(fields)}x")

    def pack(self, *values: float) -> bytes:
        return self._struct.pack(self._kind, *values)


LINEAR = CallFormat(0, "15q")
NORM = CallFormat(1, "7qd5qd")
ROTATE = CallFormat(2, "9q")
EMBED = CallFormat(3, "6q")
WRITE_KV = CallFormat(4, "10q")
ATTENTION = CallFormat(5, "15qdq")
QUANTISE = CallFormat(6, "11q")
LINEAR_PACKED = CallFormat(7, "26q")
TOWER_ATTENTION = CallFormat(8, "12qd2q")
GATE = CallFormat(9, "11q")
ROUTE = CallFormat(10, "10q")
EXPERTS = CallFormat(11, "19q")
CONVOLVE = CallFormat(12, "18q")
DELTA_RULE = CallFormat(13, "28q")
QUANTISE_INT4 = CallFormat(14, "11q")
ACTIVATE = CallFormat(15, "9q")
LOW_RANK = CallFormat(16, "15q")
COARSEN = CallFormat(17, "29q")
TO_INT16 = CallFormat(18, "6q")
LINEAR_INT16 = CallFormat(19, "21q")
