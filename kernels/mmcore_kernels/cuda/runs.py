"""Finds the runs of a batch. A run is the adjacent query rows that belong to one sequence.

The work stays on the device, and no result's shape depends on values, so the host never waits.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import wraps
from typing import TypeVar, cast

import torch
from torch import Tensor

from mmcore_kernels.interface import Visibility

Derivation = TypeVar("Derivation", bound=Callable[..., object])


def once_for_all_layers(derive: Derivation) -> Derivation:
    """Caches a function's result on the step's `Visibility`, which every layer is given."""

    @wraps(derive)
    def remembered(seen: Visibility, *arguments: object) -> object:
        key = (derive, *arguments)
        if key not in seen.derived:
            seen.derived[key] = derive(seen, *arguments)
        return seen.derived[key]

    return cast(Derivation, remembered)


@once_for_all_layers
def run_bounds(seen: Visibility) -> Tensor:
    """Each run's first row, and then the number of rows: flash-attn's `cu_seqlens_q`.

    If `seen.runs` is not given, the last runs may be empty.
    """
    sequences = seen.sequences
    # A graph's padding may make a run of its own.
    runs = seen.runs or min(len(sequences), len(seen.page_table) + 1)
    run_of_row = (sequences.diff(prepend=sequences[:1]) != 0).cumsum(0)
    numbers = torch.arange(runs + 1, device=sequences.device)
    return torch.searchsorted(run_of_row, numbers, out_int32=True)


@once_for_all_layers
def query_tiles(seen: Visibility, size: int, shortest_run: int) -> Tensor:
    """Cuts runs into tiles: [tiles, 3] holds a tile's first row, and its run's first row and end.

    A spare tile starts at or after its run's end.
    """
    bounds = run_bounds(seen)
    lengths = bounds.diff()
    counts = (lengths + (size - 1)) // size * (lengths >= shortest_run)
    ends = counts.cumsum(0)
    tiles = torch.arange(len(seen.sequences) // size + len(lengths), device=bounds.device)
    run = torch.searchsorted(ends, tiles, right=True).clamp_(max=len(lengths) - 1)
    origin, end = bounds[run], bounds[run + 1]
    first = torch.where(tiles < ends[-1:], origin + (tiles - (ends - counts)[run]) * size, end)
    return torch.stack([first.int(), origin, end], dim=1)
