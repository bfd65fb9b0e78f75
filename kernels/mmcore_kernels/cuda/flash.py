"""The attention that flash-attn 2 can express, through `flash_attn_varlen_func`."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from mmcore_kernels.cuda.runs import once_for_all_layers, run_bounds
from mmcore_kernels.interface import Visibility

PAGE_SIZE = 256  # flash-attn refuses pages that are not a multiple of this

Varlen = Callable[..., Tensor]


def is_aligned(*tensors: Tensor) -> bool:
    """Whether these hold 16-bit floats, and every head begins and ends at a multiple of 16 bytes.

    Flash attention, cuDNN and TMA all need that, and not all of them check it.
    """
    return all(
        x.dtype in (torch.float16, torch.bfloat16)
        and x.stride(-1) == 1
        and not any(n % 8 for n in (x.shape[-1], x.storage_offset(), *x.stride()[:-1]))
        for x in tensors
    )


def supports(*tensors: Tensor) -> bool:
    """Whether flash attention can read these tensors as they lie."""
    return tensors[0].shape[-1] <= 256 and is_aligned(*tensors)


@once_for_all_layers
def _keys_of_runs(seen: Visibility) -> tuple[Tensor, Tensor]:
    """The running total of the runs' keys, and each run's pages."""
    last_rows = run_bounds(seen)[1:] - 1
    totals = functional.pad(seen.key_stops[last_rows].cumsum(0, dtype=torch.int32), (1, 0))
    return totals, seen.page_table[seen.sequences[last_rows]].contiguous()


def causal_attention(
    varlen: Varlen, queries: Tensor, cache: Tensor, seen: Visibility, scale: float, window: int
) -> Tensor:
    """flash-attn ignores the slots past a sequence's end, so stale keys there do no harm."""
    key_bounds, table = _keys_of_runs(seen)
    return varlen(
        queries,
        *cache.unbind(2),
        cu_seqlens_q=run_bounds(seen),
        cu_seqlens_k=key_bounds,
        max_seqlen_q=seen.longest_run,
        max_seqlen_k=table.shape[1] * cache.shape[1],  # an upper bound will do
        softmax_scale=scale,
        causal=True,  # aligned at the last query and the last key
        window_size=(window - 1, 0) if window else (-1, -1),  # not counting the query's own key
        block_table=table,
    ).flatten(1)


def two_way_attention(
    varlen: Varlen, queries: Tensor, keys: Tensor, values: Tensor, seen: Visibility, scale: float
) -> Tensor:
    bounds, longest = run_bounds(seen), seen.longest_run
    return varlen(
        queries, keys, values, bounds, bounds, longest, longest, softmax_scale=scale
    ).flatten(1)
