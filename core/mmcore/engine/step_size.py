"""How large a step may be. It shrinks when memory runs out, and grows back."""

from __future__ import annotations

from mmcore.worker.step import Capacity, StepPlan

_STEPS_BEFORE_GROWING = 200


class StepSize:
    def __init__(self, capacity: Capacity) -> None:
        self._capacity = capacity
        self._good_steps = 0
        self.reset()

    def reset(self) -> None:
        self.tokens, self.piece_cost = self._capacity.step_tokens, self._capacity.piece_budget

    def shrink_below(self, plan: StepPlan) -> bool:
        """Returns False if the plan was as small as a step can be."""
        tokens = sum(len(chunk.token_ids) for chunk in plan.chunks)
        pieces = plan.job.pieces if plan.job else ()
        if tokens > 1:
            self.tokens = tokens // 2
        if len(pieces) > 1:
            self.piece_cost = sum(piece.cost for piece in pieces) // 2
        self._good_steps = 0
        return tokens > 1 or len(pieces) > 1

    def note_success(self) -> None:
        self._good_steps += 1
        if self._good_steps % _STEPS_BEFORE_GROWING == 0:
            self.tokens = min(2 * self.tokens, self._capacity.step_tokens)
            self.piece_cost = min(2 * self.piece_cost, self._capacity.piece_budget)
