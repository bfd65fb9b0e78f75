"""Video through `LLM`: the forms of a prompt, and what is not computed twice."""

from types import SimpleNamespace

import pytest
import torch

from mmcore import LLM, EngineArgs, InvalidRequest
from mmcore.inputs import video_pipeline
from mmcore.inputs.messages import read_conversation
from mmcore.inputs.video_work import LocalVideoWork
from mmcore.worker.encoder import LocalEncoderRunner
from support.chats import greedy, logprobs_of, picture, user
from support.videos import QWEN, animation, array_of, frames, video_part

VIDEO = "<|vision_start|><|video_pad|><|vision_end|>"
IMAGE = "<|vision_start|><|image_pad|><|vision_end|>"
FRAMES = frames(8)


def answer(llm, prompt):
    [result] = llm.generate(prompt, greedy(4, logprobs=0), use_tqdm=False)
    return result.prompt_token_ids, logprobs_of(result.outputs[0])


def about(video, text=f"{VIDEO}What happens?", **settings):
    return {"prompt": text, "multi_modal_data": {"video": video}, "mm_processor_kwargs": settings}


@pytest.fixture
def spy(monkeypatch):
    seen = SimpleNamespace(encoded=[], decoded=[])
    store, cut = LocalEncoderRunner._store, LocalVideoWork.cut_frames

    def storing(self, job, outputs):
        seen.encoded += job.pieces
        store(self, job, outputs)

    def cutting(self, source, number, wanted):
        seen.decoded.append(wanted.numbers)
        return cut(self, source, number, wanted)

    monkeypatch.setattr(LocalEncoderRunner, "_store", storing)
    monkeypatch.setattr(LocalVideoWork, "cut_frames", cutting)
    return seen


def test_frames_in_memory_give_the_files_answer(watcher):
    array = array_of(FRAMES)
    tensor = torch.tensor(array).permute(0, 3, 1, 2).float()
    sampled = {"fps": 30, "frames_indices": range(0, 120, 15), "total_num_frames": 120}
    expected = answer(watcher, about(animation(FRAMES)))

    for prompt in [
        about((array, {"fps": 2})),
        about([(tensor, sampled)], do_sample_frames=False),
        about([tensor], fps=[2.0], do_sample_frames=False),
        about(FRAMES, fps=2),
        about((array.repeat(15, 0)[:106], {"fps": 30}), num_frames=8),
    ]:
        assert answer(watcher, prompt) == expected


def test_token_ids_may_hold_the_markers_or_the_whole_runs(watcher):
    media = {"video": [animation(FRAMES), animation(frames(4, 2))], "image": picture(0, (64, 96))}
    text = f"a{VIDEO}b{IMAGE}c{VIDEO}d"
    expected = answer(watcher, {"prompt": text, "multi_modal_data": media})

    for ids in watcher.get_tokenizer().encode(text), expected[0]:
        assert answer(watcher, {"prompt_token_ids": ids, "multi_modal_data": media}) == expected


@pytest.mark.parametrize(
    ("prompt", "cause"),
    [
        (about(FRAMES, "No marker"), r"0 video marker\(s\) and 1 video"),
        (about(None), r"1 video marker\(s\) and 0 video"),
        (about("clip.mp4"), "must be given as a data:"),
        (about(FRAMES, fps=1e-300), "--max-video-seconds"),
    ],
    ids=["no marker", "no video", "a path", "endless"],
)
def test_a_prompt_that_does_not_match_its_videos_is_refused(watcher, prompt, cause):
    with pytest.raises(InvalidRequest, match=cause):
        watcher.generate(prompt)


def test_another_question_costs_no_decoding_and_no_encoding(watcher, spy):
    clip = video_part(animation(frames(8, seed=3)))

    for question in "Who?", "Where?":  # before the video, so the prefix cache cannot help
        [result] = watcher.chat([user(question, clip)], greedy(1), use_tqdm=False)

    assert (len(spy.encoded), spy.decoded) == (4, [[*range(8)]])
    assert (result.num_cached_tokens, result.videos[0].frames) == (0, 8)


def test_identical_frames_are_encoded_once(watcher, spy):
    still, other = frames(2, seed=4)

    answer(watcher, about([still] * 6 + [other] * 2 + [still] * 4))

    assert len(spy.encoded) == 2


@pytest.mark.parametrize("parallel", [1, 3])
def test_a_video_cut_in_many_calls_gives_the_same_answer(watcher, spy, monkeypatch, parallel):
    images = frames(9, seed=5 + parallel)
    expected = answer(watcher, about(images, fps=2))
    monkeypatch.setattr(video_pipeline, "_CALL_GROUPS", 2)
    monkeypatch.setattr(LocalVideoWork, "parallel_calls", parallel)

    assert answer(watcher, about(array_of(images), fps=2)) == expected
    assert sorted(spy.decoded[1:]) == [[0, 1, 2, 3], [4, 5, 6, 7], [8]]


def test_videos_may_be_served_without_images():
    limits = {"image": 0, "video": 1}
    llm = LLM(str(QWEN), max_model_len=256, limit_mm_per_prompt=limits, enforce_eager=True)

    assert llm.generate(about(FRAMES), greedy(1), use_tqdm=False)[0].videos[0].frames == 8
    with pytest.raises(InvalidRequest, match="image=1"):
        llm.chat([user(picture(0))])


def test_refusing_images_refuses_videos_unless_they_are_named():
    assert EngineArgs(limit_mm_per_prompt={"image": 0}).video_limit == 0
    assert EngineArgs(limit_mm_per_prompt={"video": 3}, language_model_only=True).video_limit == 0


@pytest.mark.parametrize("fps", [[1.0, 2.0], 0])
def test_a_bad_default_for_video_refuses_only_videos(fps, caplog):
    settings = {"max_model_len": 256, "enforce_eager": True}
    llm = LLM(str(QWEN), mm_processor_kwargs={"fps": fps}, **settings)

    assert "Videos will be refused" in caplog.text
    assert llm.chat([user(picture(0))], greedy(1), use_tqdm=False)[0].outputs[0].token_ids
    with pytest.raises(InvalidRequest, match="fps must be a positive number"):
        llm.generate(about(FRAMES))


def test_a_parts_setting_that_is_not_followed_is_logged(caplog, monkeypatch):
    monkeypatch.setattr("mmcore.log._noted", set())
    part = video_part(animation(FRAMES), resized_height=64, resized_width=64)

    with caplog.at_level("INFO", "mmcore"):
        read_conversation([{"role": "user", "content": [part]}])

    assert "resized_height has no effect: use max_pixels" in caplog.text
