"""A group of ranks on torch.distributed. The frontend process holds every deadline."""

from __future__ import annotations

from collections.abc import Callable
from datetime import timedelta
from typing import Any, TypeVar

import torch
from torch import Tensor, distributed

from mmcore.checkpoint.shards import Ranks
from mmcore.errors import StartupError
from mmcore.worker import rank_info as stages
from mmcore.worker.rank_info import Heartbeat, RankInfo
from mmcore_kernels import Kernels

T = TypeVar("T")

_NO_DEADLINE = timedelta(days=3650)  # followers wait for the next plan as long as the server idles
_TEST_SIZES = (1, 1 << 20)  # NCCL moves small and large messages by different paths


class RankGroup(Ranks):
    """Tensors travel by NCCL between GPUs, else by gloo. Plans and votes always travel by gloo."""

    def __init__(self, rank_info: RankInfo, kernels: Kernels, heartbeat: Heartbeat) -> None:
        self.rank, self.size = rank_info.rank, rank_info.size
        self.collectives = 0  # equal on ranks that are in step
        self._kernels, self._heartbeat = kernels, heartbeat
        heartbeat.enter(stages.RENDEZVOUS)
        self._waiting(
            distributed.init_process_group,
            "gloo",
            rank_info.rendezvous,
            _NO_DEADLINE,
            rank_info.size,
            rank_info.rank,
        )
        on_gpu = kernels.device.type == "cuda"
        heartbeat.enter(stages.NCCL_TEST if on_gpu else stages.GLOO_TEST)
        # Unless it is told the card, torch may guess it from the rank, or from LOCAL_RANK.
        backend, card = ("nccl", kernels.device) if on_gpu else ("gloo", None)
        self._tensors = self._waiting(distributed.new_group, backend=backend, device_id=card)
        self._test()

    def all_reduce(self, x: Tensor) -> None:
        # gloo adds in an order that depends on an element's place, and so on the batch.
        ordered = self.size > 2 and self._kernels.device.type == "cpu"
        self._on_tensors(self._sum_in_rank_order if ordered else distributed.all_reduce, x)

    def _sum_in_rank_order(self, x: Tensor, group: Any) -> None:
        parts = x.new_empty(self.size, *x.shape).unbind()
        if x.numel():
            distributed.all_gather(list(parts), x.contiguous(), group=group)
        x.copy_(parts[0])
        for part in parts[1:]:
            x.add_(part)

    def all_gather(self, x: Tensor) -> Tensor:
        gathered = x.new_empty(self.size, *x.shape)
        if x.numel():
            self._on_tensors(distributed.all_gather, list(gathered.unbind()), x)
        return gathered

    def broadcast(self, x: Tensor, source: int = 0) -> None:
        self._on_tensors(distributed.broadcast, x, source)

    def all_gather_object(self, own: T) -> list[T]:
        """Every rank's object."""
        everyone: list[Any] = [None] * self.size
        self._waiting(distributed.all_gather_object, everyone, own)
        return everyone

    def broadcast_object(self, message: Any = None) -> Any:
        """Rank 0's object."""
        box = [message]
        self._waiting(distributed.broadcast_object_list, box, 0)
        return box[0]

    def send(self, message: Any, rank: int) -> None:
        self._waiting(distributed.send_object_list, [message], rank)

    def receive(self) -> Any:
        """What rank 0 sends to this rank alone."""
        box = [None]
        self._waiting(distributed.recv_object_list, box, 0)
        return box[0]

    def _on_tensors(self, operation: Callable[..., Any], *arguments: Any) -> None:
        def run() -> None:
            self.collectives += 1
            self._waiting(operation, *arguments, group=self._tensors)

        self._kernels.collective(run)

    def _waiting(self, operation: Callable[..., T], *arguments: Any, **keywords: Any) -> T:
        self._heartbeat.waiting = True
        try:
            return operation(*arguments, **keywords)
        finally:
            self._heartbeat.waiting = False

    def _test(self) -> None:
        """Broken peer-to-peer links hang here or give wrong sums, long before any weights load."""
        right = True
        for size in _TEST_SIZES:
            pattern = (torch.arange(size, device=self._kernels.device) % 251 + 1).float()
            x = pattern * (self.rank + 1)
            self.all_reduce(x)
            right &= self._waiting(torch.equal, x, pattern * sum(range(self.size + 1)))
        if wrong := [
            str(rank) for rank, fine in enumerate(self.all_gather_object(right)) if not fine
        ]:
            raise StartupError(f"An all-reduce gave wrong sums on rank {', '.join(wrong)}.")
