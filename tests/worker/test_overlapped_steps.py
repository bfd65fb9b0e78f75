"""All of a GPU's ways at once on a CPU, where a row's result is the same in any batch.

Steps overlap and are paced, prefills replay with padding, the batch is sampled at once, and each
replay spoils the result of the one before. The reference is an eager engine with none of that.
"""

from dataclasses import replace
from functools import partial
from itertools import count
from types import SimpleNamespace

import pytest
import torch

from mmcore import LLM, SamplingParams, StructuredOutputsParams
from mmcore.grammar.masks import Masks
from mmcore.step import IN_FLIGHT
from mmcore.worker import capture, startup
from mmcore.worker.graphs import DecodeGraphs
from mmcore.worker.in_flight import SampledTokens
from mmcore.worker.sampler import Sampler
from qwen3_5_checkpoints import write_checkpoint
from support.chats import logprobs_of, picture
from support.gpu_goldens import checkpoint_and_cases

SETTINGS = {"dtype": "float32", "device": "cpu", "max_num_seqs": 4, "max_model_len": 192}
PLAIN = {"speculative_config": "none"}


def spoiling_earlier_results(capture_graph):
    results = []

    def capture(function, rows):
        graph = capture_graph(function, rows)

        def replay(rows):
            while results:
                results.pop().fill_(torch.nan)
            results.append(graph.replay(rows).clone())
            return results[0]

        return SimpleNamespace(replay=replay)

    return capture


@pytest.fixture
def like_a_gpu(monkeypatch):
    plan_memory, capture_graphs = startup.plan_memory, startup.capture_graphs

    def plan_wide(args, measured, usable, wanted, *rest):
        wanted = replace(wanted, steps_in_flight=2, wide_steps=True)
        return plan_memory(args, measured, usable, wanted, *rest)

    def capture_shared(family, model, kernels, *rest, **options):
        with monkeypatch.context() as patch:
            patch.setattr(kernels, "capture", spoiling_earlier_results(kernels.capture))
            return capture_graphs(family, model, kernels, *rest, **options)

    def start(folder, **settings):
        with monkeypatch.context() as patch:
            patch.setenv("MMCORE_CPU_MIXED_GRAPHS", "1")
            patch.setattr(capture, "mixed_sizes", lambda width, rows: [16, 48])
            patch.setattr(startup, "plan_memory", plan_wide)
            patch.setattr(startup, "capture_graphs", capture_shared)
            patch.setattr(startup, "Sampler", partial(Sampler, rows_at_once=64))
            llm = LLM(folder, max_num_batched_tokens=64, **SETTINGS, **settings)
        assert llm._frontend.worker_info.graphs["mixed"] == "captured"
        core = llm.llm_engine._steps.core
        core._overlap, core.scheduler._head_start = True, None
        return llm

    return start


def answers(llm, requests):
    """Requests come a few steps apart. Each has a twin that is aborted in mid-answer."""
    engine, finished = llm.llm_engine, {}
    for number in count():
        turn, rest = divmod(number, 3)
        if turn < len(requests) and not rest:
            engine.add_request(str(turn), *requests[turn])
            engine.add_request(f"twin {turn}", *requests[turn])
        if not engine.has_unfinished_requests() and turn >= len(requests):
            break
        for result in engine.step():
            [answer] = result.outputs
            assert result.error is None
            if result.finished:
                finished[result.request_id] = answer.token_ids, logprobs_of(answer)
            elif "twin" in result.request_id and len(answer.token_ids) > 4:
                engine.abort_request(result.request_id)
    return [finished[str(turn)] for turn in range(len(requests))]


def requests_for(llm):
    long = partial(SamplingParams, seed=1, max_tokens=100, ignore_eos=True, logprobs=0)
    params = [
        long(top_p=0.9, repetition_penalty=1.5),
        long(temperature=0),
        long(top_k=9, presence_penalty=2, min_tokens=9),
        long(temperature=0, frequency_penalty=1),
    ]
    requests, marker = [], llm._frontend.family.claim.image_marker
    for number, own in enumerate(params):
        prompt = {"prompt": "the quick brown fox " * (1 + number)}
        if number % 2:
            prompt["prompt"] += marker + " fox?"
            prompt["multi_modal_data"] = {"image": picture(number, (60, 60))}
        requests.append((prompt, own))
    return requests


def failing_now_and_then(llm, monkeypatch):
    """After the step has written its keys, states and counts."""
    runner, steps = llm.llm_engine._steps.core._runner, count(1)
    launch = runner.launch

    def launch_and_fail(plan):
        step = launch(plan)
        if next(steps) % 23 == 0 and len(plan.chunks) > 1:
            raise RuntimeError("a passing fault")
        return step

    monkeypatch.setattr(runner, "launch", launch_and_fail)


@pytest.mark.parametrize("family", ["qwen3_5_moe", "qwen3_vl", "gemma4_dense"])
def test_preemption_aborts_and_failed_steps_change_no_answer(
    like_a_gpu, family, tmp_path, monkeypatch
):
    folder, _ = checkpoint_and_cases(family, tmp_path)
    plain = LLM(folder, enforce_eager=True, **SETTINGS, **PLAIN)
    requests, capacity = requests_for(plain), plain._frontend.worker_info.capacity
    blocks = 2 * replace(capacity, steps_in_flight=2).blocks_for(128)
    llm = like_a_gpu(folder, num_gpu_blocks_override=blocks, **PLAIN)
    failing_now_and_then(llm, monkeypatch)

    assert answers(llm, requests) == answers(plain, requests)
    assert llm.llm_engine._steps.core.scheduler.preemptions


@pytest.mark.parametrize("method", ["mtp", "self"])
def test_drafts_read_each_graphs_result_before_the_next_replay(like_a_gpu, method, tmp_path):
    folder = write_checkpoint(tmp_path, head=True)
    plain = LLM(folder, enforce_eager=True, **SETTINGS, **PLAIN)
    requests = requests_for(plain)
    llm = like_a_gpu(folder, speculative_config={"method": [method], "adaptive": False})

    assert answers(llm, requests) == answers(plain, requests)
    drafts = llm.llm_engine._steps.core.scheduler.drafts
    assert 0 < drafts.accepted_tokens < drafts.draft_tokens


def test_a_grammar_waits_for_its_token_only_once_the_model_is_queued(
    like_a_gpu, text_model, monkeypatch
):
    llm, events = like_a_gpu(text_model, **PLAIN), []
    core = llm.llm_engine._steps.core
    core.before_launch = lambda *_: events.append(core._plans[-1].chunks[0].token_ids[-1])
    for owner, name in (DecodeGraphs, "replay"), (SampledTokens, "read"), (Masks, "allowed"):
        call = getattr(owner, name)

        def noted(*arguments, name=name, call=call, **options):
            events.append(name)
            return call(*arguments, **options)

        monkeypatch.setattr(owner, name, noted)
    letters = StructuredOutputsParams(regex="[a-z]{99}")

    llm.generate("the", SamplingParams(max_tokens=5, structured_outputs=letters))

    assert events[2:] == [IN_FLIGHT, "replay", "read", "allowed"] * 4
