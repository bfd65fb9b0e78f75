"""The properties of a GPU that launch settings depend on."""

from __future__ import annotations

from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class Card:
    capability: tuple[int, int]
    sm_count: int
    # Under Triton's interpreter, whose cost is per block, so that it is given very large blocks.
    interpreted: bool = False
    name: str = ""  # under which its tuned launch settings are kept
    tma: bool = False  # set once the tensor memory accelerator has passed its probe

    @staticmethod
    def of(device: torch.device) -> Card:
        if device.type == "cpu":
            return Card((8, 0), sm_count=1, interpreted=True, name="interpreter")
        found = torch.cuda.get_device_properties(device)
        return Card((found.major, found.minor), found.multi_processor_count, name=found.name)

    @property
    def generation(self) -> int:
        """The architecture whose launch settings suit this card. 89 and 120 need least memory."""
        major = self.capability[0]
        if major <= 8:
            return 80 if self.capability == (8, 0) else 89
        return {9: 90, 10: 100}.get(major, 120)
