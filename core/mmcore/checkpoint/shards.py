"""Which part of a tensor this rank holds, and how the ranks' results are combined."""

from __future__ import annotations

from torch import Tensor


class Ranks:
    """A tensor-parallel group of one rank. A larger group overrides the collectives."""

    rank = 0
    size = 1

    def share(self, total: int, unit: int = 1) -> range:
        """This rank's rows, of `total` units (such as heads) that have `unit` rows each.

        If there are fewer units than ranks, each is replicated on several ranks.
        """
        start = total * self.rank // self.size
        return range(start * unit, max(start + 1, total * (self.rank + 1) // self.size) * unit)

    def all_reduce(self, x: Tensor) -> None:
        """Sum over the ranks, in place."""

    def all_gather(self, x: Tensor) -> Tensor:
        """Every rank's `x`, stacked."""
        return x[None]
