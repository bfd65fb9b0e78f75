"""Launches the Triton attention. Grids depend on the batch's size, never on context lengths."""

from __future__ import annotations

import math
from bisect import bisect_left
from functools import cache

import torch
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from mmcore_kernels.cuda.attention_kernels import attend, merge_splits
from mmcore_kernels.cuda.card import Card
from mmcore_kernels.cuda.flash import is_aligned
from mmcore_kernels.cuda.launches import Launch, launch_for
from mmcore_kernels.cuda.rowwise import dense_rows, power_of_two
from mmcore_kernels.cuda.runs import query_tiles, run_bounds
from mmcore_kernels.interface import Visibility

_WIDTHS = 64, 96, 128, 256, 512  # that have launch settings
_PREFILL_WIDTHS = tuple(sorted((*_WIDTHS, 120)))
_DESCRIPTORS = "key_blocks", "value_blocks", "key_tails", "value_tails"
_SMALLEST_DOT = 16
# Even a full batch is split, so that one long sequence does not finish alone.
_FEWEST_SPLITS, _MOST_SPLITS = 4, 32
_PROGRAMS_PER_SM = 4
# On Blackwell, drivers up to CUDA 13.1 describe a smaller tensor with gaps so that TMA may fault.
_FEWEST_TMA_BYTES = 128 * 1024


def paged_attention(
    card: Card,
    queries: Tensor,
    cache: Tensor,
    seen: Visibility,
    scale: float,
    window: int,
    long_runs: Tensor | None = None,
) -> Tensor:
    """A sequence with one query is split over its keys (flash-decoding); others are tiled.

    `long_runs` is a contiguous result in which another kernel has filled the rows of those others.
    """
    keys, values = cache.flatten(0, 1).unbind(1)
    call = _Call(card, queries, keys, values, seen, scale, window, cache.shape[1], long_runs)
    if seen.longest_run <= 1:
        call.single_queries(None)
        return call.out
    if long_runs is None:
        call.tiles("prefill", shortest_run=2)
    if _may_have_single_queries(seen):
        call.single_queries(run_bounds(seen))
    return call.out


def _may_have_single_queries(seen: Visibility) -> bool:
    if seen.host_runs:
        return any(rows == 1 for rows, _ in seen.host_runs)
    return seen.runs != 1 or len(seen.sequences) == 1


def packed_attention(
    card: Card, queries: Tensor, keys: Tensor, values: Tensor, seen: Visibility, scale: float
) -> Tensor:
    call = _Call(card, queries, dense_rows(keys), dense_rows(values), seen, scale, 0, 0, None)
    call.tiles("vision", shortest_run=1)
    return call.out


def launch_of(card: Card, kind: str, queries: Tensor) -> Launch:
    """`kind` is the first part of a case's name."""
    head_dim = queries.shape[-1]
    if head_dim > _WIDTHS[-1]:
        raise ValueError(
            f"The Triton kernels take heads of up to {_WIDTHS[-1]}, and these are {head_dim}. "
            f"Use --attention-backend torch."
        )
    if card.interpreted:
        return Launch(_SMALLEST_DOT if kind == "decode" else 512, 1024, 4, 1)
    if queries.itemsize == 4:
        return launch_for(card, "float32/attention")
    widths = _PREFILL_WIDTHS if kind == "prefill" else _WIDTHS
    return launch_for(card, f"{kind}/{widths[bisect_left(widths, head_dim)]}")


@cache
def _configuration(
    launch: Launch, heads: int, kv_heads: int, head_dim: int, paged: bool
) -> dict[str, int]:
    if heads % kv_heads:
        raise ValueError(f"{heads} heads of queries cannot share {kv_heads} heads of keys.")
    group, main, tail = heads // kv_heads, max(power_of_two(head_dim), _SMALLEST_DOT), 0
    if main >= 128 and head_dim <= main * 3 // 4 and not launch.depth:
        main, tail = main // 2, max(power_of_two(head_dim - main // 2), _SMALLEST_DOT)
    return launch.options | {
        "HEADS": heads,
        "GROUP": group,
        "PACK": max(n for n in range(1, _SMALLEST_DOT + 1) if group % n == 0),
        "HEAD": head_dim,
        "MAIN": main,
        "TAIL": tail,
        "OWN": min(launch.depth or main, main),
        "BLOCK_M": launch.rows,
        "BLOCK_N": launch.columns,
        # Looking up a page comes before loading it, and takes as many stages.
        "num_stages": 2 * launch.stages - 1 if paged else launch.stages,
    }


def _descriptor(x: Tensor, slots: int, channels: int) -> TensorDescriptor | None:
    """Made on the host and passed by value, so a graph holds it and no scratch memory is needed."""
    if not channels:
        return None
    (count, heads, head_dim), strides = x.shape, [x.shape[2], x.stride(0), 1]
    return TensorDescriptor(x, [heads, count, head_dim], strides, [1, slots, channels])


class _Call:
    """One attention call, whose kernels each fill their own rows of `out`."""

    def __init__(
        self,
        card: Card,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        seen: Visibility,
        scale: float,
        window: int,
        page_size: int,
        out: Tensor | None,
    ) -> None:
        rows, self._heads, self._head_dim = queries.shape
        self._card, self._seen, self._page_size = card, seen, page_size
        self._shape = self._heads, keys.shape[1], self._head_dim, page_size > 0
        queries, table = dense_rows(queries), dense_rows(seen.page_table)
        self._inputs = queries, keys, values
        self._arguments = {
            "table": table,
            "sequences": seen.sequences.contiguous(),
            "key_starts": seen.key_starts.contiguous(),
            "key_stops": seen.key_stops.contiguous(),
            **dict.fromkeys(_DESCRIPTORS),
            "table_stride": table.stride(0),
            "window": window,
            "scale": scale * math.log2(math.e),
            "QUERY_STRIDE": queries.stride(0),
            "KEY_STRIDE": keys.stride(0),
            "VALUE_STRIDE": values.stride(0),
            "PAGE": page_size,
        }
        self.out = queries.new_empty(rows, self._heads * self._head_dim) if out is None else out

    def tiles(self, kind: str, shortest_run: int) -> None:
        launch = launch_of(self._card, kind, self._inputs[0])
        config = _configuration(launch, *self._shape)
        tiles = query_tiles(self._seen, launch.rows // config["PACK"], shortest_run)
        arguments = self._arguments | self._descriptors(launch, config)
        shares = -(-self._head_dim // launch.depth) if launch.depth else 1
        attend[len(tiles), self._heads // config["PACK"], shares](
            *self._inputs, self.out, None, tiles, mixed=0, SPLIT=False, **arguments, **config
        )

    def _descriptors(self, launch: Launch, config: dict[str, int]) -> dict[str, object]:
        """Empty unless TMA can read the keys: a block must lie within a page."""
        stored = self._inputs[1:]
        usable = launch.tma and self._card.tma and self._page_size % launch.columns == 0
        if not (usable and is_aligned(*stored)):
            return {}
        # Less than a block is never loaded, and counts as one so that it compiles nothing new.
        spans = ((max(len(x), launch.columns) - 1) * x.stride(0) * x.itemsize for x in stored)
        if self._card.capability >= (10, 0) and min(spans) < _FEWEST_TMA_BYTES:
            return {}
        made = (
            _descriptor(x, launch.columns, config[part])
            for x, part in zip(stored * 2, ("MAIN", "OWN", "TAIL", "TAIL"), strict=True)
        )
        return dict(zip(_DESCRIPTORS, made, strict=True))

    def single_queries(self, bounds: Tensor | None) -> None:
        """Every row, or given the runs' bounds, the rows that are alone in their run."""
        config = _configuration(launch_of(self._card, "decode", self._inputs[0]), *self._shape)
        heads, head_dim, packs = self._heads, self._head_dim, self._heads // config["PACK"]
        count, mixed = (len(self.out), 0) if bounds is None else (len(bounds) - 1, 1)
        work = self._seen.sequences if bounds is None else bounds  # read only if mixed
        to_fill_card = -(-self._card.sm_count * _PROGRAMS_PER_SM // (count * packs))
        splits = (
            1 if self._card.interpreted else min(max(to_fill_card, _FEWEST_SPLITS), _MOST_SPLITS)
        )
        partials = self.out.new_empty((count, heads, splits, head_dim), dtype=torch.float32)
        log_sums = partials.new_empty(count, heads, splits)
        attend[count, packs, splits](
            *(*self._inputs, partials, log_sums, work),
            mixed=mixed,
            SPLIT=True,
            **self._arguments,
            **config,
        )
        merge_splits[count, heads](
            *(partials, log_sums, self.out, work, splits, mixed),
            *(heads, head_dim, _MOST_SPLITS, power_of_two(head_dim)),
            enable_fp_fusion=True,
        )
