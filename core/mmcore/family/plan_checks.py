"""What a plugin's plan for an image must satisfy before anything is done with it."""

from __future__ import annotations

from numbers import Integral

from mmcore.plugin import ImagePlan, TextConfig


def fault_in(plan: ImagePlan, decoder: TextConfig) -> str | None:
    positions = list(plan.feature_positions)
    inside = all(0 <= position < len(plan.token_ids) for position in positions)
    if not (inside and positions == sorted(set(positions))):
        return "positions out of order or outside its run"
    sizes = [size for piece in plan.pieces for size in (piece.cost, piece.rows)]
    if not all(isinstance(n, Integral) for n in (*sizes, *plan.token_ids, plan.cross_rows)):
        return "a size or a token id that is not an integer"
    if min(plan.token_ids, default=0) < 0 or min(sizes, default=1) < 1:
        return "a negative token id or an empty piece"
    if not (plan.token_ids and plan.pieces) or bool(positions) == bool(plan.cross_rows):
        return "no tokens, no pieces or no place for its rows"
    return _fault_in_offsets(plan, decoder) if len(plan.rope_offsets) else None


def _fault_in_offsets(plan: ImagePlan, decoder: TextConfig) -> str | None:
    if not decoder.rope_axes or len(plan.rope_offsets) <= max(decoder.rope_axes):
        return "rope_offsets that do not match the decoder's rope_axes"
    for axis in plan.rope_offsets:
        if len(axis) != len(plan.token_ids):
            return f"{len(axis)} rope offsets for a run of {len(plan.token_ids)} tokens"
        if not all(isinstance(offset, int) and offset >= 0 for offset in axis):
            return "a rope offset that is negative or not an int"
    if not (plan.rope_length is None or isinstance(plan.rope_length, int)):
        return "a rope_length that is not an int"
    return None
