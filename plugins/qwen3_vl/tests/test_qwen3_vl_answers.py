"""Answers in float32, against transformers'."""

from pathlib import Path

import pytest

from mmcore import LLM
from mmcore.engine.request_state import RequestState
from mmcore.plugin import InvalidRequest
from mmcore.worker.encoder import PieceStore
from support.chats import greedy, logprobs_of, picture, say, user
from support.families import assert_goldens_pass, golden_cases
from support.qwen3_vl import Reference, write_checkpoint
from support.serving import serving

TINY = Path(__file__).parent / "data/tiny"
TOLERANCE = 2e-4


@pytest.fixture(scope="module")
def engine():
    return LLM(TINY, dtype="float32")


@pytest.fixture(scope="module")
def reference():
    return Reference(TINY)


def assert_equal(engine, cases):
    params = [greedy(len(case["output_token_ids"]), logprobs=0) for case in cases]
    results = engine.chat([case["messages"] for case in cases], params, use_tqdm=False)
    for case, result in zip(cases, results, strict=True):
        [answer] = result.outputs
        assert result.prompt_token_ids == case["prompt_token_ids"], case["name"]
        assert answer.token_ids == case["output_token_ids"], (case["name"], result.error)
        assert logprobs_of(answer) == pytest.approx(case["output_logprobs"], abs=TOLERANCE)
    return results


def test_goldens_in_one_batch_with_a_captured_decode_step(engine):
    assert engine._frontend.worker.graphs["decode"] == "captured"
    assert_equal(engine, golden_cases(TINY / "golden.json"))


@pytest.mark.parametrize("tokens", [pytest.param(1, marks=pytest.mark.slow), 13])
def test_chunks_may_end_anywhere_in_an_image(tokens):
    chunked = LLM(TINY, dtype="float32", max_num_batched_tokens=tokens)

    assert_equal(chunked, golden_cases(TINY / "golden.json")[-2:])


def test_odd_sizes(engine, reference):
    sizes = [(1, 1), (17, 95), (24, 40), (333, 5), (3000, 16), (161, 159)]

    assert_equal(engine, [reference.case(s, [user(picture(1, s), "fox?")], 4) for s in sizes])


def test_a_cached_prefix_keeps_its_images_positions(engine, reference):
    first = user(picture(2, (200, 90)), "and", picture(3, (70, 150)), "the quick brown fox?")
    chats = [
        [first],
        [first, say("assistant", "the lazy dog " * 9), user(picture(4), "this?")],
        [user(picture(2, (200, 90)), "or")],  # its cached blocks end inside the image
    ]

    results = [assert_equal(engine, [reference.case(i, c, 6)])[0] for i, c in enumerate(chats)]

    assert [result.num_cached_tokens > 0 for result in results] == [False, True, True]


def test_a_preempted_request_is_recomputed_at_the_same_positions(reference, monkeypatch):
    cases = [reference.case(n, [user(picture(n, (96, 80)), "fox?")], 30) for n in range(2)]
    small = LLM(TINY, dtype="float32", num_gpu_blocks_override=5)
    begin, restarts = RequestState.begin, []

    def watched(progress, *arguments):
        restarts.append(progress.generated)
        begin(progress, *arguments)

    monkeypatch.setattr(RequestState, "begin", watched)
    assert_equal(small, cases)
    assert any(restarts)


@pytest.mark.slow
@pytest.mark.parametrize(
    "changes",
    [
        {"tie_word_embeddings": True, "text": {"head_dim": 128, "rope_parameters": None}},
        {"vision": {"hidden_size": 144, "deepstack_visual_indexes": [3, 0, 1]}},
        {"vision": {"deepstack_visual_indexes": []}, "text": {"attention_bias": True}},
        {
            "vision": {"spatial_merge_size": 3, "temporal_patch_size": 1},
            "images": {"merge_size": 3, "temporal_patch_size": 1},
        },
    ],
    ids=["tied, published heads", "heads of 72, unordered taps", "no taps", "merge of 3"],
)
def test_other_shapes(tmp_path, changes):
    folder = write_checkpoint(tmp_path, **changes)
    case = Reference(folder).case("two", [user(picture(1), picture(2, (50, 130)), "fox?")], 4)

    assert_equal(LLM(folder, dtype="float32"), [case])


def test_a_raw_prompt_marks_its_image_as_in_vllm(engine, reference):
    case = reference.case("raw", [user(picture(), "fox?")], 4)
    prompt = (
        "<|im_start|>user\n<|vision_start|><|image_pad|><|vision_end|>fox?<|im_end|>\n"
        "<|im_start|>assistant\n"
    )

    [result] = engine.generate(
        {"prompt": prompt, "multi_modal_data": {"image": picture()}}, greedy(4)
    )

    assert result.outputs[0].token_ids == case["output_token_ids"]


def test_a_cpu_does_not_wait_for_the_largest_piece_at_start_up(monkeypatch):
    monkeypatch.setattr("mmcore.worker.profile._CPU_ENCODER_SECONDS", 0)
    monkeypatch.setattr("mmcore.worker.model_runner._SLICE_SECONDS", 0)
    store, stored = PieceStore._store, []

    def watched(pieces, job, outputs):
        stored.extend(map(len, outputs))
        store(pieces, job, outputs)

    monkeypatch.setattr(PieceStore, "_store", watched)
    started = LLM(TINY, dtype="float32")

    assert stored == [4]  # the rows of the smallest image
    assert_equal(started, golden_cases(TINY / "golden.json")[1:2])


def test_video_is_refused(engine):
    with pytest.raises(InvalidRequest, match="video_url"):
        engine.chat([user({"type": "video_url", "video_url": {"url": "data:video/mp4;base64,"}})])
    with pytest.raises(InvalidRequest, match=r'must be \{"image"'):
        engine.generate({"prompt": "<|video_pad|>", "multi_modal_data": {"video": [picture()]}})


@pytest.mark.slow
def test_the_server_answers_the_goldens():
    with serving(str(TINY), "--dtype", "float32") as server:
        assert_goldens_pass(server, golden_cases(TINY / "golden.json"))
