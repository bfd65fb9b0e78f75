"""In float32, nothing but the request decides its tokens."""

from dataclasses import replace

import pytest

from mmcore import LLM
from mmcore.tokenizing.base import ChatOptions
from support.chats import greedy, logprobs_of, picture, say, user

SAMPLED = {
    "temperature": 0.9,
    "top_p": 0.9,
    "seed": 3,
    "repetition_penalty": 1.2,
    "frequency_penalty": 0.3,
}
CHATS = [
    [user("the quick brown fox")],
    [user(picture(1), "what is this?")],
    [user(picture(1), "what is in this picture?")],
    [user(picture(2), "what is this?")],
    [user("a", picture(2, (20, 99)), picture(1, (99, 20)))],
    [
        user(picture(3, (99, 30)), "fox?"),
        say("assistant", "dog"),
        user(picture(3, (99, 30)), "why?"),
    ],
] * 2
PARAMS = [greedy(70, logprobs=0)] * 6 + [greedy(70, logprobs=0, **SAMPLED)] * 6


@pytest.fixture(scope="module")
def alone(vision_model):
    """Each request on an engine that has seen nothing else."""
    plain = {"dtype": "float32", "enforce_eager": True, "enable_prefix_caching": False}
    return [
        LLM(vision_model, **plain).chat(*job)[0].outputs[0]
        for job in zip(CHATS, PARAMS, strict=True)
    ]


def assert_same(results, alone, tolerance=0.0):
    assert [result.outputs[0].token_ids for result in results] == [a.token_ids for a in alone]
    for result, expected in zip(results, alone, strict=True):
        assert logprobs_of(result.outputs[0]) == pytest.approx(
            logprobs_of(expected), abs=tolerance, rel=0
        )


@pytest.mark.parametrize("chunk", [1, 7, 32, 61, 512])
def test_in_a_mixed_batch_at_any_chunk_size(vision_model, alone, chunk):
    llm = LLM(vision_model, dtype="float32", max_num_batched_tokens=chunk)

    assert_same(llm.chat(CHATS, PARAMS), alone)


def test_from_the_prefix_cache(vision_model, alone):
    llm = LLM(vision_model, dtype="float32")
    llm.chat(CHATS, PARAMS)

    results = llm.chat(CHATS, PARAMS)

    assert [r.num_cached_tokens for r in results] == [
        (len(r.prompt_token_ids) - 1) // 32 * 32 for r in results
    ]
    assert_same(results, alone)


def test_from_the_piece_cache(vision_model, alone):
    llm = LLM(vision_model, dtype="float32", enable_prefix_caching=False)
    llm.chat(CHATS, PARAMS)
    llm.llm_engine._steps.core._runner.encoder._encoder = None  # so nothing can be encoded again

    assert_same(llm.chat(CHATS, PARAMS), alone)


@pytest.mark.parametrize("prefix_caching", [True, False])
@pytest.mark.parametrize("overlap", [False, True])
def test_after_preemption_and_with_a_step_in_flight(vision_model, alone, prefix_caching, overlap):
    llm = LLM(
        vision_model,
        dtype="float32",
        num_gpu_blocks_override=12,
        speculative_config="none",  # or an answer might end before the cache is full
        enable_prefix_caching=prefix_caching,
    )
    core = llm.llm_engine._steps.core
    core._overlap = overlap

    assert_same(llm.chat(CHATS, PARAMS), alone)
    assert core.scheduler.preemptions > 0


def test_after_failed_steps(vision_model, alone, monkeypatch):
    llm = LLM(vision_model, dtype="float32", max_num_batched_tokens=50)
    runner, calls = llm.llm_engine._steps.core._runner, iter(range(10**6))
    launch = runner.launch

    def fail_at_times(plan):
        launched = launch(plan)
        if next(calls) % 9 == 3:
            raise RuntimeError("a passing fault")
        return launched

    monkeypatch.setattr(runner, "launch", fail_at_times)

    assert_same(llm.chat(CHATS, PARAMS), alone)


def test_when_resumed_from_its_tokens(vision_model, alone):
    engine = LLM(vision_model, dtype="float32").llm_engine
    prompt = engine._frontend.prompts.from_messages(CHATS[7], ChatOptions())
    _, [request] = engine._frontend.prepare(prompt, PARAMS[7])
    engine._steps.core.scheduler.add(replace(request, output=alone[7].token_ids[:20]))

    rest = []
    while engine._steps.core.busy:
        rest += [token for output in engine._steps.core.step() for token in output.token_ids]

    assert rest == alone[7].token_ids[20:]


def test_on_the_reference_back_end(vision_model, alone, monkeypatch):
    monkeypatch.setenv("MMCORE_CPU_ISA", "reference")
    llm = LLM(vision_model, dtype="float32", max_num_batched_tokens=61)

    assert_same(llm.chat(CHATS, PARAMS), alone, tolerance=1e-4)
