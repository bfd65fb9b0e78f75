"""For cards that Triton does not support: torch's memory-efficient attention, run eagerly."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from mmcore_kernels.cuda import fallback_recurrent
from mmcore_kernels.cuda.runs import once_for_all_layers
from mmcore_kernels.interface import Activation, LowRank, Visibility, check_low_rank
from mmcore_kernels.reference import ReferenceKernels
from mmcore_kernels.state import StateArray

_QUERY_BLOCK = 512  # bounds the mask, which all heads share
_GATHERED_KEYS = 1 << 15  # bounds the copy of the cache that decoding sequences attend to together


@dataclass(frozen=True)
class _Call:
    """Equally many queries from each of several sequences."""

    rows: Tensor  # [sequences, queries]
    starts: Tensor  # [sequences, queries, 1], counted from the first gathered key
    stops: Tensor
    slots: Tensor  # [sequences, keys]


def _blocks(sequences: list[int], stops: list[int]) -> Iterator[list[range]]:
    """The rows of each call."""
    singles, end = [], 0
    for _, run in groupby(sequences):
        first, end = end, end + len(list(run))
        if end - first == 1:
            singles.append(first)
        else:
            for row in range(first, end, _QUERY_BLOCK):
                yield [range(row, min(row + _QUERY_BLOCK, end))]
    singles.sort(key=lambda row: -stops[row])
    while singles:
        count = max(_GATHERED_KEYS // max(stops[singles[0]], 1), 1)
        yield [range(row, row + 1) for row in singles[:count]]
        del singles[:count]


@once_for_all_layers
def _plan(seen: Visibility, window: int, page_size: int) -> list[_Call]:
    device = seen.sequences.device
    sequences, starts, stops = torch.stack([seen.sequences, seen.key_starts, seen.key_stops]).cpu()
    if window:
        starts = torch.maximum(starts, stops - window)
    stops = stops * (starts < stops)
    calls = []
    for block in _blocks(sequences.tolist(), stops.tolist()):
        rows = torch.tensor([list(run) for run in block])
        rows = rows[stops[rows].amax(1) > 0]
        if not len(rows):
            continue
        high = stops[rows].amax(1, keepdim=True)
        low = torch.where(stops[rows] > 0, starts[rows], high).amin(1, keepdim=True)
        offsets = torch.arange(int((high - low).max()))
        own_starts, own_stops = ((x[rows] - low)[..., None] for x in (starts, stops))
        # A key that no query sees may be NaN, so one that is seen takes its place.
        seen_keys = ((offsets >= own_starts) & (offsets < own_stops)).any(1)
        positions = (low + offsets * seen_keys).to(device)
        pages = seen.page_table[sequences[rows[:, :1]].to(device), positions // page_size]
        slots = pages.long() * page_size + positions % page_size
        calls.append(_Call(rows.to(device), own_starts.to(device), own_stops.to(device), slots))
    return calls


class TorchKernels(ReferenceKernels):
    """Reads the key ranges on the host, once a step, so it cannot be captured."""

    name = "torch"
    quantised_speed = "quantised weights are several times slower"

    def __init__(self, device: torch.device, reason: str) -> None:
        self.device = device
        self.description = f"torch (memory-efficient attention, no graphs; {reason})"
        # Naming one kernel stops torch from falling back to a full score matrix.
        on_gpu = device.type == "cuda"
        self._kernel = SDPBackend.EFFICIENT_ATTENTION if on_gpu else SDPBackend.FLASH_ATTENTION

    def write_kv(self, cache: Tensor, keys: Tensor, values: Tensor, slots: Tensor) -> None:
        """A row with a negative slot repeats another's write: filtering it out would sync."""
        if not len(slots):
            return
        stored = cache.flatten(0, 1)
        rows = torch.where(slots >= 0, torch.arange(len(slots), device=self.device), slots.argmax())
        slots = slots[rows].long()
        new = torch.stack([keys, values], dim=1)[rows]
        stored[slots] = torch.where(slots[:, None, None, None] >= 0, new, stored[slots])

    def add_low_rank(self, total: Tensor, x: Tensor, weights: LowRank, slots: Tensor) -> None:
        """Every row meets every adapter, and keeps its own: choosing rows would sync."""
        check_low_rank(total, x, weights, slots)
        count, most_ranks, _ = weights.down.shape
        ranked = torch.arange(most_ranks, device=x.device) < weights.ranks[:, None]
        chosen = slots[:, None] == torch.arange(count, device=x.device)
        inner = (x.float() @ weights.down.flatten(0, 1).float().T).unflatten(1, ranked.shape)
        # A NaN in `up` would reach every row, so it moves to the rows that use it.
        inner = inner * weights.scales[:, None] + (weights.up * 0).sum(2)
        inner = torch.where(chosen[..., None] & ranked, inner, 0)
        total.add_(inner.flatten(1) @ weights.up.flatten(0, 1).nan_to_num().float())

    def convolve(
        self, x: Tensor, weight: Tensor, activation: Activation | None, state: StateArray
    ) -> Tensor:
        return fallback_recurrent.convolve(x, weight, activation, state)

    def delta_rule(
        self,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        strengths: Tensor,
        steps: Tensor,
        rates: Tensor,
        step_bias: Tensor,
        state: StateArray,
    ) -> Tensor:
        self.on_progress()
        inputs = queries, keys, values, strengths, steps, rates, step_bias
        return fallback_recurrent.delta_rule(*inputs, state)

    def attention(
        self, queries: Tensor, cache: Tensor, seen: Visibility, scale: float, window: int = 0
    ) -> Tensor:
        self.on_progress()
        out = torch.zeros_like(queries)
        with sdpa_kernel(self._kernel):
            for call in _plan(seen, window, self.page_size):
                stored = cache.flatten(0, 1)[call.slots]
                out[call.rows] = _attend(queries[call.rows], stored, call, scale)
        return out.flatten(1)


def _attend(queries: Tensor, stored: Tensor, call: _Call, scale: float) -> Tensor:
    _, count, heads, head_dim = queries.shape
    kv_heads = stored.shape[3]
    if padding := -head_dim % 8:  # the kernel loads 16 bytes at a time
        queries, stored = (functional.pad(x, (0, padding)) for x in (queries, stored))
    offsets = torch.arange(stored.shape[1], device=stored.device)
    blind = call.starts >= call.stops
    mask = (offsets >= call.starts) & (offsets < call.stops) | blind
    # The kernel has no grouped heads, so a group's heads become further queries of one KV head.
    grouped = queries.unflatten(2, (kv_heads, -1)).permute(0, 2, 3, 1, 4).flatten(2, 3)
    keys, values = stored.permute(2, 0, 3, 1, 4)
    attended = functional.scaled_dot_product_attention(
        grouped, keys, values, mask.repeat(1, heads // kv_heads, 1)[:, None], scale=scale
    )
    ungrouped: Tensor = attended.unflatten(2, (-1, count)).permute(0, 3, 1, 2, 4).flatten(2, 3)
    return ungrouped[..., :head_dim].masked_fill(blind[..., None], 0)
