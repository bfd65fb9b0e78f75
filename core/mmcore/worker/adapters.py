"""Puts the adapters that a step names into slots, and selects them for the step's rows."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace

from torch import Tensor

from mmcore.args import EngineArgs
from mmcore.checkpoint.adaptable import NO_SLOT, AdaptableLayers, Stage
from mmcore.checkpoint.adapter_files import Adapter
from mmcore.checkpoint.adapter_fit import AdapterRoom, Update
from mmcore.family import Source
from mmcore.layers import Decoder, Encoder
from mmcore.lru import LRUCache
from mmcore.step import Chunk, StepPlan
from mmcore.worker.device import Device
from mmcore.worker.transfers import indices

_RANK = 16  # vLLM's default
_SLOTS = 4  # for adapters that are not known at start-up
_MOST_SLOTS = 8  # unless more are asked for


def plan_slots(
    args: EngineArgs, source: Source, device: Device, earlier: AdapterRoom | None
) -> AdaptableLayers | None:
    """None unless adapters are enabled. The defaults fit those that are named."""
    named = source.adapters
    if not (args.enable_lora or named):
        return None
    slots = args.max_loras or min(max(len(named), _SLOTS * args.enable_lora), _MOST_SLOTS)
    rank = args.max_lora_rank or max([_RANK, *(adapter.rank for adapter in named)])
    if earlier:
        slots, rank = earlier.slots, earlier.rank
    return AdaptableLayers(device.kernels, device.dtype, slots, rank)


class AdapterSlots:
    """Does nothing for a model that takes no adapters."""

    def __init__(self, decoder: Decoder, host_copies: int = 0) -> None:
        self.layers: AdaptableLayers | None = getattr(decoder, "_adaptable", None)
        self._slots: OrderedDict[bytes, int] = OrderedDict()  # least recently used first
        self._on_host: LRUCache[bytes, dict[str, Update]] = LRUCache(host_copies)

    def load(self, plan: StepPlan) -> None:
        if self.layers:
            self.hold(plan.adapters)

    def hold(self, adapters: Iterable[Adapter]) -> None:
        """Afterwards each of them has a slot."""
        assert self.layers
        wanted, count = {adapter.key: adapter for adapter in adapters}, self.layers.slots
        if len(wanted) > count:
            raise RuntimeError(f"A step has {len(wanted)} adapters, and there are {count} slots.")
        for key in wanted.keys() & self._slots.keys():
            self._slots.move_to_end(key)
        for key, adapter in wanted.items():
            if key not in self._slots:
                updates = self.read(adapter)
                if len(self._slots) == count:
                    self._slots.popitem(last=False)
                slot = min({*range(count)} - {*self._slots.values()})
                self.layers.fill(slot, updates)
                self._slots[key] = slot

    def read(self, adapter: Adapter) -> dict[str, Update]:
        assert self.layers
        if (updates := self._on_host.get(adapter.key)) is None:
            room = self.layers.room()
            # Admission has checked these, and a layer that has met an obstacle since then says so.
            layers = {name: replace(info, obstacle=None) for name, info in room.layers.items()}
            updates = replace(room, layers=layers).fit(adapter.on_this_machine())
            self._on_host.put(adapter.key, updates)
        return updates

    def slots_of(self, chunks: Sequence[Chunk]) -> list[int] | None:
        return [self._slot(chunk.adapter) for chunk in chunks] if self.layers else None

    def for_all(
        self, adapter: Adapter | None, stage: Stage = "decoder"
    ) -> AbstractContextManager[None]:
        return self.layers.for_all(self._slot(adapter), stage) if self.layers else nullcontext()

    def by_row(self, rows: Tensor, slots: Sequence[int] | None) -> AbstractContextManager[None]:
        return self.layers.by_row(rows, slots) if self.layers else nullcontext()

    def narrowed(self, rows: list[int]) -> AbstractContextManager[None]:
        if self.layers is None:
            return nullcontext()
        return self.layers.narrowed(indices(rows, self.layers.kernels.device))

    @contextmanager
    def measuring(self) -> Iterator[None]:
        """Meanwhile, a step needs as much memory as it would with any adapters."""
        if self.layers:
            self.layers.measuring = True
        yield
        if self.layers:
            self.layers.measuring = False

    def choosing(self, graphs: Encoder | None, eager: Encoder | None) -> Encoder | None:
        """The encoder's graphs hold only the base's weights."""
        if not ((layers := self.layers) and graphs and eager):
            return graphs or eager
        return lambda pieces: (eager if layers.selection.slots else graphs)(pieces)

    def _slot(self, adapter: Adapter | None) -> int:
        return self._slots[adapter.key] if adapter else NO_SLOT


def open_slots(
    args: EngineArgs,
    source: Source,
    decoder: Decoder,
    layers: AdaptableLayers | None,
    *,
    fill: bool,
) -> AdapterSlots:
    """With `fill`, the named adapters are loaded now, so that the memory plan counts them."""
    if layers is None:
        return AdapterSlots(decoder)
    layers.finish_loading()
    decoder._adaptable = layers  # a plugin's own decoder need not have run the constructor
    named = source.adapters
    kept = args.max_cpu_loras or len(named)
    slots = AdapterSlots(decoder, kept if kept > layers.slots else 0)
    if fill:
        slots.hold(named[: layers.slots])
        for adapter in named[layers.slots : kept]:
            slots.read(adapter)
    return slots
