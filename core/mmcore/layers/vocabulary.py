"""A matrix with a row for each token, spread over the ranks: an embedding or an output layer."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn import functional

from mmcore.checkpoint.weights import Weights


class Vocabulary:
    def __init__(self, weights: Weights, size: int, width: int) -> None:
        self._kernels, self._ranks, self._size = weights.kernels, weights.ranks, size
        self._rows = -(-size // self._ranks.size)
        self._first = self._ranks.rank * self._rows
        self._own = range(min(self._first, size), min(self._first + self._rows, size))
        table = weights.read("weight", (size, width), self._own).to(weights.dtype)
        if len(table) < self._rows:
            table = functional.pad(table, (0, 0, 0, self._rows - len(table)))
        self._matrix = self._kernels.pack(table)
        self._head = weights._pack(table) if weights._quantises else self._matrix

    def same_rows(self, first: Weights, second: Weights) -> bool:
        shape = (self._size, self._matrix.inputs)
        return torch.equal(
            *(weights.read("weight", shape, self._own) for weights in (first, second))
        )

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
