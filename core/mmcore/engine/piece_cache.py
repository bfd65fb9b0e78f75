"""The piece cache: which pieces are encoded, which are awaited, and the job under way."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Collection, Container, Iterable
from dataclasses import dataclass
from itertools import count

from mmcore.step import EncoderJob, Piece, PlacedImage


@dataclass
class _Entry:
    rows: int
    users: int = 0
    encoded: bool = False


class PieceCache:
    def __init__(self, rows: int) -> None:
        self.job: EncoderJob | None = None
        self.awaited: dict[bytes, Piece] = {}  # in order of reservation, so requests take turns
        self.pinned_rows = 0
        self.queries = self.hits = 0  # pieces reserved, and those that needed no more encoding
        self._capacity = rows
        self._stored_rows = 0
        self._entries: dict[bytes, _Entry] = {}
        self._idle: OrderedDict[bytes, None] = OrderedDict()  # least recently used first
        self._paused: EncoderJob | None = None  # while an express job runs
        self._dropped: list[bytes] = []
        self._job_numbers = count()

    def rows_to_pin(self, image: PlacedImage) -> int:
        pieces = _distinct(image)
        return sum(p.rows for p in pieces if p.key not in self._entries or p.key in self._idle)

    def reserve(self, image: PlacedImage) -> bool:
        """Take space for the whole image or none, so that whatever starts can finish."""
        if self.pinned_rows + self.rows_to_pin(image) > self._capacity:
            return False
        pieces = _distinct(image)
        self.queries += len(pieces)
        self.hits += sum(piece.key in self._entries for piece in pieces)
        for piece in pieces:
            self._pin(piece)
        while self._stored_rows > self._capacity:
            self._remove(self._idle.popitem(last=False)[0])
        return True

    def release(self, image: PlacedImage) -> None:
        for piece in _distinct(image):
            self._unpin(piece.key)
        for job in filter(None, (self._paused, self.job)):
            if all(self._entries[piece.key].users == 1 for piece in job.pieces):
                self._end(job)  # only the job itself still wants them

    def is_encoded(self, image: PlacedImage) -> bool:
        return all(self._entries[piece.key].encoded for piece in image.pieces)

    def start_job(self, budget: int, only: Container[bytes] | None = None) -> bool:
        """Batch the pieces that have waited longest, from whichever requests, within the budget."""
        if self.job:
            return False
        pieces = (piece for key, piece in self.awaited.items() if only is None or key in only)
        return self._begin(_batch(pieces, budget), express=False)

    def start_express(self, budget: int, keys: Container[bytes]) -> bool:
        """Start on those pieces out of turn. A job that is under way goes on afterwards."""
        taken = {piece.key for piece in self.job.pieces} if self.job else set()
        pieces = (piece for key, piece in self.awaited.items() if key in keys and key not in taken)
        batch = _batch(pieces, budget)
        if self.job and batch and batch[0].cost > budget:
            return False
        return self._begin(batch, express=True)

    def finish_job(self, job: EncoderJob) -> None:
        if job is self.job or job is self._paused:
            for piece in job.pieces:
                self._entries[piece.key].encoded = True
                del self.awaited[piece.key]
            self._end(job)

    def cancel_jobs(self) -> None:
        while self.job:
            self._end(self.job)

    def take_dropped(self) -> list[bytes]:
        """What the worker has not yet been told to forget."""
        dropped, self._dropped = self._dropped, []
        return dropped

    def drop_again(self, keys: list[bytes]) -> None:
        """For a plan that the worker may never have seen."""
        self._dropped += keys

    def _begin(self, pieces: list[Piece], *, express: bool) -> bool:
        for piece in pieces:
            self._pin(piece)
        if pieces:
            self._paused, self.job = self.job, EncoderJob(next(self._job_numbers), pieces, express)
        return bool(pieces)

    def _end(self, job: EncoderJob) -> None:
        if job is self.job:
            self.job = self._paused
        self._paused = None
        for piece in job.pieces:
            self._unpin(piece.key)

    def _pin(self, piece: Piece) -> None:
        entry = self._entries.get(piece.key)
        if entry is None:
            entry = self._entries[piece.key] = _Entry(piece.rows)
            self.awaited[piece.key] = piece
            self._stored_rows += piece.rows
        self._idle.pop(piece.key, None)
        self.pinned_rows += 0 if entry.users else entry.rows
        entry.users += 1

    def _unpin(self, key: bytes) -> None:
        entry = self._entries[key]
        entry.users -= 1
        if entry.users:
            return
        self.pinned_rows -= entry.rows
        if entry.encoded:
            self._idle[key] = None
        else:
            del self.awaited[key]
            self._remove(key)

    def _remove(self, key: bytes) -> None:
        self._stored_rows -= self._entries.pop(key).rows
        self._dropped.append(key)


def _batch(pieces: Iterable[Piece], budget: int) -> list[Piece]:
    """The leading pieces within the budget, or else the first alone. They share its adapter."""
    batch: list[Piece] = []
    for piece in pieces:
        if batch and _adapter_key(piece) != _adapter_key(batch[0]):
            continue
        if piece.cost > budget and batch:
            break
        batch.append(piece)
        budget -= piece.cost
    return batch


def _adapter_key(piece: Piece) -> bytes | None:
    return piece.adapter.key if piece.adapter else None


def _distinct(image: PlacedImage) -> Collection[Piece]:
    return {piece.key: piece for piece in image.pieces}.values()
