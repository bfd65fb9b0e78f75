"""The tiny checkpoint against goldens made with Meta's masking rule."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from safetensors.torch import load_file, save_file

from mmcore import LLM
from mmcore.worker.graphs import DecodeGraphs
from support.chats import greedy, logprobs_of, picture, say, user
from support.families import assert_goldens_pass, golden_cases
from support.serving import serving

TINY = Path(__file__).parent / "data" / "tiny"
GOLDENS = {case["name"]: case for case in golden_cases(TINY / "golden_meta_rule.json")}
IMAGE_ID = 768  # one past the last logit


@pytest.fixture(scope="module")
def served():
    with serving(str(TINY), "--dtype", "float32") as running:
        yield running


@pytest.fixture(scope="module")
def engine():
    return LLM(str(TINY), dtype="float32")


@pytest.fixture(scope="module")
def plain_engine():
    return LLM(str(TINY), dtype="float32", enforce_eager=True, enable_prefix_caching=False)


def answers(llm, chats, tokens=12):
    return llm.chat(chats, greedy(tokens, logprobs=0))


def assert_same(results, expected):
    for result, wanted in zip(results, expected, strict=True):
        [ours], [theirs] = result.outputs, wanted.outputs
        assert ours.token_ids == theirs.token_ids
        assert logprobs_of(ours) == pytest.approx(logprobs_of(theirs), abs=1e-4)


def assert_golden(llm, *names):
    results = answers(llm, [GOLDENS[name]["messages"] for name in names])
    for name, result in zip(names, results, strict=True):
        [output], case = result.outputs, GOLDENS[name]
        assert output.token_ids == case["output_token_ids"], name
        assert logprobs_of(output) == pytest.approx(case["output_logprobs"], abs=0.002), name
    return results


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
    ("names", "graphs"),
    [
        (["text_only", "text_system_multi_turn"], {False}),
        (["text_only", "wide_900x260", "text_system_multi_turn"], {True}),
        (["wide_900x260", "tall_230x810", "two_images"], {True}),
    ],
    ids=["no images", "some images", "only images"],
)
def test_a_replayed_graph_equals_eager(engine, plain_engine, monkeypatch, names, graphs):
    eager = assert_golden(plain_engine, *names)
    assert_golden(engine, *names)  # with their images encoded, all requests decode together
    replay, full_batches = DecodeGraphs.replay, set()

    def watched(self, size, rows, *, cross):
        full_batches.update([cross] if rows == len(names) else [])
        return replay(self, size, rows, cross=cross)

    monkeypatch.setattr(DecodeGraphs, "replay", watched)

    assert_same(assert_golden(engine, *names), eager)
    assert full_batches == graphs


def test_a_cached_prefix_that_ends_inside_an_images_span_still_sees_the_image(engine):
    assert_golden(engine, "long_text_after_image")

    [again] = assert_golden(engine, "long_text_after_image")

    assert again.num_cached_tokens > again.prompt_token_ids.index(IMAGE_ID)


def test_a_prefix_is_shared_only_as_far_as_its_images_agree(engine, plain_engine):
    first, second, third = picture(1), picture(2, (700, 300)), picture(3, (700, 300))
    text = "Count the shapes by the river. " * 10
    chats = [
        [user(text, first, text, second, text)],
        [user(text, first, text, second, text, "Why?")],  # the hit ends in the second's span
        [user(text, first, text, third, text)],  # in the first's
        [user(text, third, text, second, text)],  # before any image
    ]

    results = [answers(engine, chat)[0] for chat in chats]

    assert_same(results, answers(plain_engine, chats))
    one, two = (i for i, token in enumerate(results[0].prompt_token_ids) if token == IMAGE_ID)
    cold, late, middle, early = (result.num_cached_tokens for result in results)
    assert cold < early <= one < middle <= two < late


def test_preempted_requests_that_share_an_image_answer_as_they_do_alone(engine):
    chats = [[user(picture(1), question)] for question in ("What is this?", "Look closely.")]
    capacity = engine._frontend.worker.capacity
    # Four one-tile requests start with a block of text each, and cannot all grow to five.
    blocks, tokens = 4 * (capacity.cross_blocks(1601) + 3), 4 * capacity.block_size
    tight = LLM(str(TINY), dtype="float32", num_gpu_blocks_override=blocks)

    results = answers(tight, chats * 2, tokens)

    assert tight.llm_engine._steps.core.scheduler.preemptions
    assert_same(results, [answers(engine, chat, tokens)[0] for chat in chats] * 2)


def test_prompt_logprobs_score_the_text_and_leave_out_the_image_id(engine):
    case, image = GOLDENS["text_only"], picture(1)
    ids = [*case["prompt_token_ids"], *case["output_token_ids"], IMAGE_ID, 10]
    prompt = {"prompt_token_ids": ids, "multi_modal_data": {"image": image}}

    scores = engine.generate(prompt, greedy(1, prompt_logprobs=1))[0].prompt_logprobs

    assert [i for i, score in enumerate(scores) if score is None] == [0, len(ids) - 2]
    before_image = [s[t].logprob for s, t in zip(scores[-14:-2], ids[-14:-2], strict=True)]
    assert before_image == pytest.approx(case["output_logprobs"], abs=0.002)


def test_the_image_id_is_not_penalised_in_place_of_the_last_logit(engine):
    last, chat = IMAGE_ID - 1, GOLDENS["tiny_23x17"]["messages"]
    penalties = {"repetition_penalty": 1e6, "presence_penalty": 2, "frequency_penalty": 2}

    # 10 is in the prompt, so its raised logit shrinks to nothing. So would the last one's.
    params = greedy(1, logit_bias={10: 300, last: 200, 5: 100}, **penalties)

    assert engine.chat(chat, params)[0].outputs[0].token_ids == [last]


@pytest.mark.parametrize(
    "field", [{"allowed_token_ids": [IMAGE_ID]}, {"logit_bias": {IMAGE_ID: 1}}]
)
def test_output_cannot_be_constrained_to_the_image_id(served, field):
    response = served.chat(GOLDENS["tiny_23x17"]["messages"], **field)

    assert response.status_code == 400
    assert "767" in response.text


@pytest.mark.parametrize(
    ("between", "expected"),
    [
        ([], [user("Be brief.\n\n", picture(1), "What?")]),
        ([say("system", "Be kind.")], [user("Be brief.\n\nBe kind.\n\n", picture(1), "What?")]),
        (
            [say("assistant", "Hello.")],
            [user("Be brief."), say("assistant", "Hello."), user(picture(1), "What?")],
        ),
    ],
)
def test_system_text_reaches_the_prompt_where_the_template_objects(engine, between, expected):
    chat = [say("system", "Be brief."), *between, user(picture(1), "What?")]

    ours, wanted = answers(engine, [chat, expected], 1)

    assert ours.prompt_token_ids == wanted.prompt_token_ids


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_sixteen_bit_types_stay_near_the_goldens(dtype):
    llm, case = LLM(str(TINY), dtype=dtype), GOLDENS["tall_230x810"]

    [output] = answers(llm, case["messages"], 4)[0].outputs

    assert llm._frontend.worker.graphs["decode"] == "captured"
    assert output.token_ids == case["output_token_ids"][:4]
    assert logprobs_of(output) == pytest.approx(case["output_logprobs"][:4], abs=0.15)


def test_shards_under_todays_tensor_names_load(tmp_path):
    def renamed(name):
        if name.startswith("language_model.lm_head"):
            return name.removeprefix("language_model.")
        return "model." + name.replace("language_model.model.", "language_model.")

    shutil.copytree(TINY, tmp_path, dirs_exist_ok=True, ignore=lambda *_: ["model.safetensors"])
    tensors = {renamed(n): t for n, t in load_file(TINY / "model.safetensors").items()}
    index = {name: f"part-{number % 3}.safetensors" for number, name in enumerate(tensors)}
    for file in set(index.values()):
        save_file({n: t for n, t in tensors.items() if index[n] == file}, tmp_path / file)
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": index}))

    assert_golden(LLM(str(tmp_path), dtype="float32"), "wide_900x260")
