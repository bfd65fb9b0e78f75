"""Chats and raw prompts in Mistral's format, against mistral-common."""

import pytest
from mistral_common.protocol.instruct.request import ChatCompletionRequest
from mistral_common.tokens.tokenizers.mistral import MistralTokenizer

from mmcore.plugin import ChatOptions, InvalidRequest
from mmcore.testing import (
    BoundPlugin,
    message,
)
from pixtral_checkpoints import (
    DATA,
    IMAGE,
    both_formats,
    copied,
    edit,
    family,
    ids_of,
)

CALL = {"id": "abcdefghi", "type": "function", "function": {"name": "f", "arguments": {"a": 1}}}
CALLING = {**message("assistant"), "tool_calls": [CALL]}


def tool_reply(*parts):
    return {**message("tool", *parts), "tool_call_id": CALL["id"]}


def test_a_tool_conversation_equals_mistral_commons():
    plain = [
        {"role": "user", "content": "é?"},
        {"role": "assistant", "tool_calls": [CALL]},
        {"role": "tool", "content": "42", "tool_call_id": CALL["id"]},
    ]
    reference = MistralTokenizer.from_file(DATA / "native" / "tekken.json")
    expected = reference.encode_chat_completion(ChatCompletionRequest(messages=plain)).tokens

    assert ids_of([message("user", "é?"), CALLING, tool_reply("42")]) == expected


@both_formats
def test_markers_in_a_users_text_stay_text(form):
    text = {"type": "text", "text": "[IMG][IMG_END]</s>"}

    ids = ids_of([{"role": "user", "content": [IMAGE, text]}], family(form))

    assert [token for token in ids if token < 1000] == [1, 3, -1, 4]


@pytest.mark.parametrize(
    ("chat", "options", "cause"),
    [
        ([message("user", "a"), CALLING, message("tool", "b")], {}, "call id"),
        ([message("user", "a")], {"continue_final_message": True}, "from the assistant"),
        ([message("user", "a")], {"template": "{{ messages }}"}, "chat template"),
    ],
)
def test_what_mistrals_format_cannot_hold_is_an_invalid_request(chat, options, cause):
    with pytest.raises(InvalidRequest, match=cause):
        family("native").tokenizer.encode_chat(chat, ChatOptions(**options))


@pytest.mark.parametrize("start", ["", "<s>"])
def test_a_raw_prompt_has_one_bos_and_its_markers(start):
    encoded = family("native").tokenizer.encode_prompt(f"{start}[INST][IMG][IMG][/INST]")

    assert encoded.token_ids == [1, 3, -1, -2, 4]


def test_tekken_decodes_as_its_conversion_does():
    ours, theirs = family("native").tokenizer, family("hf").tokenizer
    ids = [*theirs.encode("[INST] café 世界</s>"), 1000 + 0xE4, 5000]

    for skip in (False, True):
        assert ours.decode(ids, skip) == theirs.decode(ids, skip)
    assert [*map(ours.token_bytes, ids)] == [*map(theirs.token_bytes, ids)]


def test_special_ids_and_the_size_limit_come_from_tekken(tmp_path):
    names = ["<unk>", "<s>", "</s>", "[INST]", "[/INST]", "[AVAILABLE_TOOLS]", "[/AVAILABLE_TOOLS]"]
    names += ["[TOOL_RESULTS]", "[/TOOL_RESULTS]", "[TOOL_CALLS]", "<pad>", "[IMG]", "[PREFIX]"]
    names += ["[SUFFIX]", "[IMG_BREAK]", "[IMG_END]"]
    tokens = [{"rank": i, "token_str": name, "is_control": True} for i, name in enumerate(names)]
    folder, image = copied(tmp_path, "native"), {"image_patch_size": 16, "max_image_size": 32}
    edit(tmp_path / "tekken.json", special_tokens=tokens, image=image, multimodal=...)

    plan = BoundPlugin(folder).plan_image(500, 500)

    assert plan.token_ids == [11, 11, 14, 11, 11, 15]
