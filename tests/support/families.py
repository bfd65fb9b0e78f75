"""For the core's tests on a family: its goldens through the server, and its hooks."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from mmcore import EngineArgs
from mmcore.family import Family, Source


def assert_goldens_pass(server, cases, tolerance=0.002):
    """Sends every case at once. A negative golden id stands for any placeholder."""

    def ask(case):
        return server.chat(
            case["messages"], max_tokens=len(case["output_token_ids"]), logprobs=True
        )

    with ThreadPoolExecutor(len(cases)) as pool:
        responses = list(pool.map(ask, cases))
    for case, response in zip(cases, responses, strict=True):
        assert response.is_success, (case["name"], response.text)
        reply = response.json()
        [choice] = reply["choices"]
        assert reply["usage"]["prompt_tokens"] == case["prompt_token_count"], case["name"]
        pairs = zip(reply["prompt_token_ids"], case["prompt_token_ids"], strict=True)
        assert all(ours == golden or golden < 0 for ours, golden in pairs), case["name"]
        assert choice["token_ids"] == case["output_token_ids"], case["name"]
        logprobs = [entry["logprob"] for entry in choice["logprobs"]["content"]]
        assert logprobs == pytest.approx(case["output_logprobs"], abs=tolerance), case["name"]


def claimed(folder, **settings):
    """The family bound to a checkpoint, with nothing loaded."""
    args = EngineArgs(model=folder, **settings)
    return Family(args, Source.locate(args))
