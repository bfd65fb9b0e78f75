"""What `--speculative-config` asks for."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

# The model in fewer bits; its multi-token head; look-ups in the request; tokens a grammar forces.
Source = Literal["self", "mtp", "ngram", "grammar"]
SOURCES: frozenset[Source] = frozenset(("self", "mtp", "ngram", "grammar"))

MOST_DRAFTS = 15


@dataclass(frozen=True)
class Speculation:
    sources: frozenset[Source] = SOURCES  # none turns drafting off
    named: bool = (
        False  # the user chose them, so each is used even where it would not be by default
    )
    most_drafts: int | None = None  # for one request in one step, up to MOST_DRAFTS
    shortest_match: int = 1  # of a look-up, in tokens
    longest_match: int = 8
    most_requests: int | None = None  # a step with more drafts nothing
    adaptive: bool = True  # otherwise it drafts all that it may, whatever that earns
