"""`--config`: flags in a YAML file."""

from __future__ import annotations

import argparse
from collections.abc import Mapping
from dataclasses import fields
from difflib import get_close_matches
from pathlib import Path
from typing import Any

import yaml

from mmcore.cli.flags import KINDS, TRUTH, kind_of
from mmcore.errors import StartupError


def read_config(path: str, *settings: type[Any]) -> dict[str, Any]:
    """The values that the file gives to fields of `settings`."""
    kinds = {field.name: kind_of(field) for one in settings for field in fields(one)}
    values: dict[str, Any] = {}
    for key, written, typed in _entries(path):
        flag, dot, member = key.lstrip("-").partition(".")
        name = flag.replace("-", "_")
        negated = name not in kinds and kinds.get(name.removeprefix("no_")) == "bool"
        name = name.removeprefix("no_") if negated else name
        if name not in kinds or (dot and kinds[name] != "Mapping"):
            raise StartupError(f"{path} has the unknown key {key!r}. {_remedy(name, kinds)}")
        if name == "api_key" and not written:  # skipping it would leave the server open
            raise StartupError(f"In {path}, {key} is empty. Give a key, or leave the line out.")
        if typed is None or typed == []:
            continue
        try:
            if dot:
                value = {**values.get(name, {}), member: typed}
            else:
                value = _value(kinds[name], written, typed)
        except (ValueError, argparse.ArgumentTypeError) as error:
            raise StartupError(f"In {path}, {key} is wrong: {error}.") from None
        values[name] = not value if negated else value
    return values


def _entries(path: str) -> list[tuple[str, Any, Any]]:
    """Each key, with its value as written and as YAML types it, where 1.10 has become 1.1."""
    try:
        content = Path(path).expanduser().read_bytes()  # YAML reads a byte order mark itself
        written, typed = yaml.load(content, yaml.BaseLoader), yaml.safe_load(content)
    except OSError as error:
        raise StartupError(f"--config {path} cannot be read: {error.strerror}.") from None
    except (yaml.YAMLError, ValueError) as error:
        why = " ".join(str(error).replace(' in "<byte string>",', " at").split())
        raise StartupError(f"{path} is not valid YAML in UTF-8 or UTF-16: {why}") from None
    if typed is None:
        return []
    if not isinstance(typed, dict):
        raise StartupError(f"{path} must have a line for each flag, such as 'port: 8000'.")
    return [(key, value, typed.get(key)) for key, value in written.items()]


def _value(kind: str, written: Any, typed: Any) -> Any:
    if kind == "Mapping" and isinstance(typed, dict):
        return typed
    if kind == "Sequence":
        items = written if isinstance(written, list) else [written]
        if not all(isinstance(item, str) for item in items):
            raise ValueError("it takes a value, or a list of plain values")
        return items
    if not isinstance(written, str):
        raise ValueError("it takes a mapping" if kind == "Mapping" else "it takes a single value")
    if kind == "bool":
        if written.lower() not in TRUTH:
            raise ValueError(f"{written!r} is neither true nor false")
        return TRUTH[written.lower()]
    if kind == "int" and type(typed) is int:  # such as 32_768
        written = written.replace("_", "")
    return KINDS.get(kind, {}).get("type", str)(written)


def _remedy(name: str, kinds: Mapping[str, str]) -> str:
    if close := get_close_matches(name, kinds, 1, cutoff=0.75):
        return f"Did you mean {close[0].replace('_', '-')}?"
    return "The keys are the flags that `mmcore serve --help` lists."
