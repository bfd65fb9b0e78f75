"""Describes sequences that lie end to end, for `Kernels.packed_attention`."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from mmcore_kernels.capture_safety import upload
from mmcore_kernels.interface import Kernels, Packing, Visibility


def plan_packing(
    kernels: Kernels, lengths: Sequence[int], key_counts: Tensor | None = None
) -> Packing:
    """With `key_counts`, each row sees only that many of its sequence's first rows."""
    device, page_size = kernels.device, kernels.page_size
    lengths = [length for length in lengths if length]
    longest, page_count = max(lengths, default=0), sum(-(-n // page_size) for n in lengths)
    if len(set(lengths)) <= 1:  # copies nothing from the host, so a graph can hold it
        sizes = torch.full((len(lengths),), longest, device=device)
    else:
        sizes = upload(torch.tensor(lengths), device)
    pages, ends = -(-sizes // page_size), sizes.cumsum(0)
    first_pages, rows = pages.cumsum(0) - pages, torch.arange(sum(lengths), device=device)
    sequences = torch.searchsorted(ends, rows, right=True)
    slots = rows + (first_pages * page_size - (ends - sizes))[sequences]
    table = first_pages[:, None] + torch.arange(-(-longest // page_size), device=device)
    stops = sizes[sequences] if key_counts is None else upload(key_counts, device)
    ranges = sequences.int(), torch.zeros_like(rows, dtype=torch.int32), stops.int()
    seen = Visibility(table.clamp(max=page_count - 1).int(), *ranges, longest, len(lengths))
    return Packing(seen, slots.int(), page_count, ends.int(), unmasked=key_counts is None)
