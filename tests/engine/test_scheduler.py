from dataclasses import replace
from math import inf

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mmcore import SamplingParams
from mmcore.step import ChunkResult, Phase, StepResult, image_blocks
from support.rig import ROOMY, Rig
from support.simulation import GLUTTON, POISON, expected_tokens, request

pieces = st.lists(st.sampled_from("abcde"), min_size=1, max_size=3)
prompts = st.lists(
    st.one_of(st.integers(0, 1), st.just(0), st.just(0), pieces), min_size=1, max_size=6
)
jobs = st.fixed_dictionaries(
    {
        "parts": prompts,
        "max_tokens": st.integers(1, 12),
        "stops": st.sampled_from([frozenset(), frozenset([0])]),
        "scored": st.sampled_from([None, None, 0]),
        "arrives": st.integers(0, 12),
        "aborts_after": st.one_of(st.none(), st.none(), st.integers(0, 12)),
        "poison": st.sampled_from([None] * 16 + [POISON, ["poison"], GLUTTON, ["glutton"]]),
        "caller_id": st.sampled_from([None, 0, 0, 1, 2]),
        "isolated_tokens": st.sampled_from([0, 0, 0, 2, 4]),
    }
)


@settings(max_examples=1600)
@given(
    jobs=st.lists(jobs, min_size=1, max_size=8),
    shape=st.fixed_dictionaries(
        {
            "overlap": st.booleans(),
            "prefix_caching": st.booleans(),
            "head_start": st.booleans(),
            "pausable_jobs": st.booleans(),
            "wide_steps": st.booleans(),
            "stages": st.integers(1, 3),
            "regime_lengths": st.sampled_from([(), (), (5,), (3, 9)]),
            "block_size": st.sampled_from([1, 2, 4, 8]),
            "step_tokens": st.sampled_from([1, 2, 5, 64]),
            "sequences": st.sampled_from([1, 3, 8]),
            "piece_budget": st.integers(1, 5),
            "piece_rows": st.sampled_from([6, 8, 64]),
            "windows": st.sampled_from([(None,), (None,), (1,), (3,), (4,), (None, 2), (2, 5)]),
            "max_idle_blocks": st.sampled_from([None, 1, 3]),
            "most_drafts": st.sampled_from([0, 0, 1, 5]),
        }
    ),
    spare_blocks=st.sampled_from([0, 1, 4, 100]),
    cross=st.booleans(),
    urgent=st.sampled_from([-1, 1, 2]),
    paused=st.sets(st.integers(0, 29), max_size=8),
    interrupted=st.sets(st.integers(0, 30), max_size=4),
    fault=st.tuples(st.integers(0, 30), st.sampled_from(["launch", "result"])),
    memory=st.tuples(st.sampled_from([inf, inf, 1, 3]), st.sampled_from([inf, inf, 1, 2])),
)
def test_every_request_finishes_right_and_everything_is_released(
    jobs, shape, spare_blocks, cross, urgent, paused, interrupted, fault, memory
):
    requests = [
        request(
            number,
            *job["parts"],
            *([job["poison"]] if job["poison"] else []),
            max_tokens=job["max_tokens"],
            stop_token_ids=job["stops"],
            seed=number % 2,
            cross=cross,
            caller_id=job["caller_id"],
            priority=-(job["caller_id"] == urgent),
            isolated_tokens=job["isolated_tokens"],
            params=SamplingParams(prompt_logprobs=job["scored"]),
        )
        for number, job in enumerate(jobs)
    ]
    needed = max(
        -(-(len(r.prompt) + r.max_tokens) // shape["block_size"]) * len(shape["windows"])
        + image_blocks(ROOMY.groups, [image.plan for image in r.images])
        for r in requests
    )
    rig = Rig(blocks=needed + spare_blocks, **shape)
    rig.worker.memory = memory
    runs_alone = any(job["poison"] or job["isolated_tokens"] for job in jobs)

    for now in range(31):
        for job, asked in zip(jobs, requests, strict=True):
            if now == job["arrives"]:
                rig.core.add(asked)
            if now - job["arrives"] == job["aborts_after"]:
                rig.scheduler.remove(asked.id)
        rig.scheduler.callers.set_paused(0, now in paused)
        rig.worker.newcomer_waits = now in interrupted and not shape["overlap"]
        # A passing fault while a suspect runs alone would rightly be blamed on it.
        rig.worker.fail_next = fault[1] if now == fault[0] and not runs_alone else None
        rig.step()
    rig.worker.fail_next = None
    rig.run()

    rig.assert_all_released()
    for job, asked in zip(jobs, requests, strict=True):
        updates, tokens = rig.updates[asked.id], rig.tokens(asked.id)
        expected = (
            [None]
            if job["poison"]
            else expected_tokens(asked, shape["regime_lengths"], shape["windows"])
        )
        if job["aborts_after"] is not None:
            assert tokens == expected[: len(tokens)]
            continue
        assert tokens == expected
        assert [bool(u.finish_reason) for u in updates] == [False] * (len(updates) - 1) + [True]
        if job["scored"] is not None and not job["poison"]:
            scored = [scores and scores[0][0] for scores in updates[0].prompt_logprobs]
            assert scored == [None, *asked.prompt[1:]]


def test_text_before_an_image_runs_while_the_image_is_encoded():
    rig = Rig()
    rig.run(request(0, 2, 2, ["a"], 2))

    first = rig.worker.plans[0]
    assert (first.chunks[0].stop, [piece.key for piece in first.job.pieces]) == (3, [b"a"])


def test_an_image_larger_than_the_budget_is_encoded_over_several_steps():
    rig = Rig(piece_budget=2)
    rig.run(request(0, [*"abcde"]))

    assert rig.worker.encodings == [["a", "b"], ["c", "d"], ["e"]]


def test_pieces_are_batched_across_requests_and_encoded_once():
    rig = Rig()
    rig.run(request(0, 2, ["a", "b"]), request(1, 3, ["b", "c"]))
    rig.run(request(2, 4, ["a", "b", "d"]))

    assert rig.worker.encodings == [["a", "b", "c"], ["d"]]


def test_decoding_goes_on_while_a_long_piece_is_encoded():
    rig = Rig(stages=5)
    rig.run(request(0, 2, max_tokens=4), request(1, ["a"]))

    assert all(plan.job and plan.chunks[0].sampling for plan in rig.worker.plans[:4])


def test_requests_take_turns_at_the_encoder_image_by_image():
    rig = Rig(piece_budget=1)
    rig.run(request(0, ["a"], ["b"], ["c"]), request(1, *[2] * 9, ["z"]))

    assert rig.worker.encodings == [["a"], ["z"], ["b"], ["c"]]


@pytest.mark.parametrize(("in_flight", "jobs"), [(1, [*"abcde"]), (2, ["abc", "de"])])
def test_a_gpu_encodes_several_groups_of_frames_at_once(in_flight, jobs):
    rig = Rig(piece_budget=3, piece_rows=64, steps_in_flight=in_flight)
    rig.run(request(0, *([name] for name in "abcde")))

    assert ["".join(job) for job in rig.worker.encodings] == jobs


def test_a_cached_prefix_stops_at_a_different_image():
    rig, text = Rig(), [2] * 4
    for number, name in enumerate("aab"):
        rig.run(request(number, *text, [name], *text, 2, 2))

    assert [rig.updates[number][0].cached_tokens for number in range(3)] == [0, 12, 4]


def test_a_different_salt_shares_no_prefix():
    rig = Rig()
    for number, salt in enumerate(["", "x", "x"]):
        rig.run(request(number, *[2] * 9, cache_salt=salt))

    assert [rig.updates[number][0].cached_tokens for number in range(3)] == [0, 0, 8]


def test_equal_prompts_that_arrive_together_are_computed_once():
    rig = Rig()
    rig.run(*(request(number, *[2] * 9) for number in range(3)))

    assert [rig.updates[number][0].cached_tokens for number in range(3)] == [0, 8, 8]


def test_the_youngest_request_is_preempted_and_resumes():
    rig, both = Rig(blocks=4), [request(0, 2, max_tokens=12), request(1, 3, max_tokens=12)]
    rig.run(*both)

    assert rig.scheduler.preemptions == 1
    assert [rig.tokens(0), rig.tokens(1)] == [expected_tokens(asked) for asked in both]


def test_a_step_is_planned_before_the_last_one_is_read():
    rig = Rig(overlap=True)
    rig.scheduler.add(request(0, 2))

    rig.step()
    rig.step()

    assert (len(rig.worker.plans), len(rig.tokens(0))) == (2, 1)


def test_a_request_resumes_from_its_tokens():
    asked = request(0, 2, ["a"], 3, max_tokens=9, seed=7)
    whole, rig = expected_tokens(asked), Rig()

    rig.run(replace(asked, output=whole[:4]))

    assert rig.tokens(0) == whole[4:]


def test_a_failed_step_publishes_nothing():
    rig = Rig()
    rig.run(request(0, *[2] * 8, POISON))
    rig.run(request(1, *[2] * 9))

    assert "poisoned token" in rig.updates[0][0].error
    assert rig.updates[1][0].cached_tokens == 0


def test_a_step_that_runs_out_of_memory_shrinks_and_later_grows_back():
    rig, asked = Rig(), request(0, *[2] * 20)
    rig.worker.memory = (6, inf)
    rig.run(asked)
    assert (rig.tokens(0), rig.scheduler.step_budget.tokens) == (expected_tokens(asked), 5)

    for number in range(1, 20):
        rig.run(request(number, 2, max_tokens=50))

    assert rig.scheduler.step_budget.tokens == ROOMY.step_tokens


@pytest.mark.parametrize("glutton", [GLUTTON, ["glutton"]])
def test_a_request_that_never_fits_in_memory_does_not_hold_the_others_to_a_crawl(glutton):
    rig = Rig()
    for number in range(4):
        rig.core.add(request(number, number, max_tokens=50))
    rig.step()
    rig.core.add(request(4, 2, 2, glutton))

    for _ in range(70):
        rig.step()

    assert "MemoryError" in rig.updates[4][0].error
    assert [len(rig.tokens(number)) for number in range(4)] == [50] * 4


def test_one_callers_answers_leave_room_for_another_caller():
    rig = Rig(sequences=4)
    rig.run(*(request(number, 2, caller_id=0) for number in range(20)), request(20, 3))

    assert [3] in [chunk.token_ids for chunk in rig.worker.plans[0].chunks]


@pytest.mark.parametrize("overlap", [False, True])
def test_an_isolated_request_is_alone_even_on_a_busy_engine(overlap):
    rig, launches = Rig(overlap=overlap, stages=5), []
    rig.core.before_launch = lambda *launch: launches.append(launch)
    rig.core.add(request(0, 2, ["a"]))
    rig.step()
    before = len(launches)

    rig.run(request(1, 3, isolated_tokens=2))

    assert launches[before : before + 2] == [([1], True)] * 2
    assert [plan.job for plan in rig.worker.plans[before : before + 2]] == [None] * 2
    assert rig.tokens(0) == expected_tokens(request(0, 2, ["a"]))
    assert rig.tokens(1) == expected_tokens(request(1, 3))


@pytest.mark.parametrize(("tokens_so_far", "largest_step"), [(1, 200), (8, 50)])
def test_prefill_is_cut_to_a_slice_of_time_beside_a_running_stream(tokens_so_far, largest_step):
    rig = Rig(context=512, blocks=256, step_tokens=200)
    rig.worker.pace = 50
    stream, long = request(0, 1, 2, max_tokens=30), request(1, *[3] * 300)
    rig.core.add(stream)
    for _ in range(tokens_so_far):
        rig.step()

    rig.run(long)

    assert max(sum(len(c.token_ids) for c in p.chunks) for p in rig.worker.plans) == largest_step
    assert [rig.tokens(0), rig.tokens(1)] == [expected_tokens(stream), expected_tokens(long)]


def test_a_gpu_cuts_only_the_prefill_and_only_beside_another_callers_stream():
    rig = Rig(context=512, blocks=512, step_tokens=200, wide_steps=True)
    rig.worker.pace = 2

    def steps():
        sizes = [sum(len(c.token_ids) for c in plan.chunks) for plan in rig.worker.plans]
        rig.worker.plans.clear()
        return sizes

    rig.run(request(0, 1))
    rig.run(request(1, *[2] * 300))
    assert max(steps()) == 200

    for number in range(2, 8):
        rig.core.add(request(number, 1, max_tokens=40, caller_id=0))
    for _ in range(8):
        rig.step()
    steps()
    rig.run(request(8, *[3] * 20, max_tokens=1))
    assert steps()[:10] == [6 + 2] * 10


def test_a_reused_chunk_bans_stop_tokens_only_until_min_tokens():
    rig, banned = Rig(block_size=32, wide_steps=True, overlap=True), []
    rig.core.before_launch = lambda *_: banned.append(rig.core._plans[-1].chunks[0].sampling.banned)
    stops = frozenset([77])

    rig.run(request(0, 2, max_tokens=12, stop_token_ids=stops, params=SamplingParams(min_tokens=7)))

    assert banned == [(77,)] * 7 + [()] * 5


def test_a_chunk_of_one_token_is_a_prefill_if_the_request_came_with_that_token():
    rig = Rig(step_tokens=4)
    rig.run(request(0, *[2] * 5, max_tokens=2))

    chunks = [(c.phase, len(c.token_ids)) for plan in rig.worker.plans for c in plan.chunks]
    assert chunks == [(Phase.PREFILL, 4), (Phase.PREFILL, 1), (Phase.DECODE, 1)]


@pytest.mark.parametrize(
    ("limits", "last", "reason"),
    [
        ({"max_tokens": 6}, [1, 2, 3], "length"),
        ({"max_tokens": 4}, [1], "length"),
        ({"max_tokens": 9, "stop_token_ids": frozenset([2])}, [1, 2], "stop"),
    ],
)
def test_a_result_of_several_tokens_is_cut_where_the_request_ends(limits, last, reason):
    scheduler = Rig().scheduler
    scheduler.add(request(0, 4, 4, 4, **limits))

    def step(tokens):
        plan, logprobs = scheduler.plan(), [[(token, -1.0, 1)] for token in tokens]
        [output] = scheduler.commit(plan, StepResult([ChunkResult(tokens, logprobs)]))
        return plan.chunks[0], output

    _, first = step([7, 8, 9])
    chunk, second = step([1, 2, 3])

    assert (first.token_ids, first.finish_reason) == ([7, 8, 9], None)
    assert (chunk.phase, chunk.token_ids, len(chunk.cache[0])) == (Phase.DECODE, [7, 8, 9], 2)
    assert (second.token_ids, len(second.logprobs)) == (last, len(last))
    assert (second.finish_reason, len(scheduler)) == (reason, 0)
