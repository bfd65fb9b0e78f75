"""What a decoder's layers are told about one step."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from torch import Tensor
from torch.utils._pytree import tree_map_only

from mmcore_kernels import StateArray, Visibility

Angles = tuple[Tensor, Tensor]  # float32 cosines and sines, [rows, pairs]


@dataclass(frozen=True)
class BlockTable:
    """Where the keys of some layers go, and which of them each token sees."""

    slots: Tensor
    seen: Visibility
    two_way: bool = False  # the layers declared that
    windowed: bool = False  # the ranges already leave out what is behind the window


@dataclass(frozen=True, kw_only=True)
class Batch:
    """One step's tokens, of all its requests. Tensors are int32, with one entry per token."""

    positions: Tensor  # rotary; after an image with rope offsets, not the index in the request
    # These two serve the layers that declare no state. `PagedAttention` serves any layer.
    slots: Tensor  # where each token's keys and values go
    seen: Visibility
    caches: Sequence[Tensor]  # one for each layer
    regimes: Tensor  # how many of `TextConfig.regime_lengths` the token's request is longer than
    cross: Visibility | None = None  # None if no token attends to an image
    # The next two are for steps that hold part of an image, so a captured decode step has neither.
    # A captured mixed step always has those that the config declares. For text they change nothing.
    coordinates: Tensor | None = None  # [tokens, axes], in place of `positions`
    # For each image: its tokens' indices in this batch, and the features for all the inner layers.
    inner_features: Sequence[tuple[Tensor, Tensor]] = ()
    token_ids: Tensor = field(default_factory=Tensor)  # an image's are those of its plan
    # By layer, for each that declares a `RecurrentState`: its arrays.
    recurrent: Mapping[int, Sequence[StateArray]] = field(default_factory=dict)
    # What a subclass of `Decoder` passes to its own layers. Its tensors have a row for each token.
    extra: Any = None
    # If only some rows' logits will be used: their int64 indices, at most one for each request.
    wanted: Tensor | None = None
    tables: Mapping[int, BlockTable] = field(default_factory=dict)  # by layer, if they differ

    @cached_property
    def _derived(self) -> dict[object, Tensor]:
        """What one layer has worked out from the batch, and keeps for the others."""
        return {}

    def attends_to_image(self) -> Tensor:
        """[tokens, 1] booleans. Only for a batch that has `cross`."""
        assert self.cross is not None
        return (self.cross.key_stops > self.cross.key_starts)[:, None]


def only_rows(seen: Visibility, rows: Tensor) -> Visibility:
    """At most one of the `rows` belongs to each sequence."""
    ranges = seen.sequences[rows], seen.key_starts[rows], seen.key_stops[rows]
    return Visibility(seen.page_table, *ranges, longest_run=1)


def only_wanted(batch: Batch) -> Batch:
    """The batch of its `wanted` rows, for layers that store nothing."""
    rows = batch.wanted
    assert rows is not None

    def take(x: Any) -> Any:
        return tree_map_only(Tensor, lambda tensor: tensor[rows], x)

    whole = {id(table): table for table in batch.tables.values()}
    tables = {
        key: replace(t, slots=take(t.slots), seen=only_rows(t.seen, rows))
        for key, t in whole.items()
    }
    by_row = ("token_ids", "positions", "slots", "regimes", "coordinates", "extra")
    return replace(
        batch,
        **take({name: getattr(batch, name) for name in by_row}),
        seen=batch.seen and only_rows(batch.seen, rows),
        cross=batch.cross and only_rows(batch.cross, rows),
        tables={layer: tables[id(table)] for layer, table in batch.tables.items()},
        inner_features=(),
        recurrent={},
        wanted=None,
    )
