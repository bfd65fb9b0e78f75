"""Flags as vLLM spells them, made from the fields of a dataclass of settings."""

from __future__ import annotations

import argparse
from collections.abc import Mapping, Sequence
from dataclasses import fields
from typing import Any, TypeVar

from mmcore.args import EngineArgs, ServerArgs, setting_types
from mmcore.cli.parser import any_value, count, mapping
from mmcore.cli.parser import with_dashes as with_dashes
from mmcore.compat.rules import as_flag
from mmcore.compat.table import SETTINGS, SHORT_FLAGS

Settings = TypeVar("Settings")

# The arguments of `add_argument` for each type of setting. Any other type is read as text.
ARGPARSE_OPTIONS: dict[Any, dict[str, Any]] = {
    bool: {"action": argparse.BooleanOptionalAction},
    int: {"type": count, "metavar": "N"},
    float: {"type": float, "metavar": "X"},
    Mapping: {"type": mapping, "metavar": "JSON"},
    Sequence: {"nargs": "+", "metavar": "TEXT"},
    object: {"type": any_value},
}


def flag_types(settings: type[Any]) -> dict[str, Any]:
    """The type of each field, and for the engine that of each other flag of vLLM's."""
    types = dict(setting_types(settings))
    if not issubclass(settings, EngineArgs):
        return types
    # vLLM takes None for these.
    types |= dict.fromkeys(("max_loras", "max_lora_rank", "max_cpu_loras"), object)
    types |= dict.fromkeys(("speculative_config", "spec_method", "spec_tokens"), object)
    taken = {*types, *setting_types(ServerArgs)}
    others = {name: kind for name, kind in SETTINGS.kinds.items() if name not in taken}
    return types | others | {old: types[new] for old, new in SETTINGS.renamed.items()}


def add_flags(parser: argparse.ArgumentParser, title: str, settings: type[Any]) -> None:
    group, own = parser.add_argument_group(title), {f.name: f for f in fields(settings)}
    for name, kind in flag_types(settings).items():
        options = {"help": argparse.SUPPRESS, **ARGPARSE_OPTIONS.get(kind, {"metavar": "TEXT"})}
        if field := own.get(name):
            default = "" if field.default in (None, False) else f" (default: {field.default})"
            text = field.metadata.get("help") or f"no effect: {SETTINGS.rule_of[name].reason}"
            options["help"] = text + default
        if name == "hf_token":  # alone, it asks for the stored token, which is the default
            options["nargs"] = "?"
        if name in ("speculative_config", "spec_method"):  # None would ask for the default
            options["type"] = lambda text: "none" if text == "None" else any_value(text)
        short = [SHORT_FLAGS[name]] if name in SHORT_FLAGS else []
        group.add_argument(as_flag(name), *short, default=argparse.SUPPRESS, **options)


def read_flags(options: argparse.Namespace, settings: type[Settings]) -> Settings:
    names = [name for name in flag_types(settings) if name in options]
    return settings(**{name: getattr(options, name) for name in names})
