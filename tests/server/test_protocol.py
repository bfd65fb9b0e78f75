import asyncio
import gc
import weakref

import pytest
from pydantic import ValidationError

from mmcore import InvalidRequest
from mmcore.server.protocol import ChatBody, CompletionBody, DetokenizeBody
from mmcore.server.transport import error_response, unless_disconnected


@pytest.mark.parametrize(
    ("shape", "name"),
    [
        *((CompletionBody, name) for name in ("prompt", "stop", "stop_token_ids")),
        (ChatBody, "allowed_token_ids"),
        (ChatBody, "messages"),
        (DetokenizeBody, "tokens"),
    ],
)
def test_a_list_is_checked_only_up_to_its_first_wrong_item(shape, name):
    with pytest.raises(ValidationError) as refusal:
        shape.model_validate({name: [1.5] * 1000})

    assert refusal.value.error_count() < 10


def test_logit_bias_is_checked_only_up_to_its_first_wrong_item():
    with pytest.raises(ValidationError) as refusal:
        CompletionBody.model_validate({"prompt": "a", "logit_bias": {"1": 101, "2": 101}})

    assert refusal.value.error_count() == 1


def test_a_refused_request_is_freed_without_waiting_for_the_collector():
    alive = weakref.WeakSet()

    class Pixels:
        pass

    async def prepare():
        alive.add(pixels := Pixels())
        raise InvalidRequest(f"{pixels} are damaged.")

    async def route():
        try:
            await unless_disconnected(asyncio.Event().wait, prepare())
        except InvalidRequest as error:
            return error_response(error, "/v1/chat/completions")

    gc.disable()
    try:
        assert asyncio.run(route()).status_code == 400
        assert not alive
    finally:
        gc.enable()
