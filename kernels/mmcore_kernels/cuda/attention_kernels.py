# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators, allow-untyped-calls
"""Attention in Triton, with an online softmax in base 2. `attention.py` launches it.

Strides are compile-time constants: they are fixed for a model, and the compiler can then vectorise
heads such as 104, which its own test for multiples of 16 would miss. Whatever changes from batch to
batch is excluded from specialisation, so that serving never waits for the compiler.
"""

import triton
import triton.language as tl


@triton.jit
def _load_channels(rows, live, FIRST: tl.constexpr, COUNT: tl.constexpr, HEAD: tl.constexpr):
    channels = FIRST + tl.arange(0, COUNT)[None, :]
    return tl.load(rows[:, None] + channels, live[:, None] & (channels < HEAD), other=0.0)


@triton.jit
def _store_channels(rows, live, x, FIRST: tl.constexpr, COUNT: tl.constexpr, HEAD: tl.constexpr):
    channels = FIRST + tl.arange(0, COUNT)[None, :]
    tl.store(rows[:, None] + channels, x, live[:, None] & (channels < HEAD))


@triton.jit
def _single_query(bounds, mixed):
    """This program's rows: one, or none if its run in a mixed batch has another length."""
    first = tl.program_id(0)
    end = first + 1
    if mixed != 0:
        end = tl.load(bounds + first + 1)
        first = tl.load(bounds + first)
    return first, tl.where(end == first + 1, end, first)


@triton.jit(
    do_not_specialize=["table_stride", "window", "mixed"],
    do_not_specialize_on_alignment=["work", "table", "sequences", "key_starts", "key_stops"],
)
def attend(
    queries,
    keys,
    values,
    out,
    log_sums,
    work,  # the runs' bounds if SPLIT, else the tiles
    table,
    sequences,
    key_starts,
    key_stops,
    table_stride,
    window,
    mixed,  # 1 if the batch also has sequences with several queries
    scale,  # times log2(e)
    QUERY_STRIDE: tl.constexpr,
    KEY_STRIDE: tl.constexpr,
    VALUE_STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,  # query heads for each KV head
    PACK: tl.constexpr,  # how many of them share a program, and so its loads
    HEAD: tl.constexpr,
    MAIN: tl.constexpr,  # a head is covered by two powers of two, as 80 = 64 + 16
    TAIL: tl.constexpr,
    PAGE: tl.constexpr,  # 0 if keys lie in the same rows as their queries
    SPLIT: tl.constexpr,  # one query, and one share of its keys; `merge_splits` finishes
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
):
    if SPLIT:
        first, end = _single_query(work, mixed)
    else:
        # Late causal tiles have the most keys, so they start first.
        tile = work + 3 * (tl.num_programs(0) - 1 - tl.program_id(0))
        first = tl.load(tile)
        origin = tl.load(tile + 1)
        end = tl.minimum(tl.load(tile + 2), first + BLOCK_M // PACK)
    if first >= end:
        return

    lanes = tl.arange(0, BLOCK_M)
    rows = first + lanes // PACK
    heads = tl.program_id(1) * PACK + lanes % PACK
    live = rows < end
    starts = tl.load(key_starts + rows, live, other=0)
    stops = tl.load(key_stops + rows, live, other=0)
    starts = tl.where(window > 0, tl.maximum(starts, stops - window), starts)
    sees = starts < stops
    high = tl.max(tl.where(sees, stops, 0))
    low = tl.min(tl.where(sees, starts, high))

    if SPLIT:
        share = tl.maximum(tl.cdiv(high - low, tl.num_programs(2) * BLOCK_N), 2) * BLOCK_N
        low += tl.program_id(2) * share
        high = tl.minimum(high, low + share)
        parts = (tl.program_id(0).to(tl.int64) * HEADS + heads) * tl.num_programs(2)
        parts += tl.program_id(2)
        if low >= high:
            tl.store(log_sums + parts, float("-inf"), live)
            return
    else:
        # The whole blocks that every query sees need no mask.
        common = low + tl.cdiv(tl.max(tl.where(sees, starts, low)) - low, BLOCK_N) * BLOCK_N
        common_keys = tl.maximum(tl.min(tl.where(sees, stops, high)) - common, 0)
        common_keys = common_keys // BLOCK_N * BLOCK_N

    query_rows = queries + rows.to(tl.int64) * QUERY_STRIDE + heads * HEAD
    query = _load_channels(query_rows, live, 0, MAIN, HEAD)
    total = tl.zeros((BLOCK_M, MAIN), tl.float32)
    if TAIL > 0:
        query_tail = _load_channels(query_rows, live, MAIN, TAIL, HEAD)
        total_tail = tl.zeros((BLOCK_M, TAIL), tl.float32)
    if PAGE > 0:
        pages = table + tl.load(sequences + first).to(tl.int64) * table_stride
    kv_head = tl.program_id(1) * PACK // GROUP * HEAD
    # Finite, so that a query which has seen nothing yet gets weights of 0 rather than NaN.
    row_max = tl.full((BLOCK_M,), -1e30, tl.float32)
    weight_sum = tl.zeros((BLOCK_M,), tl.float32)

    for edges in tl.static_range(1 if SPLIT else 2):
        if SPLIT:
            count = high - low
        elif edges:
            count = high - low - common_keys
        else:
            count = common_keys
        for offset in range(0, count, BLOCK_N):
            # A slot that no query sees is never loaded: it may hold NaN, and 0 * NaN is NaN.
            if SPLIT:
                positions = low + offset + tl.arange(0, BLOCK_N)
                wanted = positions < high
                visible = wanted[None, :]
            elif edges:
                skipped = tl.where(low + offset >= common, common_keys, 0)
                positions = low + offset + skipped + tl.arange(0, BLOCK_N)
                visible = positions[None, :] >= starts[:, None]
                visible &= positions[None, :] < stops[:, None]
                wanted = tl.max(visible.to(tl.int32), 0) > 0
            else:
                positions = common + offset + tl.arange(0, BLOCK_N)
                wanted = tl.full((BLOCK_N,), 1, tl.int1)
            if PAGE > 0:
                page = tl.load(pages + positions // PAGE, wanted, other=0)
                slots = page.to(tl.int64) * PAGE + positions % PAGE
            else:
                slots = (origin + positions).to(tl.int64)

            key_rows = keys + slots * KEY_STRIDE + kv_head
            key = _load_channels(key_rows, wanted, 0, MAIN, HEAD)
            scores = tl.dot(query, tl.trans(key), input_precision="ieee")
            if TAIL > 0:
                key_tail = _load_channels(key_rows, wanted, MAIN, TAIL, HEAD)
                scores = tl.dot(query_tail, tl.trans(key_tail), scores, input_precision="ieee")
            scores *= scale
            if SPLIT or edges:
                scores = tl.where(visible, scores, float("-inf"))

            new_max = tl.maximum(row_max, tl.max(scores, 1))
            decay = tl.exp2(row_max - new_max)
            weights = tl.exp2(scores - new_max[:, None])
            weight_sum = weight_sum * decay + tl.sum(weights, 1)
            row_max = new_max

            value_rows = values + slots * VALUE_STRIDE + kv_head
            value = _load_channels(value_rows, wanted, 0, MAIN, HEAD)
            rounded = weights.to(value.dtype)
            total = tl.dot(rounded, value, total * decay[:, None], input_precision="ieee")
            if TAIL > 0:
                value_tail = _load_channels(value_rows, wanted, MAIN, TAIL, HEAD)
                total_tail *= decay[:, None]
                total_tail = tl.dot(rounded, value_tail, total_tail, input_precision="ieee")

    if SPLIT:
        tl.store(log_sums + parts, row_max + tl.log2(weight_sum), live)
        out_rows = out + parts * HEAD
    else:
        out_rows = out + (rows.to(tl.int64) * HEADS + heads) * HEAD
    inverse = 1.0 / tl.where(sees, weight_sum, 1.0)[:, None]
    _store_channels(out_rows, live, tl.where(sees[:, None], total * inverse, 0.0), 0, MAIN, HEAD)
    if TAIL > 0:
        total_tail = tl.where(sees[:, None], total_tail * inverse, 0.0)
        _store_channels(out_rows, live, total_tail, MAIN, TAIL, HEAD)


@triton.jit(do_not_specialize=["splits", "mixed"], do_not_specialize_on_alignment=["bounds"])
def merge_splits(
    partials,
    log_sums,
    out,
    bounds,
    splits,
    mixed,
    HEADS: tl.constexpr,
    HEAD: tl.constexpr,
    BLOCK_SPLITS: tl.constexpr,
    BLOCK_HEAD: tl.constexpr,
):
    row, end = _single_query(bounds, mixed)
    if row >= end:
        return
    head = tl.program_id(1)
    numbers = tl.arange(0, BLOCK_SPLITS)
    parts = (tl.program_id(0).to(tl.int64) * HEADS + head) * splits + numbers
    logs = tl.load(log_sums + parts, numbers < splits, other=float("-inf"))
    weights = tl.exp2(logs - tl.maximum(tl.max(logs), -1e30))
    partial = _load_channels(partials + parts * HEAD, logs != float("-inf"), 0, BLOCK_HEAD, HEAD)
    # The largest weight is 1, unless the query sees nothing.
    merged = tl.sum(partial * weights[:, None], 0) / tl.maximum(tl.sum(weights), 1.0)
    channels = tl.arange(0, BLOCK_HEAD)
    tl.store(out + (row.to(tl.int64) * HEADS + head) * HEAD + channels, merged, channels < HEAD)
