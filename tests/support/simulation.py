"""A worker without tensors, whose "model" hashes all that a token can see.

It reads earlier tokens back through the chunk's blocks, so a wrong block, a stale cache entry or a
missing piece changes the answer.
"""

from dataclasses import replace
from math import inf
from zlib import crc32

from mmcore import SamplingParams
from mmcore.engine.request import Request, with_spans
from mmcore.layer_state import CrossState, PagedState, RecurrentState
from mmcore.plugin import ImagePlan, PiecePlan
from mmcore.step import (
    IN_FLIGHT,
    CacheGroup,
    ChunkResult,
    CrossKeys,
    Interrupted,
    Piece,
    PlacedImage,
    StepResult,
)

VOCABULARY = 5
POISON = 99  # a step that holds this token raises, as does one that encodes the piece "poison"
GLUTTON = 98  # the same, with the piece "glutton", but they run out of memory
CROSS_BLOCK_ROWS = 4


def groups(block_size, windows=(None,), entry_blocks=1, two_way=False, recurrent=False):
    """A paged group for each window, a cross-attention group, and perhaps a recurrent one."""
    states = [(PagedState(1, 1, w, two_way), block_size, entry_blocks if w else 1) for w in windows]
    states.append((CrossState(1, 1), CROSS_BLOCK_ROWS, 1))
    states += [(RecurrentState(((1, 1),)), block_size, entry_blocks)] * recurrent
    return tuple(CacheGroup(n, state, [n], *shape) for n, (state, *shape) in enumerate(states))


def image(start, names, cost=1, cross=False):
    """Each piece gives two rows: after a separator, or for cross-attention from one token."""
    pieces, planned = (
        [Piece(name.encode(), None, cost, 2) for name in names],
        [PiecePlan(cost, 2)] * len(names),
    )
    if cross:
        plan = ImagePlan(token_ids=[7], cross_rows=2 * len(names), pieces=planned)
    else:
        positions = [p for p in range(3 * len(names)) if p % 3]
        plan = ImagePlan(
            token_ids=[1, 0, 0] * len(names), feature_positions=positions, pieces=planned
        )
    return PlacedImage("+".join(names).encode(), start, plan, pieces)


def request(number, *parts, max_tokens=3, cost=1, cross=False, **fields):
    """A part is a token id, or a list of piece names."""
    prompt, images = [], []
    for part in parts:
        if isinstance(part, int):
            prompt.append(part)
        else:
            images.append(image(len(prompt), part, cost, cross))
            prompt += images[-1].plan.token_ids
    params = fields.pop("params", SamplingParams())
    return Request(
        id=number,
        prompt=prompt,
        images=with_spans(images),
        params=params,
        max_tokens=max_tokens,
        **fields,
    )


def embedding(images, position, token):
    for placed in images:
        if position - placed.start in placed.plan.feature_positions:
            return placed.pieces[(position - placed.start) // 3].key
    return token


def next_token(seen, seed, index):
    return crc32(repr((seen, seed, index)).encode()) % VOCABULARY


def cross_rows(placed):
    return [piece.key for piece in placed.pieces for _ in range(2)]


def attended(asked, position):
    """The rows of the last unbroken group of cross-attention images, up to `position`."""
    rows, previous = [], None
    for placed in asked.images:
        if placed.plan.cross_rows and placed.start <= position:
            rows = (rows if previous == placed.start - 1 else []) + cross_rows(placed)
            previous = placed.start
    return rows


def expected_tokens(asked, regime_lengths=(), windows=(None,)):
    output = []
    while len(output) < asked.max_tokens and not asked.stop_token_ids & {*output}:
        tokens = [*asked.prompt, *output]
        regime = sum(len(tokens) > length for length in regime_lengths)
        seen = [
            (embedding(asked.images, p, t), attended(asked, p), regime)
            for p, t in enumerate(tokens)
        ]
        output.append(next_token([seen[-(w or 0) :] for w in windows], asked.seed, len(output)))
    return output


class BrokenRule(BaseException):
    """Not an Exception, so that the engine cannot take it for a request's own failure."""


def require(condition, rule):
    if not condition:
        raise BrokenRule(rule)


class SimulatedWorker:
    def __init__(self, capacity, stages=1):
        self.capacity, self.stages = capacity, stages
        self.cache, self.encoded, self.sampled = {}, {}, {}
        self.plans, self.encodings = [], []
        self.fail_next = None  # "launch" or "result"
        self.pace = None  # the tokens that fill a slice of time
        self.memory = (inf, inf)  # the most tokens, and pieces, that a step has room for
        self.newcomer_waits = False  # then the next step that allows it is interrupted
        self.mask_seconds = {}  # by request id
        self._stages_left = {}  # by job number

    def launch(self, plan):
        failure, self.fail_next = self.fail_next, None
        if failure == "launch":
            raise RuntimeError("a passing fault")
        self.plans.append(plan)
        require(sum(len(c.token_ids) for c in plan.chunks) <= self.capacity.step_rows, "budget")
        require(len(plan.chunks) <= self.capacity.sequences, "sequences")
        for key in plan.dropped:
            self.encoded.pop(key, None)
        for write in plan.cache_ops:
            require(all(piece.key in self.encoded for piece in write.image.pieces), "encoded")
            slots = [self._cross_slot(write.blocks, row) for row in write.rows]
            self.cache |= zip(slots, cross_rows(write.image), strict=True)
        require(len(plan.cache_ops) <= 1, "one image a step")
        tokens = [token for chunk in plan.chunks for token in chunk.token_ids]
        if len(tokens) > self.memory[0] or GLUTTON in tokens:
            raise MemoryError("too many tokens")
        require(len(tokens) + plan.draft_rows <= self.capacity.step_rows, "room for drafts")
        results, rows = [], plan.draft_rows
        for chunk in plan.chunks:
            results.append(self._run_with_drafts(chunk, min(chunk.draft_room, rows)))
            rows -= results[-1].drafted
        if plan.interruptible and self.newcomer_waits:
            self.newcomer_waits = False
            raise Interrupted
        self.sampled = {c.run_id: r.token_ids for c, r in zip(plan.chunks, results, strict=True)}
        return Launched(StepResult(results, self._encode(plan), self.pace), failure == "result")

    def _run_with_drafts(self, chunk, count):
        """Some number of them are right, and the rest leave wrong entries in the cache."""
        result = self._run(chunk)
        if count:
            require(IN_FLIGHT not in chunk.token_ids, "drafts follow a known token")
            tokens, right = result.token_ids, min(count, crc32(bytes(len(self.plans))) % 4)
            while len(tokens) <= right:
                ahead = replace(chunk.with_drafts(tokens), sampling=chunk.sampling.after(tokens))
                tokens += self._run(ahead).token_ids
            self._run(chunk.with_drafts(tokens[:right] + [VOCABULARY] * (count - right)))
            result.drafted = count
        return result

    def _run(self, chunk):
        require(all(p.key in self.encoded for i in chunk.images for p in i.pieces), "encoded")
        cross = next((view for view in chunk.cache if isinstance(view, CrossKeys)), None)
        entries = []
        for position, token in enumerate(chunk.token_ids, chunk.start):
            token = self.sampled[chunk.run_id][0] if token == IN_FLIGHT else token
            places = cross.places if cross else ()
            rows = [row for span, own in places if position in span for row in own]
            keys = [self.cache.get(self._cross_slot(cross.blocks, row)) for row in rows]
            entries.append((embedding(chunk.images, position, token), keys, chunk.regime))
        seen = self.store(chunk, entries)
        if POISON in chunk.token_ids:
            raise RuntimeError("poisoned token")
        scores = [[(target, 0.0, 1)] for target in chunk.targets]
        if not chunk.sampling:
            return ChunkResult(prompt_logprobs=scores)
        token = next_token(seen, chunk.sampling.seed, chunk.sampling.index)
        return ChunkResult([token], (), scores, self.mask_seconds.get(chunk.sampling.request_id, 0))

    def store(self, chunk, entries):
        """Write the chunk to each group of text, and return what its last token sees in each."""
        stores = {PagedState: self._store_keys, RecurrentState: self._store_state}
        groups = [group for group in self.capacity.groups if type(group.layer_state) in stores]
        return [stores[type(group.layer_state)](group, chunk, entries) for group in groups]

    def _store_keys(self, group, chunk, entries):
        size, parts = self.capacity.block_size, group.entry_blocks
        table, window = chunk.cache[group.index], group.layer_state.window or chunk.stop
        for span in (span for image in chunk.images for span in image.unbroken_spans):
            require(not (group.two_way and span.start < chunk.stop < span.stop), "a whole span")
        for part in range(parts):
            slots = [(table[p // size * parts + part], p % size) for p in range(chunk.stop)]
            require(all(0 <= block < self.capacity.blocks for block, _ in slots), "a real block")
            for position, entry in enumerate(entries, chunk.start):
                self.cache[slots[position]] = (group.index, part), position, entry
            for position in range(max(0, chunk.start + 1 - window), chunk.stop):
                found = self.cache.get(slots[position], ())[:2]
                require(found == ((group.index, part), position), "every visible key is there")
        return [self.cache[slot][2] for slot in slots[-window:]]

    def _store_state(self, group, chunk, entries):
        view, before = chunk.cache[group.index], []
        require(bool(view.source) == bool(chunk.start), "a state to go on from")
        require(not {*view.source} & {*view.target}, "a step can be repeated")
        for part, block in enumerate(view.source):
            *label, before = self.cache[block, 0]
            require(label == [(group.index, part), chunk.start], "every part of the state is there")
        for part, block in enumerate(view.target):
            slots = [(block, offset) for offset in range(self.capacity.block_size)]
            self.cache |= dict.fromkeys(slots, ((group.index, part), chunk.stop, before + entries))
        return before + entries

    def _cross_slot(self, blocks, row):
        block, offset = divmod(row, CROSS_BLOCK_ROWS)
        return blocks[block], offset

    def _encode(self, plan):
        if not plan.job:
            return False
        require(sum(p.cost for p in plan.job.pieces) <= self.capacity.piece_budget, "piece budget")
        if any(piece.key == b"poison" for piece in plan.job.pieces):
            raise RuntimeError("poisoned piece")
        keys = [piece.key for piece in plan.job.pieces]
        if len(keys) > self.memory[1] or b"glutton" in keys:
            raise MemoryError("too many pieces")
        left = self._stages_left.get(plan.job.number, 1 if plan.finish_job else self.stages) - 1
        self._stages_left[plan.job.number] = left
        if left:
            return False
        self.encodings.append([piece.key.decode() for piece in plan.job.pieces])
        self.encoded |= {piece.key: piece.rows for piece in plan.job.pieces}
        require(sum(self.encoded.values()) <= self.capacity.piece_rows, "piece cache size")
        return True


class Launched:
    def __init__(self, result, fails):
        self._result, self._fails = result, fails

    def result(self):
        if self._fails:
            raise RuntimeError("a passing fault")
        return self._result
