"""What the batch buffers ask of each kind of layer state."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from mmcore.layers import Decoder
from mmcore.step import CacheGroup, CacheOp, Capacity, Chunk
from mmcore.worker.cache.storage import KVCache
from mmcore.worker.transfers import InputBuffer


@dataclass(frozen=True)
class TokenRows:
    """A step's tokens, one row each, with the chunks end to end."""

    chunks: Sequence[Chunk]
    firsts: NDArray[np.int64]  # each chunk's first row
    lengths: NDArray[np.int64]  # each chunk's
    table_rows: Sequence[int]  # each chunk's row in the page tables
    sequences: NDArray[np.int64]  # the same, for each row
    indices: NDArray[np.int64]  # each row's index in its request
    padded: int  # the rows that a graph reads; those past the tokens must write and see nothing
    mixed: bool = False  # it is for a graph that serves any chunks


class GroupInputs(ABC):
    """Turns the chunks' views of one cache group into the tensors that its layers read."""

    buffers: Sequence[InputBuffer]  # uploaded together after `fill`
    in_use = True  # False if the step that was last filled in can skip this group's layers
    is_sequential = False  # whether its layers go through a chunk's rows one after another

    def __init__(self, group: CacheGroup, cache: KVCache, capacity: Capacity) -> None:
        self.group, self.cache = group, cache

    @abstractmethod
    def fill(self, rows: TokenRows) -> None: ...

    @abstractmethod
    def batch_fields(self, sequences: Tensor, longest_run: int, runs: int) -> dict[str, Any]:
        """Its fields of `Batch`, for as many rows as `sequences` has. See `Visibility`."""

    @abstractmethod
    def dummy(
        self, token_entries: Sequence[int], image_entries: Sequence[int], image_rows: int
    ) -> tuple[object, list[CacheOp]]:
        """A view for a dummy chunk, and the ops that must run before it. See `dummy_block`."""

    def run(self, op: CacheOp, decoder: Decoder, features: Tensor | None) -> None:
        """Run one of this kind's ops. `features` are the merged rows of its image, if any."""
        raise TypeError(f"{type(self).__name__} takes no {type(op).__name__}.")
