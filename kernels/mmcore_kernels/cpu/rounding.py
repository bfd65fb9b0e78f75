"""Quantises weights to 8 or 4 bits: floats as they load, and packed ones for drafting."""

from __future__ import annotations

import random
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from mmcore_kernels.cpu import calls, panels
from mmcore_kernels.cpu.int16 import Int16Panels
from mmcore_kernels.cpu.library import Library
from mmcore_kernels.cpu.memory import Arena
from mmcore_kernels.interface import Matrix, QuantScheme

_HADAMARD_SIZE = 64  # columns that one Hadamard transform mixes; `kMixed` in src/quantise.h
_LARGEST_GROUP = 1024
# Fitted by Lloyd's algorithm to runs of 64 normal values, with the search of src/quantise_int4.h.
LEVELS = (-64, -47, -37, -28, -21, -14, -8, -2, 4, 9, 15, 21, 28, 35, 45, 57)
_LEVEL_ZERO = 64
_SAMPLED_PANELS = 4  # enough to tell the size of each column


def pack(
    library: Library,
    arena: Arena,
    scheme: QuantScheme,
    importance: Tensor | None,
    roughly: bool,
    weight: Tensor,
    bias: Tensor | None,
    gated: bool,
) -> panels.QuantisedPanels:
    """`importance` is that of `StoredMatrix`. Working `roughly` takes a third of the time."""
    rows, inputs = weight.shape
    group = _group(scheme, inputs)
    gains = _column_gains(_column_sizes(weight), importance, group)
    quantise: Callable[[Library, Tensor, Tensor, int], tuple[Tensor, Tensor]]
    if scheme == "int4":
        quantise, encoding, zero = partial(_to_int4, searches=not roughly), "levels", _LEVEL_ZERO
        table = _level_table()
    else:
        quantise, encoding, zero, table = _to_int8, "uint8", 128, None
    shape = panels.panel_count(rows, gated), len(gains) // group, group
    writer = panels.GroupWriter(arena, shape, encoding, torch.bfloat16)
    for block in panels.panel_blocks(shape[0], inputs):
        own = panels.panel_rows(weight, gated, block).contiguous()
        writer.write(block, *quantise(library, own, 1 / gains, group), None)
    return panels.QuantisedPanels(
        *(writer.data, panels.by_column(bias, gated), inputs, rows // (2 if gated else 1), gated),
        *(encoding, group, writer.header_bytes, writer.scale_type, zero),
        table=table,
        gains=gains / _HADAMARD_SIZE,
    )


def can_coarsen(matrix: Matrix) -> bool:
    if isinstance(matrix, panels.QuantisedPanels):
        return matrix.encoding == "uint8" and matrix.zero >= 0 and matrix.columns is None
    return type(matrix) in (Matrix, Int16Panels)


def coarsen(
    library: Library, arena: Arena, matrix: Matrix, importance: Tensor
) -> panels.QuantisedPanels:
    """A copy in int4 of a matrix that `can_coarsen`."""
    inputs, count, dtype = matrix.inputs, len(matrix.data), matrix.data.dtype
    sizes = undone = torch.ones(inputs)
    step, int16_fields = -(-count // _SAMPLED_PANELS), (0, 0)
    if isinstance(matrix, Int16Panels):
        sizes = _column_sizes(matrix.rows(torch.arange(0, count * panels.PANEL, step)))
        undone, int16_fields = matrix.input_gains, (matrix.group, matrix.headers.data_ptr())
    elif not isinstance(matrix, panels.QuantisedPanels):
        sizes = _column_sizes(panels.unpack(matrix.data[::step], inputs))
    elif matrix.gains is not None:
        undone = matrix.gains[:inputs]
        sizes = undone.abs() * _HADAMARD_SIZE
    group = _HADAMARD_SIZE * (1 if inputs % (2 * _HADAMARD_SIZE) else 2)
    gains = _column_gains(sizes, importance, group)
    writer = panels.GroupWriter(
        arena, (count, len(gains) // group, group), "levels", torch.bfloat16
    )
    copy = panels.QuantisedPanels(
        *(writer.data, matrix.bias, inputs, matrix.outputs, matrix.gated),
        *("levels", group, writer.header_bytes, writer.scale_type, _LEVEL_ZERO),
        table=_level_table(),
        gains=gains / _HADAMARD_SIZE,
    )
    factors = functional.pad(undone, (0, len(gains) - inputs)) / gains
    levels = torch.tensor(LEVELS, dtype=torch.float32)
    library.run(
        calls.COARSEN.pack(
            *(count, inputs, calls.DTYPES.get(dtype, 0), *panels.packed_fields(matrix)),
            *(*copy.fields, factors.data_ptr(), levels.data_ptr(), *int16_fields),
        )
    )
    return copy


def _group(scheme: QuantScheme, inputs: int) -> int:
    """The columns that share a scale."""
    runs = -(-inputs // _HADAMARD_SIZE)
    if scheme == "int4":  # two runs, unless that would need a run of padding
        return _HADAMARD_SIZE * (2 - runs % 2)
    groups = -(-inputs // _LARGEST_GROUP) if scheme == "int8_coarse" else runs
    return panels.padded(-(-inputs // groups), _HADAMARD_SIZE)


def _level_table() -> Tensor:
    return (torch.tensor(LEVELS) + _LEVEL_ZERO).to(torch.uint8)


def _column_sizes(weight: Tensor) -> Tensor:
    """The fourth root of each column's share of the squares."""
    squares = weight.new_zeros(weight.shape[1], dtype=torch.float32)
    for rows in weight.split(256):  # a list of the sums would pin each block's copy in the heap
        squares += rows.float().square().sum(0)
    return (squares / squares.mean()).nan_to_num(1).clamp(min=1e-4) ** 0.25


def _column_gains(sizes: Tensor, importance: Tensor | None, group: int) -> Tensor:
    """A factor for each column, by which weights are divided and inputs multiplied.

    Mixing spreads a run's error evenly, so the product's error is least when each column's weights
    and inputs are as large as each other, as in SmoothQuant. The signs are random, so that the
    Hadamard transform does not gather a row's mean in one value.
    """
    if importance is not None:
        sizes = sizes / importance**0.25
    signs = random.Random(0).choices((-1.0, 1.0), k=_HADAMARD_SIZE)
    gains = sizes * torch.tensor(signs).repeat(-(-len(sizes) // _HADAMARD_SIZE))[: len(sizes)]
    return functional.pad(gains, (0, -len(sizes) % group), value=1)


def _to_int8(library: Library, x: Tensor, gains: Tensor, group: int) -> tuple[Tensor, Tensor]:
    rows, width = x.shape
    values = torch.empty(rows, len(gains), dtype=torch.uint8)
    scales = torch.empty(rows, len(gains) // group, dtype=torch.float32)
    totals = torch.empty_like(scales, dtype=torch.int32)
    library.run(
        calls.QUANTISE.pack(
            *(rows, calls.DTYPES[x.dtype], x.data_ptr(), width, width, gains.data_ptr(), group),
            *(values.data_ptr(), len(gains), scales.data_ptr(), totals.data_ptr()),
        )
    )
    return values.bitwise_xor_(0x80), scales


def _to_int4(
    library: Library, x: Tensor, gains: Tensor, group: int, searches: bool
) -> tuple[Tensor, Tensor]:
    (rows, width), levels = x.shape, torch.tensor(LEVELS, dtype=torch.float32)
    codes = torch.empty(rows, len(gains), dtype=torch.uint8)
    scales = torch.empty(rows, len(gains) // group, dtype=torch.float32)
    library.run(
        calls.QUANTISE_INT4.pack(
            *(rows, calls.DTYPES[x.dtype], x.data_ptr(), width, width, gains.data_ptr(), group),
            *(levels.data_ptr(), searches, codes.data_ptr(), scales.data_ptr()),
        )
    )
    return codes, scales
