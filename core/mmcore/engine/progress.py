"""How far one request has come, and what it holds."""

from __future__ import annotations

from array import array
from hashlib import sha256

from mmcore.engine.request import Request
from mmcore.worker.step import IN_FLIGHT, Chunk, Draw, PlacedImage, Scores


class Progress:
    def __init__(self, request: Request, block_size: int) -> None:
        self.request = request
        self.tokens = [*request.prompt, *request.output]
        self.in_flight = 0  # tokens being sampled, whose values are not known yet
        self.planned = 0  # positions that have been given to a step
        self.computed = 0  # positions whose step has been committed
        self.ticket = -1
        self.blocks: list[int] = []
        self.published = 0  # leading blocks that the prefix cache has been offered
        self.resident: list[PlacedImage] = []  # images whose pieces it holds
        self.cached_tokens: int | None = None
        self.prompt_scores: list[Scores | None] = []
        self._block_size = block_size
        self._hashes: list[bytes] = []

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

    def block_hash(self, index: int) -> bytes:
        """Covers all that the block's keys depend on: the tokens and images up to its end."""
        while len(self._hashes) <= index:
            start = len(self._hashes) * self._block_size
            stop = start + self._block_size
            salt = self.request.cache_salt.encode()
            digest = sha256(self._hashes[-1] if self._hashes else sha256(salt).digest())
            digest.update(array("q", self.tokens[start:stop]))
            for image in self.request.images:
                if start <= image.span.start < stop:
                    digest.update(image.key + image.start.to_bytes(8, "little"))
            self._hashes.append(digest.digest())
        return self._hashes[index]

    def images_in(self, start: int, stop: int) -> list[PlacedImage]:
        if start >= len(self.request.prompt):
            return []
        return [i for i in self.request.images if i.span.start < stop and start < i.span.stop]

    def take_chunk(self, stop: int) -> Chunk:
        """Plan the positions up to `stop`."""
        request, start, params = self.request, self.planned, self.request.params
        token_ids = [IN_FLIGHT] if self.in_flight else self.tokens[start:stop]
        chunk = Chunk(self.ticket, start, token_ids, self.blocks, self.images_in(start, stop))
        if self.scores_prompt:
            chunk.targets = self.tokens[start + 1 : stop + 1]
            chunk.alternatives = params.prompt_logprobs or 0
        if stop == self.length:
            index = self.generated + self.in_flight
            banned = tuple(request.stop_token_ids) if index < params.min_tokens else ()
            chunk.draw = Draw(params, request.seed, index, self.tokens, len(request.prompt), banned)
            self.in_flight += 1
        self.planned = stop
        return chunk
