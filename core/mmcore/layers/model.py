"""What `mmcore_build_model` returns."""

from __future__ import annotations

from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

from torch import Tensor

from mmcore.layer_state import LayerState
from mmcore.layers.decoder import Decoder
from mmcore.layers.draft_head import DraftHead

T = TypeVar("T")

# Work that yields between its stages, so that decoding can go on meanwhile, and then returns a T.
Stages = Generator[None, None, T]

# Takes pieces as `mmcore_cut_image` made them, on the device, and returns [rows, width] for each.
# A piece's result must not depend on the others.
Encoder = Callable[[Sequence[Tensor]], Stages[Sequence[Tensor]]]


def run_to_end(stages: Stages[T]) -> T:
    """For a caller that has nothing to do between the stages."""
    try:
        while True:
            next(stages)
    except StopIteration as finished:
        result: T = finished.value
        return result


@dataclass
class Model:
    """Subclass it to hold tensors that `mmcore_merge` needs."""

    decoder: Decoder
    encoder: Encoder | None = None
    # Whether a second call of the encoder may run while the first is paused at a yield.
    reentrant_encoder: bool = field(default=False, kw_only=True)
    draft_head: DraftHead | None = field(default=None, kw_only=True)


def head_of(model: Model) -> DraftHead | None:
    """A plugin may return any object that has a decoder, and use the name for something else."""
    head = getattr(model, "draft_head", None)
    return head if isinstance(head, DraftHead) else None


def cache_states(model: Model) -> list[LayerState]:
    """The state of every layer that has a place in the cache: the decoder's, then the head's."""
    head = head_of(model)
    return [*model.decoder.layer_states, *(head.layer_states if head else ())]
