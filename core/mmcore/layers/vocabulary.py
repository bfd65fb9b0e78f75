"""A matrix with a row for each token, spread over the ranks: an embedding or an output layer."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn import functional

from mmcore.checkpoint.weights import Weights


def _share(weights: Weights, size: int) -> range:
    """This rank's rows. Every rank has as many, so the last ones may lie past the end."""
    rows, rank = -(-size // weights.ranks.size), weights.ranks.rank
    return range(rank * rows, (rank + 1) * rows)


def _own_rows(weights: Weights, size: int, width: int) -> Tensor:
    share = _share(weights, size)
    own = range(min(share.start, size), min(share.stop, size))
    return weights.read("weight", (size, width), own)


def same_rows(first: Weights, second: Weights, size: int, width: int) -> bool:
    return torch.equal(_own_rows(first, size, width), _own_rows(second, size, width))


class Vocabulary:
    """`embed` needs it loaded with `embeds`, and `logits` with `scores`."""

    def __init__(
        self, weights: Weights, size: int, width: int, *, embeds: bool, scores: bool
    ) -> None:
        self._kernels, self._ranks, self._size = weights.kernels, weights.ranks, size
        share = _share(weights, size)
        self._first, self._rows = share.start, len(share)
        table = _own_rows(weights, size, width).to(weights.dtype)
        if len(table) < self._rows:
            table = functional.pad(table, (0, 0, 0, self._rows - len(table)))
        if scores:
            self._head = weights._pack(table)
        if embeds:  # never from quantised rows
            shared = scores and not weights._quantises
            self._matrix = self._head if shared else self._kernels.pack(table)

    def embed(self, ids: Tensor) -> Tensor:
        if self._ranks.size == 1:
            return self._kernels.embed(ids, self._matrix)
        own = ids - self._first
        nearest = own.clamp(0, self._rows - 1)
        rows = self._kernels.embed(nearest, self._matrix).masked_fill_((own != nearest)[:, None], 0)
        self._ranks.all_reduce(rows)
        return rows

    def logits(self, x: Tensor) -> Tensor:
        own = self._kernels.linear(x, self._head, as_float=True)
        if self._ranks.size == 1:
            return own
        return self._ranks.all_gather(own).transpose(0, 1).flatten(1)[:, : self._size]
