"""Flags as vLLM spells them, made from the fields of a dataclass of settings."""

from __future__ import annotations

import argparse
import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import fields
from decimal import Decimal
from typing import Any, TypeVar

from mmcore.args import EngineArgs, setting_types

Settings = TypeVar("Settings")

BOOLEAN_WORDS = {
    **dict.fromkeys(("true", "1", "yes", "on"), True),
    **dict.fromkeys(("false", "0", "no", "off"), False),
}
_MULTIPLES = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "K": 2**10, "M": 2**20, "G": 2**30}
_SHORT = {"tensor_parallel_size": ["-tp"], "data_parallel_size": ["-dp"]}
_SWITCHES = {
    name.replace("_", "-") for name, kind in setting_types(EngineArgs).items() if kind is bool
}


def with_dashes(argv: Sequence[str]) -> list[str]:
    """Spell flags with dashes, and turn `--switch=False` into `--no-switch`."""
    spelled: list[str] = []
    for word in _gather_dotted_flags(argv):
        previous = spelled[-1].removeprefix("--") if spelled else ""
        if previous in _SWITCHES and word.lower() in ("true", "false"):
            word = f"{spelled.pop()}={word}"
        name, equals, value = word.partition("=")
        if name.startswith("--"):
            name = name.replace("_", "-")
        switch = name.removeprefix("--").removeprefix("no-")
        if name.startswith("--") and switch in _SWITCHES and value.lower() in BOOLEAN_WORDS:
            on = BOOLEAN_WORDS[value.lower()] != name.startswith("--no-")
            spelled.append(f"--{switch}" if on else f"--no-{switch}")
        else:
            spelled.append(name + equals + value)
    return spelled


def _gather_dotted_flags(argv: Sequence[str]) -> list[str]:
    """Gather `--limit-mm-per-prompt.image 4` and its like into one JSON object for each flag."""
    plain, words = [], iter(argv)
    members: dict[str, list[str]] = {}
    for word in words:
        if match := re.fullmatch(r"(--[\w-]+)\.(\w+)(?:=(.*))?", word):
            member = f'"{match[2]}": {match[3] or next(words, "")}'
            members.setdefault(match[1].replace("_", "-"), []).append(member)
        else:
            plain.append(word)
    return [*plain, *(f"{flag}={{{', '.join(own)}}}" for flag, own in members.items())]


def count(text: str) -> int:
    """Such as 4096, 32k (32,000) or 32K (32,768)."""
    if text == "auto":
        return -1
    match = re.fullmatch(r"(-?\d+(?:\.\d+)?)([kmgKMG]?)", text)
    value = Decimal(match[1]) * _MULTIPLES[match[2]] if match else None
    if value is None or value % 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number such as 4096 or 32k")
    return int(value)


def mapping(text: str) -> Any:
    """JSON, or key=value pairs with commas between them."""
    try:
        if text.lstrip().startswith("{"):
            return json.loads(text)
        pairs = (pair.split("=", 1) for pair in text.split(","))
        return {key.strip(): json.loads(value) for key, value in pairs}
    except ValueError:
        raise argparse.ArgumentTypeError(
            f"{text!r} is neither a JSON object nor like image=4"
        ) from None


# The arguments of `add_argument` for each type of setting. Any other type is read as text.
ARGPARSE_OPTIONS: dict[Any, dict[str, Any]] = {
    bool: {"action": argparse.BooleanOptionalAction},
    int: {"type": count, "metavar": "N"},
    float: {"type": float, "metavar": "X"},
    Mapping: {"type": mapping, "metavar": "JSON"},
    Sequence: {"nargs": "+", "metavar": "TEXT"},
}


def add_flags(parser: argparse.ArgumentParser, title: str, settings: type[Any]) -> None:
    group, types = parser.add_argument_group(title), setting_types(settings)
    for field in fields(settings):
        default = "" if field.default in (None, False) else f" (default: {field.default})"
        group.add_argument(
            f"--{field.name.replace('_', '-')}",
            *_SHORT.get(field.name, ()),
            default=argparse.SUPPRESS,
            help=field.metadata["help"] + default,
            **ARGPARSE_OPTIONS.get(types[field.name], {"metavar": "TEXT"}),
        )


def read_flags(options: argparse.Namespace, settings: type[Settings]) -> Settings:
    names = [field.name for field in fields(settings) if field.name in options]  # type: ignore[arg-type]
    return settings(**{name: getattr(options, name) for name in names})
