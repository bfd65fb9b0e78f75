"""Which inputs of each matrix are large, so that quantising spares their weights, as in AWQ."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from torch import Tensor

from mmcore_kernels.stored import StoredMatrix

# Rows of even inputs that are counted beside those seen. No input then looks negligible, and an
# expert that few rows went to is not fitted to them.
_PRIOR_ROWS = 16


class Calibration:
    """Given no `importance`, it measures that: the back end tells `observe` of every product."""

    def __init__(self, importance: Mapping[str, Tensor] | None = None) -> None:
        self.measuring = importance is None
        self._importance = importance or {}
        self._names: dict[
            int, tuple[str, object]
        ] = {}  # holds each matrix, so its id stays its own
        self._sums: dict[str, Tensor] = {}

    def informed(self, weight: StoredMatrix) -> StoredMatrix:
        return replace(weight, importance=self._importance.get(_name(weight)))

    def watch(self, weight: StoredMatrix, matrices: Sequence[object]) -> None:
        """Measure the inputs of `matrices`, which `weight` was packed as."""
        if name := _name(weight):
            self._names |= {id(matrix): (name, matrix) for matrix in matrices}

    def observe(self, matrix: object, x: Tensor) -> None:
        if id(matrix) in self._names:
            name = self._names[id(matrix)][0]
            self._sums[name] = add_input_sizes(self._sums.get(name), x)

    def measured(self) -> dict[str, Tensor]:
        return {name: sums / sums.mean() for name, sums in self._sums.items()}


def add_input_sizes(sums: Tensor | None, x: Tensor) -> Tensor:
    """Adds each column's share of the squares in the rows of x."""
    squares = x.float().square()
    # Every row counts alike, or the first token's huge values would decide everything.
    shares = (squares / squares.mean(1, keepdim=True)).nan_to_num_(0, 0, 0)
    return shares.sum(0) + (_PRIOR_ROWS if sums is None else sums)


def _name(weight: StoredMatrix) -> str:
    """Empty if a plugin computed the weight, since nothing then tells it from another."""
    if any(shard.layer is None for shard in weight.shards):
        return ""
    return " ".join(f"{shard.layer}[{shard.rows}, {shard.columns}]" for shard in weight.shards)
