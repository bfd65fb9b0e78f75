"""What a decoder layer declares that it keeps between steps. Plain data.

Each kind has one class in `engine/cache`, which hands out its blocks, and one in `worker/cache`,
which turns those blocks into tensors.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar


@dataclass(frozen=True)
class LayerState:
    # Whether its size follows from a request's images, and not from its tokens.
    holds_images: ClassVar[bool] = False


@dataclass(frozen=True)
class KVState(LayerState):
    heads: int  # on this rank
    head_dim: int


@dataclass(frozen=True)
class PagedState(KVState):
    """Self-attention: a key and a value for each token."""

    window: int | None = None  # a token sees only this many tokens, itself included


@dataclass(frozen=True)
class CrossState(KVState):
    """Cross-attention: a key and a value for each row of the request's images."""

    holds_images: ClassVar[bool] = True
