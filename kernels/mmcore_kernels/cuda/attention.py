"""Launches the Triton attention. Grids depend on the batch's size, never on context lengths."""

from __future__ import annotations

import math
from functools import cache

import torch
from torch import Tensor

from mmcore_kernels.cuda.attention_kernels import attend, merge_splits
from mmcore_kernels.cuda.card import Card
from mmcore_kernels.cuda.rowwise import dense_rows, power_of_two
from mmcore_kernels.cuda.runs import query_tiles, run_bounds
from mmcore_kernels.interface import Visibility

_LARGEST_HEAD = 512
_SMALLEST_DOT = 16
# Even a full batch is split, so that one long sequence does not finish alone.
_FEWEST_SPLITS, _MOST_SPLITS = 4, 32
_PROGRAMS_PER_SM = 4


def paged_attention(
    card: Card, queries: Tensor, cache: Tensor, seen: Visibility, scale: float, window: int
) -> Tensor:
    """A sequence with one query is split over its keys (flash-decoding); others are tiled."""
    keys, values = cache.flatten(0, 1).unbind(1)
    launch = _Launch(card, queries, keys, values, seen, scale, window, cache.shape[1])
    if seen.longest_run <= 1:
        launch.single_queries(None)
    else:
        launch.tiles(shortest_run=2)
        if _may_have_single_queries(seen):
            launch.single_queries(run_bounds(seen))
    return launch.out


def _may_have_single_queries(seen: Visibility) -> bool:
    if seen.host_runs:
        return any(rows == 1 for rows, _ in seen.host_runs)
    return seen.runs != 1


def packed_attention(
    card: Card, queries: Tensor, keys: Tensor, values: Tensor, seen: Visibility, scale: float
) -> Tensor:
    launch = _Launch(card, queries, dense_rows(keys), dense_rows(values), seen, scale, 0, 0)
    launch.tiles(shortest_run=1)
    return launch.out


def _blocks(
    card: Card, width: int, itemsize: int, split: bool, paged: bool
) -> tuple[int, int, int, int]:
    """Queries and keys in a block, warps, and pipeline stages, for a padded head size."""
    if card.interpreted:
        return (_SMALLEST_DOT, 1024, 4, 1) if split else (512, 1024, 4, 1)
    if width > 256:  # a block of queries, one of keys and one of values fill the shared memory
        return (_SMALLEST_DOT, 16, 8, 1) if itemsize == 4 else (16 if split else 32, 16, 8, 2)
    if itemsize == 4:  # IEEE products run on the ordinary cores, from registers
        return _SMALLEST_DOT if split else 32, 32 if width <= 64 else 16, 4, 2
    if split:  # small, so that several programs share a processor and hide each other's loads
        return _SMALLEST_DOT, 64 if width <= 128 else 32, 4, 3
    if width > 128:
        return 64, 32, 8, 2
    stages = 3 if card.has_large_shared_memory else 2
    # Looking up a page comes before loading it, and takes as many stages.
    return 128, 64, 4 if width <= 64 else 8, 2 * stages - 1 if paged else stages


@cache
def _configuration(
    card: Card, heads: int, kv_heads: int, head_dim: int, itemsize: int, paged: bool, split: bool
) -> dict[str, int]:
    if heads % kv_heads or head_dim > _LARGEST_HEAD:
        raise ValueError(
            f"The Triton kernels cannot attend with {heads} heads of {head_dim} on {kv_heads}. "
            f"For heads larger than {_LARGEST_HEAD}, use --attention-backend torch."
        )
    group = heads // kv_heads
    main, tail = max(power_of_two(head_dim), _SMALLEST_DOT), 0
    if main >= 128 and head_dim <= main * 3 // 4:
        main, tail = main // 2, max(power_of_two(head_dim - main // 2), _SMALLEST_DOT)
    block_m, block_n, warps, stages = _blocks(card, main + tail, itemsize, split, paged)
    return {
        "HEADS": heads,
        "GROUP": group,
        "PACK": max(n for n in range(1, _SMALLEST_DOT + 1) if group % n == 0),
        "HEAD": head_dim,
        "MAIN": main,
        "TAIL": tail,
        "SPLIT": split,
        "BLOCK_M": block_m,
        "BLOCK_N": block_n,
        "num_warps": warps,
        "num_stages": stages,
        "enable_fp_fusion": True,  # Triton's default differs between versions
    }


class _Launch:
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
    ) -> None:
        rows, self._heads, self._head_dim = queries.shape
        self._card, self._seen = card, seen
        self._shape = (self._heads, keys.shape[1], self._head_dim, queries.itemsize, page_size > 0)
        queries, table = dense_rows(queries), dense_rows(seen.page_table)
        self._inputs = queries, keys, values
        self._arguments = {
            "table": table,
            "sequences": seen.sequences.contiguous(),
            "key_starts": seen.key_starts.contiguous(),
            "key_stops": seen.key_stops.contiguous(),
            "table_stride": table.stride(0),
            "window": window,
            "scale": scale * math.log2(math.e),
            "QUERY_STRIDE": queries.stride(0),
            "KEY_STRIDE": keys.stride(0),
            "VALUE_STRIDE": values.stride(0),
            "PAGE": page_size,
        }
        self.out = queries.new_empty(rows, self._heads * self._head_dim)

    def tiles(self, shortest_run: int) -> None:
        config = _configuration(self._card, *self._shape, False)
        tiles = query_tiles(self._seen, config["BLOCK_M"] // config["PACK"], shortest_run)
        attend[len(tiles), self._heads // config["PACK"]](
            *self._inputs, self.out, None, tiles, mixed=0, **self._arguments, **config
        )

    def single_queries(self, bounds: Tensor | None) -> None:
        """Every row, or given the runs' bounds, the rows that are alone in their run."""
        config = _configuration(self._card, *self._shape, True)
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
            *self._inputs, partials, log_sums, work, mixed=mixed, **self._arguments, **config
        )
        merge_splits[count, heads](
            *(partials, log_sums, self.out, work, splits, mixed),
            *(heads, head_dim, _MOST_SPLITS, power_of_two(head_dim)),
            enable_fp_fusion=True,
        )
