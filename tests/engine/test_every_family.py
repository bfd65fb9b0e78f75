"""All that the engine offers, on each family whose layers differ from Llama's, in float32.

tests/processes/distributed/test_tensor_parallel.py runs the same goldens on several ranks.
"""

from concurrent.futures import ThreadPoolExecutor
from itertools import count

import numpy as np
import pytest

from mmcore import LLM
from mmcore.step import Interrupted
from mmcore.testing import check_golden, read_golden
from mmcore.worker.model_runner import ModelRunner
from support.chats import greedy, logprobs_of
from support.faults import Stream, children, restarts
from support.gpu_goldens import PLUGINS, VARIED
from support.serving import serving, wait_until

QUICK = ("qwen3_5_moe", "gemma4_small", "gemma4_experts")
TOLERANCE = 5e-4


@pytest.fixture(
    params=[
        name if name in QUICK else pytest.param(name, marks=pytest.mark.slow) for name in VARIED
    ]
)
def golden(request):
    return PLUGINS / VARIED[request.param]


def engine(golden, **settings):
    return LLM(str(golden.parent), **{"dtype": "float32", "max_num_seqs": 16, **settings})


def scheduler_of(llm):
    return llm.llm_engine._steps.core.scheduler


def answers(llm, cases, tokens=12):
    results = llm.chat([c["messages"] for c in cases], greedy(tokens, logprobs=0), use_tqdm=False)
    return [(result.outputs[0].token_ids, logprobs_of(result.outputs[0])) for result in results]


@pytest.mark.parametrize("tokens", [pytest.param(1, marks=pytest.mark.slow), 13, 100])
def test_any_chunk_size(golden, tokens):
    llm = engine(golden, max_num_batched_tokens=tokens)

    check_golden(llm, read_golden(golden), tolerance=TOLERANCE)
    assert llm._frontend.worker_info.graphs["decode"] == "captured"


def test_from_the_prefix_cache(golden):
    llm, cases = engine(golden), read_golden(golden)
    check_golden(llm, cases, tolerance=TOLERANCE)

    again = check_golden(llm, cases, tolerance=TOLERANCE)

    assert max(result.num_cached_tokens for result in again) >= 96
    assert all(len(result.prompt_token_ids) - result.num_cached_tokens <= 40 for result in again)


@pytest.mark.parametrize("prefix_caching", [True, False])
def test_after_preemption(golden, prefix_caching):
    cases, tokens = read_golden(golden), 160
    roomy = engine(golden, max_num_batched_tokens=32)
    expected = answers(roomy, cases, tokens)
    longest = max(len(case["prompt_token_ids"]) for case in cases) + tokens
    capacity = roomy._frontend.worker_info.capacity
    blocks = max(capacity.blocks_for(longest), 2 * capacity.blocks_for(96))
    small = {"num_gpu_blocks_override": blocks, "max_num_batched_tokens": 32}
    small["speculative_config"] = "none"  # the preemptions below count on one step for each token
    tight = engine(golden, **small, enable_prefix_caching=prefix_caching)
    scheduler, steps = scheduler_of(tight), count()
    plan = scheduler.plan

    def preempt_now_and_then(only, drafts):
        """A full cache preempts only answers, and under small windows it may never fill."""
        if next(steps) in range(3, 300, 19) and scheduler.callers.with_running:
            scheduler._slots._displace(next(iter(scheduler.callers.with_running)))
        return plan(only, drafts=drafts)

    scheduler.plan = preempt_now_and_then

    assert answers(tight, cases, tokens) == expected
    assert scheduler.preemptions >= 10
    for case, (ids, _) in zip(cases, expected, strict=True):
        assert ids[: len(case["output_token_ids"])] == case["output_token_ids"]


@pytest.mark.parametrize("overlap", [False, True])
def test_steps_that_ran_and_were_rolled_back_leave_no_trace(golden, monkeypatch, overlap):
    llm, steps = engine(golden, max_num_batched_tokens=50), []
    llm.llm_engine._steps.core._overlap, run_decoder = overlap, ModelRunner._run_decoder

    def run_and_give_up(runner, step):
        run_decoder(runner, step)
        steps.append(step)
        if len(steps) % 4 == 0 and not step.plan.finish_job:  # or a lone suspect would be failed
            raise RuntimeError("a passing fault") if overlap else Interrupted

    monkeypatch.setattr(ModelRunner, "_run_decoder", run_and_give_up)

    check_golden(llm, read_golden(golden), tolerance=TOLERANCE)
    assert len(steps) >= 20


@pytest.mark.parametrize("settings", [{"quantization": "int8"}, {"dtype": "bfloat16"}], ids=str)
def test_fewer_bits_move_the_scores_a_little_and_alike_in_any_batch(golden, settings):
    cases, exact, rough = read_golden(golden), engine(golden), engine(golden, **settings)
    alone = engine(golden, **settings, enforce_eager=True, max_num_batched_tokens=7)

    def scores(llm):
        results = llm.chat([c["messages"] for c in cases], greedy(1, prompt_logprobs=0))
        pairs = (zip(r.prompt_token_ids[1:], r.prompt_logprobs[1:], strict=True) for r in results)
        return np.array([given[token].logprob for own in pairs for token, given in own if given])

    wanted = scores(exact)
    assert 1e-4 < np.median(np.abs(scores(rough) - wanted)) / wanted.std() < 0.1
    assert answers(rough, cases) == [answers(alone, [case])[0] for case in cases]


@pytest.mark.slow
def test_answers_go_on_after_the_engine_is_killed(golden):
    cases, fields = read_golden(golden)[-3:], {"temperature": 0, "max_tokens": 600}
    with serving(str(golden.parent), "--dtype", "float32") as server, ThreadPoolExecutor() as pool:
        [worker] = children(server, "engine_main")
        streams = [Stream(server, case["messages"], fields) for case in cases]
        wait_until(lambda: all(stream.tokens for stream in streams))
        worker.kill()
        assert any(len(stream.tokens) < 600 for stream in streams)
        for stream in streams:
            stream.join()
        replies = pool.map(lambda case: server.chat(case["messages"], **fields).json(), cases)

        assert [s.tokens for s in streams] == [r["choices"][0]["token_ids"] for r in replies]
        assert restarts(server) == 1
    for case, stream in zip(cases, streams, strict=True):
        assert stream.tokens[: len(case["output_token_ids"])] == case["output_token_ids"]
