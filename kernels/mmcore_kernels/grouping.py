"""Puts quantised weights in equal groups of adjacent columns, which is what kernels read.

A checkpoint's groups may be scattered (GPTQ's `desc_act`), cut by a shard's edge, or as wide as a
row. Regrouping moves codes and repeats scales, so no weight changes.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from mmcore_kernels.quantised import QuantisedData


@dataclass(frozen=True)
class Regrouped:
    """Column k of `data` is in group k // `group`, and multiplies input `columns[k]`."""

    data: QuantisedData  # in whole groups
    group: int
    # int32, with -1 for padding, whose input counts as zero. None if the inputs are in order, and
    # then the only padding is after the last.
    columns: Tensor | None


def can_join(first: QuantisedData, second: QuantisedData) -> bool:
    """Whether the rows of both fit in one matrix."""
    alike = (first.encoding, first.table) == (second.encoding, second.table)
    return alike and torch.equal(first.groups, second.groups)


def join(parts: Sequence[QuantisedData], padding: int = 0) -> QuantisedData:
    """The rows of each part in turn, and then `padding` rows of zeros."""
    first = parts[0]
    if len(parts) == 1 and not padding:
        return first
    used = int(first.groups.max()) + 1

    def stacked(tensors: Sequence[Tensor]) -> Tensor:
        return torch.cat([*tensors, tensors[0].new_zeros(padding, *tensors[0].shape[1:])])

    scales = [part.scales[:, :used] for part in parts]
    if len({own.dtype for own in scales}) > 1:
        scales = [own.float() for own in scales]
    zeros, factors = first.zeros, None
    if any(isinstance(part.zeros, Tensor) or part.zeros != zeros for part in parts):
        zeros = stacked([_all_zeros(part)[:, :used] for part in parts])
    if any(part.factors is not None for part in parts):
        factors = stacked([_all_factors(part) for part in parts])
    codes = stacked([part.codes for part in parts])
    return QuantisedData(
        first.encoding, codes, stacked(scales), first.groups, zeros, first.table, factors
    )


def _all_zeros(data: QuantisedData) -> Tensor:
    if isinstance(data.zeros, Tensor):
        return data.zeros
    return data.codes.new_full(data.scales.shape, data.zeros)


def _all_factors(data: QuantisedData) -> Tensor:
    return torch.ones(len(data.codes)) if data.factors is None else data.factors


def regroup(data: QuantisedData, sizes: Sequence[int]) -> Regrouped | None:
    """In groups of whichever of `sizes` takes the fewest bytes. None if floats take fewer."""
    names, counts = data.groups.unique(return_counts=True)
    zeros = data.zeros
    if isinstance(zeros, Tensor) and zeros.numel() and int(zeros.min()) == int(zeros.max()):
        zeros = int(zeros.min())
    header = data.scales.itemsize + isinstance(zeros, Tensor)

    def row_bytes(size: int) -> int:
        return int((-(-counts // size)).sum()) * (size * data.bits // 8 + header)

    group, width = min(sizes, key=row_bytes), len(data.groups)
    if row_bytes(group) >= 2 * max(width, group):
        return None
    pieces = -(-counts // group)
    padding = pieces * group - counts
    places = torch.arange(width) + (padding.cumsum(0) - padding).repeat_interleave(counts)
    columns = torch.full((int(pieces.sum()) * group,), -1)
    columns[places] = data.groups.argsort(stable=True)
    in_order = torch.equal(columns[:width], torch.arange(width))
    if not in_order:
        codes = data.codes.gather(1, columns.clamp(min=0).expand(len(data.codes), -1))
    elif len(columns) > width:
        codes = functional.pad(data.codes, (0, len(columns) - width))
    else:
        codes = data.codes
    sources = names.repeat_interleave(pieces)
    regular = QuantisedData(
        data.encoding,
        codes,
        data.scales[:, sources],
        torch.arange(len(columns)) // group,
        zeros[:, sources] if isinstance(zeros, Tensor) else zeros,
        data.table,
        data.factors,
    )
    return Regrouped(regular, group, None if in_order else columns.int())
