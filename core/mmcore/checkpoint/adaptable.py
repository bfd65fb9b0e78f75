"""The layers of a model that LoRA adapters may change, with a slot for each adapter in use.

A layer is not told which requests its rows belong to. So the runner selects the adapters of the
rows that it is about to compute, and the layers look that up here.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import Tensor

from mmcore.checkpoint.adapter_fit import AdapterRoom, LayerInfo, Update, is_an_expert, plain_name
from mmcore_kernels import Kernels
from mmcore_kernels.interface import LowRank
from mmcore_kernels.stored import Shard

NO_SLOT = -1

Stage = Literal["loading", "idle", "encoder", "decoder"]


@dataclass(frozen=True)
class _Selection:
    stage: Stage
    slots: Collection[int] = ()  # those in use
    rows: Tensor | None = None  # each row's slot. None if all have the one in `slots`, or none
    every_layer: bool = False  # as a graph needs, since it is replayed with other adapters


class AdaptableLayers:
    def __init__(self, kernels: Kernels, dtype: torch.dtype, slots: int, rank: int) -> None:
        self.kernels, self.dtype, self.slots, self.rank = kernels, dtype, slots, rank
        self.nbytes = 0
        self.measuring = False  # then every layer takes the path that needs the most memory
        self.selection = _Selection("loading")
        self._layers: list[AdaptedLayer] = []
        self._skipped: list[str] = []
        self._changed: list[set[str]] = [set() for _ in range(slots)]  # plain names, by slot

    def add(self, layer: AdaptedLayer) -> None:
        self._layers.append(layer)
        if self.selection.stage != "loading":
            layer.obstacle = "that the plugin builds only when it is first used"

    def skip(self, prefix: str) -> None:
        """The model leaves this part of the checkpoint out, so an adapter's part of it is idle."""
        self._skipped.append(prefix)

    def finish_loading(self) -> None:
        self.selection = _Selection("idle")

    def zeros(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        tensor = torch.zeros(shape, dtype=dtype or self.dtype, device=self.kernels.device)
        self.nbytes += tensor.nbytes
        return tensor

    def room(self) -> AdapterRoom:
        """It is complete once a step has shown how each layer is used."""
        layers: dict[str, LayerInfo] = {}
        aliases: dict[str, str] = {}
        for layer in self._layers:
            for part in layer.parts:
                layers[part.name] = layer.describe(part)
                aliases |= dict.fromkeys(layer.aliases, part.name)
        largest = torch.finfo(self.dtype).max
        return AdapterRoom(self.slots, self.rank, largest, layers, aliases, tuple(self._skipped))

    def fill(self, slot: int, updates: Mapping[str, Update]) -> None:
        """On a GPU, this is queued behind the steps that still read the slot."""
        self._changed[slot] = {*map(plain_name, updates)}
        for layer in self._layers:
            self.kernels.on_progress()
            layer.fill(slot, updates)

    def changes(self, plain: str) -> bool:
        """Whether any selected adapter changes the layer of that plain name."""
        return any(plain in self._changed[slot] for slot in self.selection.slots)

    def for_all(self, slot: int, stage: Stage) -> AbstractContextManager[None]:
        return self._selecting(_Selection(stage, () if slot == NO_SLOT else (slot,)))

    def by_row(self, rows: Tensor, slots: Collection[int] | None) -> AbstractContextManager[None]:
        """For the decoder. `slots` are those in `rows`, or None for a graph."""
        in_use = {*(slots or ())} - {NO_SLOT}
        return self._selecting(_Selection("decoder", in_use, rows, every_layer=slots is None))

    def narrowed(self, wanted: Tensor) -> AbstractContextManager[None]:
        """For the rows at those indices."""
        rows = self.selection.rows
        return self._selecting(replace(self.selection, rows=None if rows is None else rows[wanted]))

    def row_slots(self, rows: int) -> Tensor:
        if self.selection.rows is not None:
            return self.selection.rows
        slot = max(self.selection.slots, default=NO_SLOT)
        return torch.full((rows,), slot, dtype=torch.int32, device=self.kernels.device)

    @contextmanager
    def _selecting(self, selection: _Selection) -> Iterator[None]:
        before, self.selection = self.selection, selection
        try:
            yield
        finally:
            self.selection = before


@dataclass(frozen=True)
class Part:
    """One of the projections that are fused in a layer."""

    name: str
    plain_name: str
    shape: tuple[int, ...]  # of the weight as transformers holds it
    shard: Shard
    outputs: slice  # its columns of the layer's result
    weights: LowRank


class AdaptedLayer:
    """The adapters' side of one `Linear`."""

    embeds = False

    def __init__(self, owner: AdaptableLayers, *, in_decoder: bool) -> None:
        self.parts: list[Part] = []
        self.aliases: list[str] = []
        self.obstacle: str | None = None
        self._owner = owner
        self._stages: set[Stage] = {"decoder"} if in_decoder else set()  # that have used it
        owner.add(self)

    def add_parts(self, shards: Sequence[Shard], shape: tuple[int, ...] | None = None) -> None:
        """`shape` is that of a convolution, which the one shard holds as a matrix."""
        start = 0
        for shard in shards:
            outputs = slice(start, start := start + len(shard.rows))
            if shard.layer is not None and not is_an_expert(shard.layer):
                name, weights = shard.layer, self._new_slots(len(shard.columns), len(shard.rows))
                own = shape or shard.shape
                self.parts.append(Part(name, plain_name(name), own, shard, outputs, weights))

    def describe(self, part: Part) -> LayerInfo:
        stages, obstacle = self._stages, self.obstacle
        if "loading" in stages and "decoder" not in stages:
            obstacle = "whose results the plugin computes as it loads"
        sees_images = "encoder" in stages or "decoder" not in stages
        return LayerInfo(part.shape, self.embeds, sees_images, obstacle)

    def fill(self, slot: int, updates: Mapping[str, Update]) -> None:
        for part in self.parts:
            weights, shard = part.weights, part.shard
            if (update := updates.get(part.name)) is None:
                weights.ranks[slot] = 0
                continue
            rank, up = len(update.down), torch.from_numpy(update.up)
            up = up[shard.rows.start : shard.rows.stop]
            weights.up[slot, :rank] = (up if shard.order is None else up[shard.order]).T
            weights.ranks[slot], weights.scales[slot] = rank, update.scale
            self._fill_down(part, slot, torch.from_numpy(update.down))

    def due(self, rows: int) -> Sequence[Part]:
        """The parts whose updates must be added to a product of that many rows."""
        owner, selection = self._owner, self._owner.selection
        self._stages.add(selection.stage)
        if selection.rows is not None and len(selection.rows) != rows:
            self.obstacle = "whose rows are not a step's tokens"
        changed = [
            part for part in self.parts if selection.slots and owner.changes(part.plain_name)
        ]
        if self.obstacle:
            if changed:
                raise RuntimeError(
                    f"The adapter changes {changed[0].name}, a layer {self.obstacle}."
                )
            return ()
        return self.parts if selection.every_layer or owner.measuring else changed

    def note_bypass(self) -> None:
        self.obstacle = "whose matrix the plugin multiplies by itself"
        rows = self._owner.selection.rows
        self.due(0 if rows is None else len(rows))

    def add_updates(self, parts: Sequence[Part], x: Tensor, total: Tensor) -> None:
        """`total` is the float32 product of the base's weights."""
        slots, add = self._owner.row_slots(len(x)), self._owner.kernels.add_low_rank
        for part in parts:
            add(total[:, part.outputs], x, part.weights, slots)

    def _new_slots(self, inputs: int, outputs: int) -> LowRank:
        zeros, slots, rank = self._owner.zeros, self._owner.slots, self._owner.rank
        return LowRank(
            zeros(slots, rank, inputs),
            zeros(slots, rank, outputs),
            zeros(slots, dtype=torch.float32),
            zeros(slots, dtype=torch.int32),
        )

    def _fill_down(self, part: Part, slot: int, down: Tensor) -> None:
        columns = part.shard.columns
        part.weights.down[slot, : len(down)] = down[:, columns.start : columns.stop]


class AdaptedEmbedding(AdaptedLayer):
    """One table has every slot's columns for each token. A slot's `down` picks out its own."""

    embeds = True

    def __init__(self, owner: AdaptableLayers, name: str, tokens: int, width: int) -> None:
        super().__init__(owner, in_decoder=True)
        columns = owner.slots * owner.rank
        self.add_parts([Shard(name, (tokens, width), range(width), range(columns))])
        down = self.parts[0].weights.down
        down.copy_(torch.eye(columns).view(down.shape))
        self._table = owner.kernels.pack(owner.zeros(tokens, columns).cpu())

    def add_rows(self, ids: Tensor, total: Tensor) -> None:
        if parts := self.due(len(ids)):
            kernels = self._owner.kernels
            rows = kernels.embed(ids, self._table)
            x = kernels.activate(rows, None, gated=False, dtype=self._owner.dtype)
            self.add_updates(parts, x, total)

    def _fill_down(self, part: Part, slot: int, down: Tensor) -> None:
        owner, kernels = self._owner, self._owner.kernels
        ids = torch.arange(part.shape[0], dtype=torch.int32, device=kernels.device)
        table = kernels.embed(ids, self._table).to("cpu", owner.dtype)
        table[:, slot * owner.rank :][:, : len(down)] = down.T
        self._table.data.copy_(kernels.pack(table).data)  # graphs point into it
