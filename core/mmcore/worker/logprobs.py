"""Computes logprobs on the device, and reads them on the host."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import repeat

import torch
from torch import Tensor

from mmcore.step import TokenLogprobs

SCORED_ROWS = 64  # logprobs are computed this many rows at a time, to bound their memory


@dataclass
class LogprobTensors:
    token_ids: Tensor  # [rows, 1 + alternatives]
    logprobs: Tensor
    ranks: Tensor  # [rows], of the first column
    alternatives: Sequence[int] = ()  # for each row, if some want fewer than there are

    def read(self) -> list[TokenLogprobs]:
        rows = zip(
            self.token_ids.tolist(), self.logprobs.tolist(), self.ranks.tolist(), strict=True
        )
        wanted = self.alternatives or repeat(self.token_ids.shape[1])
        return [
            list(zip(ids, logprobs, [rank, *range(1, 1 + number)], strict=False))
            for (ids, logprobs, rank), number in zip(rows, wanted, strict=False)
        ]


def compute_logprobs(logits: Tensor, token_ids: Tensor, alternatives: int) -> LogprobTensors:
    """The model's own logprobs, before any penalty or temperature."""
    logprobs = logits.log_softmax(dim=-1)
    top = logprobs.topk(min(alternatives, logits.shape[-1])).indices
    columns = torch.cat([token_ids[:, None], top], dim=1)
    values = logprobs.gather(1, columns)
    return LogprobTensors(columns, values, (logprobs > values[:, :1]).sum(dim=-1) + 1)
