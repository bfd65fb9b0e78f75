"""With more adapters than slots, everybody gets a turn. All waits are counted in steps."""

from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mmcore.checkpoint.adapter_files import Adapter
from mmcore.engine.adapter_turns import TURN_TOKENS
from mmcore.engine.callers import PATIENCE
from support.rig import Rig
from support.simulation import POISON, SimulatedWorker, expected_tokens, request, require

LONG = 5 * TURN_TOKENS


class SlottedWorker(SimulatedWorker):
    def launch(self, plan):
        keys = {adapter.key for adapter in plan.adapters}
        require(len(keys) <= self.capacity.adapter_slots, "adapter slots")
        require(len({p.adapter for p in plan.job.pieces}) == 1 if plan.job else True, "one a job")
        return super().launch(plan)


def rig_with(slots, **shape):
    shape = {"context": 512, "blocks": 1024, **shape}
    return Rig(worker=SlottedWorker, adapter_slots=slots, **shape)


def asking(name, number, *parts, **fields):
    adapter = name and Adapter(name.encode(), None, "", ())
    plain = request(number, *parts or (number % 5, 1), **fields)
    images = [
        replace(image, pieces=[replace(piece, adapter=adapter) for piece in image.pieces])
        for image in plain.images
    ]
    return replace(plain, adapter=adapter, images=images)


def finished(rig, number):
    return any(update.finish_reason for update in rig.updates[number])


def steps_to_finish(rig, asked, each_step=lambda step: None):
    rig.core.add(asked)
    for step in range(1, 3000):
        each_step(step)
        rig.step()
        if finished(rig, asked.id):
            assert rig.tokens(asked.id) == expected_tokens(asked)
            return step
    pytest.fail("it never finished")


def test_a_long_answer_gives_way_after_its_turn_and_then_goes_on():
    rig, long = rig_with(1), asking("a", 1, max_tokens=LONG)
    rig.core.add(long)
    rig.step()

    assert TURN_TOKENS <= steps_to_finish(rig, asking("b", 2)) <= TURN_TOKENS + 5

    rig.run()
    assert rig.tokens(1) == expected_tokens(long)


def test_a_stream_of_short_requests_cannot_keep_the_slot():
    rig = rig_with(1)
    rig.core.add(asking("a", 1, max_tokens=8))

    def flood(step):
        rig.core.add(asking("a", 100 + step, max_tokens=8))

    assert steps_to_finish(rig, asking("b", 2), flood) <= PATIENCE + 8 + 5


def test_the_base_never_waits_for_a_slot():
    rig = rig_with(1)
    for number, name in enumerate("abc"):
        rig.core.add(asking(name, number, max_tokens=LONG))
    rig.step()

    assert steps_to_finish(rig, asking(None, 9)) == 3


def test_a_callers_many_adapters_count_once():
    rig = rig_with(1)
    for number in range(30):
        rig.core.add(asking(f"own {number}", 100 + number, max_tokens=10, caller_id=1))
    rig.step()

    assert steps_to_finish(rig, asking("b", 2)) <= 2 * 10 + 5


def test_a_caller_does_not_preempt_itself():
    rig = rig_with(1)

    rig.run(*(asking(name, n, max_tokens=LONG, caller_id=1) for n, name in enumerate("abab")))

    assert rig.scheduler.preemptions == 0
    assert len(rig.worker.plans) <= 2 * LONG + 4  # those of one adapter ran together


def test_a_caller_that_waits_for_itself_does_not_hold_up_the_queue():
    rig = rig_with(1)
    for number, name in enumerate("ab"):
        rig.core.add(asking(name, number, max_tokens=LONG, caller_id=1))
    rig.step()

    assert steps_to_finish(rig, asking("c", 2)) <= 2 * TURN_TOKENS + 8


def test_priority_decides_who_has_the_slot():
    rig = rig_with(1)
    rig.core.add(asking("a", 1, max_tokens=LONG))
    rig.step()

    assert steps_to_finish(rig, asking("b", 2, priority=-1)) <= 4
    assert steps_to_finish(rig, asking("c", 3, priority=1)) >= LONG - 5


def test_a_prefix_is_reused_only_under_the_same_adapter():
    rig = rig_with(2)

    for number, name in enumerate([None, "a", "b", "a"]):
        rig.run(asking(name, number, *[1] * 9))

    assert [rig.updates[number][0].cached_tokens for number in range(4)] == [0, 0, 0, 8]


@settings(max_examples=60)
@given(
    st.lists(
        st.tuples(
            st.sampled_from([None, *"abcd"]),
            st.integers(0, 3),  # the caller
            st.sampled_from([1, 4, 30, TURN_TOKENS + 20]),
            st.sampled_from(["text", "text", "image", "poison", "abort"]),
            st.integers(0, 20),  # steps until the next comes
        ),
        max_size=12,
    ),
    st.integers(1, 2),
    st.sampled_from([2, 8]),
    st.sampled_from([32, 256]),
    st.booleans(),
)
def test_every_request_ends_as_it_would_alone(arrivals, slots, sequences, blocks, overlap):
    rig, kept = rig_with(slots, sequences=sequences, blocks=blocks, overlap=overlap, stages=3), []
    for number, (name, caller, tokens, kind, pause) in enumerate(arrivals):
        part = {"image": [f"{name} {number % 2}"], "poison": POISON}.get(kind, 2)
        fields = {"max_tokens": tokens, "caller_id": caller, "priority": caller // 3}
        rig.core.add(asked := asking(name, number, number % 5, part, **fields))
        for _ in range(pause):
            rig.step()
        if kind == "abort":
            rig.scheduler.remove(number)
        else:
            kept.append((asked, [None] if kind == "poison" else expected_tokens(asked)))

    rig.run()

    rig.assert_all_released()
    assert [rig.tokens(asked.id) for asked, _ in kept] == [tokens for _, tokens in kept]
