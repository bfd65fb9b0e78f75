# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators, allow-untyped-calls
"""The causal convolution and the gated delta rule in Triton. `recurrent.py` launches them.

A run of one row takes one step of the rule. A longer run is cut into chunks, as in "Gated Delta
Networks" (Yang, Kautz and Hatamizadeh): what the rows of a chunk do to each other is solved for all
chunks at once, which leaves a few matrix products a chunk to be done in order.
"""

import triton
import triton.language as tl

from mmcore_kernels.cuda.rowwise import activated

_TABLES = ["sources", "targets", "places", "bounds"]
_PER_HEAD = ["strengths", "steps"]


@triton.jit
def _locate(memory, table, places, part, inside, BLOCK_STRIDE: tl.constexpr):
    """Where a part lies, given its run's row of a table, and `inside` unless it has no block."""
    block = tl.load(table + tl.load(places + 2 * part)).to(tl.int64)
    first = memory + block * BLOCK_STRIDE + tl.load(places + 2 * part + 1)
    return first, tl.where(inside, block, -1) >= 0


@triton.jit
def _find_chunk(bounds, runs, CHUNK: tl.constexpr):
    """This program's run, the run's first row and end, and its chunk's first row.

    The chunks of run r are numbered from bounds[r] // CHUNK + r. A spare one starts past the end.
    """
    chunk = tl.program_id(0)
    run = 0
    after = runs
    while after - run > 1:
        middle = (run + after) // 2
        reached = tl.load(bounds + middle) // CHUNK + middle <= chunk
        run = tl.where(reached, middle, run)
        after = tl.where(reached, after, middle)
    start = tl.load(bounds + run)
    return run, start, tl.load(bounds + run + 1), start + (chunk - start // CHUNK - run) * CHUNK


@triton.jit
def _input(x, before, known, row, start, inside, STRIDE, CHANNELS, TAPS):
    """The convolution's input at a row, which is in the state if it is before the run's start."""
    # Compared as a vector: Triton's interpreter cannot broadcast a scalar comparison into a mask.
    early = tl.broadcast_to(row, inside.shape) < start
    fresh = tl.load(x + row.to(tl.int64) * STRIDE, inside & ~early, other=0.0)
    kept = before + (row - start + (TAPS - 1)) * CHANNELS
    return fresh.to(tl.float32) + tl.load(kept, known & early, other=0.0)


@triton.jit(
    do_not_specialize=["runs", "source_stride", "target_stride"],
    do_not_specialize_on_alignment=_TABLES,
)
def convolve(
    x,
    weight,
    out,
    runs,
    memory,
    sources,
    targets,
    places,
    bounds,
    source_stride,
    target_stride,
    BLOCK_STRIDE: tl.constexpr,
    STRIDE: tl.constexpr,
    CHANNELS: tl.constexpr,
    TAPS: tl.constexpr,
    ACTIVATION: tl.constexpr,
    CHUNK: tl.constexpr,
    BLOCK: tl.constexpr,
):
    run, start, stop, first = _find_chunk(bounds, runs, CHUNK)
    if first >= stop:
        return
    channels = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = channels < CHANNELS
    before, known = _locate(memory, sources + run * source_stride, places, 0, inside, BLOCK_STRIDE)
    own, kept = x + channels, before + channels
    for offset in range(tl.minimum(CHUNK, stop - first)):
        row = first + offset
        total = tl.zeros((BLOCK,), tl.float32)
        for tap in tl.static_range(TAPS):
            at = row - (TAPS - 1) + tap
            value = _input(own, kept, known, at, start, inside, STRIDE, CHANNELS, TAPS)
            total += value * tl.load(weight + tap * CHANNELS + channels, inside, other=0.0)
        tl.store(out + row.to(tl.int64) * CHANNELS + channels, activated(total, ACTIVATION), inside)
    if first + CHUNK >= stop:
        after, wanted = _locate(
            memory, targets + run * target_stride, places, 0, inside, BLOCK_STRIDE
        )
        for slot in tl.static_range(TAPS - 1):
            last = stop - (TAPS - 1) + slot
            latest = _input(own, kept, known, last, start, inside, STRIDE, CHANNELS, TAPS)
            tl.store(after + slot * CHANNELS + channels, latest, wanted)


@triton.jit
def _log_decay(step, rates, step_bias, head):
    x = step + tl.load(step_bias + head)
    small = tl.exp(-tl.abs(x))
    # 1 + small would round a slow head's decay away.
    softplus = tl.where(small < 0.01, small * (1 - small * (0.5 - small / 3)), tl.log(1 + small))
    return -tl.load(rates + head) * (tl.maximum(x, 0.0) + softplus)


@triton.jit
def _inverse_length(squares):
    return tl.rsqrt(squares + 1e-6)


@triton.jit(
    do_not_specialize=[
        "source_stride",
        "target_stride",
        "query_stride",
        "key_stride",
        "value_stride",
    ],
    do_not_specialize_on_alignment=_TABLES + _PER_HEAD,
)
def delta_step(
    queries,
    keys,
    values,
    strengths,
    steps,
    rates,
    step_bias,
    out,
    query_stride,  # not constants, since a view of a single row has other strides
    key_stride,
    value_stride,
    memory,
    sources,
    targets,
    places,
    bounds,
    source_stride,
    target_stride,
    BLOCK_STRIDE: tl.constexpr,
    STRENGTH_STRIDE: tl.constexpr,
    STEP_STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,  # heads of values for each head of keys
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_V: tl.constexpr,
):
    """A strip of one head's columns, for a run of one row."""
    run, head = tl.program_id(0), tl.program_id(1)
    row = tl.load(bounds + run).to(tl.int64)
    if tl.load(bounds + run + 1) != row + 1:
        return
    depths = tl.arange(0, BLOCK_K)
    columns = tl.program_id(2) * BLOCK_V + tl.arange(0, BLOCK_V)
    cells = depths[:, None] * VALUE_DIM + columns[None, :]
    inside = (depths[:, None] < KEY_DIM) & (columns[None, :] < VALUE_DIM)
    before, known = _locate(
        memory, sources + run * source_stride, places, head, inside, BLOCK_STRIDE
    )
    after, wanted = _locate(
        memory, targets + run * target_stride, places, head, inside, BLOCK_STRIDE
    )
    state = tl.load(before + cells, known, other=0.0)

    channels = head // GROUP * KEY_DIM + depths
    query = tl.load(queries + row * query_stride + channels, depths < KEY_DIM, 0.0).to(tl.float32)
    key = tl.load(keys + row * key_stride + channels, depths < KEY_DIM, 0.0).to(tl.float32)
    query *= _inverse_length(tl.sum(query * query)) * KEY_DIM**-0.5
    key *= _inverse_length(tl.sum(key * key))
    own = head * VALUE_DIM + columns
    value = tl.load(values + row * value_stride + own, columns < VALUE_DIM, 0.0).to(tl.float32)
    strength = tl.sigmoid(tl.load(strengths + row * STRENGTH_STRIDE + head))

    state *= tl.exp(_log_decay(tl.load(steps + row * STEP_STRIDE + head), rates, step_bias, head))
    change = (value - tl.sum(state * key[:, None], 0)) * strength
    state += key[:, None] * change[None, :]
    result = tl.sum(state * query[:, None], 0)
    tl.store(out + row * (HEADS * VALUE_DIM) + own, result, columns < VALUE_DIM)
    tl.store(after + cells, state, wanted)


@triton.jit
def _load_heads(x, rows, live, head, first, STRIDE, DIM: tl.constexpr, BLOCK: tl.constexpr):
    depths = first + tl.arange(0, BLOCK)[None, :]
    at = x + rows[:, None] * STRIDE + head * DIM + depths
    return tl.load(at, live[:, None] & (depths < DIM), other=0.0).to(tl.float32)


@triton.jit(do_not_specialize=["runs"], do_not_specialize_on_alignment=["bounds", *_PER_HEAD])
def solve_chunks(
    queries,
    keys,
    strengths,
    steps,
    rates,
    step_bias,
    solved,  # [rows, HEADS, 2, CHUNK]: how a row's change and its result follow from the chunk's
    factors,  # [rows, HEADS, 4]
    bounds,
    runs,
    QUERY_STRIDE: tl.constexpr,
    KEY_STRIDE: tl.constexpr,
    STRENGTH_STRIDE: tl.constexpr,
    STEP_STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    KEY_DIM: tl.constexpr,
    DEPTH: tl.constexpr,
    CHUNK: tl.constexpr,
    PRECISION: tl.constexpr,
):
    """All that one head does in one chunk that does not depend on the state."""
    _, start, stop, first = _find_chunk(bounds, runs, CHUNK)
    if (first >= stop) | (stop - start == 1):
        return
    head, lanes = tl.program_id(1), tl.arange(0, CHUNK)
    rows = (first + lanes).to(tl.int64)
    live = rows < stop
    recalls = tl.zeros((CHUNK, CHUNK), tl.float32)
    scores = tl.zeros((CHUNK, CHUNK), tl.float32)
    query_squares = tl.zeros((CHUNK,), tl.float32)
    key_squares = tl.zeros((CHUNK,), tl.float32)
    for depth in range(0, KEY_DIM, DEPTH):  # whole keys would not fit in the registers
        query = _load_heads(queries, rows, live, head // GROUP, depth, QUERY_STRIDE, KEY_DIM, DEPTH)
        key = _load_heads(keys, rows, live, head // GROUP, depth, KEY_STRIDE, KEY_DIM, DEPTH)
        recalls = tl.dot(key, tl.trans(key), recalls, input_precision=PRECISION)
        scores = tl.dot(query, tl.trans(key), scores, input_precision=PRECISION)
        query_squares += tl.sum(query * query, 1)
        key_squares += tl.sum(key * key, 1)
    query_scale = _inverse_length(query_squares) * KEY_DIM**-0.5
    key_scale = _inverse_length(key_squares)
    strength = tl.sigmoid(tl.load(strengths + rows * STRENGTH_STRIDE + head, live, other=0.0))
    step = tl.load(steps + rows * STEP_STRIDE + head, live, other=0.0)
    log_decay = tl.where(live, _log_decay(step, rates, step_bias, head), 0.0)

    # Summed over just the rows between two, since a difference of large sums would be inexact.
    later = lanes[:, None] > lanes[None, :]
    diagonal = lanes[:, None] == lanes[None, :]
    between = tl.where(later, log_decay[:, None], 0.0)
    decays = tl.exp(tl.cumsum(between, 0)) * key_scale[None, :]
    recalls = tl.where(later, recalls * decays * (key_scale * strength)[:, None], 0.0)
    scores = tl.where(later | diagonal, scores * decays * query_scale[:, None], 0.0)

    # (1 + recalls) ** -1, by forward substitution.
    inverse = tl.where(diagonal, 1.0, 0.0)
    for lane in range(CHUNK - 1):
        finished = tl.sum(tl.where(lanes[:, None] == lane, inverse, 0.0), 0)
        column = tl.sum(tl.where(lanes[None, :] == lane, recalls, 0.0), 1)
        inverse -= column[:, None] * finished[None, :]

    own = rows * HEADS + head
    cells = solved + own[:, None] * (2 * CHUNK) + lanes[None, :]
    tl.store(cells, inverse * strength[None, :], live[:, None])
    tl.store(cells + CHUNK, scores, live[:, None])
    since_start = tl.exp(tl.cumsum(log_decay, 0))
    tl.store(factors + 4 * own, since_start, live)
    tl.store(factors + 4 * own + 1, since_start * key_scale, live)
    tl.store(factors + 4 * own + 2, since_start * query_scale, live)
    tl.store(factors + 4 * own + 3, tl.exp(tl.sum(between, 0)) * key_scale, live)


@triton.jit(
    do_not_specialize=["source_stride", "target_stride"], do_not_specialize_on_alignment=_TABLES
)
def scan_chunks(
    queries,
    keys,
    values,
    solved,
    factors,
    out,
    memory,
    sources,
    targets,
    places,
    bounds,
    source_stride,
    target_stride,
    BLOCK_STRIDE: tl.constexpr,
    QUERY_STRIDE: tl.constexpr,
    KEY_STRIDE: tl.constexpr,
    VALUE_STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_V: tl.constexpr,
    CHUNK: tl.constexpr,
    PRECISION: tl.constexpr,
):
    """Carries a strip of one head's columns through a run's chunks, in registers."""
    run, head = tl.program_id(0), tl.program_id(1)
    start, stop = tl.load(bounds + run), tl.load(bounds + run + 1)
    if stop - start <= 1:
        return
    depths, lanes = tl.arange(0, BLOCK_K)[:, None], tl.arange(0, CHUNK)
    columns = tl.program_id(2) * BLOCK_V + tl.arange(0, BLOCK_V)[None, :]
    inside = (depths < KEY_DIM) & (columns < VALUE_DIM)
    before, known = _locate(
        memory, sources + run * source_stride, places, head, inside, BLOCK_STRIDE
    )
    state = tl.load(before + depths * VALUE_DIM + columns, known, other=0.0)

    for first in range(start, stop, CHUNK):
        rows = (first + lanes).to(tl.int64)
        live = rows < stop
        own = (rows * HEADS + head)[:, None]
        present = live[:, None] & (columns < VALUE_DIM)
        at = values + rows[:, None] * VALUE_STRIDE + head * VALUE_DIM + columns
        value = tl.load(at, present, other=0.0).to(tl.float32)
        key = _load_heads(keys, rows, live, head // GROUP, 0, KEY_STRIDE, KEY_DIM, BLOCK_K)
        recalled = tl.dot(key, state, input_precision=PRECISION)
        missing = value - recalled * tl.load(factors + 4 * own + 1, live[:, None], other=0.0)
        cells = solved + own * (2 * CHUNK) + lanes[None, :]
        inverse = tl.load(cells, live[:, None], other=0.0)
        change = tl.dot(inverse, missing, input_precision=PRECISION)

        query = _load_heads(queries, rows, live, head // GROUP, 0, QUERY_STRIDE, KEY_DIM, BLOCK_K)
        result = tl.dot(query, state, input_precision=PRECISION)
        result *= tl.load(factors + 4 * own + 2, live[:, None], other=0.0)
        scores = tl.load(cells + CHUNK, live[:, None], other=0.0)
        result = tl.dot(scores, change, result, input_precision=PRECISION)
        tl.store(out + own * VALUE_DIM + columns, result, present)

        last = tl.minimum(first + CHUNK, stop).to(tl.int64) - 1
        state *= tl.load(factors + 4 * (last * HEADS + head))
        change *= tl.load(factors + 4 * own + 3, live[:, None], other=0.0)
        state = tl.dot(tl.trans(key), change, state, input_precision=PRECISION)

    after, wanted = _locate(
        memory, targets + run * target_stride, places, head, inside, BLOCK_STRIDE
    )
    tl.store(after + depths * VALUE_DIM + columns, state, wanted)
