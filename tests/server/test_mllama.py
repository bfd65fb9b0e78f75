"""Cross-attention, and an image id that has no logit, through the server."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from mllama_answers import GOLDENS, IMAGE_ID, TINY
from support.families import assert_goldens_pass
from support.serving import serving


@pytest.fixture(scope="module")
def served():
    with serving(str(TINY), "--dtype", "float32") as running:
        yield running


def test_goldens_pass_with_default_flags_and_a_captured_decode_step(served):
    assert_goldens_pass(served, list(GOLDENS.values()))
    assert served.http.get("/version").json()["graphs"]["decode"] == "captured"


def test_goldens_pass_in_chunks_of_64():
    with serving(str(TINY), "--dtype", "float32", "--max-num-batched-tokens", "64") as server:
        assert_goldens_pass(server, list(GOLDENS.values()))


def test_empty_and_one_word_completions_among_image_chats_get_their_own_answers(served):
    def complete(prompt):
        return served.post("/v1/completions", prompt=prompt, max_tokens=1, temperature=0)

    prompts = ["", "river", [], "<|image|>"]
    alone = complete("river").json()["choices"][0]["text"]
    with ThreadPoolExecutor(5) as pool:
        chats = pool.submit(assert_goldens_pass, served, list(GOLDENS.values())[2:])
        rounds = [list(pool.map(complete, prompts))]
        while not chats.done():
            rounds.append(list(pool.map(complete, prompts)))
        chats.result()

    for empty, word, no_ids, lone_marker in rounds:
        assert empty.status_code in (200, 400)
        assert word.json()["choices"][0]["text"] == alone
        assert (no_ids.status_code, lone_marker.status_code) == (400, 400)


@pytest.mark.parametrize(
    "field", [{"allowed_token_ids": [IMAGE_ID]}, {"logit_bias": {IMAGE_ID: 1}}]
)
def test_output_cannot_be_constrained_to_the_image_id(served, field):
    response = served.chat(GOLDENS["tiny_23x17"]["messages"], **field)

    assert response.status_code == 400
    assert "767" in response.text
