"""Lays weights out in panels, blocks of 32 outputs, for src/panel.h and src/panel_int8.h."""

from __future__ import annotations

import random
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from mmcore_kernels.cpu import calls
from mmcore_kernels.cpu.library import Library
from mmcore_kernels.cpu.memory import Arena
from mmcore_kernels.interface import Matrix

PANEL = 32
_HADAMARD_SIZE = 64  # columns that one Hadamard transform mixes; `kMixed` in src/quantise.h
_LARGEST_GROUP = 1024


@dataclass(frozen=True)
class Int8Panels(Matrix):
    gains: Tensor  # multiply the input's columns before they are quantised
    group: int  # columns that share a scale


def padded(size: int, unit: int = PANEL) -> int:
    return -(-size // unit) * unit


def pack(arena: Arena, weight: Tensor, bias: Tensor | None, gated: bool) -> Matrix:
    outputs, inputs = weight.shape[0] // (2 if gated else 1), weight.shape[1]
    ordered = _in_panel_order(weight, gated)
    if inputs % PANEL:
        ordered = functional.pad(ordered, (0, -inputs % PANEL))
    data = arena.zeros((len(ordered) // PANEL, padded(inputs), PANEL), weight.dtype)
    unit = torch.int32 if weight.dtype == torch.bfloat16 else weight.dtype  # bfloat16 in pairs
    columns = ordered.contiguous().view(unit).unflatten(0, (-1, PANEL)).transpose(1, 2)
    data.view(unit).view(columns.shape).copy_(columns)
    return Matrix(data, _ordered_bias(bias, gated), inputs, outputs, gated)


def pack_int8(
    library: Library, arena: Arena, weight: Tensor, bias: Tensor | None, gated: bool, fine: bool
) -> Int8Panels:
    outputs, inputs = weight.shape[0] // (2 if gated else 1), weight.shape[1]
    groups = -(-inputs // (_HADAMARD_SIZE if fine else _LARGEST_GROUP))
    group = padded(-(-inputs // groups), _HADAMARD_SIZE)
    gains = functional.pad(_column_gains(weight), (0, -inputs % group), value=1)
    values, scales = _quantise(library, _in_panel_order(weight, gated), 1 / gains, group)
    panels, groups = len(values) // PANEL, scales.shape[1]
    data = arena.zeros((panels, groups, (2 + group) * PANEL), torch.uint8)
    data[..., : 2 * PANEL].view(torch.bfloat16).copy_(scales.view(panels, PANEL, groups).mT)
    fours = values.view(torch.uint8).bitwise_xor_(0x80).view(torch.int32)
    stored = data[..., 2 * PANEL :].view(torch.int32).unflatten(2, (-1, PANEL))
    stored.copy_(fours.view(panels, PANEL, groups, -1).permute(0, 2, 3, 1))
    bias = _ordered_bias(bias, gated)
    return Int8Panels(data, bias, inputs, outputs, gated, gains / _HADAMARD_SIZE, group)


def _column_gains(weight: Tensor) -> Tensor:
    """A factor for each column, by which weights are divided and inputs multiplied.

    As in SmoothQuant, this evens out the columns' sizes. It needs no calibration, because training
    gives small weights to large inputs. The signs are random, so that the Hadamard transform does
    not gather a row's mean in one value.
    """
    squares = torch.stack([rows.float().square().sum(0) for rows in weight.split(1024)]).sum(0)
    sizes = (squares / squares.mean()).nan_to_num(1).clamp(min=1e-4) ** 0.25
    signs = random.Random(0).choices((-1.0, 1.0), k=_HADAMARD_SIZE)
    return sizes * torch.tensor(signs).repeat(-(-len(sizes) // _HADAMARD_SIZE))[: len(sizes)]


def _quantise(library: Library, x: Tensor, gains: Tensor, group: int) -> tuple[Tensor, Tensor]:
    x, (rows, width) = x.contiguous(), x.shape
    values = torch.empty(rows, len(gains), dtype=torch.int8)
    scales = torch.empty(rows, len(gains) // group, dtype=torch.float32)
    totals = torch.empty_like(scales, dtype=torch.int32)
    library.run(
        calls.QUANTISE.pack(
            *(rows, calls.DTYPES[x.dtype], x.data_ptr(), width, width, gains.data_ptr(), group),
            *(values.data_ptr(), len(gains), scales.data_ptr(), totals.data_ptr()),
        )
    )
    return values, scales


def _ordered_bias(bias: Tensor | None, gated: bool) -> Tensor | None:
    return None if bias is None else _in_panel_order(bias.float()[:, None], gated).flatten().clone()


def _pad_rows(x: Tensor, unit: int) -> Tensor:
    missing = -x.shape[0] % unit
    return functional.pad(x, (0, 0, 0, missing)) if missing else x


def _in_panel_order(x: Tensor, gated: bool) -> Tensor:
    """Rows padded to whole panels; a gated panel is 16 gate rows, then their 16 up rows."""
    if not gated:
        return _pad_rows(x, PANEL)
    halves = [_pad_rows(half, PANEL // 2).unflatten(0, (-1, PANEL // 2)) for half in x.chunk(2)]
    return torch.stack(halves, dim=1).flatten(0, 2)
