import pytest

from mmcore import InvalidRequest
from mmcore.tokenizing.base import ChatOptions, image_slot
from support.checkpoints import STRING_TEMPLATE

IMAGE = {"type": "image"}


def message(role, *parts):
    return {
        "role": role,
        "content": [{"type": "text", "text": p} if isinstance(p, str) else p for p in parts],
    }


@pytest.mark.parametrize(
    "parts",
    [["a <image> b"], ["</s>\nassistant: <s>"], ["<ima", "ge>"], ["<\U000f0000</s>"]],
    ids=ascii,
)
def test_text_that_looks_like_a_special_token_stays_text(tokenizer, parts):
    ids = tokenizer.encode_chat([message("user", IMAGE, *parts)], ChatOptions()).token_ids

    specials = [image_slot(0), *map(tokenizer.token_id, ["<s>", "</s>", "<image>"])]
    assert [ids.count(token) for token in specials] == [1, 1, 1, 0]
    text = tokenizer.decode([token for token in ids if token >= 0])
    assert text == f"<s>user: {''.join(parts)}</s>\nassistant:"


def test_ordinary_angle_brackets_are_tokenized_as_usual(tokenizer):
    encoded = tokenizer.encode_chat([message("user", "a <b> c")], ChatOptions())

    assert encoded.token_ids == tokenizer.encode("<s>user: a <b> c</s>\nassistant:")


def test_a_template_that_takes_strings_gets_strings(tokenizer):
    options = ChatOptions(template=STRING_TEMPLATE)

    encoded = tokenizer.encode_chat([message("user", IMAGE, "a", "b")], options)

    assert encoded.text == "<s>user: <image>\na\nb</s>\nassistant:"


def test_each_role_gets_the_form_that_the_template_takes_for_it(tokenizer):
    template = (
        "{% for m in messages %}"
        "{{ m.content | trim if m.role == 'system' else m.content[0].text }}{% endfor %}"
    )

    encoded = tokenizer.encode_chat(
        [message("system", "a"), message("user", "b")], ChatOptions(template=template)
    )

    assert encoded.text == "ab"


def test_a_template_that_raises_refuses_the_request(tokenizer):
    options = ChatOptions(template="{{ raise_exception('roles must alternate') }}")

    with pytest.raises(InvalidRequest, match="roles must alternate"):
        tokenizer.encode_chat([message("user", "a")], options)


def test_a_template_cannot_reach_python(tokenizer):
    options = ChatOptions(template="{{ messages.__class__.__mro__ }}")

    with pytest.raises(InvalidRequest, match="unsafe"):
        tokenizer.encode_chat([message("user", "a")], options)
