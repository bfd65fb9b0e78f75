"""SmolVLM2's videos against transformers, on generated weights and on real ones."""

import numpy as np
import pytest
from num2words import num2words

from mmcore import LLM
from mmcore.plugin import InvalidRequest, VideoInfo, VideoOptions
from mmcore.testing import (
    BoundPlugin,
    TransformersReference,
    check_golden,
    greedy,
    logprobs_of,
    message,
    random_image,
    random_video,
    transformers_answer,
)
from mmcore_smolvlm.numerals import in_words
from smolvlm_reference import VIDEO, photo, write_checkpoint, write_video_checkpoint


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return write_video_checkpoint(tmp_path_factory.mktemp("smolvlm2"))


@pytest.fixture(scope="module")
def reference(checkpoint):
    return TransformersReference(checkpoint)


@pytest.fixture(scope="module")
def llm(checkpoint):
    return LLM(checkpoint, dtype="float32", max_num_batched_tokens=29)


def test_generated_weights_equal_transformers_in_chunks_and_from_the_cache(llm, reference):
    clip, other = random_video(1), random_video(2, (37, 120), 5)
    chats = {
        "one video": [message("user", clip, "What happens?")],
        "one frame": [message("user", "Look: ", random_video(frames=1))],
        "over an hour": [message("user", random_video(frames=40, rate=0.01), "\nWell?")],
        "two and an image": [message("user", clip, other, random_image(), "Compare.")],
        "by rate": [message("user", random_video(frames=30, rate=10, fps=1.5))],
        "by count": [message("user", random_video(frames=30, num_frames=3))],
        "several turns": [
            message("system", "Be brief."),
            message("user", random_image(), "What is this?"),
            message("assistant", "A photo."),
            message("user", "And this? ", other),
        ],
        "a second question": [message("user", clip, "And then?")],
    }
    *cases, second = (reference.case(name, chat, 3) for name, chat in chats.items())

    check_golden(llm, cases, tolerance=2e-4)
    [result] = check_golden(llm, [second], tolerance=2e-4)

    assert result.num_cached_tokens > 4 * 16


def test_num_frames_is_taken_from_a_short_video_too(checkpoint):
    video = VideoInfo(width=64, height=48, frames=31, fps=30)

    frames = BoundPlugin(checkpoint).sample_frames(video, VideoOptions(num_frames=4))

    assert frames == [0, 10, 20, 30]


def test_counts_are_in_the_processors_words():
    numbers = [*range(1, 1300), 2000, 4096, 21_001, 100_100, 999_999]

    assert [*map(in_words, numbers)] == [*map(num2words, numbers)]


def test_the_marker_is_text_in_a_prompt_without_a_video(llm, reference):
    prompt = "What is the <video> tag?"

    [result] = llm.generate(prompt, greedy(1))

    assert result.prompt_token_ids == reference.processor.tokenizer.encode(prompt)


def test_the_first_smolvlm_takes_no_video(tmp_path):
    with pytest.raises(InvalidRequest, match="takes no video"):
        LLM(write_checkpoint(tmp_path)).chat([message("user", random_video())])


@pytest.mark.slow
def test_real_weights_equal_transformers_in_float32():
    cat = np.asarray(photo("chelsea.png"))
    pan = np.stack([cat[30:270, left : left + 320] for left in range(0, 120, 4)])
    video = {"type": "video", "video": (pan, {"total_num_frames": 30, "fps": 10, "duration": 3})}
    chats = [
        [message("user", video, "Describe this video.")],
        [message("user", video, photo("coffee.png"), "How does the photo differ from the video?")],
    ]
    settings = {"mm_processor_kwargs": {"do_image_splitting": False}}
    llm = LLM(VIDEO, dtype="float32", **settings)  # first, since it downloads the weights
    reference = TransformersReference(BoundPlugin(VIDEO).checkpoint.folder, **settings)

    results = llm.chat(chats, greedy(24, logprobs=0))

    for chat, result in zip(chats, results, strict=True):
        inputs = reference.inputs(chat)
        ids, logprobs = transformers_answer(reference.model, inputs, 24)
        assert result.prompt_token_ids == inputs["input_ids"][0].tolist()
        assert result.outputs[0].token_ids == ids
        assert logprobs_of(result.outputs[0]) == pytest.approx(logprobs, abs=2e-3)
