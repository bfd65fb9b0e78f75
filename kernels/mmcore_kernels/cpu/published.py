"""Lays out the weights that a checkpoint stores quantised, changing none of them."""

from __future__ import annotations

import torch
from torch import Tensor

from mmcore_kernels.cpu import panels
from mmcore_kernels.cpu.library import Library
from mmcore_kernels.cpu.memory import Arena
from mmcore_kernels.grouping import regroup
from mmcore_kernels.interface import Matrix
from mmcore_kernels.quantised import QuantisedData

# The input shares a scale over a group of integers, so those stay small.
_INTEGER_GROUPS = (128, 64, 32)
_FLOAT_GROUPS = (256, 128, 64, 32, 16)  # the largest is `kLargestGroup` in src/panel_coded.h


def pack(
    library: Library,
    arena: Arena,
    dtype: torch.dtype,
    weight: QuantisedData,
    bias: Tensor | None,
    gated: bool,
) -> Matrix:
    rows, inputs = weight.codes.shape
    integers = weight.encoding in ("uint4", "uint8")
    regular = regroup(weight, _INTEGER_GROUPS if integers else _FLOAT_GROUPS)
    if regular is None:
        return panels.pack(arena, weight.dense().to(dtype), bias, gated)
    data, encoding = regular.data, str(weight.encoding)
    if encoding == "e4m3" and dtype == torch.bfloat16 and library.reads_e4m3_pairs:
        encoding = "e4m3_pairs"
    zeros, zero = (data.zeros, -1) if isinstance(data.zeros, Tensor) else (None, data.zeros)
    shape = panels.panel_count(rows, gated), data.scales.shape[1], regular.group
    writer = panels.GroupWriter(arena, shape, encoding, data.scales.dtype, zeros is not None)
    for block in panels.panel_blocks(shape[0], inputs):
        codes, scales = (panels.panel_rows(x, gated, block) for x in (data.codes, data.scales))
        own_zeros = None if zeros is None else panels.panel_rows(zeros, gated, block)
        writer.write(block, codes, scales, own_zeros)
    return panels.QuantisedPanels(
        *(writer.data, panels.by_column(bias, gated), inputs, rows // (2 if gated else 1), gated),
        *(encoding, regular.group, writer.header_bytes, writer.scale_type, zero),
        table=torch.tensor(data.table, dtype=torch.float32) if data.table else None,
        columns=regular.columns,
        factors=panels.by_column(data.factors, gated),
    )
