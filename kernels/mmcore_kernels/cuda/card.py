"""What launch configurations depend on."""

from __future__ import annotations

from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class Card:
    capability: tuple[int, int]
    processors: int
    interpreted: bool = False  # the interpreter's cost is per block, so it gets very large ones

    @staticmethod
    def of(device: torch.device) -> Card:
        if device.type == "cpu":
            return Card((8, 0), processors=1, interpreted=True)
        found = torch.cuda.get_device_properties(device)
        return Card((found.major, found.minor), found.multi_processor_count)

    @property
    def has_large_shared_memory(self) -> bool:
        """163 KB or more for a block, where the other cards since Ampere have 99 KB."""
        return self.capability in ((8, 0), (9, 0), (10, 0))
