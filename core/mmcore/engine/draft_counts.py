"""How many tokens have been drafted and accepted, as vLLM's metrics count them."""

from __future__ import annotations

from dataclasses import dataclass, field

from mmcore.speculative_config import MOST_DRAFTS


@dataclass
class DraftCounts:
    drafts: int = 0  # the chunks that had any
    draft_tokens: int = 0
    accepted_tokens: int = 0
    accepted_by_position: list[int] = field(default_factory=lambda: [0] * MOST_DRAFTS)

    def add(self, drafted: int, accepted: int) -> None:
        self.drafts += 1
        self.draft_tokens += drafted
        self.accepted_tokens += accepted
        for position in range(accepted):
            self.accepted_by_position[position] += 1
