"""A failure after a stream has opened reaches the official clients as an error."""

import anthropic
import openai
import pytest

from support.faults import marked
from support.serving import named_events


def test_a_response_stream_ends_as_failed(faulty):
    _, fields = marked("decode", "raise")

    events = named_events(faulty.post("/v1/responses", input="dog", stream=True, **fields))
    with pytest.raises(openai.APIError, match="an injected fault"):
        list(faulty.openai.responses.create(input="dog", stream=True, extra_body=fields))

    assert [event["type"] for event in events[-2:]] == ["error", "response.failed"]
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    assert events[-1]["response"]["error"]["code"] == "server_error"


def test_a_message_stream_ends_in_an_error_event(faulty):
    messages, fields = marked("decode", "raise")
    asked = {"model": "", "max_tokens": 8, "messages": messages, "extra_body": fields}

    with (
        faulty.anthropic.messages.stream(**asked) as stream,
        pytest.raises(anthropic.APIStatusError, match="an injected fault") as failure,
    ):
        stream.get_final_message()

    assert failure.value.body["error"]["type"] == "api_error"
