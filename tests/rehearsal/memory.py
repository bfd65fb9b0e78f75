"""Compares what a worker uses of its card with its memory plan."""

from typing import Any

import torch

from rehearsal.counts import take_peak_bytes


class MemoryUse:
    """Made when start-up is over, since that tries steps which may not fit.

    Two things must stay within the worker's `share` of the card. One is all that torch holds. The
    other is what torch could not give back, with the piece cache counted as full, since its empty
    part would otherwise hide a step that is larger than planned.
    """

    def __init__(self, share: float, piece_bytes: int, encoder: Any) -> None:
        free, total = torch.cuda.mem_get_info()
        self._allowed, self._piece_bytes, self._encoder = int(total * share), piece_bytes, encoder
        self._outside_torch = total - free - torch.cuda.memory_reserved()
        self._kept_for_graphs = sum(
            segment["total_size"] - segment["allocated_size"]
            for segment in torch.cuda.memory_snapshot()
            if any(segment["segment_pool_id"])
        )
        self._held_pieces = 0
        self.peak, self.spare = 0, self._allowed
        take_peak_bytes()
        torch.cuda.reset_peak_memory_stats()

    def update(self) -> bool:
        """After a launch. Says whether `peak` or `spare` has become worse."""
        before, held_before = (self.peak, self.spare), self._held_pieces
        self._held_pieces = sum(rows.nbytes for rows in self._encoder.encoded.values())
        empty = max(0, self._piece_bytes - max(held_before, self._held_pieces))
        needed = torch.cuda.max_memory_allocated() + self._kept_for_graphs + empty
        torch.cuda.reset_peak_memory_stats()
        self.peak = max(self.peak, take_peak_bytes())
        self.spare = min(self.spare, self._allowed - max(needed, self.peak - self._outside_torch))
        return (self.peak, self.spare) != before
