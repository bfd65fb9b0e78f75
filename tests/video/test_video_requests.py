"""Video through the server. The plugins' tests compare the answers with transformers'."""

import base64

import pytest

from support.chats import data_url, encoded, greedy, picture, say, user
from support.clips import clip, large_clip
from support.loopback import loopback_server
from support.serving import events, named_events
from support.videos import CONTEXT, animation, frames, video_part, video_url

FRAMES = frames(8)
CLIP = animation(FRAMES)  # four seconds
LONG = animation(frames(180, seed=1))


def reply(server, *parts, **fields):
    response = server.chat([user(*parts)], **fields)
    assert response.status_code == 200, response.text
    return response.json()


def tokens(server, *parts, **fields):
    answer = reply(server, *parts, "What happens?", logprobs=True, **fields)
    scores = [entry["logprob"] for entry in answer["choices"][0]["logprobs"]["content"]]
    return answer["prompt_token_ids"], scores


def refusal(server, *parts, **fields):
    response = server.chat([user(*parts)], **fields)
    assert response.status_code == 400, response.text
    return response.json()["error"]


def test_every_way_of_sending_a_video_gives_the_same_answer(video_server, media_folder):
    (file := media_folder / "a clip.webp").write_bytes(CLIP)
    jpegs = ",".join(base64.b64encode(encoded(frame)).decode() for frame in FRAMES)
    expected = tokens(video_server, video_part(CLIP))

    with loopback_server(lambda _: (200, {}, CLIP)) as host:
        for part in [
            video_part(f"{host}/clip"),
            video_part(file.as_uri()),
            {"video_url": video_url(CLIP)},
            {"type": "video", "video": video_url(CLIP)},
            {"type": "input_video", "input_video": {"data": base64.b64encode(CLIP).decode()}},
            {"type": "file", "file": {"file_data": video_url(CLIP)}},
            {"type": "video", "video": [*map(data_url, FRAMES)], "fps": 2},
        ]:
            assert tokens(video_server, part) == expected, part.keys()
    sequence = video_part(f"data:video/jpeg;base64,{jpegs}")
    assert tokens(video_server, sequence, media_io_kwargs={"video": {"fps": 2}}) == expected
    assert tokens(video_server, video_part(animation(frames(8, seed=5)))) != expected


def test_a_worker_reads_a_large_video_from_disk(video_server, media_folder, watcher):
    (file := media_folder / "large.mp4").write_bytes(data := large_clip())
    part = {"type": "video", "video": data, "num_frames": 4}
    [result] = watcher.chat([user(part, "What happens?")], greedy(1, logprobs=0), use_tqdm=False)

    ids, scores = tokens(video_server, video_part(file.as_uri(), num_frames=4))
    as_image = refusal(video_server, {"type": "image_url", "image_url": video_url(data)})

    assert ids == result.prompt_token_ids
    assert scores[0] == pytest.approx(result.outputs[0].cumulative_logprob, abs=1e-5)
    assert "empty" not in as_image["message"]


JPEGS = "data:video/jpeg;base64," + ",".join(data_url(f).partition(",")[2] for f in FRAMES[:3])
LISTED = {"type": "video", "video": [*map(data_url, FRAMES[:3])]}
ORIGINAL = {"video": {"fps": 10, "frames_indices": [0, 20, 50], "total_num_frames": 60}}


@pytest.mark.parametrize(
    ("part", "fields", "times"),
    [
        (video_part(JPEGS), {}, [0, 1, 2]),
        (video_part(JPEGS), {"media_io_kwargs": {"video": {"fps": -1}}}, [0, 1, 2]),
        (video_part(JPEGS, fps=0.5), {}, [0, 2, 4]),
        # As Qwen's own client for vLLM sends it.
        (video_part(JPEGS), {"mm_processor_kwargs": {"fps": [4.0]}}, [0, 0.25, 0.5]),
        (video_part(JPEGS, fps=4), {"media_io_kwargs": ORIGINAL}, [0, 2, 5]),
        (LISTED, {}, [0, 0.5, 1]),
        (LISTED | {"num_frames": 2}, {}, [0, 1]),
        (LISTED | {"sample_fps": "1"}, {}, [0, 1, 2]),
    ],
)
def test_frames_that_a_client_has_taken_keep_their_times(video_server, part, fields, times):
    counted = video_server.post("/tokenize", messages=[user(part)], **fields).json()

    assert counted["videos"][0]["timestamps"] == times


def test_a_file_may_be_a_video_without_saying_so(video_server, media_folder):
    (path := media_folder / "clip.MOV").write_bytes(clip())
    expected = tokens(video_server, video_part(clip()))

    for file in [
        {"file_data": base64.b64encode(clip()).decode()},
        {"file_data": video_url(clip(), "application/octet-stream")},
        {"file_url": f"{path.as_uri()}?version=2"},
    ]:
        assert tokens(video_server, {"type": "file", "file": file}) == expected


def test_the_other_protocols_take_a_video_and_say_what_was_taken(video_server):
    chat = reply(video_server, video_part(clip(), fps=3))
    source = {"type": "base64", "media_type": "video/mp4", "data": video_url(clip()).split(",")[1]}
    part = {"type": "input_video", "video_url": video_url(clip()), "fps": 3}
    response = {"input": [user(part)], "max_output_tokens": 1}
    message = {"messages": [user({"type": "document", "source": source})], "max_tokens": 1}
    message["mm_processor_kwargs"] = {"fps": 3}

    whole = [
        video_server.post("/v1/responses", **response).json(),
        video_server.post("/v1/messages", **message).json(),
        named_events(video_server.post("/v1/responses", **response, stream=True))[-1]["response"],
        named_events(video_server.post("/v1/messages", **message, stream=True))[0]["message"],
    ]

    assert chat["videos"][0]["frames"] == 6
    assert [answer.get("videos") for answer in whole] == [chat["videos"]] * 4


@pytest.mark.parametrize(
    ("fields", "count"),
    [
        ({}, 8),
        ({"mm_processor_kwargs": {"fps": 1}}, 4),
        ({"mm_processor_kwargs": {"fps": [1.0], "do_sample_frames": True}}, 4),
        ({"mm_processor_kwargs": {"num_frames": 6}}, 6),
        ({"mm_processor_kwargs": {"num_frames": 600}}, 8),
        ({"mm_processor_kwargs": {"videos_kwargs": {"num_frames": 2}}}, 2),
        ({"media_io_kwargs": {"video": {"num_frames": -1}}}, 8),
        ({"media_io_kwargs": {"video": {"num_frames": 6, "fps": 2}}}, 6),
        ({"media_io_kwargs": {"video": {"num_frames": 6, "fps": 1}}}, 4),
        ({"media_io_kwargs": {"video": {"num_frames": 2}}, "mm_processor_kwargs": {"fps": 1}}, 4),
    ],
    ids=str,
)
def test_the_answer_says_how_many_frames_were_taken(video_server, fields, count):
    answer = reply(video_server, video_part(CLIP), "Hi", **fields)

    [video] = answer["videos"]
    assert (video["frames"], video["frames_wanted"], video["duration"]) == (count, count, 4)
    alone = reply(video_server, "Hi")
    assert video["tokens"] == answer["usage"]["prompt_tokens"] - alone["usage"]["prompt_tokens"]
    assert "videos" not in alone


def test_a_stream_and_the_tokenizer_say_so_too(video_server):
    messages = [user(video_part(CLIP, num_frames=2), "Hi")]

    [first, *_] = events(video_server.chat(messages, stream=True))
    counted = video_server.post("/tokenize", messages=messages).json()

    assert first["videos"][0]["frames"] == 2
    assert counted["tokens"] == first["prompt_token_ids"]
    assert counted["videos"] == [{**first["videos"][0], "timestamps": [0, 3.5]}]


def test_a_long_video_is_thinned_and_a_second_question_finds_it_cached(video_server):
    first = reply(video_server, video_part(LONG), "What happens?", max_tokens=20)
    turns = [user(video_part(LONG), "What happens?"), say("assistant", "A cat. " * 5), user("Why?")]
    second = video_server.chat(turns, max_tokens=2).json()

    [video] = first["videos"]
    assert video["frames"] < video["frames_wanted"] == 180
    assert CONTEXT // 2 < video["tokens"] < CONTEXT and first["usage"]["completion_tokens"] == 20
    assert second["videos"] == [video]
    assert second["usage"]["prompt_tokens_details"]["cached_tokens"] > video["tokens"] - 32


def test_a_short_video_beside_a_long_one_stays_whole(video_server):
    answer = reply(video_server, video_part(LONG), picture(0, (64, 64)), video_part(CLIP))

    long, short = answer["videos"]
    assert long["frames"] < 180 and short["frames"] == 8


def test_room_for_the_answer_does_not_squeeze_out_a_short_video(video_server):
    part, word = video_part(animation(FRAMES[:4])), " what"
    [whole] = reply(video_server, part)["videos"]
    each = video_server.post("/tokenize", prompt=word * 100).json()["count"] / 100
    text = word * int((CONTEXT - 220) / each)

    answer = reply(video_server, part, text, max_tokens=CONTEXT // 4, stop_token_ids=[*range(99)])

    assert answer["usage"]["prompt_tokens"] > CONTEXT * 3 // 4 and answer["videos"] == [whole]


def test_a_number_of_frames_that_cannot_fit_is_refused(video_server):
    error = refusal(video_server, video_part(LONG), mm_processor_kwargs={"num_frames": 180})

    assert error["code"] == "context_length_exceeded" and "Lower num_frames" in error["message"]


def test_frames_shrink_to_the_limit_on_an_images_tokens(video_server):
    large = video_part(animation(frames(4, size=(128, 128))), total_pixels=2 * 128 * 128)

    [whole], [small] = (
        reply(video_server, large, **fields)["videos"] for fields in ({}, {"max_image_tokens": 16})
    )

    assert (whole["tokens"] - small["tokens"], small["frames"]) == (2 * (64 - 16), 4)


@pytest.mark.parametrize(
    ("parts", "fields", "cause"),
    [
        ([video_part(b"not a video at all")], {}, "Video 1"),
        ([video_part(CLIP), video_part(CLIP[: len(CLIP) // 2])], {}, "Video 2"),
        ([video_part(CLIP)] * 3, {}, "--limit-mm-per-prompt video=3"),
        ([video_part(animation(frames(101), fps=1))], {}, "--max-video-seconds"),
        ([video_part("file:///clip.mp4")], {}, "Video 1 is outside the folder"),
        ([video_part("clip.mp4")], {}, "Video 1 must be given as a data:"),
        ([video_part("data:video/jpeg;base64,AAAA")], {}, "Frame 1 of video 1"),
        ([{"type": "video_url", "video_url": {}}], {}, "needs a video"),
        ([{"type": "video", "video": 7}], {}, "Video 1 is a int"),
        ([video_part(CLIP, video_start=2)], {}, "video_start is not supported"),
        ([video_part(CLIP)], {"mm_processor_kwargs": {"fps": 0}}, "fps must be"),
        ([video_part(CLIP)], {"mm_processor_kwargs": {"fps": [1, 2]}}, "2 rates for 1"),
        ([video_part(CLIP)], {"mm_processor_kwargs": {"num_frames": "8"}}, "num_frames must be"),
        ([video_part(CLIP)], {"mm_processor_kwargs": {"speed": 2}}, "'speed'"),
        ([video_part(CLIP)], {"media_io_kwargs": {"video": 3}}, "media_io_kwargs"),
        ([video_part(CLIP)], {"truncate_prompt_tokens": 9}, "never cut"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_request_is_refused_with_its_cause(video_server, parts, fields, cause):
    assert cause in refusal(video_server, *parts, **fields)["message"]


def test_a_video_in_a_tools_message_is_not_dropped(video_server):
    messages = [user("Look."), say("assistant", "Wait."), say("tool", video_part(CLIP))]

    assert video_server.chat(messages).json()["videos"][0]["frames"] == 8


def test_a_family_without_video_says_so(server):
    assert "takes no video" in refusal(server, video_part(CLIP))["message"]
