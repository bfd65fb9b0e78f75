"""The piece cache: which pieces are encoded, which are awaited, and the one job under way."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Collection, Container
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
        self.pinned_rows = 0
        self.queries = self.hits = 0  # pieces reserved, and those that needed no more encoding
        self._capacity = rows
        self._stored_rows = 0
        self._entries: dict[bytes, _Entry] = {}
        self._idle: OrderedDict[bytes, None] = OrderedDict()  # least recently used first
        self._awaited: dict[bytes, Piece] = {}  # in order of reservation, so requests take turns
        self._dropped: list[bytes] = []
        self._job_numbers = count()

    def reserve(self, image: PlacedImage) -> bool:
        """Take space for the whole image or none, so that whatever starts can finish."""
        pieces = _distinct(image)
        unpinned = [p for p in pieces if p.key not in self._entries or p.key in self._idle]
        if self.pinned_rows + sum(piece.rows for piece in unpinned) > self._capacity:
            return False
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
        if self.job and all(self._entries[piece.key].users == 1 for piece in self.job.pieces):
            self.cancel_job()  # only the job itself still wants them

    def is_encoded(self, image: PlacedImage) -> bool:
        return all(self._entries[piece.key].encoded for piece in image.pieces)

    def start_job(self, budget: int, only: Container[bytes] | None = None) -> None:
        """Batch the pieces that have waited longest, from whichever requests, within the budget."""
        if self.job:
            return
        pieces: list[Piece] = []
        for key, piece in self._awaited.items():
            if only is None or key in only:
                if piece.cost > budget and pieces:
                    break
                pieces.append(piece)
                budget -= piece.cost
        for piece in pieces:
            self._pin(piece)
        self.job = EncoderJob(next(self._job_numbers), pieces) if pieces else None

    def finish_job(self, job: EncoderJob) -> None:
        if job is self.job:
            for piece in job.pieces:
                self._entries[piece.key].encoded = True
                del self._awaited[piece.key]
            self.cancel_job()

    def cancel_job(self) -> None:
        job, self.job = self.job, None
        for piece in job.pieces if job else ():
            self._unpin(piece.key)

    def take_dropped(self) -> list[bytes]:
        """What the worker has not yet been told to forget."""
        dropped, self._dropped = self._dropped, []
        return dropped

    def drop_again(self, keys: list[bytes]) -> None:
        """For a plan that the worker may never have seen."""
        self._dropped += keys

    def _pin(self, piece: Piece) -> None:
        entry = self._entries.get(piece.key)
        if entry is None:
            entry = self._entries[piece.key] = _Entry(piece.rows)
            self._awaited[piece.key] = piece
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
            del self._awaited[key]
            self._remove(key)

    def _remove(self, key: bytes) -> None:
        self._stored_rows -= self._entries.pop(key).rows
        self._dropped.append(key)


def _distinct(image: PlacedImage) -> Collection[Piece]:
    return {piece.key: piece for piece in image.pieces}.values()
