"""A tool and a form with few possible values, so that random weights finish them."""

from typing import Literal

from pydantic import BaseModel, ConfigDict

from support.chats import image_part, say, user


class Sight(BaseModel):
    model_config = ConfigDict(extra="forbid")

    animal: Literal["fox", "dog"]
    asleep: bool


LOOK = {"name": "look", "description": "Takes a photo."}
SCHEMA = Sight.model_json_schema()


def chat_answer(server, messages, **fields):
    """What the chat route says: the text, and the prompt's length."""
    answer = server.chat(messages, **fields).json()
    return answer["choices"][0]["message"]["content"], answer["usage"]["prompt_tokens"]


def chat_answer_after_looking(server, call_id, arguments, photo):
    function = {"name": "look", "arguments": arguments}
    call = {"id": call_id, "type": "function", "function": function}
    messages = [
        user("Look."),
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {**say("tool", "Taken.", image_part(photo)), "tool_call_id": call_id},
    ]
    return chat_answer(server, messages)
