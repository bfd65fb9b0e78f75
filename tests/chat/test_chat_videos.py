"""Videos in `mmcore chat`."""

import io
import sys
from pathlib import Path

import pytest

from mmcore.chat.attachments import read_part
from mmcore.chat.conversation import printable
from mmcore.cli import main
from support.chats import encoded, picture, user
from support.clips import clip
from support.serving import serving
from support.videos import CONTEXT, QWEN, animation, frames, video_part

BRIEFLY = ("--temperature", "0", "--max-tokens", "6", "--skip-special-tokens")
ANIMATION = animation(frames(8))


@pytest.fixture(scope="module")
def video_server():
    with serving(str(QWEN), "--dtype", "float32", "--max-model-len", str(CONTEXT)) as server:
        yield server


@pytest.fixture(params=["local", "remote"])
def chat(request, video_server, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    Path("a b.mp4").write_bytes(clip(seconds=4))
    Path("moving").write_bytes(ANIMATION)
    Path("photo").write_bytes(encoded(picture()))

    def run(*words, typed=""):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(typed.encode())))
        if request.param == "remote":
            return main(["chat", "--url", video_server.url, *BRIEFLY, *words])
        return request.getfixturevalue("video_command")("chat", *BRIEFLY, *words)

    return run


def said(server, *parts):
    reply = server.chat([user(*parts, "what")], max_tokens=6, ignore_eos=False).json()
    return f"{printable(reply['choices'][0]['message']['content'].lstrip())}\n"


def test_files_keep_their_order_and_are_what_they_hold(chat, video_server, capsys):
    files = ("--video", "moving", "--video", "photo", "--image", "a b.mp4")

    assert chat(*files, "--num-frames", "2", "what") == 0

    first, last = (video_part(data, num_frames=2) for data in (ANIMATION, clip(seconds=4)))
    assert capsys.readouterr().out == said(video_server, first, picture(), last)


def test_a_video_in_a_conversation_may_have_its_own_rate(chat, video_server, capsys):
    assert chat("--num-frames", "2", typed="/video a b.mp4 fps=1\nwhat\n") == 0

    expected = said(video_server, video_part(clip(seconds=4), fps=1))
    assert capsys.readouterr().out == expected
    assert expected != said(video_server, video_part(clip(seconds=4), num_frames=2))


def test_thinning_is_told_once(chat, video_server, capsys):
    Path("long.mp4").write_bytes(long := clip(size="64x64", rate=2, seconds=120))
    [taken] = video_server.chat([user(video_part(long), "what")], max_tokens=6).json()["videos"]

    assert chat("--video", "long.mp4", typed="what\nwhy\n") == 0

    notes = [line for line in capsys.readouterr().err.splitlines() if "thinned" in line]
    thinned = f"long.mp4 was thinned from 240 frames to {taken['frames']}, to fit the context."
    assert notes == [thinned]


def test_a_bad_video_is_named_and_the_chat_goes_on(chat, video_server, capsys):
    Path("cut.mp4").write_bytes(clip()[:900])
    Path("notes").write_text("hello")
    typed = "/video moving cut.mp4\nwho\n/video notes\nwho\n/video moving fps=fast\nwhat\n"

    assert chat(typed=typed) == 1

    output = capsys.readouterr()
    assert output.out == said(video_server)
    for why in ("cut.mp4 is damaged", "notes is not a video file", "fps cannot be fast"):
        assert why in output.err


@pytest.mark.parametrize(
    ("ending", "as_video", "kind"),
    [
        ("a.MP4?key=1", False, "video_url"),
        ("watch?id=a.jpg", True, "video_url"),
        ("a.gif", True, "video_url"),
        ("a.gif", False, "image_url"),
        ("a.jpg", True, "image_url"),
        ("a.pdf", True, "file"),
    ],
)
def test_a_url_is_judged_by_its_ending(ending, as_video, kind):
    assert read_part(f"http://localhost/{ending}", as_video, None)["type"] == kind


def test_a_model_without_video_says_so(refusal, server):
    Path("a.mp4").write_bytes(clip())

    assert "takes no video" in refusal("chat", "--url", server.url, "--video", "a.mp4", "what")
