"""The processor writes a chat that has a video in one fixed form, whatever template is stored."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from mmcore.plugin import ChatOptions, Encoded, HubTokenizer, Message

_WITH_VIDEO = (
    "<|im_start|>{% for turn in messages %}"
    "{{ turn.role | capitalize }}:{{ '' if turn.content[0].type == 'image' else ' ' }}"
    "{% for part in turn.content %}"
    "{{ part.text if part.type == 'text' else '<' ~ part.type ~ '>' }}"
    "{% endfor %}<end_of_utterance>\n{% endfor %}"
    "{{ 'Assistant:' if add_generation_prompt }}"
)


class VideoTokenizer(HubTokenizer):
    def encode_chat(self, messages: Sequence[Message], options: ChatOptions) -> Encoded:
        kinds = {part["type"] for message in messages for part in message["content"]}
        if "video" in kinds and options.template is None:
            options = replace(options, template=_WITH_VIDEO)
        return super().encode_chat(messages, options)
