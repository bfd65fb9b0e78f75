"""Answers in float32, against transformers'."""

import pytest

from mmcore import LLM
from mmcore.plugin import InvalidRequest
from mmcore.testing import (
    check_golden,
    greedy,
    message,
    random_image,
    read_golden,
)
from qwen3_vl_reference import EXPERTS, TINY, TINY_MOE, Reference, write_checkpoint


@pytest.fixture(scope="module")
def engine():
    return LLM(TINY, dtype="float32")


@pytest.fixture(scope="module")
def reference():
    return Reference(TINY)


def assert_equal(engine, cases):
    return check_golden(engine, cases, tolerance=2e-4)


def test_goldens_in_one_batch(engine):
    assert_equal(engine, read_golden(TINY / "golden.json"))


@pytest.mark.parametrize("tokens", [pytest.param(1, marks=pytest.mark.slow), 13])
def test_chunks_may_end_anywhere_in_an_image(tokens):
    chunked = LLM(TINY, dtype="float32", max_num_batched_tokens=tokens)

    assert_equal(chunked, read_golden(TINY / "golden.json")[-2:])


def test_odd_sizes(engine, reference):
    sizes = [(1, 1), (17, 95), (24, 40), (333, 5), (3000, 16), (161, 159)]

    assert_equal(
        engine, [reference.case(s, [message("user", random_image(1, s), "fox?")], 4) for s in sizes]
    )


def test_a_cached_prefix_keeps_its_images_positions(engine, reference):
    first = message(
        "user",
        random_image(2, (200, 90)),
        "and",
        random_image(3, (70, 150)),
        "the quick brown fox?",
    )
    chats = [
        [first],
        [
            first,
            message("assistant", "the lazy dog " * 9),
            message("user", random_image(4), "this?"),
        ],
        [
            message("user", random_image(2, (200, 90)), "or")
        ],  # its cached blocks end inside the image
    ]

    results = [assert_equal(engine, [reference.case(i, c, 6)])[0] for i, c in enumerate(chats)]

    assert [result.num_cached_tokens > 0 for result in results] == [False, True, True]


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
    case = Reference(folder).case(
        "two", [message("user", random_image(1), random_image(2, (50, 130)), "fox?")], 4
    )

    assert_equal(LLM(folder, dtype="float32"), [case])


@pytest.mark.parametrize("chunk", [None, 13])
def test_goldens_with_experts(chunk):
    engine = LLM(TINY_MOE, dtype="float32", max_num_batched_tokens=chunk)

    assert_equal(engine, read_golden(TINY_MOE / "golden.json"))


@pytest.mark.parametrize(
    "changes",
    [
        {"text": EXPERTS, "published": False},
        {"text": EXPERTS | {"decoder_sparse_step": 2}, "tie_word_embeddings": True},
    ],
    ids=["as transformers saves them", "in every second layer"],
)
def test_other_experts(tmp_path, changes):
    folder = write_checkpoint(tmp_path, **changes)
    case = Reference(folder).case("one", [message("user", random_image(1), "fox?")], 4)

    assert_equal(LLM(folder, dtype="float32"), [case])


def test_a_raw_prompt_marks_its_image_as_in_vllm(engine, reference):
    case = reference.case("raw", [message("user", random_image(), "fox?")], 4)
    prompt = (
        "<|im_start|>user\n<|vision_start|><|image_pad|><|vision_end|>fox?<|im_end|>\n"
        "<|im_start|>assistant\n"
    )

    [result] = engine.generate(
        {"prompt": prompt, "multi_modal_data": {"image": random_image()}}, greedy(4)
    )

    assert result.outputs[0].token_ids == case["output_token_ids"]


def test_a_videos_marker_includes_the_tokens_around_it(engine):
    prompt = {"prompt": "<|video_pad|>", "multi_modal_data": {"video": [random_image()]}}

    with pytest.raises(InvalidRequest, match=r"Write <\|vision_start\|><\|video_pad"):
        engine.generate(prompt)
