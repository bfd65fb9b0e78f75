"""Which keys each query of an attention call sees."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from torch import Tensor


@dataclass(frozen=True)
class Visibility:
    """Which keys each query sees: a range of its own sequence. All tensors are int32.

    Causal, two-way and cross-attention differ only in these ranges. The queries of one sequence
    are adjacent, and a query whose range is empty gets zeros. Unless `longest_run` is 1, make a new
    one whenever the tensors' contents change.
    """

    page_table: Tensor  # [sequences, pages]
    sequences: Tensor  # [queries]: a row of the page table
    key_starts: Tensor  # [queries]
    key_stops: Tensor  # [queries]
    longest_run: int  # no sequence has more queries; 1 in any decode step, drafts or not
    # Hints, which only make attention faster.
    runs: int = 0  # exactly how many sequences have queries
    causal: bool = False  # all ranges start at 0, and grow by one from a query to the next
    # Each run's queries, and where its last query's range stops. Not for a replayed step.
    host_runs: Sequence[tuple[int, int]] = ()
    # What a back end has worked out from the above for one layer, and keeps for the others.
    derived: dict[object, object] = field(
        default_factory=dict, init=False, repr=False, compare=False
    )


@dataclass(frozen=True)
class Packing:
    """A varlen batch: sequences that lie end to end, and each attend only to themselves.

    `slots` and `pages` place their keys in a scratch cache, for back ends that need one.
    """

    seen: Visibility
    slots: Tensor
    pages: int
    ends: Tensor  # the row after each sequence
    unmasked: bool  # every query sees the whole of its sequence
    in_8_bits: bool = False  # a back end may round the queries, keys and values to that
