"""Which part of a tensor this rank holds, and how the ranks' results are combined."""

from __future__ import annotations

from torch import Tensor


class Ranks:
    """One rank by itself. A group of several overrides the collectives."""

    rank = 0
    size = 1

    def share(self, total: int, unit: int = 1) -> range:
        """This rank's part of `total` units, in rows. With too few to go round, ranks share one."""
        start = total * self.rank // self.size
        return range(start * unit, max(start + 1, total * (self.rank + 1) // self.size) * unit)

    def all_reduce(self, x: Tensor) -> None:
        """Sum over the ranks, in place."""

    def all_gather(self, x: Tensor) -> Tensor:
        """Every rank's `x`, stacked."""
        return x[None]
