import pytest
from pydantic import ValidationError

from mmcore.server.protocol import ChatBody, CompletionBody, DetokenizeBody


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
