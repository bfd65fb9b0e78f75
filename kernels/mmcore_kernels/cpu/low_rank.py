"""Prepares the call of src/low_rank.h."""

from __future__ import annotations

import torch
from torch import Tensor

from mmcore_kernels.cpu import calls
from mmcore_kernels.cpu.checks import check, checked_contiguous, checked_rows
from mmcore_kernels.interface import LowRank


def add(total: Tensor, x: Tensor, weights: LowRank, slots: Tensor) -> calls.Call:
    down, up, scales, ranks = weights.down, weights.up, weights.scales, weights.ranks
    (count, most, inputs), outputs, rows = down.shape, up.shape[2], len(x)
    x = checked_rows(x, "An adapter's input", (rows, inputs), down.dtype)
    check(total, "The total", (rows, outputs), torch.float32)
    check(up, "An adapter's B", (count, most, outputs), down.dtype)
    check(scales, "The adapters' scales", (count,), torch.float32)
    check(ranks, "The adapters' ranks", (count,), torch.int32)
    slots = checked_contiguous(slots, "slots", (rows,), torch.int32)
    # A recorded call must see them rewritten, so a copy would not do.
    if not all(one.is_contiguous() for one in (down, up, scales, ranks)):
        raise ValueError("The adapters' tensors must be contiguous.")
    if count and ranks.numpy().max() > most:
        raise ValueError(f"An adapter's rank is above the {most} that its slot holds.")
    call = calls.LOW_RANK.pack(
        *(rows, calls.DTYPES[x.dtype], x.data_ptr(), x.stride(0), inputs, outputs, count, most),
        *(one.data_ptr() for one in (down, up, scales, ranks, slots, total)),
        total.stride(0),
    )
    return call, x, weights, slots, total
