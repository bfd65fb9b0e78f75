# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators, allow-untyped-calls
"""Attention in Triton, with an online softmax in base 2. `attention.py` launches it.

Strides are compile-time constants: they are fixed for a model, and the compiler can then vectorise
heads such as 104, which its own test for multiples of 16 would miss. Whatever changes from batch to
batch is excluded from specialisation, so that serving never waits for the compiler.
"""

import triton
import triton.language as tl


@triton.jit
def _load_channels(rows, live, FIRST: tl.constexpr, COUNT: tl.constexpr, head):
    channels = FIRST + tl.arange(0, COUNT)[None, :]
    return tl.load(rows[:, None] + channels, live[:, None] & (channels < head), other=0.0)


@triton.jit
def _store_channels(rows, live, x, FIRST: tl.constexpr, COUNT: tl.constexpr, head):
    channels = FIRST + tl.arange(0, COUNT)[None, :]
    tl.store(rows[:, None] + channels, x, live[:, None] & (channels < head))


@triton.jit
def _load_heads(rows, live, MAIN: tl.constexpr, TAIL: tl.constexpr, head):
    """A head's two parts. Without a tail, the second is never used."""
    main = _load_channels(rows, live, 0, MAIN, head)
    tail = main
    if TAIL > 0:
        tail = _load_channels(rows, live, MAIN, TAIL, head)
    return main, tail


@triton.jit
def _load_block(blocks, tails, head, slot, first, MAIN: tl.constexpr, TAIL: tl.constexpr):
    """`_load_heads` of adjacent slots through TMA, which gives zeros past the last channel."""
    main = blocks.load([head, slot, first])
    main = tl.reshape(main, (main.shape[1], MAIN))
    tail = main
    if TAIL > 0:
        tail = tl.reshape(tails.load([head, slot, MAIN]), (main.shape[0], TAIL))
    return main, tail


@triton.jit
def _slots(place, positions, wanted, PAGE: tl.constexpr):
    """`place` is the sequence's row of the page table or, without pages, its first slot."""
    if PAGE > 0:
        page = tl.load(place + positions // PAGE, wanted, other=0)
        slots = page.to(tl.int64) * PAGE + positions % PAGE
    else:
        slots = (place + positions).to(tl.int64)
    return slots


@triton.jit
def _add_block(sums, query, key, value, visible, scale, TAIL: tl.constexpr):
    """One step of the online softmax. `visible` is None if every query sees every key."""
    total, total_tail, row_max, weight_sum = sums
    scores = tl.dot(query[0], tl.trans(key[0]), input_precision="ieee")
    if TAIL > 0:
        scores = tl.dot(query[1], tl.trans(key[1]), scores, input_precision="ieee")
    if visible is None:  # scaling and subtracting are then one instruction
        new_max = tl.maximum(row_max, tl.max(scores, 1) * scale)
        weights = tl.exp2(scores * scale - new_max[:, None])
    else:
        scores = tl.where(visible, scores * scale, float("-inf"))
        new_max = tl.maximum(row_max, tl.max(scores, 1))
        weights = tl.exp2(scores - new_max[:, None])
    decay = tl.exp2(row_max - new_max)
    weight_sum = weight_sum * decay + tl.sum(weights, 1)
    rounded = weights.to(value[0].dtype)
    total = tl.dot(rounded, value[0], total * decay[:, None], input_precision="ieee")
    if TAIL > 0:
        total_tail = tl.dot(rounded, value[1], total_tail * decay[:, None], input_precision="ieee")
    return total, total_tail, new_max, weight_sum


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
    key_blocks,  # TMA descriptors of [heads, slots, channels], or None
    value_blocks,
    key_tails,
    value_tails,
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
    OWN: tl.constexpr,  # MAIN or, where the sums would not fit in registers, a program's share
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

    query_rows = queries + rows.to(tl.int64) * QUERY_STRIDE + heads * HEAD
    query = _load_heads(query_rows, live, MAIN, TAIL, HEAD)
    place = table + tl.load(sequences + first).to(tl.int64) * table_stride if PAGE > 0 else origin
    kv_head = tl.program_id(1) * PACK // GROUP
    keys += kv_head * HEAD
    skipped = tl.program_id(2) * OWN if OWN < MAIN else 0
    left = HEAD - skipped
    values += kv_head * HEAD + skipped
    sums = (
        tl.zeros((BLOCK_M, OWN), tl.float32),
        tl.zeros((BLOCK_M, max(TAIL, 1)), tl.float32),
        # Finite, so that a query which has seen nothing yet gets weights of 0 rather than NaN.
        tl.full((BLOCK_M,), -1e30, tl.float32),
        tl.zeros((BLOCK_M,), tl.float32),
    )

    # A slot that no query sees is never loaded: it may hold NaN, and 0 * NaN is NaN.
    if SPLIT:
        for at in range(low, high, BLOCK_N):
            positions = at + tl.arange(0, BLOCK_N)
            wanted = positions < high
            slots = _slots(place, positions, wanted, PAGE)
            key = _load_heads(keys + slots * KEY_STRIDE, wanted, MAIN, TAIL, HEAD)
            value = _load_heads(values + slots * VALUE_STRIDE, wanted, OWN, TAIL, left)
            sums = _add_block(sums, query, key, value, wanted[None, :], scale, TAIL)
    else:
        # The whole blocks that every query sees need no mask. Aligned, each lies in one page.
        common = tl.cdiv(tl.max(tl.where(sees, starts, 0)), BLOCK_N) * BLOCK_N
        common_end = tl.min(tl.where(sees, stops, high)) // BLOCK_N * BLOCK_N
        for at in range(common, common_end, BLOCK_N):
            if key_blocks is not None:
                slot = _slots(place, at, True, PAGE).to(tl.int32)
                key = _load_block(key_blocks, key_tails, kv_head, slot, 0, MAIN, TAIL)
                value = _load_block(value_blocks, value_tails, kv_head, slot, skipped, OWN, TAIL)
            else:
                every = tl.full((BLOCK_N,), 1, tl.int1)
                slots = _slots(place, at + tl.arange(0, BLOCK_N), every, PAGE)
                key = _load_heads(keys + slots * KEY_STRIDE, every, MAIN, TAIL, HEAD)
                value = _load_heads(values + slots * VALUE_STRIDE, every, OWN, TAIL, left)
            sums = _add_block(sums, query, key, value, None, scale, TAIL)

        # The rest is usually a block or two. Each step begins at the next key that a query sees,
        # and ends with that query's range, so it never crosses a gap between ranges.
        has_common = common < common_end
        edge = tl.where(has_common & (low == common), common_end, low)
        while edge < high:
            edge = tl.min(tl.where(sees & (stops > edge), tl.maximum(starts, edge), high))
            reach = tl.minimum(tl.max(tl.where(starts <= edge, stops, 0)), edge + BLOCK_N)
            reach = tl.where(has_common & (edge < common), tl.minimum(reach, common), reach)
            positions = edge + tl.arange(0, BLOCK_N)
            wanted = positions < reach
            slots = _slots(place, positions, wanted, PAGE)
            key = _load_heads(keys + slots * KEY_STRIDE, wanted, MAIN, TAIL, HEAD)
            value = _load_heads(values + slots * VALUE_STRIDE, wanted, OWN, TAIL, left)
            visible = positions[None, :] >= starts[:, None]
            visible &= positions[None, :] < tl.minimum(stops, reach)[:, None]
            sums = _add_block(sums, query, key, value, visible, scale, TAIL)
            edge = tl.where(has_common & (reach == common), common_end, reach)

    total, total_tail, row_max, weight_sum = sums
    if SPLIT:
        tl.store(log_sums + parts, row_max + tl.log2(weight_sum), live)
        out_rows = out + parts * HEAD
    else:
        out_rows = out + (rows.to(tl.int64) * HEADS + heads) * HEAD + skipped
    inverse = 1.0 / tl.where(sees, weight_sum, 1.0)[:, None]
    _store_channels(out_rows, live, tl.where(sees[:, None], total * inverse, 0.0), 0, OWN, left)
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
