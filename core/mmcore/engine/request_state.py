"""How far one request has come in the scheduler."""

from __future__ import annotations

from array import array
from collections.abc import Sequence
from hashlib import sha256

from mmcore.engine.positions import RopePositions
from mmcore.engine.request import EngineOutput, Request
from mmcore.engine.scores import PackedScores
from mmcore.step import (
    IN_FLIGHT,
    Capacity,
    Chunk,
    ChunkResult,
    Phase,
    PlacedImage,
    SamplingInput,
)

_PREFILL, _DECODE = Phase.PREFILL, Phase.DECODE  # looking a member up costs as much as a call
_ONLY_IN_FLIGHT = (IN_FLIGHT,)


class RequestState:
    def __init__(self, request: Request, capacity: Capacity) -> None:
        self.request = request
        self.caller_id = ~request.id if request.caller_id is None else request.caller_id
        self.tokens = [*request.prompt, *request.output]
        self.in_flight = 0  # tokens being sampled, whose values are not known yet
        self.planned = 0  # positions that have been given to a step
        self.computed = 0  # positions whose step has been committed
        # Changes each time the request starts, so that a late result is dropped.
        self.run_id = -1
        # The images that the cache has yet to take in. The first few have room in the piece cache.
        self.pending_images: list[PlacedImage] = []
        self.reserved_images = 0
        self.image_cost = _cost(request.images)
        self.cost_left = 0  # of the pending images
        self.last_step = 0  # in which it had a chunk
        self.mask_seconds = 0.0  # that its grammar took for its last token
        self.prefill_end = 0  # after a preemption, earlier output is prefilled too
        # A decode chunk that ends before `steady_until` has the last chunk's views, and its commit
        # tells the caches nothing. Most are such, and they skip most of the planning.
        self.steady_until = 0
        self.views: list[object] = []
        self._spare: Chunk | None = None  # such a chunk, once its step has been committed
        self._prompt_length = len(request.prompt)
        self._longest = len(request.prompt) + request.max_tokens
        self._cached_tokens: int | None = None
        self._prompt_logprobs: PackedScores | None = None
        self._capacity = capacity
        with_offsets = [image for image in request.images if len(image.plan.rope_offsets)]
        self._positions = RopePositions(with_offsets) if with_offsets else None
        self._prompt_hashes: dict[int, list[bytes]] = {}  # of the prompt's full blocks, by regime
        self._hashes: list[bytes] = []  # of later blocks
        self._images_by_block: dict[int, list[PlacedImage]] = {}  # where each first has an effect
        for image in request.images:
            first = image.start if len(image.plan.rope_offsets) else image.span.start
            self._images_by_block.setdefault(first // capacity.block_size, []).append(image)
        self._regime = self._regime_now()

    @property
    def length(self) -> int:
        return len(self.tokens) + self.in_flight

    @property
    def generated(self) -> int:
        return len(self.tokens) - self._prompt_length

    @property
    def generated_in_run(self) -> int:
        """Since it last started."""
        return len(self.tokens) - self.prefill_end

    @property
    def phase(self) -> Phase:
        """That of its next chunk."""
        return _PREFILL if self.planned < self.prefill_end else _DECODE

    @property
    def prefill_left(self) -> int:
        return max(0, self.prefill_end - self.planned)

    @property
    def wants_prompt_logprobs(self) -> bool:
        return self.request.params.prompt_logprobs is not None and not self.generated

    @property
    def unplanned(self) -> int:
        length = len(self.tokens) + self.in_flight
        return length - self.planned if length < self._longest else 0

    @property
    def has_left_regime(self) -> bool:
        """Whether it has grown past a length at which all its keys must be computed again."""
        return self._regime != self._regime_now()

    @property
    def furthest_draft(self) -> int:
        """Where its planned chunk's drafts must end, for the answer's length and its regime."""
        last = len(self.request.prompt) + self.request.max_tokens - 1
        return min([last, *self._capacity.regime_lengths[self._regime :]])

    def _regime_now(self) -> int:
        return sum(self.length > length for length in self._capacity.regime_lengths)

    def share_hashes(self, other: RequestState) -> None:
        """The choices of a prompt hash it once."""
        own, theirs = self.request, other.request
        same = own.prompt is theirs.prompt and own.images is theirs.images
        if same and (own.cache_salt, own.adapter) == (theirs.cache_salt, theirs.adapter):
            self._prompt_hashes = other._prompt_hashes

    def block_hash(self, index: int) -> bytes:
        """Covers all that the block's state depends on: the adapter, tokens and images so far."""
        shared = self._prompt_hashes.setdefault(self._regime, [])
        in_prompt = len(self.request.prompt) // self._capacity.block_size
        while (known := len(shared) + len(self._hashes)) <= index:
            digest = self._hash(known, (self._hashes or shared or [b""])[-1])
            (shared if known < in_prompt else self._hashes).append(digest)
        return shared[index] if index < in_prompt else self._hashes[index - in_prompt]

    def _hash(self, index: int, before: bytes) -> bytes:
        size = self._capacity.block_size
        start = index * size
        digest = sha256(before or self._first_hash())
        digest.update(array("q", self.tokens[start : start + size]))
        for image in self._images_by_block.get(index, ()):
            digest.update(image.key + image.start.to_bytes(8, "little"))
        return digest.digest()

    def _first_hash(self) -> bytes:
        adapter = self.request.adapter.key.hex() if self.request.adapter else ""
        return sha256(f"{self._regime} {adapter} {self.request.cache_salt}".encode()).digest()

    def begin(self, run_id: int, cached_tokens: int) -> None:
        """It has started, with that many tokens found in the prefix cache."""
        self.run_id, self.prefill_end = run_id, len(self.tokens)
        self.planned = self.computed = cached_tokens
        self._prompt_logprobs = PackedScores([None]) if self.wants_prompt_logprobs else None
        if self._cached_tokens is None:
            self._cached_tokens = cached_tokens
        self.pending_images = [i for i in self.request.images if i.span.stop > cached_tokens]
        self.cost_left = _cost(self.pending_images)

    def pop_image(self) -> PlacedImage:
        """The first pending image, which has room in the piece cache, is no longer needed."""
        self.reserved_images -= 1
        self.cost_left -= _cost(self.pending_images[:1])
        return self.pending_images.pop(0)

    def reset(self) -> None:
        """It has given up its blocks and pieces, and must start again."""
        self.pending_images = []
        self.planned = self.computed = self.in_flight = self.reserved_images = 0
        self.steady_until, self._spare = 0, None
        if self.has_left_regime:
            self._regime, self._hashes = self._regime_now(), []

    def note_steady(self, until: int) -> None:
        """The caches need no call for a decode chunk that ends before that position."""
        ends = (length + 1 for length in self._capacity.regime_lengths[self._regime :])
        is_decoding = self.computed > self.prefill_end and not self.pending_images
        self.steady_until = min(until, self._longest, *ends) if is_decoding else 0

    def take_steady_chunk(self) -> Chunk:
        """Plan the next position. A committed chunk is reused, since making one takes longer."""
        chunk, start = self._spare, self.planned
        if chunk is None or (sampling := chunk.sampling) is None or sampling.banned:
            return self.take_chunk(start + 1, self.views)
        chunk.token_ids = _ONLY_IN_FLIGHT if self.in_flight else self.tokens[start:]
        chunk.start, chunk.draft_room, sampling.index = start, 0, start + 1 - self._prompt_length
        self._spare, self.planned, self.in_flight = None, start + 1, self.in_flight + 1
        return chunk

    def take_steady_result(self, chunk: Chunk, result: ChunkResult) -> EngineOutput:
        """`take_result` for a steady chunk that has had no drafts."""
        request, tokens, token_id = self.request, self.tokens, result.token_ids[0]
        tokens.append(token_id)
        self.computed, self.in_flight = chunk.start + 1, self.in_flight - 1
        self.mask_seconds = result.mask_seconds
        self._spare = chunk if self._capacity.wide_steps else None
        reason = "length" if len(tokens) >= self._longest else None
        reason = "stop" if token_id in request.stop_token_ids else reason
        return EngineOutput(request.id, [token_id], result.logprobs, reason)

    def take_chunk(self, stop: int, cache: Sequence[object]) -> Chunk:
        """Plan the positions up to `stop`."""
        request, start, tokens, in_flight = self.request, self.planned, self.tokens, self.in_flight
        phase = _PREFILL if start < self.prefill_end else _DECODE
        chunk = Chunk(
            self.run_id, phase, start, [IN_FLIGHT] if in_flight else tokens[start:stop], cache
        )
        chunk.regime, chunk.adapter, params = self._regime, request.adapter, request.params
        if self._positions:
            self._positions.place(chunk)
        if self.pending_images:
            chunk.images = [i for i in self.pending_images if i.has_features_in(start, stop)]
        if params.prompt_logprobs is not None and not self.generated:
            chunk.targets, chunk.alternatives = tokens[start + 1 : stop + 1], params.prompt_logprobs
        if stop == len(tokens) + in_flight:
            index = stop - self._prompt_length
            chunk.sampling = sampling = SamplingInput(
                request.id, params, request.seed, index, tokens, self._prompt_length
            )
            sampling.stop_token_ids, sampling.seeded = request.stop_token_ids, request.seeded
            if index < params.min_tokens:
                sampling.banned = tuple(request.stop_token_ids)
            self.in_flight = in_flight + 1
        self.planned = stop
        return chunk

    def take_result(self, result: ChunkResult) -> EngineOutput | None:
        """Add a chunk's tokens, up to the first that ends the request. None if it sampled none."""
        if self._prompt_logprobs is not None:
            self._prompt_logprobs.extend(result.prompt_logprobs)
        if not result.token_ids:
            return None
        request, tokens = self.request, self.tokens
        output = EngineOutput(request.id, [])
        if len(tokens) == self._prompt_length:
            output.cached_tokens = self._cached_tokens
            output.prompt_logprobs, self._prompt_logprobs = self._prompt_logprobs, None
        self.in_flight -= 1
        self.mask_seconds = result.mask_seconds
        for token_id in result.token_ids:
            tokens.append(token_id)
            output.token_ids.append(token_id)
            if token_id in request.stop_token_ids:
                output.finish_reason = "stop"
                break
            if len(tokens) >= self._longest:
                output.finish_reason = "length"
                break
        if result.logprobs:
            output.logprobs = result.logprobs[: len(output.token_ids)]
        return output


def _cost(images: Sequence[PlacedImage]) -> int:
    return sum(piece.cost for image in images for piece in image.pieces)
