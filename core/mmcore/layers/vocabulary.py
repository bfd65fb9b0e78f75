"""A matrix with a row for each token, spread over the ranks: an embedding or an output layer."""

from __future__ import annotations

from dataclasses import replace

from torch import Tensor

from mmcore.checkpoint.weights import Weights
from mmcore_kernels import StoredMatrix
from mmcore_kernels.stored import DenseData


def _share(weights: Weights, size: int) -> range:
    """This rank's rows. Every rank has as many, so the last ones may lie past the end."""
    rows, rank = -(-size // weights.ranks.size), weights.ranks.rank
    return range(rank * rows, (rank + 1) * rows)


def _own_rows(weights: Weights, size: int, width: int) -> StoredMatrix:
    share = _share(weights, size)
    own = range(min(share.start, size), min(share.stop, size))
    return weights._matrix((size, width), own).pad_rows(len(share))


def _as_floats(weights: Weights, table: StoredMatrix) -> StoredMatrix:
    """The kernels look up rows only in a matrix of floats."""
    [part] = table.parts

    def read(rows: range, columns: range) -> DenseData:
        return DenseData(weights.read("weight", part.shard.shape, rows, columns))

    return replace(table, parts=(replace(part, reader=read),))


def has_own_head(embedding: Weights, head: Weights, size: int, width: int) -> bool:
    """Whether the checkpoint stores an output layer that differs from the embedding."""
    if not head.has("weight"):
        return False
    first, second = (_own_rows(one, size, width).parts[0].read() for one in (embedding, head))
    return not first.equals(second)


class Vocabulary:
    """vLLM's VocabParallelEmbedding if `embeds`, its ParallelLMHead if `scores`, both if tied."""

    def __init__(
        self, weights: Weights, size: int, width: int, *, embeds: bool, scores: bool
    ) -> None:
        self._kernels, self._ranks, self._size = weights.kernels, weights.ranks, size
        share = _share(weights, size)
        self._first, self._rows = share.start, len(share)
        table, head = _own_rows(weights, size, width), weights._in_component("head")
        if scores:
            self._head = head._pack(table)
            if not embeds:
                self._head = self._kernels._for_products(self._head)
        if embeds and weights.is_quantised("weight"):
            self._matrix = self._kernels.pack(_as_floats(weights, table))
        elif embeds:  # a head that was quantised as it loaded cannot serve as the embedding
            shared = scores and head._scheme is None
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


class Embedding:
    """A table of `size` rows, read from `weight` and spread over the ranks."""

    def __init__(self, weights: Weights, size: int, width: int) -> None:
        self._table = Vocabulary(weights, size, width, embeds=True, scores=False)

    def __call__(self, ids: Tensor) -> Tensor:
        """The rows at int32 `ids`, in float32."""
        return self._table.embed(ids)
