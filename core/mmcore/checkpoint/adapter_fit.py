"""Matches an adapter's modules with a model's layers, and refuses an adapter that does not fit."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from mmcore.checkpoint.adapter_files import MERGE, Adapter, Pair
from mmcore.checkpoint.arrays import Floats, StoredArray

# Levels that wrap a model's parts. Libraries and their versions differ in where they put them.
_WRAPPERS = {"base_model", "model", "language_model", "text_model", "_orig_mod"}
_COPIES = {"base_layer", "modules_to_save"}  # PEFT's levels between a module and its own weight
_OTHER_BASE = "Check that it was trained on this base model."
_COMPARED_AT_ONCE = 1 << 22


@dataclass(frozen=True)
class LayerInfo:
    shape: tuple[int, ...]  # of its whole weight, as transformers holds it
    embeds: bool = False
    sees_images: bool = True  # whether the encoder's results may depend on it
    obstacle: str | None = None  # why no adapter can change it


@dataclass(frozen=True)
class Update:
    """For a linear layer, down is [rank, inputs]; for an embedding, [rank, tokens]."""

    down: Floats
    up: Floats  # [outputs, rank]
    scale: float


@dataclass(frozen=True)
class AdapterRoom:
    """What a worker has set aside for adapters, and where they can act."""

    slots: int
    rank: int
    largest: float  # value of the model's dtype
    layers: Mapping[str, LayerInfo]
    aliases: Mapping[str, str]  # from another name of a layer to its own
    skipped: Sequence[str]  # the parts of the checkpoint that the model leaves out

    def fit(self, adapter: Adapter) -> dict[str, Update]:
        """Its updates, by the names of the layers, or of the skipped modules, that they change."""
        with adapter.reading() as tensors:
            found = (self._update(adapter, pair) for pair in tensors.pairs)
            updates: dict[str, Update] = {}
            for pair, name, update in filter(None, found):
                if updates.setdefault(name, update) is not update:
                    raise adapter.refusal(f"{pair.down_name} is a second update of {name}.")
            return updates

    def check_copies(
        self, adapter: Adapter, open_base: Callable[[], Mapping[str, StoredArray]]
    ) -> None:
        """PEFT may save some of the base's own tensors too. They must still be the base's."""
        with adapter.reading() as tensors:
            others = {n: a for n, a in tensors.others.items() if not self._is_skipped(n)}
            base = open_base() if others else {}
            by_name = {plain_name(name): array for name, array in base.items()}
            for name, array in others.items():
                own = plain_name(".".join(n for n in name.split(".") if n not in _COPIES))
                stored = by_name.get(own)
                if stored is None and own == "lm_head.weight":  # it is tied
                    stored = by_name.get("embed_tokens.weight")
                if stored and stored.shape != array.shape:
                    raise adapter.refusal(
                        f"{name} has shape {list(array.shape)}, and the base's "
                        f"{list(stored.shape)}. New tokens cannot be added. {MERGE}"
                    )
                if not (stored and _are_equal(array, stored)):
                    raise adapter.refusal(
                        f"{name} was trained in full, and only low-rank updates are run. {MERGE}"
                    )

    def _update(self, adapter: Adapter, pair: Pair) -> tuple[Pair, str, Update] | None:
        """None if it changes nothing, like a module that training never reached."""
        name = self._find(pair.module)
        layer = self.layers.get(name or "")
        if layer:
            _check_shapes(adapter, pair, layer)
        down, up = pair.down.read(), pair.up.read()
        for tensor, values in ((pair.down_name, down), (pair.up_name, up)):
            if not np.isfinite(values).all() or not np.isfinite(pair.scale):
                raise adapter.refusal(
                    f"{tensor} or its scale holds NaN or infinite values. Its training diverged; "
                    f"use an earlier save."
                )
            if np.abs(values).max(initial=0) > self.largest:
                raise adapter.refusal(f"{tensor} is too large for the dtype. Use --dtype bfloat16.")
        if not (layer or (self._is_skipped(pair.module) and not pair.embeds)):
            if is_an_expert(pair.module):
                raise adapter.refusal(f"{pair.down_name} changes an expert. {MERGE}")
            raise adapter.refusal(
                f"{pair.down_name} is for {pair.module}, and the model has no such layer that "
                f"adapters can change. {_OTHER_BASE} If it was: {MERGE}"
            )
        if not (down.any() and up.any()):
            return None
        if layer and layer.obstacle:
            raise adapter.refusal(f"{pair.down_name} is for a layer {layer.obstacle}. {MERGE}")
        if layer and pair.rank > self.rank:
            raise adapter.refusal(
                f"{pair.down_name} has rank {pair.rank}, and there is room for {self.rank}. Start "
                f"with --max-lora-rank {adapter.rank} (max_lora_rank in Python)."
            )
        if down.ndim > 2:  # a patch embedding: its channels come last
            down = np.moveaxis(down, 1, -1).reshape(pair.rank, -1)
        update = Update(down, up.reshape(-1, pair.rank), pair.scale)
        return pair, name or plain_name(pair.module), update

    def _find(self, module: str) -> str | None:
        if module in self.aliases or module in self.layers:
            return self.aliases.get(module, module)
        names = self._by_plain_name.get(plain_name(module), set())
        return min(names) if len(names) == 1 else None

    @cached_property
    def _by_plain_name(self) -> dict[str, set[str]]:
        names: dict[str, set[str]] = {}
        for name in (*self.layers, *self.aliases):
            names.setdefault(plain_name(name), set()).add(self.aliases.get(name, name))
        return names

    @cached_property
    def _skipped_prefixes(self) -> tuple[str, ...]:
        return tuple(f"{plain_name(name)}." for name in self.skipped if not _is_tensor(name))

    def _is_skipped(self, name: str) -> bool:
        return f"{plain_name(name)}.".startswith(self._skipped_prefixes)

    def changes_images(self, names: Iterable[str]) -> bool:
        return any(self.layers[name].sees_images for name in names if name in self.layers)


def plain_name(name: str) -> str:
    """The same for a module in transformers 4, in transformers 5 and in a checkpoint's files."""
    first, *rest = [level for level in name.split(".") if level not in _WRAPPERS] or [""]
    return ".".join([first, *(level for level in rest if level != "vision_model")])


def is_an_expert(name: str) -> bool:
    return "experts" in name.split(".")


def _is_tensor(name: str) -> bool:
    return name.endswith((".weight", ".bias"))


def _check_shapes(adapter: Adapter, pair: Pair, layer: LayerInfo) -> None:
    outputs, *inputs = layer.shape[::-1] if layer.embeds else layer.shape
    wanted = (pair.rank, *inputs), (outputs, pair.rank, *[1] * (len(inputs) - 1))
    given = (pair.down_name, pair.down.shape), (pair.up_name, pair.up.shape)
    for (name, shape), own in zip(given, wanted, strict=True):
        if shape != own or pair.embeds != layer.embeds:
            raise adapter.refusal(
                f"{name} has shape {list(shape)}, but this model needs {list(own)}. {_OTHER_BASE}"
            )


def _are_equal(one: StoredArray, other: StoredArray) -> bool:
    """But for the rounding of a base that was loaded in another dtype."""
    if not (one.is_float and other.is_float):
        return False
    rounding = 0.0 if one.dtype == other.dtype else 2.0**-8
    for start in range(0, one.size, _COMPARED_AT_ONCE):
        ours, theirs = (array.read_flat(start, _COMPARED_AT_ONCE) for array in (one, other))
        if not np.allclose(ours, theirs, rtol=rounding, atol=2.0**-24):
            return False
    return True
