"""Every rank has the vision tower. A job's pieces are split among them, and the results shared."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from itertools import count

import torch

from mmcore.shared_memory import SharedArray
from mmcore.step import EncoderJob, Piece
from mmcore.worker.collectives import RankGroup
from mmcore.worker.encoder import Jobs, LocalEncoderRunner, never


def assign_pieces(pieces: Sequence[Piece], ranks: int) -> dict[bytes, int]:
    """Each piece's rank: the costliest first, to whichever has the least to do."""
    loads, owners = [0] * ranks, {}
    for piece in sorted(pieces, key=lambda piece: -piece.cost):
        owners[piece.key] = rank = loads.index(min(loads))
        loads[rank] += piece.cost
    return owners


class ParallelEncoderRunner:
    """`budget` is what one rank was profiled to encode at once."""

    def __init__(
        self, local: LocalEncoderRunner, group: RankGroup, budget: int, device: torch.device
    ) -> None:
        self.encoded, self.usage = local.encoded, local.usage
        self._local, self._group, self._budget, self._device = local, group, budget, device
        # For each job: its pieces' ranks, and the batches that this rank has yet to encode.
        self._jobs: Jobs[tuple[dict[bytes, int], list[EncoderJob]]] = Jobs()
        self._batch_numbers = count()

    @property
    def seconds(self) -> float:
        return self._local.seconds

    def drop(self, keys: Iterable[bytes]) -> None:
        self._local.drop(keys)

    def advance(
        self, job: EncoderJob | None, seconds: float, give_way: Callable[[], bool] = never
    ) -> bool:
        if job is None:
            return self._local.advance(None, seconds)
        if (progress := self._jobs.resume(job, lambda: self._begin(job))) is None:
            return False
        owners, batches = progress
        failure: Exception | None = None
        try:
            while batches and self._local.advance(batches[0], seconds, give_way):
                del batches[0]
        except Exception as error:
            failure = error
        # Only a piece's owner sees it fail, but all must leave the step together.
        own = (self.encoded[key] for key, rank in owners.items() if rank == self._group.rank)
        like = None if batches else next(((r.shape[1:], r.dtype) for r in own), None)
        states = self._group.all_gather_object((not batches, failure and repr(failure), like))
        for rank, (_, why, _) in enumerate(states):
            if why:
                raise failure or RuntimeError(f"The encoder failed on rank {rank}: {why}")
        if not all(done for done, _, _ in states):
            return False
        for piece in job.pieces:
            owner = owners[piece.key]
            if owner != self._group.rank and (like := states[owner][2]):
                shape = (piece.rows, *like[0])
                self.encoded[piece.key] = torch.empty(shape, dtype=like[1], device=self._device)
            self.encoded[piece.key] = self.encoded[piece.key].contiguous()
            self._group.broadcast(self.encoded[piece.key], owner)
        self._jobs.finish(job)
        return True

    def _begin(self, job: EncoderJob) -> tuple[dict[bytes, int], list[EncoderJob]]:
        owners = assign_pieces(job.pieces, self._group.size)
        batches: list[list[Piece]] = []
        for piece in self._scatter(job, owners):
            if not batches or sum(p.cost for p in [*batches[-1], piece]) > self._budget:
                batches.append([])
            batches[-1].append(piece)
        return owners, [EncoderJob(next(self._batch_numbers), own, job.express) for own in batches]

    def _scatter(self, job: EncoderJob, owners: dict[bytes, int]) -> list[Piece]:
        """This rank's pieces. Only rank 0's plan has pixels, so it sends the others theirs."""
        shares: list[list[Piece]] = [[] for _ in range(self._group.size)]
        for piece in job.pieces:
            shares[owners[piece.key]].append(piece)
        if self._group.rank:
            return self._group.receive() if shares[self._group.rank] else []
        for rank, pieces in enumerate(shares):
            if rank and pieces:
                self._group.send([*map(_detached, pieces)], rank)
        return shares[0]


def _detached(piece: Piece) -> Piece:
    """Pickling a shared array would take the image's other pieces along."""
    pixels = piece.pixels
    return (
        replace(piece, pixels=pixels.copy_on_write()) if isinstance(pixels, SharedArray) else piece
    )
