"""Drops a multi-token head that could not draft, so that it cannot stop the model from serving."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from mmcore.layer_state import PagedState
from mmcore.layers import DraftHead, Model
from mmcore.layers.draft_head import warn_of_no_head
from mmcore.layers.model import head_of


def drop_unusable_head(
    model: Model, faults: dict[str, str], all_gather: Callable[[bool], Sequence[bool]]
) -> None:
    """`faults` is that of `CheckedTensors`, and loses the head's. All ranks decide alike."""
    head, why = head_of(model), None
    if head:
        why = _odd_state(model, head)
        for name in [name for name in faults if head._prefix and name.startswith(head._prefix)]:
            why = f"The tensor {name} is not finite in the model's dtype. {faults.pop(name)}"
    if why:
        warn_of_no_head(why)
    if not all(all_gather(head is not None and why is None)) and head:
        model.draft_head = None


def _odd_state(model: Model, head: DraftHead) -> str | None:
    """The head goes back to an earlier position, so its state must be keys that are all kept.

    A further block table would also mislead the decoder's layers that declare no state.
    """
    paged = [state for state in model.decoder.layer_states if isinstance(state, PagedState)]
    for state in head.layer_states:
        if not isinstance(state, PagedState) or state.window or (paged and state not in paged):
            return f"It keeps {state}, and not all its keys as a layer of the decoder does."
    return None
