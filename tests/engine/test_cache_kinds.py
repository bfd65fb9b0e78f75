"""Each kind of layer state looks after its own blocks, so a new kind needs no scheduler change."""

import ast
import re
from dataclasses import dataclass
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mmcore.engine import scheduler
from mmcore.engine.cache import manager
from mmcore.engine.cache.base import GroupCache
from mmcore.layer_state import LayerState
from mmcore.step import CacheGroup
from support.rig import Rig
from support.simulation import SimulatedWorker, expected_tokens, request


def test_the_scheduler_names_no_kind_of_state():
    code = ast.unparse(ast.parse(Path(scheduler.__file__).read_text()))

    assert re.findall("cross|paged|window|recurrent|layer_state|block_size", code, re.I) == []


@pytest.mark.parametrize("prefix_caching", [False, True])
def test_a_window_frees_the_blocks_behind_it(prefix_caching):
    rig, asked = Rig(windows=(5,), prefix_caching=prefix_caching), request(0, 2, max_tokens=60)
    rig.core.add(asked)
    held = []
    while rig.core.busy:
        rig.step()
        held.append(rig.capacity.blocks - rig.scheduler.cache.pool.available)

    assert max(held) == 2  # five keys lie on at most two blocks of four
    assert rig.tokens(0) == expected_tokens(asked, windows=(5,))


def test_a_window_needs_only_the_end_of_a_cached_prefix():
    rig, prompt = Rig(windows=(4,), step_tokens=4), [*range(10, 27)]
    rig.run(request(0, *prompt, max_tokens=1))
    pool = rig.scheduler.cache.pool
    for block in rig.worker.plans[0].chunks[0].cache[0][:3]:
        pool._evict(block)
    again = request(2, *prompt)

    rig.run(again)

    assert rig.updates[2][0].cached_tokens == 16
    assert rig.tokens(2) == expected_tokens(again, windows=(4,))


@pytest.mark.parametrize("window", [None, 12])
def test_the_start_of_a_prefix_is_evicted_last(window):
    rig, system = Rig(windows=(window,), blocks=12, step_tokens=4), [*range(10, 18)]
    for number in (0, 2):
        rig.run(request(number, *system, *[20 + number] * 24, max_tokens=1))
        rig.run(request(number + 1, *[30 + number] * 28, max_tokens=1))

    assert rig.updates[2][0].cached_tokens == len(system)


@dataclass(frozen=True)
class RunningState(LayerState):
    """One value that sums up all the tokens so far, as a recurrent layer keeps."""


class RunningCache(GroupCache):
    """Each chunk reads one block and writes another, so that a rollback loses nothing.

    The state at the prompt's last block end is kept for the prefix cache.
    """

    held = ()

    def _key(self, position):
        return self.group.index, self.state.block_hash(position // self.group.block_rows - 1)

    def longest_hit(self, limit):
        ends = range(limit, 0, -self.group.block_rows)
        return next((end for end in ends if self.pool.find(self._key(end)) is not None), 0)

    def cached_blocks(self, hit):
        return [self.pool.block_of(self._key(hit))] if hit else []

    def blocks_needed(self, hit):
        return 4  # the snapshot, the committed state, and one for each step in flight

    def allocate(self, hit, cached, new):
        size = self.group.block_rows
        self.held, (self.snapshot, *self.ring) = [*cached, *new], new
        self.snapshot_at = (self.state.length - 1) // size * size
        self.states = cached or [None]  # the committed one, and then the planned ones

    def chunk_end(self, stop, ops):
        return self.snapshot_at if self.state.planned < self.snapshot_at < stop else stop

    def view(self, start, stop):
        spare = next(block for block in self.ring if block not in self.states)
        self.states.append(self.snapshot if stop == self.snapshot_at else spare)
        return self.states[-2:]

    def commit(self, *, publish):
        del self.states[0]
        if publish and self.state.computed == self.snapshot_at:
            self.pool.publish(self.snapshot, self._key(self.snapshot_at))

    def roll_back(self):
        del self.states[1:]

    def free(self):
        self.pool.release(self.held)
        self.held = ()


class HybridWorker(SimulatedWorker):
    def store(self, chunk, entries):
        read, written = chunk.cache[-1]
        state = self.cache[written, 0] = ([] if read is None else self.cache[read, 0]) + entries
        return [*super().store(chunk, entries), state]


def hybrid_rig(monkeypatch, window, **changes):
    monkeypatch.setitem(manager.KINDS, RunningState, RunningCache)
    paged = Rig(windows=(window,)).capacity.groups[0]
    groups = paged, CacheGroup(1, RunningState(), [1], paged.block_rows)
    return Rig(groups=groups, worker=HybridWorker, **changes)


def test_a_new_kind_shares_prefixes_where_it_has_a_snapshot(monkeypatch):
    rig = hybrid_rig(monkeypatch, None)
    for number, length in enumerate([10, 14, 7]):
        rig.run(request(number, *[2] * length))

    assert [rig.updates[number][0].cached_tokens for number in range(3)] == [0, 8, 0]


@settings(max_examples=200)
@given(
    lengths=st.lists(st.tuples(st.integers(1, 14), st.integers(1, 10)), min_size=1, max_size=5),
    window=st.sampled_from([None, 3]),
    shape=st.fixed_dictionaries(
        {
            "overlap": st.booleans(),
            "step_tokens": st.sampled_from([1, 3, 64]),
            "blocks": st.sampled_from([11, 14, 64]),
        }
    ),
    fault=st.tuples(st.integers(0, 12), st.sampled_from(["launch", "result"])),
)
def test_a_new_kind_survives_chunking_preemption_and_rollback(lengths, window, shape, fault):
    requests = [
        request(n, *[2] * prompt, max_tokens=out) for n, (prompt, out) in enumerate(lengths)
    ]
    with pytest.MonkeyPatch.context() as monkeypatch:
        rig = hybrid_rig(monkeypatch, window, **shape)
        for asked in requests:
            rig.core.add(asked)
        for now in range(13):
            rig.worker.fail_next = fault[1] if now == fault[0] else None
            rig.step()
        rig.worker.fail_next = None
        rig.run()

    rig.assert_all_released()
    for asked in requests:
        assert rig.tokens(asked.id) == expected_tokens(asked, windows=(window, None))
