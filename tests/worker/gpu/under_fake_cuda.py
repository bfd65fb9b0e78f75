"""The GPU's host code on fake CUDA tensors. test_fake_cuda.py runs this in a process of its own."""

import pytest
import torch

from mmcore import LLM
from mmcore.step import Phase
from mmcore_kernels import CaptureError
from mmcore_kernels.capture_safety import CaptureSafety, upload
from qwen3_5_checkpoints import write_checkpoint
from support import pretend_cuda
from support.adapters import check_cases
from support.chats import greedy, logprobs_of, picture, user
from support.gpu_adapted import quantised_model_and_cases
from support.gpu_goldens import (
    FAMILIES,
    assert_answers,
    capture_few_shapes,
    checkpoint_and_cases,
    expected_graphs,
)
from support.pretend_cuda import CUDA, counts

SETTINGS = {"dtype": "float32", "max_num_seqs": 4, "max_num_batched_tokens": 512}


def decodes(chunk):
    return chunk.phase is Phase.DECODE


@pytest.fixture(scope="module")
def device():
    transformers_sees = torch.cuda.is_available
    mode = pretend_cuda.install()
    pretended = torch.cuda.is_available

    def start(folder, **settings):
        torch.cuda.is_available = pretended
        try:
            with mode:
                llm = LLM(folder, **SETTINGS, **settings)
        finally:
            torch.cuda.is_available = transformers_sees
        runner = llm.llm_engine._steps.core._runner
        launch = runner.launch

        def without_waiting(plan):
            with mode:  # which waits, but only when an adapter enters a slot
                runner._adapters.load(plan)
            counts.clear()
            if plan.draft_rows or any(len(c.token_ids) > 1 for c in plan.chunks if decodes(c)):
                with mode:  # checking drafts needs their values
                    return launch(plan)
            with mode, CaptureSafety(CUDA):
                step = launch(plan)
            assert counts["reads"] <= 1 and not counts["waits"]
            return step

        runner.launch = without_waiting
        return llm

    torch.cuda.is_available = transformers_sees
    start.mode = mode
    return start


@pytest.mark.parametrize("family", FAMILIES)
def test_goldens_pass_with_no_mix_up_no_wait_and_one_read_a_step(
    device, family, tmp_path, monkeypatch, caplog
):
    folder, cases = checkpoint_and_cases(family, tmp_path, few=True)
    capture_few_shapes(monkeypatch)
    llm = device(folder, speculative_config="none")

    assert llm._frontend.worker_info.asynchronous
    assert llm._frontend.worker_info.graphs == expected_graphs(family, mixed=True), caplog.text
    assert_answers(llm, cases)
    assert "failed" not in caplog.text


@pytest.mark.parametrize("family", ["qwen3_5_moe", "mllama"])
def test_drafts_are_made_and_checked_in_graphs(device, family, tmp_path, monkeypatch, caplog):
    folder, cases = checkpoint_and_cases(family, tmp_path, few=True)
    capture_few_shapes(monkeypatch)
    llm = device(folder, speculative_config={"method": "self", "adaptive": False})

    assert_answers(llm, cases)
    counted = llm.llm_engine._steps.core.scheduler.drafts
    assert 0 < counted.accepted_tokens < counted.draft_tokens
    assert "failed" not in caplog.text


def test_a_multi_token_head_stores_its_keys_with_no_wait(device, tmp_path, caplog):
    """The long prompt takes two steps. Steps overlap until only the longer answer is left."""
    folder = write_checkpoint(tmp_path, head=True)
    chats = [[user(picture(1), "the quick brown fox " * 60)], [user("a dog")]]
    params, config = [greedy(40), greedy(8)], {"method": ["mtp"], "disable_by_batch_size": 1}
    llm = device(folder, speculative_config=config | {"adaptive": False})

    results, expected = llm.chat(chats, params), LLM(folder, **SETTINGS).chat(chats, params)

    assert [r.outputs[0].token_ids for r in results] == [r.outputs[0].token_ids for r in expected]
    drafts = llm.llm_engine._steps.core.scheduler.drafts
    assert 0 < drafts.accepted_tokens < drafts.draft_tokens
    assert len(results[0].prompt_token_ids) > 512 and "failed" not in caplog.text


def test_adapters_run_on_a_quantised_model_with_no_wait(device, tmp_path, caplog):
    folder, cases = quantised_model_and_cases(tmp_path)
    llm = device(folder, enable_lora=True)

    check_cases(llm, cases, tolerance=0.002)
    assert llm._frontend.worker_info.graphs == expected_graphs("smolvlm", mixed=True), caplog.text
    assert "failed" not in caplog.text


def test_every_sampling_option_answers_as_on_a_cpu(device, vision_model, llm, caplog):
    params = [
        greedy(9, logprobs=2, temperature=0.9, top_p=0.8, seed=1, repetition_penalty=1.3),
        greedy(5, logprobs=0, prompt_logprobs=1, logit_bias={7: 2}),
        greedy(12, logprobs=2, temperature=1, top_k=9, min_p=0.1, seed=2, frequency_penalty=1),
        greedy(9, logprobs=1, allowed_token_ids=[2, 70, 80], min_tokens=4, presence_penalty=2),
    ] * 2
    chats = [[user(*[picture(n)] * (n % 2), "fox " * (n + 1))] for n in range(8)]

    results = device(vision_model).chat(chats, params)

    for ours, expected in zip(results, llm.chat(chats, params), strict=True):
        assert ours.outputs[0].token_ids == expected.outputs[0].token_ids
        assert logprobs_of(ours.outputs[0]) == pytest.approx(logprobs_of(expected.outputs[0]))
        assert ours.prompt_logprobs == expected.prompt_logprobs
    assert "failed" not in caplog.text


@pytest.mark.parametrize("value", [torch.nan, -torch.inf])
def test_rows_that_are_not_finite_fail_their_request_and_are_not_kept(
    device, vision_model, llm, value
):
    own, chat = device(vision_model), [user(picture(5), "fox")]
    pieces = own.llm_engine._steps.core._runner.encoder
    encoder = pieces._encoder

    def overflowing(pixels):
        rows = yield from encoder(pixels)
        rows[-1][-1:, -1] = value
        return rows

    pieces._encoder = overflowing
    failed, text = own.chat([chat, [user("fox")]], greedy())
    assert "not finite" in failed.error and text.error is None
    assert not pieces.encoded

    pieces._encoder = encoder
    assert own.chat(chat, greedy())[0].outputs == llm.chat(chat, greedy())[0].outputs


@pytest.mark.parametrize(
    ("operation", "fault"),
    [
        (lambda x: x.sum().item(), "reads"),
        (lambda x: x.cpu(), "reads"),
        (lambda x: torch.empty(3).copy_(x), "reads"),
        (lambda x: torch.where(x > 0), "shape"),
        (lambda x: x.repeat_interleave(x.long()), "shape"),
        (lambda x: x.index_put_((x > 0,), x), "shape"),
        (lambda x: torch.tensor([1.0], device=x.device), "pageable"),
        (lambda x: torch.ones(3).to(x.device, non_blocking=True), "pageable"),
        (lambda x: x.copy_(torch.ones(3).pin_memory()), "waits"),
    ],
)
@pytest.mark.parametrize("inference", [False, True])
def test_the_check_names_the_line_that_would_wait(device, operation, fault, inference):
    with torch.inference_mode(inference), device.mode, CaptureSafety(CUDA):
        x = upload(torch.ones(3), CUDA) * int(torch.ones(1).sum())  # the host's own are harmless
        line = operation.__code__.co_firstlineno
        with pytest.raises(CaptureError, match=f"under_fake_cuda.py:{line} .*{fault}"):
            operation(x)


def test_a_mix_up_is_seen(device):
    with device.mode, pytest.raises(RuntimeError, match="same device"):
        torch.ones(2, device=CUDA) + torch.ones(2)
