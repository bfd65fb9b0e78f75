"""`--config`: flags in a YAML file."""

from __future__ import annotations

import argparse
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml
from yaml.constructor import BaseConstructor, SafeConstructor

from mmcore.cli.flags import ARGPARSE_OPTIONS, flag_types
from mmcore.cli.parser import BOOLEAN_WORDS, full_name, set_member
from mmcore.errors import StartupError


def read_config(path: str, *settings: type[Any]) -> dict[str, Any]:
    """The values that the file gives to fields of `settings`."""
    kinds = {name: kind for one in settings for name, kind in flag_types(one).items()}
    names = {name.replace("_", "-"): name for name in kinds}
    names |= {f"no-{flag}": name for flag, name in names.items() if kinds[name] is bool}
    values: dict[str, Any] = {}
    for key, written, typed in _entries(path):
        flag, dot, member = key.lstrip("-").partition(".")
        try:
            flag = full_name(flag.replace("_", "-"), names)
        except LookupError as error:
            raise StartupError(f"{path} has the unknown key {key!r}: {error}") from None
        name, negated = names[flag], flag.startswith("no-")
        if name == "api_key" and not written:  # skipping it would leave the server open
            raise StartupError(f"In {path}, {key} is empty. Give a key, or leave the line out.")
        if typed is None or typed == []:
            continue
        try:
            if dot:
                value = values.get(name, {})
                if kinds[name] not in (Mapping, object) or not isinstance(value, dict):
                    raise ValueError(f"{flag} has no members")
                set_member(value, member, typed)
            elif name == "lora_modules":  # its items may be mappings
                value = written
            else:
                value = _value(kinds[name], written, typed)
        except (ValueError, argparse.ArgumentTypeError) as error:
            raise StartupError(f"In {path}, {key} is wrong: {error}.") from None
        values[name] = not value if negated else value
    return values


def _entries(path: str) -> list[tuple[str, Any, Any]]:
    """Each key, its value as text, and its value as YAML types it, which turns 1.10 into 1.1."""
    try:
        content = Path(path).expanduser().read_bytes()  # YAML reads a byte order mark itself
        tree = yaml.compose(content, yaml.SafeLoader)
        if tree is None:
            return []
        written = BaseConstructor().construct_document(tree)
        typed = SafeConstructor().construct_document(tree)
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


def _value(kind: Any, written: Any, typed: Any) -> Any:
    if (kind is Mapping and isinstance(typed, dict)) or (kind is object and type(typed) is not str):
        return typed
    if kind is Sequence:
        items = written if isinstance(written, list) else [written]
        if not all(isinstance(item, str) for item in items):
            raise ValueError("it takes a value, or a list of plain values")
        return items
    if not isinstance(written, str):
        raise ValueError("it takes a mapping" if kind is Mapping else "it takes a single value")
    if kind is bool:
        if written.lower() not in BOOLEAN_WORDS:
            raise ValueError(f"{written!r} is neither true nor false")
        return BOOLEAN_WORDS[written.lower()]
    if kind is int and type(typed) is int:  # such as 32_768
        written = written.replace("_", "")
    return ARGPARSE_OPTIONS.get(kind, {}).get("type", str)(written)
