"""The file in which a tuning pass leaves one card's best launch settings."""

from __future__ import annotations

import hashlib
import json
import logging
import os
import re
from collections.abc import Mapping
from dataclasses import asdict
from functools import cache
from pathlib import Path

import triton

from mmcore_kernels.cuda import launches
from mmcore_kernels.cuda.card import Card
from mmcore_kernels.cuda.launches import Launch

_KERNELS = "attention_kernels", "dequantise", "experts", "quantised", "recurrent_kernels"
_BAD_FILE = OSError, ValueError, KeyError, TypeError, AttributeError, RecursionError


def path_of(card: Card) -> Path:
    caches = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    folder = os.environ.get("MMCORE_TUNING_DIR") or f"{caches}/mmcore/tuning"
    return Path(os.path.expanduser(folder), re.sub(r"[^\w-]+", "_", card.name) + ".json")


@cache
def _version() -> str:
    """Settings are measured for one compiler and one text of the kernels."""
    sources = b"".join(Path(__file__).with_name(f"{name}.py").read_bytes() for name in _KERNELS)
    return f"Triton {triton.__version__}, kernels {hashlib.sha256(sources).hexdigest()[:12]}"


def _read(card: Card) -> dict[str, Launch]:
    """Only a case's own candidates are taken, since others may not compile or be right."""
    stored = json.loads(path_of(card).read_bytes())
    if stored["version"] != _version():
        raise ValueError(f"it was made for {stored['version']}, and this is {_version()}")
    found = {}
    for case, fields in stored["launches"].items():
        offered = launches.candidates(card, case)
        if (launch := Launch(**fields)) not in offered:
            raise ValueError(f"{launch} is no setting for {case}")
        found[case] = offered[offered.index(launch)]
    return found


def load(card: Card) -> int:
    """Puts the card's file into use, and says how many settings it has."""
    found: dict[str, Launch] = {}
    try:
        found = _read(card) if card.name else {}
    except (FileNotFoundError, NotADirectoryError):
        pass
    except _BAD_FILE as error:
        logging.getLogger("mmcore").warning(
            "Ignoring %s (%s: %s). Delete it, or tune again with `make gpu-check`.",
            *(path_of(card), type(error).__name__, error),
        )
    launches.tuned[card.name] = found
    return len(found)


def save(card: Card, winners: Mapping[str, Launch]) -> Path:
    """Adds to the card's file. One that is bad or stale is replaced."""
    for case, launch in winners.items():
        if launch not in launches.candidates(card, case):
            raise ValueError(f"{launch} is not one of the candidates for {case}.")
    try:
        kept = _read(card)
    except _BAD_FILE:
        kept = {}
    settings = {case: asdict(launch) for case, launch in {**kept, **winners}.items()}
    path = path_of(card)
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_suffix(f".{os.getpid()}")  # a server may start meanwhile
    draft.write_text(json.dumps({"version": _version(), "launches": settings}, indent=1))
    return draft.replace(path)
