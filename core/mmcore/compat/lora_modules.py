"""Reads the values of --lora-modules, in either of vLLM's forms."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping
from typing import Any, NamedTuple

from mmcore.errors import StartupError


class LoRAModule(NamedTuple):
    name: str
    path: str
    base_model_name: str | None = None  # what /v1/models gives as its parent


def read_lora_modules(given: Any) -> list[LoRAModule]:
    """Each item is name=path, or an object, in JSON or not, with a name and a path."""
    items = [given] if isinstance(given, str | Mapping) else given or ()
    modules = [_read(item) for item in items if item]
    names = [module.name for module in modules]
    for name in names:
        if names.count(name) > 1:
            raise StartupError(f"--lora-modules names {name!r} twice. Give each its own name.")
    return modules


def _read(item: Any) -> LoRAModule:
    fields = item if isinstance(item, Mapping) else getattr(item, "__dict__", {})
    if isinstance(item, LoRAModule):
        fields = item._asdict()
    elif isinstance(item, str) and item.lstrip().startswith("{"):
        try:
            fields = json.loads(item)
        except ValueError:
            fields = {}
    elif isinstance(item, str):
        fields = dict(zip(("name", "path"), item.split("=", 1), strict=False))
    name, path, parent = map(fields.get, LoRAModule._fields)
    path = os.fspath(path) if isinstance(path, os.PathLike) else path
    if not (name and path and all(isinstance(text, str) for text in (name, path, parent or ""))):
        raise StartupError(
            f"--lora-modules has {item!r:.200}. Write each adapter as name=path, or as "
            f'{{"name": "...", "path": "..."}}.'
        )
    return LoRAModule(name, path, parent)
