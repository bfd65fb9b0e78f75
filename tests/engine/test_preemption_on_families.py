"""Preemption where a request holds more than its text: images to attend to, or their positions."""

import pytest

from generic_checkpoints import save_checkpoint
from generic_recipes import ALSO_SERVED, SERVED
from generic_reference import reference_cases, start
from mllama_answers import TINY as MLLAMA
from mllama_answers import answers, assert_same
from mmcore import LLM, InvalidRequest
from mmcore.engine.request_state import RequestState
from mmcore.testing import check_golden
from qwen3_vl_reference import TINY as QWEN3_VL
from qwen3_vl_reference import Reference
from support.chats import picture, user

# With drafts, an answer might end before the cache is full. tests/speculation preempts those.
IN_STEP = {"speculative_config": "none"}


def test_a_preempted_request_is_recomputed_at_the_same_positions(monkeypatch):
    reference = Reference(QWEN3_VL)
    cases = [reference.case(n, [user(picture(n, (96, 80)), "fox?")], 30) for n in range(2)]
    small = LLM(QWEN3_VL, dtype="float32", num_gpu_blocks_override=5, **IN_STEP)
    begin, restarts = RequestState.begin, []

    def watched(state, *arguments):
        restarts.append(state.generated)
        begin(state, *arguments)

    monkeypatch.setattr(RequestState, "begin", watched)
    check_golden(small, cases, tolerance=2e-4)
    assert any(restarts)


def test_preempted_requests_that_share_an_image_answer_as_they_do_alone():
    engine = LLM(str(MLLAMA), dtype="float32")
    chats = [[user(picture(1), question)] for question in ("What is this?", "Look closely.")]
    capacity = engine._frontend.worker_info.capacity
    # Four one-tile requests start with a block of text each, and cannot all grow to five.
    one_tile = -(-1601 // capacity.groups[1].block_rows)
    blocks, tokens = 4 * (one_tile + 3), 4 * capacity.block_size
    tight = LLM(str(MLLAMA), dtype="float32", num_gpu_blocks_override=blocks, **IN_STEP)

    results = answers(tight, chats * 2, tokens)

    assert tight.llm_engine._steps.core.scheduler.preemptions
    assert_same(results, [answers(engine, chat, tokens)[0] for chat in chats] * 2)


@pytest.mark.parametrize(
    ("kind", "blocks"), [("glm_ocr", 6), pytest.param("gemma3", 11, marks=pytest.mark.slow)]
)
def test_preempted_requests_on_transformers_modules_give_the_same_answers(tmp_path, kind, blocks):
    folder = save_checkpoint(tmp_path, kind, (SERVED | ALSO_SERVED)[kind])
    chats = {str(n): [user(picture(n, (60, 60)), "What?")] for n in range(4)}
    expected = reference_cases(folder, chats, tokens=70)
    tight = start(
        folder,
        model_impl="transformers",
        max_model_len=128,
        num_gpu_blocks_override=blocks,
        **IN_STEP,
    )

    check_golden(tight, expected, tolerance=2e-4)

    assert tight.llm_engine._steps.core.scheduler.preemptions


def test_images_that_the_cache_could_never_hold_are_an_overflow():
    tight = LLM(str(MLLAMA), dtype="float32", num_gpu_blocks_override=500, enforce_eager=True)

    with pytest.raises(InvalidRequest, match="prompt is too long for the KV cache") as refusal:
        tight.chat([user(*(picture(seed, (1100, 1100)) for seed in range(8)))])

    assert refusal.value.code == "context_length_exceeded"
