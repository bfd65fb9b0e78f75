"""A video's marker may be one token, several, or plain text."""

import json

import pytest

from mmcore.plugin import ChatOptions, Checkpoint, HubTokenizer, image_slot, video_slot
from support.checkpoints import byte_level_tokenizer

MARKERS = {"one token": "<clip>", "three tokens": "<open><clip><shut>", "text": "<video>"}
EACH_PART = "{% for m in messages %}{% for p in m.content %}PART{% endfor %}|{% endfor %}"
IMAGES = "{% if p.type == 'image' %}<image>{% elif p.type == 'text' %}{{ p.text }}"
TEMPLATES = {
    "with video": EACH_PART.replace("PART", IMAGES + "{% else %}MARKER{% endif %}"),
    "without video": EACH_PART.replace("PART", IMAGES + "{% endif %}"),
    "strings": "{% for m in messages %}{{ m.content.replace('\\n', '') }}|{% endfor %}",
}
VIDEO, IMAGE = {"type": "video"}, {"type": "image"}


@pytest.fixture(params=MARKERS)
def marker(request):
    return MARKERS[request.param]


@pytest.fixture
def load(marker, tmp_path):
    def load(template="with video"):
        backend = byte_level_tokenizer().backend_tokenizer
        backend.post_processor = None
        backend.add_special_tokens(["<open>", "<clip>", "<shut>"])
        backend.save(str(tmp_path / "tokenizer.json"))
        config = {"chat_template": TEMPLATES[template].replace("MARKER", marker)}
        (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
        return HubTokenizer(Checkpoint.locate(str(tmp_path)), "<image>", marker)

    return load


def spelled(tokenizer, ids):
    slots = {image_slot(0): "[image]", video_slot(0): "[first]", video_slot(1): "[second]"}
    return "".join(slots.get(token) or tokenizer.decode([token]) for token in ids)


@pytest.mark.parametrize("template", TEMPLATES)
def test_each_video_gets_a_slot_and_its_text_and_a_marker_in_a_message_stays_text(
    load, marker, template
):
    tokenizer = load(template)
    content = [{"type": "text", "text": marker}, VIDEO, IMAGE, VIDEO]
    options = ChatOptions(around_videos=[("a", "b"), ("c\\1", "")])

    ids = tokenizer.encode_chat([{"role": "user", "content": content}], options).token_ids

    assert spelled(tokenizer, ids) == f"{marker}a[first]b[image]c\\1[second]|"
    assert not any(tokenizer.is_special(token) for token in ids)


def test_a_raw_prompt_has_a_slot_for_each_marker(load, marker):
    tokenizer = load()

    ids = tokenizer.encode_prompt(f"a {marker}<image>b{marker}").token_ids

    assert spelled(tokenizer, ids) == "a [first][image]b[second]"


@pytest.mark.parametrize("marker", ["<clip>", "<open><clip><shut>"])
def test_token_ids_have_a_slot_for_each_marker(load, marker):
    tokenizer = load()

    ids = tokenizer.mark_images(tokenizer.encode(f"<open>{marker}<image>b{marker}"))

    assert spelled(tokenizer, ids) == "<open>[first][image]b[second]"


@pytest.mark.parametrize("marker", ["<video>"])
def test_a_marker_of_plain_text_is_text_in_a_request_without_videos(load):
    tokenizer = load()

    ids = tokenizer.encode_without_videos("<image>What is HTML's <video> tag?").token_ids

    assert spelled(tokenizer, ids) == "[image]What is HTML's <video> tag?"
