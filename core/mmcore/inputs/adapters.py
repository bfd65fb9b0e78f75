"""Finds the adapter that a request names, and checks that it fits the model."""

from __future__ import annotations

import os
import threading
from dataclasses import KW_ONLY, dataclass, field, replace
from hashlib import sha256
from typing import Any

from mmcore.args import EngineArgs
from mmcore.checkpoint.adapter_files import Adapter
from mmcore.checkpoint.adapter_fit import AdapterRoom
from mmcore.checkpoint.arrays import StoredArray, open_arrays
from mmcore.checkpoint.files import Checkpoint
from mmcore.errors import InvalidRequest, StartupError
from mmcore.family import Family
from mmcore.lru import LRUCache
from mmcore.step import PlacedImage

_REMEMBERED = 4096


@dataclass(unsafe_hash=True)
class LoRARequest:
    """Picks an adapter by its folder or repository, or with no path by its name in `lora_modules`.

    Adapters are told apart by their content, so the id need not be unique.
    """

    lora_name: str
    lora_int_id: int
    lora_path: str = ""
    _: KW_ONLY
    # vLLM's other fields. They have no effect.
    base_model_name: str | None = field(default=None, compare=False)
    load_inplace: bool = field(default=False, compare=False)

    @property
    def adapter_id(self) -> int:
        return self.lora_int_id

    @property
    def name(self) -> str:
        return self.lora_name

    @property
    def path(self) -> str:
        return self.lora_path


@dataclass(frozen=True)
class FittedAdapter:
    adapter: Adapter
    changes_images: bool

    def keyed(self, image: PlacedImage) -> PlacedImage:
        """With pieces of its own, unless the encoder would give what it gives the base."""
        if not self.changes_images:
            return image
        adapter = self.adapter
        pieces = [
            replace(piece, key=sha256(piece.key + adapter.key).digest(), adapter=adapter)
            for piece in image.pieces
        ]
        return replace(image, pieces=pieces)


@dataclass
class _Entry:
    """Requests that bring the same new adapter at once wait here for the first to read it."""

    lock: threading.Lock = field(default_factory=threading.Lock)
    fitted: FittedAdapter | None = None


class Adapters:
    """Raises StartupError if an adapter that was named at start-up does not fit."""

    def __init__(self, args: EngineArgs, family: Family, room: AdapterRoom | None) -> None:
        self._args, self._family, self._room = args, family, room
        source = family.source
        self._own = self._fit(source.adapter) if source.adapter else None
        self._named = {name: self._fit(adapter) for name, adapter in source.named_adapters.items()}
        self._by_path: LRUCache[str, _Entry] = LRUCache(_REMEMBERED)
        self._lock = threading.Lock()

    def find(self, request: Any) -> FittedAdapter | None:
        """For a `LoRARequest`. With none, the adapter that was given as the model, if any."""
        if request is None:
            return self._own
        name, path = getattr(request, "lora_name", None), getattr(request, "lora_path", None)
        if not isinstance(name, str) or not isinstance(path, str | os.PathLike):
            raise _invalid(f"Expected LoRARequest(name, id, path), not {request!r:.100}.")
        if self._room is None:
            raise _invalid("A lora_request needs an engine that was started with enable_lora=True.")
        if path:
            return self._at(os.fspath(path))
        if name not in self._named:
            raise _invalid(f"The LoRARequest {name!r:.100} has no lora_path. Give its folder.")
        return self._named[name]

    def _at(self, path: str) -> FittedAdapter:
        """An adapter is read again if its files have changed, as they do during training."""
        path = os.path.expanduser(path)
        key = os.path.realpath(path) if os.path.isdir(path) else path
        with self._lock:
            self._by_path.put(key, entry := self._by_path.get(key) or _Entry())
        with entry.lock:
            if not (entry.fitted and entry.fitted.adapter.is_untouched):
                cache, token = self._args.download_dir, self._args.hf_token
                try:
                    files = Checkpoint.locate(path, None, cache, token=token)
                    entry.fitted = self._fit(Adapter.open(files))
                except StartupError as error:
                    raise _invalid(str(error)) from None
            return entry.fitted

    def _fit(self, adapter: Adapter) -> FittedAdapter:
        assert self._room
        changes_images = self._room.changes_images(self._room.fit(adapter))
        if self._family.checkpoint.load_format != "dummy":
            self._room.check_copies(adapter, self._base_tensors)
        return FittedAdapter(adapter, changes_images)

    def _base_tensors(self) -> dict[str, StoredArray]:
        files = self._family.checkpoint.weight_files(self._family.claim.weights_file)
        return {name: array for file in files for name, array in open_arrays(file).items()}


def _invalid(message: str) -> InvalidRequest:
    return InvalidRequest(message, "lora_request")
