"""Requests that have broken other servers, from end to end."""

import io
import uuid

import numpy as np
import pillow_heif
import pytest
from PIL import Image

from support.chats import data_url, encoded, greedy, image_part, logprobs_of, picture, say, user
from support.serving import events

pillow_heif.register_heif_opener()


def outcome(server, messages, *, cold=False, **fields):
    salt = uuid.uuid4().hex if cold else None
    response = server.chat(messages, logprobs=True, cache_salt=salt, **fields)
    assert response.is_success, response.text
    reply = response.json()
    [choice] = reply["choices"]
    logprobs = [entry["logprob"] for entry in choice["logprobs"]["content"]]
    return [*reply["prompt_token_ids"], *choice["token_ids"], *logprobs]


def same(expected):
    return pytest.approx(expected, abs=1e-4)


def reopened(data):
    return Image.fromarray(np.asarray(Image.open(io.BytesIO(data)).convert("RGB")))


def black_shape_on(background):
    image = Image.new("RGBA" if len(background) == 4 else "RGB", (40, 40), background)
    image.paste("black", (10, 10, 30, 20))
    return image


def files_and_what_they_show():
    tags = Image.Exif()
    tags[0x0112] = 6
    sideways = encoded(picture(1, (24, 16)), "JPEG", exif=tags)
    grey, heic = encoded(picture(2, (224, 224)).convert("L"), "JPEG"), encoded(picture(3), "HEIF")
    return {
        "sideways": (sideways, Image.fromarray(np.rot90(reopened(sideways), -1))),
        "transparent": (encoded(black_shape_on((0, 0, 0, 0))), black_shape_on((255, 255, 255))),
        "grey": (grey, reopened(grey)),
        "WebP": (encoded(picture(4), "WEBP", lossless=True), picture(4)),
        "HEIC": (heic, reopened(heic)),
    }


@pytest.mark.parametrize("name", ["sideways", "transparent", "grey", "WebP", "HEIC"])
def test_a_file_gives_the_result_of_what_it_shows(server, llm, name):
    data, shown = files_and_what_they_show()[name]
    opened = {"type": "image_pil", "image_pil": Image.open(io.BytesIO(data))}

    expected = outcome(server, [user(shown, "what?")], cold=True)

    assert outcome(server, [user(data, "what?")], cold=True) == same(expected)
    [result] = llm.chat([user(opened, "what?")], greedy(logprobs=0))
    [answer] = result.outputs
    assert [*result.prompt_token_ids, *answer.token_ids, *logprobs_of(answer)] == same(expected)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("image", "why"),
    [
        (encoded(picture(), "JPEG")[:-128], "Image 2 is damaged"),
        (b"<html></html>", "Image 2 is not an image file but an HTML page"),
        (b"\0\0\0\x18ftypisom" + bytes(12), "but a video, which belongs in a video_url part"),
        ("data:image/png;base64", "Image 2 is a data URL with no comma"),
    ],
    ids=["truncated", "html", "video", "no comma"],
)
def test_a_bad_image_gets_a_400_with_its_number(server, image, why, stream):
    response = server.chat([user(picture(), image_part(image))], stream=stream)

    assert (response.status_code, why in response.text) == (400, True)
    assert server.chat([user(picture())]).is_success


@pytest.mark.parametrize("size", [(1, 1), (640, 1), (1, 640), (3, 2), (20_000, 2)])
def test_any_size_is_answered(server, size):
    assert server.chat([user(picture(size=size))]).is_success


def test_ten_megabytes_of_images_are_accepted(server):
    url = data_url(encoded(picture(size=(1200, 1100)), "BMP"))
    url = url.replace("image/png", "image/jpeg;charset=utf-8")

    assert 2 * len(url) > 10**7
    assert server.chat([user(image_part(url), image_part(url))]).is_success


@pytest.mark.slow
def test_a_200_megapixel_photo_is_answered(server):
    photo = encoded(Image.new("RGB", (16_320, 12_240), (128, 128, 128)), "JPEG")
    small = Image.new("RGB", (160, 120), (128, 128, 128))

    assert outcome(server, [user(photo)]) == same(outcome(server, [user(small)], cold=True))


@pytest.mark.parametrize("role", ["system", "assistant", "tool"])
def test_the_model_sees_an_image_from_any_role(server, role):
    first, second = (outcome(server, [say(role, picture(seed)), user("a")]) for seed in (5, 6))

    assert first != same(second)


def test_another_image_of_the_same_size_is_not_answered_from_a_cache(server):
    first, second = (outcome(server, [user("the fox " * 30, picture(seed))]) for seed in (7, 8))

    assert second == same(outcome(server, [user("the fox " * 30, picture(8))], cold=True))
    assert second != same(first)


def test_one_file_on_two_backgrounds_gives_each_its_own_result(server):
    for colour in [(255, 255, 255), (0, 0, 0), (0, 0, 255)]:
        options = {"image": {"rgba_background_color": colour}}

        flattened = outcome(server, [user(black_shape_on((0, 0, 0, 0)))], media_io_kwargs=options)

        assert flattened == same(outcome(server, [user(black_shape_on(colour))], cold=True))


def test_one_file_at_two_details_gives_each_its_own_result(server):
    for level, detail in enumerate(["high", "low"]):
        unseen = encoded(picture(9), compress_level=level)  # the same pixels in other bytes

        assert outcome(server, [user(image_part(picture(9), detail=detail))]) == same(
            outcome(server, [user(image_part(unseen, detail=detail))], cold=True)
        )


def test_greedy_choices_with_an_image_equal_the_single_answer(server):
    chat = [user(picture(10), "what?")]

    several, [single] = (server.chat(chat, n=n).json()["choices"] for n in (3, 1))

    assert [choice["token_ids"] for choice in several] == [single["token_ids"]] * 3


def test_every_streamed_choice_echoes_the_scored_prompt(server):
    fields = {"prompt": "the fox " * 90, "n": 3, "echo": True, "logprobs": 1, "max_tokens": 2}
    fields |= {"temperature": 0, "ignore_eos": True}
    [whole, *_] = server.post("/v1/completions", **fields).json()["choices"]

    chunks = events(server.post("/v1/completions", stream=True, **fields))

    for index in range(3):
        parts = [c["choices"][0] for c in chunks if c["choices"][0]["index"] == index]
        scores = [score for part in parts for score in part["logprobs"]["token_logprobs"]]
        assert scores == same(whole["logprobs"]["token_logprobs"])
