"""How far one request has come, and what it holds."""

from __future__ import annotations

from array import array
from hashlib import sha256
from itertools import accumulate

from mmcore.engine.positions import RopePositions
from mmcore.engine.request import Request
from mmcore.step import (
    IN_FLIGHT,
    Capacity,
    Chunk,
    CrossKeys,
    CrossWrite,
    PlacedImage,
    SamplingInput,
    Scores,
)


class RequestState:
    def __init__(self, request: Request, capacity: Capacity) -> None:
        self.request = request
        self.tokens = [*request.prompt, *request.output]
        self.in_flight = 0  # tokens being sampled, whose values are not known yet
        self.planned = 0  # positions that have been given to a step
        self.computed = 0  # positions whose step has been committed
        self.run_id = -1
        self.blocks: list[int] = []
        self.published = 0  # leading blocks that the prefix cache has been offered
        self.cached_tokens: int | None = None
        self.prompt_scores: list[Scores | None] = []
        # Images whose rows have yet to reach the KV cache; it holds the first `resident` of them.
        self.awaited: list[PlacedImage] = []
        self.resident = 0
        self.writing = 0  # leading ones whose cross-attention write is in flight
        self.cross: CrossKeys | None = None
        self._capacity = capacity
        with_offsets = [image for image in request.images if len(image.plan.rope_offsets)]
        self._positions = RopePositions(with_offsets) if with_offsets else None
        self._hashes: list[bytes] = []
        self._regime = self._regime_now()

    @property
    def length(self) -> int:
        return len(self.tokens) + self.in_flight

    @property
    def generated(self) -> int:
        return len(self.tokens) - len(self.request.prompt)

    @property
    def scores_prompt(self) -> bool:
        return self.request.params.prompt_logprobs is not None and not self.generated

    @property
    def unplanned(self) -> int:
        if self.generated + self.in_flight >= self.request.max_tokens:
            return 0
        return self.length - self.planned

    @property
    def has_left_regime(self) -> bool:
        """If so, its keys were computed in a way that no longer holds."""
        return self._regime != self._regime_now()

    def _regime_now(self) -> int:
        return sum(self.length > length for length in self._capacity.regime_lengths)

    def block_hash(self, index: int) -> bytes:
        """Covers all that the block's keys depend on: the tokens and images up to its end."""
        size = self._capacity.block_size
        while len(self._hashes) <= index:
            start = len(self._hashes) * size
            salt = f"{self._regime} {self.request.cache_salt}".encode()
            digest = sha256(self._hashes[-1] if self._hashes else sha256(salt).digest())
            digest.update(array("q", self.tokens[start : start + size]))
            for image in self.request.images:
                first = image.start if len(image.plan.rope_offsets) else image.span.start
                if start <= first < start + size:
                    digest.update(image.key + image.start.to_bytes(8, "little"))
            self._hashes.append(digest.digest())
        return self._hashes[index]

    def cross_blocks_from(self, position: int) -> int:
        rows = sum(i.plan.cross_rows for i in self.request.images if i.span.stop > position)
        return self._capacity.cross_blocks(rows)

    def begin(self, run_id: int, cached: list[int], fresh: list[int], cross: list[int]) -> None:
        self.run_id, self.blocks, self.published = run_id, cached + fresh, len(cached)
        self.planned = self.computed = len(cached) * self._capacity.block_size
        self.prompt_scores = [None]
        if self.cached_tokens is None:
            self.cached_tokens = self.computed
        self.awaited = [image for image in self.request.images if image.span.stop > self.computed]
        if cross:
            ends = accumulate(image.plan.cross_rows for image in self.awaited)
            places = [
                (i.span, range(end - i.plan.cross_rows, end))
                for i, end in zip(self.awaited, ends, strict=True)
            ]
            self.cross = CrossKeys(cross, places)

    def reset(self) -> None:
        """Once what it held has been released."""
        self.blocks, self.awaited, self.cross = [], [], None
        self.planned = self.computed = self.in_flight = self.resident = self.writing = 0
        if self.has_left_regime:
            self._regime, self._hashes = self._regime_now(), []

    def take_write(self, cross: CrossKeys) -> CrossWrite:
        """Plan the cross-attention write of the next image."""
        _, rows = cross.places[self.writing - len(self.awaited)]
        self.writing += 1
        return CrossWrite(self.run_id, self.awaited[self.writing - 1], cross.blocks, rows)

    def take_chunk(self, stop: int) -> Chunk:
        """Plan the positions up to `stop`."""
        request, start, params = self.request, self.planned, self.request.params
        token_ids = [IN_FLIGHT] if self.in_flight else self.tokens[start:stop]
        chunk = Chunk(self.run_id, start, token_ids, self.blocks, regime=self._regime)
        if self._positions:
            self._positions.place(chunk)
        if self.cross:
            chunk.cross = self.cross if self.cross.places[0][0].start < stop else None
        elif self.awaited:
            chunk.images = [i for i in self.awaited if i.span.start < stop and start < i.span.stop]
        if self.scores_prompt:
            chunk.targets = self.tokens[start + 1 : stop + 1]
            chunk.alternatives = params.prompt_logprobs or 0
        if stop == self.length:
            index = self.generated + self.in_flight
            banned = tuple(request.stop_token_ids) if index < params.min_tokens else ()
            chunk.sampling = SamplingInput(
                params, request.seed, index, self.tokens, len(request.prompt), banned
            )
            self.in_flight += 1
        self.planned = stop
        return chunk
