"""Remembers what start-up's trial steps showed. On a CPU they take longer than loading does."""

from __future__ import annotations

import hashlib
import json
from contextlib import suppress
from typing import Any

import safetensors.torch
from torch import Tensor

from mmcore.worker.weight_cache.folders import Entry
from mmcore.worker.weight_cache.keys import digest

TRIALS = ".trials"

_MOST_RESULTS = 64
_DIGEST_BYTES = hashlib.sha256().digest_size


class Trials:
    """Results by name, which hold under the same `settings`. Without an entry, none is kept."""

    def __init__(self, entry: Entry | None = None, settings: object = None) -> None:
        self._entry, self._settings = entry, settings

    def recall(self, *name: object) -> Any:
        """None if it is not known."""
        return self._read().get(digest(self._settings, name))

    def keep(self, result: object, *name: object) -> None:
        if self._entry is None:
            return
        results = self._read() | {digest(self._settings, name): result}
        text = json.dumps(dict(list(results.items())[-_MOST_RESULTS:]))
        contents = f"{digest(text)}\n{text}".encode()
        self._entry.write(self._entry.path(f"start{TRIALS}"), [contents], len(contents))

    def recall_tensors(self, name: str) -> dict[str, Tensor] | None:
        """These hold under any settings."""
        with suppress(OSError):
            contents = self._entry.path(name + TRIALS).read_bytes() if self._entry else b""
            if contents[:_DIGEST_BYTES] == hashlib.sha256(contents[_DIGEST_BYTES:]).digest():
                return safetensors.torch.load(contents[_DIGEST_BYTES:])
        return None

    def keep_tensors(self, tensors: dict[str, Tensor], name: str) -> None:
        if self._entry:
            contents = safetensors.torch.save(tensors)
            parts = hashlib.sha256(contents).digest(), contents
            self._entry.write(self._entry.path(name + TRIALS), parts, len(contents))

    def _read(self) -> dict[str, Any]:
        if self._entry is None:
            return {}
        try:
            checksum, _, text = self._entry.path(f"start{TRIALS}").read_text().partition("\n")
        except (OSError, ValueError):
            return {}
        return json.loads(text) if checksum == digest(text) else {}
