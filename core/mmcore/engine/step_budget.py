"""How large a step may be. It shrinks when memory runs out, and beside running streams."""

from __future__ import annotations

from mmcore.step import Capacity, Phase, StepPlan, StepResult

_STEPS_BEFORE_GROWING = 200
# Beside one row for each caller, however slow the steps are. Each row reads its whole context.
_LEAST_TOKENS, _LEAST_EXTRA_ROWS = 8, 2
# Far into a long prompt, a full step would be too slow to interrupt, and gain no speed.
_MOST_SLICES, _LEAST_UNPACED = 20, 128


class StepBudget:
    def __init__(self, capacity: Capacity) -> None:
        self._capacity = capacity
        self._good_steps = 0
        self.reset()
        self._tokens_per_slice = capacity.step_tokens

    def tokens_beside(self, rows: int, *, paced: bool) -> int:
        """The budget of a step with that many decoding requests."""
        if self._capacity.wide_steps:
            return min(self.tokens, rows + self._tokens_per_slice) if paced else self.tokens
        if paced:
            return min(self.tokens, max(self._tokens_per_slice, rows + _LEAST_TOKENS))
        return min(self.tokens, rows + max(_MOST_SLICES * self._tokens_per_slice, _LEAST_UNPACED))

    def extra_rows(self, callers: int, *, beside_prefill: bool) -> int:
        """The decoding requests that a paced step has time for, after one for each caller."""
        if self._capacity.wide_steps:
            return self._capacity.sequences
        rows = max(self._tokens_per_slice - callers, _LEAST_EXTRA_ROWS)
        return rows // 2 if beside_prefill else rows

    def reset(self) -> None:
        self.tokens, self.piece_cost = self._capacity.step_tokens, self._capacity.piece_budget

    def shrink_below(self, plan: StepPlan) -> bool:
        """Returns False if no step with the same requests is smaller; the next takes fewer.

        Chunks and jobs shrink first, so that a request that can never fit stays in the step until
        it is found out, instead of waiting behind others that it has slowed to a crawl.
        """
        # A chunk that cannot be cut passes the budget, however small that is.
        tokens = min(sum(len(chunk.token_ids) for chunk in plan.chunks), self.tokens)
        pieces = plan.job.pieces if plan.job else ()
        # A prefill chunk can be cut down to one token, and a decode chunk not at all.
        least = sum(1 if c.phase is Phase.PREFILL else len(c.token_ids) for c in plan.chunks)
        has_slack = tokens > least or len(pieces) > 1
        if tokens > least:
            self.tokens = max(tokens // 2, least)
        elif tokens > 1 and not has_slack:
            self.tokens = (tokens + 1) // 2
        if len(pieces) > 1:
            self.piece_cost = sum(piece.cost for piece in pieces) // 2
        self._good_steps = 0
        return has_slack

    def note_interruption(self, plan: StepPlan) -> None:
        """A paced step is interrupted only after it has overrun its slice."""
        if plan.paced:
            self._tokens_per_slice //= 2

    def note_success(self, result: StepResult) -> None:
        if result.tokens_per_slice is not None:
            self._tokens_per_slice = result.tokens_per_slice
        self._good_steps += 1
        if self._good_steps % _STEPS_BEFORE_GROWING == 0:
            self.tokens = min(2 * self.tokens, self._capacity.step_tokens)
            self.piece_cost = min(2 * self.piece_cost, self._capacity.piece_budget)
