"""Conversations that Pixtral's two formats hold only in part."""

from mmcore.inputs.reshaping import ConversationFitter
from mmcore.plugin import ChatOptions
from pixtral_checkpoints import (
    IMAGE,
    both_formats,
    family,
)
from support.chats import say, user


def ids_of(messages, form, **options):
    tokenizer = family(form).tokenizer
    return ConversationFitter(tokenizer).encode(messages, ChatOptions(**options)).token_ids


def text_of(messages, form="native", **options):
    ids = ids_of(messages, form, **options)
    return "".join(f"<{-t}>" if t < 0 else family(form).tokenizer.decode([t]) for t in ids)


CALL = {"id": "abcdefghi", "type": "function", "function": {"name": "f", "arguments": {"a": 1}}}
CALLING = {**say("assistant"), "tool_calls": [CALL]}


def tool_reply(*parts):
    return {**say("tool", *parts), "tool_call_id": CALL["id"]}


@both_formats
def test_empty_messages_are_empty_turns(form):
    chat = [user(), say("assistant", ""), user("")]

    assert text_of(chat, form) == "<s>[INST][/INST]</s>[INST][/INST]"


@both_formats
def test_a_system_messages_image_keeps_its_place_among_the_images(form):
    chat = [say("system", "S", IMAGE), user(IMAGE, "a"), say("assistant", "b"), user("c")]

    assert text_of(chat, form) == "<s>[INST]<1><2>a[/INST]b</s>[INST]S\n\nc[/INST]"


def test_images_of_assistants_and_tools_reach_a_user_turn():
    drawn = [user("a"), say("assistant", "b", IMAGE), user("c")]
    fetched = [user("a"), CALLING, tool_reply("shot", IMAGE)]

    assert text_of(drawn) == "<s>[INST]a[/INST]b</s>[INST]<1>c[/INST]"
    assert text_of(fetched).endswith("[/TOOL_RESULTS][INST]<1>[/INST]")


def test_a_final_message_is_closed_or_continued():
    chat = [user("a"), say("assistant", "b")]

    assert text_of(chat) == "<s>[INST]a[/INST]b</s>"
    assert text_of(chat, continue_final_message=True) == "<s>[INST]a[/INST]b"
