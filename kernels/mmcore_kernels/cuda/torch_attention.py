"""The attention kernels that torch ships: flash attention 2, and cuDNN.

They are called as operators, since `scaled_dot_product_attention` takes no packed sequences, no
window and no cached prefix. Neither reads our pages, so a prefill's keys are gathered first.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import accumulate

import torch
from torch import Tensor

from mmcore_kernels.capture_safety import upload
from mmcore_kernels.cuda.flash import supports
from mmcore_kernels.cuda.runs import once_for_all_layers, run_bounds
from mmcore_kernels.interface import Visibility

_MOST_RUNS = 65535  # a grid's second side
_SHORTEST_PREFILL = 128  # below one tile, the gather's launch costs more than it can save
# Gathered keys and values may take this many times the queries' bytes. That is less than the same
# step's MLP takes, so the memory plan covers it whatever the contexts are.
_MOST_GATHERED = 4
# cuDNN takes a tenth of a second or more to plan a shape, and keeps the plan for good. So a shape
# gets one only after it has cost so many operations that cuDNN would have saved about that time.
_WORTH_A_PLAN = 5e13
_MOST_PLANS, _MOST_COUNTED_SHAPES = 64, 4096


def flash_kernel(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    bounds: tuple[Tensor, Tensor],
    longest: tuple[int, int],
    scale: float,
    causal: bool = False,
    window: int = 0,
) -> Tensor:
    """`bounds` and `longest` are the queries' and the keys'. Rows in no run are not written.

    A causal mask is aligned at each run's last query and last key.
    """
    out: Tensor = torch.ops.aten._flash_attention_forward(
        *(queries, keys, values, *bounds, *longest, 0.0, causal, False),
        scale=scale,
        window_size_left=window - 1 if window else None,  # not counting the query's own key
        window_size_right=0 if window else None,
    )[0]
    return out.flatten(1).contiguous()


def cudnn_kernel(
    queries: Tensor, keys: Tensor, values: Tensor, runs: int, scale: float, causal: bool
) -> Tensor:
    """For runs of one length, each with as many keys as queries."""
    batched = (x.unflatten(0, (runs, -1)).transpose(1, 2) for x in (queries, keys, values))
    out: Tensor = torch.ops.aten._scaled_dot_product_cudnn_attention(
        *batched, None, False, 0.0, causal, False, scale=scale
    )[0]
    return out.transpose(1, 2).reshape(len(queries), -1).contiguous()


@dataclass(frozen=True)
class _Prefills:
    """The runs from a step's first long one to its last, and the keys that they see."""

    runs: slice
    key_counts: list[int]  # at the end of each run's range


@once_for_all_layers
def _prefills(seen: Visibility, window: int) -> _Prefills:
    long = [run for run, (rows, _) in enumerate(seen.host_runs) if rows > 1]
    runs = slice(long[0], long[-1] + 1)
    own = seen.host_runs[runs]
    counts = [min(stop, rows + window - 1) if window else stop for rows, stop in own]
    return _Prefills(runs, counts)


@once_for_all_layers
def _gathering(seen: Visibility, window: int, page_size: int) -> tuple[Tensor, Tensor, Tensor]:
    """The slots of the `_prefills`' keys, and the bounds of their queries and of those keys."""
    prefills, device = _prefills(seen, window), seen.sequences.device
    runs, totals = prefills.runs, [0, *accumulate(prefills.key_counts)]
    query_bounds = run_bounds(seen)[runs.start : runs.stop + 1]
    key_bounds = upload(torch.tensor(totals, dtype=torch.int32), device)
    numbers = torch.arange(totals[-1], dtype=torch.int32, device=device)
    run = torch.searchsorted(key_bounds[1:], numbers, right=True)
    last_rows = query_bounds[1:] - 1
    positions = numbers + (seen.key_stops[last_rows] - key_bounds[1:])[run]
    pages = seen.page_table[seen.sequences[last_rows][run], positions // page_size]
    return pages.long() * page_size + positions % page_size, query_bounds, key_bounds


class TorchAttention:
    """Chooses among torch's kernels. A method gives None for what it leaves to Triton."""

    def __init__(self, *, flash: bool, cudnn: bool) -> None:
        self._flash, self._cudnn = flash, cudnn
        self._operations: Counter[object] = Counter()  # by shape, until it is planned
        self._planned: dict[object, bool] = {}  # False where cuDNN refused
        self._planning = False

    @contextmanager
    def planning(self) -> Iterator[None]:
        """Plans each shape at once. A graph's will recur, and its warm-up runs come first."""
        self._planning = True
        try:
            yield
        finally:
            self._planning = False

    def two_way(
        self,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        seen: Visibility,
        scale: float,
        *,
        flash: bool,
    ) -> Tensor | None:
        """Each packed sequence attends to all of itself. `flash` is whether that beats Triton."""
        longest = seen.longest_run
        if longest <= 1 or not 0 < seen.runs <= _MOST_RUNS or not supports(queries, keys, values):
            return None
        out = None
        if seen.runs * longest == len(queries):
            out = self._by_plan(queries, keys, values, seen.runs, scale, causal=False)
        if out is None and flash and self._flash:
            bounds = run_bounds(seen)
            return flash_kernel(queries, keys, values, (bounds, bounds), (longest, longest), scale)
        return out

    def prefill(
        self,
        queries: Tensor,
        cache: Tensor,
        seen: Visibility,
        scale: float,
        window: int,
        *,
        flash: bool,
    ) -> Tensor | None:
        """An eager causal step. Its runs of one row may be left unwritten."""
        known = seen.causal and 0 < len(seen.host_runs) <= _MOST_RUNS
        if not known or seen.longest_run < _SHORTEST_PREFILL or not supports(queries, cache):
            return None
        prefills, flash = _prefills(seen, window), flash and self._flash
        counts, (rows, heads, _) = prefills.key_counts, queries.shape
        if 2 * sum(counts) * cache.shape[3] > _MOST_GATHERED * rows * heads:
            return None
        # torch aligns cuDNN's causal mask at the first key, so there must be no prefix.
        is_whole = self._cudnn and list(seen.host_runs) == [(rows, rows)] and not 0 < window < rows
        if not (flash or is_whole):
            return None
        slots, query_bounds, key_bounds = _gathering(seen, window, cache.shape[1])
        keys, values = cache.flatten(0, 1).index_select(0, slots).unbind(1)
        out = self._by_plan(queries, keys, values, 1, scale, causal=True) if is_whole else None
        if out is None and flash:
            bounds, longest = (query_bounds, key_bounds), (seen.longest_run, max(counts))
            return flash_kernel(queries, keys, values, bounds, longest, scale, True, window)
        return out

    def _by_plan(
        self, queries: Tensor, keys: Tensor, values: Tensor, runs: int, scale: float, causal: bool
    ) -> Tensor | None:
        # torch keeps larger heads from cuDNN in most versions.
        if not self._cudnn or queries.shape[2] > 128:
            return None
        strides = queries.stride(), keys.stride(), values.stride()
        shape = runs, causal, queries.dtype, queries.shape, keys.shape, strides
        if shape in self._planned:
            usable = self._planned[shape]
            return cudnn_kernel(queries, keys, values, runs, scale, causal) if usable else None
        if len(self._operations) >= _MOST_COUNTED_SHAPES:
            self._operations.clear()
        self._operations[shape] += (2 if causal else 4) * queries.numel() * len(queries) // runs
        due = self._operations[shape] >= _WORTH_A_PLAN and len(self._planned) < _MOST_PLANS
        if not (due or self._planning):
            return None
        try:
            out = cudnn_kernel(queries, keys, values, runs, scale, causal)
        except torch.OutOfMemoryError:
            raise
        except RuntimeError:
            out = None
        self._planned[shape] = out is not None
        return out
