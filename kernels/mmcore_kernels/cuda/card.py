"""The properties of a GPU that launch configurations depend on."""

from __future__ import annotations

from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class Card:
    capability: tuple[int, int]
    sm_count: int
    # Under Triton's interpreter, whose cost is per block, so that it is given very large blocks.
    interpreted: bool = False

    @staticmethod
    def of(device: torch.device) -> Card:
        if device.type == "cpu":
            return Card((8, 0), sm_count=1, interpreted=True)
        found = torch.cuda.get_device_properties(device)
        return Card((found.major, found.minor), found.multi_processor_count)

    @property
    def has_large_shared_memory(self) -> bool:
        """163 KB or more for a block, where the other cards since Ampere have 99 KB."""
        return self.capability in ((8, 0), (9, 0), (10, 0))
