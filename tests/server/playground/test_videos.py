"""Videos on the playground: the frames that are taken, their cost, and their settings."""

import base64
import io
import json
import os
import re
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect

from support.browser import proxying
from support.chats import data_url, encoded, user
from support.clips import clip
from support.playground import answer, attach, press, send, visit
from support.serving import serving
from support.videos import CONTEXT, QWEN, animation, frames, video_part

MARKUP = "<img src=x onerror=alert(1)>"
DROP = """([text, name, kind]) => {
    const data = new DataTransfer();
    data.items.add(new File([Uint8Array.from(atob(text), (c) => c.charCodeAt(0))], name));
    document.dispatchEvent(kind === "drop"
        ? new DragEvent(kind, { dataTransfer: data })
        : new ClipboardEvent(kind, { clipboardData: data }));
}"""


@pytest.fixture(scope="module")
def video_server():
    flags = ["--dtype", "float32", "--max-model-len", str(CONTEXT), "--max-body-bytes", "2000000"]
    with serving(str(QWEN), *flags) as server:
        yield server


@pytest.fixture
def watching(page, video_server):
    with proxying(video_server) as proxy:
        visit(page, proxy.url)
        yield proxy


def short():
    return clip(seconds=4)


def long(suffix="mp4"):
    return clip(suffix=suffix, size="64x64", rate=2, seconds=120)


def caption(usage, length):
    return f"{usage['frames']} frames over {length} · {usage['tokens']} tokens"


def usages(server, chat):
    return server.post("/v1/chat/completions", **{**chat, "stream": False}).json()["videos"]


def test_thumbnails_are_some_of_the_frames_that_a_chat_takes(video_server):
    greys = animation([Image.new("L", (64, 64), level) for level in range(240)])
    messages = [user(video_part(short()), video_part(greys), "what")]
    [_, taken] = video_server.post("/tokenize", messages=messages).json()["videos"]

    reply = video_server.post("/playground/videos", messages=messages, first_video=1)

    [video] = reply.json()["videos"]
    times = [thumbnail["time"] for thumbnail in video["thumbnails"]]
    assert len(times) == 32 < taken["frames"] == video["frames"]
    assert set(times) < set(taken["timestamps"]) and (times[0], times[-1]) == (0, 119.5)
    for time, thumbnail in zip(times, video["thumbnails"], strict=True):
        image = Image.open(io.BytesIO(base64.b64decode(thumbnail["url"].partition(",")[2])))
        assert image.getpixel((9, 9))[0] == pytest.approx(2 * time, abs=1)


def test_thumbnails_are_bounded_in_bytes(video_server):
    noise = np.random.default_rng(0).integers(0, 256, (20, 256, 256, 3), np.uint8)
    urls = [data_url(encoded(Image.fromarray(frame), "JPEG", quality=70)) for frame in noise]

    reply = video_server.post("/playground/videos", messages=[user({"video": urls})])

    [video] = reply.json()["videos"]
    jpegs = [base64.b64decode(one["url"].partition(",")[2]) for one in video["thumbnails"]]
    assert 2 < len(jpegs) < video["frames"] <= 32 and sum(map(len, jpegs)) <= 768 << 10


def test_a_video_shows_its_frames_and_gets_an_answer(page, watching, video_server):
    chat = video_server.chat([user(video_part(short()), "What?")], ignore_eos=False).json()
    page.get_by_label("Show special tokens").uncheck()

    attach(page, short(), f"{MARKUP}.mp4", "video/mp4")
    send(page, "What?")

    assert answer(page).strip() == chat["choices"][0]["message"]["content"].strip()
    for _ in ("before a reload", "and after it"):
        expect(page.locator(".turn .cost")).to_have_text(caption(chat["videos"][0], "0:04"))
        expect(page.locator(".turn .name")).to_have_text(f"{MARKUP}.mp4")
        shown = page.get_by_role("list", name="Frames taken").get_by_role("listitem")
        expect(shown).to_have_text(["0:00", *[re.compile(r"0:0\d\.\d")] * 6, "0:04"])
        expect(shown.last.get_by_role("img")).to_have_js_property("naturalWidth", 96)
        expect(page.locator(".taken")).to_be_empty()
        page.reload()


@pytest.mark.slow
@pytest.mark.parametrize(("language", "program"), [("curl", "sh"), ("Python", sys.executable)])
def test_the_settings_choose_the_frames_here_and_in_code(page, watching, language, program):
    attach(page)
    for kind in ("drop", "paste"):
        page.evaluate(DROP, [base64.b64encode(short()).decode(), kind, kind])
    costs = page.locator(".video .cost")
    expect(costs).to_contain_text(["8 frames"] * 2)
    for label, value, count in [("Frames per second", "1", 4), ("Number of frames", "2", 2)]:
        page.get_by_label(label).fill(value)
        page.keyboard.press("Tab")
        expect(costs).to_contain_text([f"{count} frames"] * 2)
    send(page, "What?")
    answer(page)

    page.get_by_role("button", name="Code for this answer").click()
    page.get_by_label(language, exact=True).check()
    press(page, "Copy")
    expect(page.locator("#code-state")).to_have_text("Copied.")
    code = page.evaluate("navigator.clipboard.readText()")
    env = {**os.environ, "no_proxy": "127.0.0.1"}
    subprocess.run([program], input=code.encode(), env=env, capture_output=True, check=True)

    from_page, from_code = watching.chats
    del from_page["stream_options"]
    assert from_code == from_page
    assert [video["frames"] for video in usages(watching.upstream, from_code)] == [2, 2]


@pytest.mark.slow
def test_thinning_is_shown_as_it_was_done_for_each_answer(page, watching, video_server):
    page.set_viewport_size({"width": 320, "height": 568})
    for turn, name in enumerate(["first.mp4", "second.mkv"]):
        attach(page, long(name[-3:]), name, "")
        expect(page.locator("#draft-files .taken")).to_contain_text("Thinned from 240 frames")
        expect(page.get_by_role("button", name="Send", exact=True)).to_be_in_viewport(ratio=0.99)
        send(page, "What?")
        answer(page, turn)

    [alone], [first, second] = (usages(video_server, chat) for chat in watching.chats)
    assert second["frames"] < alone["frames"]
    expect(page.locator(".cost")).to_have_text([caption(one, "2:00") for one in (alone, second)])
    expect(page.locator(".taken").last).to_contain_text(f"32 of the {second['frames']} frames")
    expect(page.locator(".change").last).to_contain_text(
        f"'first.mp4' was thinned to {first['frames']} frames"
    )
    regions = page.locator("html, #scroller, #composer")
    assert not regions.evaluate_all("(all) => all.some((one) => one.scrollWidth > one.clientWidth)")


@pytest.mark.slow
def test_an_animation_is_an_image_until_it_is_said_to_be_a_video(page, watching):
    attach(page, animation(frames(6)), "moving.webp", "image/webp")
    expect(page.locator(".cost")).to_contain_text("Whole image")

    page.get_by_label("Send as a video").check()

    expect(page.locator(".cost")).to_contain_text("6 frames")
    send(page, "What?")
    answer(page)
    assert watching.chats[0]["messages"][0]["content"][0]["type"] == "video_url"


@pytest.mark.slow
def test_a_bad_video_is_named_as_soon_as_it_is_added(page, video_server):
    visit(page, video_server.url)
    page.get_by_label("Number of frames").fill("240")
    bad = {
        "cut.mp4": (short()[:900], "The file 'cut.mp4' is damaged"),
        "text.mov": (b"text", "The file 'text.mov' is not a video"),
        "long.mp4": (long(), re.compile("of the file 'long.mp4'.*Lower “Number of frames”")),
        "huge.mp4": (short() + bytes(2 << 20), "is larger than 2,000,000 bytes"),
    }

    for name, (data, _) in bad.items():
        attach(page, data, name, "video/mp4")

    expect(page.locator(".cost.failed")).to_contain_text([said for _, said in bad.values()])


def test_a_model_without_video_says_so(page, watching, server):
    attach(page, short(), "first.mp4", "video/mp4")
    send(page, "one")
    answer(page)
    watching.upstream = server

    send(page, "two")
    answer(page, 1)
    attach(page, short(), "second.mp4", "video/mp4")

    expect(page.locator(".change").last).to_contain_text("earlier videos are left out")
    assert "video_url" not in json.dumps(watching.chats[1])
    expect(page.locator(".cost.failed")).to_contain_text("This model takes no video")
    expect(page.locator("#settings").get_by_text("This model takes no video.")).to_be_visible()
    expect(page.get_by_label("Number of frames")).to_be_hidden()
