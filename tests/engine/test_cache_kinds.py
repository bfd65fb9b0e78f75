"""Each kind of layer state looks after its own blocks, so a new kind needs no scheduler change."""

import ast
import re
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mmcore.engine import scheduler
from support.rig import Rig
from support.simulation import expected_tokens, groups, request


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


def test_a_window_holds_only_its_own_pages_while_a_long_prompt_is_read():
    shape = {"windows": (None, 5), "step_tokens": 4, "steps_in_flight": 1}
    # 15 blocks for the full layers, and 3 for each of the window's 4 entries.
    rig = Rig(groups=groups(4, (None, 5), entry_blocks=3), blocks=27, **shape)
    asked = request(0, *range(10, 67))

    rig.run(asked)

    assert rig.capacity.room_for_tokens([]) == 60
    assert rig.tokens(0) == expected_tokens(asked, windows=(None, 5))
    assert rig.scheduler.preemptions == 0


def hybrid(**changes):
    return Rig(groups=groups(4, entry_blocks=2, recurrent=True), **changes)


def cached_tokens(rig, *prompts):
    for number, prompt in enumerate(prompts):
        rig.run(asked := request(number, *prompt, max_tokens=1))
        assert rig.tokens(number) == expected_tokens(asked, windows=(None, None))
    return [rig.updates[number][0].cached_tokens for number in range(len(prompts))]


def test_a_recurrent_state_is_reused_from_a_snapshot_a_little_before_the_prompts_end():
    first = [*range(10, 23)]

    assert cached_tokens(hybrid(), first, [*first[:-2], 7, 7, 7], first[:7]) == [0, 8, 0]


def test_a_snapshot_is_left_where_two_prompts_were_seen_to_part():
    prompts = [[*range(10, 18), *[own] * 12] for own in (2, 3, 4)]

    assert cached_tokens(hybrid(), *prompts) == [0, 0, 8]


def test_a_second_question_about_an_image_goes_on_from_the_images_end():
    prompts = [[5, 6, ["a", "b"], *[own] * 12] for own in (2, 3)]

    assert cached_tokens(hybrid(), *prompts) == [0, 8]


def test_an_answer_leaves_only_its_latest_snapshot():
    rig, prompt = hybrid(), [5, 6, 7]
    rig.run(request(0, *prompt, max_tokens=15))
    said = prompt + rig.tokens(0)

    rig.run(request(1, *said[:14], max_tokens=1), request(2, *said, max_tokens=1))

    assert [rig.updates[number][0].cached_tokens for number in (1, 2)] == [0, 16]


def test_the_choices_of_a_prompt_wait_for_its_snapshot():
    rig = hybrid(step_tokens=5)

    rig.run(*(request(number, *range(10, 32)) for number in range(3)))

    assert [rig.updates[number][0].cached_tokens for number in range(3)] == [0, 20, 20]


def test_a_two_way_span_passes_the_budget_instead_of_being_cut():
    rig = Rig(groups=groups(4, two_way=True), step_tokens=1, longest_span=2)

    rig.run(request(0, 5, ["a", "b"], 6, max_tokens=1))

    assert [len(c.token_ids) for plan in rig.worker.plans for c in plan.chunks] == [
        1,
        1,
        2,
        1,
        2,
        1,
    ]


def test_a_two_way_span_that_never_fits_in_memory_fails_alone():
    rig = Rig(groups=groups(4, two_way=True), longest_span=2)
    rig.worker.memory, small = (1, 9), request(1, 5, 6)

    rig.run(request(0, 5, ["a"], 6), small)

    assert (rig.tokens(0), rig.tokens(1)) == ([None], expected_tokens(small))


PARTS = st.lists(st.sampled_from([2, 2, 2, 3, ["a"], ["a", "b"]]), min_size=1, max_size=9)


@settings(max_examples=400)
@given(
    asked=st.lists(st.tuples(PARTS, st.integers(1, 10)), min_size=1, max_size=5),
    kinds=st.fixed_dictionaries(
        {
            "windows": st.sampled_from([(None,), (3,), (None, 6), (9, 3)]),
            "entry_blocks": st.integers(1, 3),
            "two_way": st.booleans(),
            "recurrent": st.booleans(),
        }
    ),
    overlap=st.booleans(),
    step_tokens=st.sampled_from([1, 3, 64]),
    spare_blocks=st.sampled_from([0, 3, 10, 200]),
    most_drafts=st.sampled_from([0, 3]),
    fault=st.tuples(st.integers(0, 20), st.sampled_from(["launch", "result"])),
)
def test_any_mix_of_kinds_survives_chunking_preemption_and_rollback(
    asked, kinds, overlap, step_tokens, spare_blocks, most_drafts, fault
):
    requests = [request(n, *parts, max_tokens=out) for n, (parts, out) in enumerate(asked)]
    shape = {"groups": groups(4, **kinds), "step_tokens": step_tokens, "most_drafts": most_drafts}
    shape |= {"steps_in_flight": 1 + overlap, "longest_span": 2 * kinds["two_way"]}
    shape |= {"wide_steps": overlap}
    least = Rig(**shape).capacity.blocks_for(max(len(r.prompt) + r.max_tokens for r in requests))
    rig = Rig(overlap=overlap, blocks=least + spare_blocks, **shape)
    for one in requests:
        rig.core.add(one)
    for now in range(21):
        rig.worker.fail_next = fault[1] if now == fault[0] else None
        rig.step()
    rig.worker.fail_next = None
    rig.run()

    rig.assert_all_released()
    windows = kinds["windows"] + (None,) * kinds["recurrent"]
    for one in requests:
        assert rig.tokens(one.id) == expected_tokens(one, windows=windows)
