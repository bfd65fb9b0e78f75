"""Spreads packed codes out to a byte each, with temporaries no larger than the packed tensor."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

_BYTES_AT_ONCE = 1 << 18  # the passes over them stay in the processor's cache


def covering(codes: range, per_unit: int) -> range:
    """The units, such as words or blocks, that hold these codes."""
    return range(codes.start // per_unit, -(-codes.stop // per_unit))


def within(codes: range, per_unit: int) -> slice:
    """Where the codes lie among all those of the `covering` units."""
    start = codes.start % per_unit
    return slice(start, start + len(codes))


def as_bytes(words: Tensor) -> Tensor:
    """Little-endian, along the last axis."""
    if words.itemsize == 1:
        return words.view(torch.uint8)
    return words.contiguous().unsqueeze(-1).view(torch.uint8).flatten(-2)


def unpack_columns(words: Tensor, bits: int, *, high_first: bool = False) -> Tensor:
    """From [rows, words] to uint8 [rows, codes]."""
    packed = as_bytes(words)
    if bits == 8:
        return packed
    pairs = packed.to(torch.int16, memory_format=torch.contiguous_format)
    for part in pairs.view(-1).split(_BYTES_AT_ONCE):
        if high_first:
            torch.bitwise_or(part >> 4, part << 8, out=part)
        else:
            part |= part << 4
        part &= 0x0F0F
    return as_bytes(pairs)


def unpack_rows(words: Tensor, bits: int, order: Sequence[int] | None = None) -> Tensor:
    """From [words, columns] to uint8 [codes, columns]. A word's field i is its row `order[i]`."""
    words, per_word = words.contiguous(), words.itemsize * 8 // bits
    codes = words.new_empty((len(words), per_word, words.shape[1]), dtype=torch.uint8)
    step = max(1, _BYTES_AT_ONCE // max(1, words.shape[1] * words.itemsize))
    for own, part in zip(codes.split(step), words.split(step), strict=True):
        for field, row in enumerate(order or range(per_word)):
            own[:, row] = part >> field * bits  # keeps the low byte
        own &= (1 << bits) - 1
    return codes.flatten(0, 1)
