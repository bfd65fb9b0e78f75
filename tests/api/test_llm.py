import asyncio
import io
import subprocess
import sys

import pytest
from PIL import Image

from mmcore import (
    LLM,
    AsyncLLMEngine,
    EngineArgs,
    EngineError,
    InvalidRequest,
    LLMEngine,
    RequestOutputKind,
    SamplingParams,
)
from support.chats import encoded, greedy, image_part, picture, user

EOS = 2


def with_images(text, images):
    return {"prompt": text, "multi_modal_data": {"image": images}}


def answer(llm, prompt="the fox", **params):
    return llm.generate(prompt, greedy(**params))[0].outputs[0]


def test_every_form_of_a_prompt_gives_the_same_answer(llm):
    image, text = picture(), "<s>user: <image>what?</s>\nassistant:"
    [chat] = llm.chat([user(image, "what?")], greedy())
    forms = [
        with_images(text, image),
        with_images(text, [Image.open(io.BytesIO(encoded(image)))]),
        {
            "prompt_token_ids": llm.get_tokenizer().encode(text),
            "multi_modal_data": {"image": image},
        },
        {"prompt_token_ids": chat.prompt_token_ids, "multi_modal_data": {"image": image}},
    ]

    for result in llm.generate(forms, greedy()):
        assert (result.prompt_token_ids, result.outputs) == (chat.prompt_token_ids, chat.outputs)


def test_results_come_in_order_beyond_the_window(vision_model):
    prompts = [f"fox {number}" for number in range(9)]

    results = LLM(vision_model, max_num_seqs=2).generate(prompts, [greedy(9 - n) for n in range(9)])

    assert [(r.prompt, len(r.outputs[0].token_ids)) for r in results] == [
        (p, 9 - n) for n, p in enumerate(prompts)
    ]


@pytest.mark.parametrize(
    ("prompt", "why"),
    [
        (with_images("no marker", picture()), "Write <image> once"),
        (with_images("<image><image>", picture()), "2 image marker"),
        ("<image> alone", "0 image"),
        ("", "empty"),
        ("\ud83d", "Unicode"),
        ({"prompt_token_ids": [384]}, "end at 383"),
        ({"prompt_token_ids": [5] * 1024}, "maximum context length is 1024"),
        (with_images("<image>" * 9, [picture()] * 9), "from images"),
        (with_images("<image>" * 65, [picture()] * 65), "at most 64"),
        (with_images("<image>", encoded(picture(), "JPEG")[:-128]), "Image 1 is damaged"),
        ({"prompt": "a", "multi_modal_data": {"audio": []}}, "multi_modal_data"),
        (
            {**with_images("<image>", picture()), "mm_processor_kwargs": {"crops": 1}},
            "settings are",
        ),
    ],
    ids=lambda value: ascii(value)[:20],
)
def test_a_bad_prompt_is_refused_and_leaves_nothing_behind(llm, prompt, why):
    with pytest.raises(InvalidRequest, match=why):
        llm.generate(["fine", prompt], greedy())

    assert not llm.llm_engine.has_unfinished_requests()
    assert len(answer(llm).token_ids) == 8


def test_a_text_model_refuses_images(text_model):
    with pytest.raises(InvalidRequest, match="text-only"):
        LLM(text_model).chat([user(picture())])


def test_a_request_may_carry_many_images_by_default(llm):
    parts = [image_part(picture(seed), detail="low") for seed in range(40)]

    [result] = llm.chat([user(*parts)], greedy(2))

    assert result.prompt_token_ids.count(3) == 40 * 16


def test_the_end_of_the_context_ends_the_answer(llm):
    output = answer(llm, [[50] * 1020], max_tokens=None)

    assert (len(output.token_ids), output.finish_reason) == (4, "length")


def test_end_of_sequence_min_tokens_and_ignore_eos(llm):
    eager_to_end = {"logit_bias": {EOS: 100}, "logprobs": 0}

    ended = answer(llm, ignore_eos=False, **eager_to_end)
    delayed = answer(llm, ignore_eos=False, min_tokens=3, **eager_to_end)

    assert (ended.token_ids, ended.text, ended.finish_reason, ended.stop_reason) == (
        [EOS],
        "",
        "stop",
        None,
    )
    assert (delayed.token_ids.index(EOS), len(delayed.logprobs)) == (3, 4)
    assert answer(llm, **eager_to_end).token_ids == [EOS] * 8


def test_stop_token_ids_and_stop_strings(llm):
    letters = llm.get_tokenizer().convert_tokens_to_ids([*"ABCDEFGHIJ"])
    alphabet = {
        "allowed_token_ids": letters,
        "logit_bias": {token: 1000 - 50 * rank for rank, token in enumerate(letters)},
        "repetition_penalty": 100,
        "logprobs": 1,
    }

    by_id = answer(llm, stop_token_ids=[letters[2]], **alphabet)
    by_text = answer(llm, stop=["DEF"], **alphabet)

    assert (by_id.text, by_id.token_ids, by_id.stop_reason) == ("AB", letters[:3], letters[2])
    assert (by_text.text, by_text.token_ids, by_text.stop_reason) == ("ABC", letters[:6], "DEF")
    assert len(by_text.logprobs) == 6
    assert answer(llm, stop=["B"], min_tokens=2, **alphabet).text == "ABCDEFGH"


def test_every_choice_sees_the_image(llm):
    chat = [user(picture(5), "what?")]

    [several], [one] = llm.chat(chat, greedy(n=3)), llm.chat(chat, greedy())

    assert [(o.index, o.token_ids) for o in several.outputs] == [
        (i, one.outputs[0].token_ids) for i in range(3)
    ]


def test_sampled_choices_differ_and_a_seed_repeats_them(llm):
    def sample(seed):
        [result] = llm.generate("fox", greedy(n=3, temperature=1, seed=seed))
        return [tuple(output.token_ids) for output in result.outputs]

    assert sample(1) == sample(1) != sample(9)
    assert len({*sample(None), *sample(None)}) == 6


def test_the_engine_seed_repeats_unseeded_requests(text_model):
    runs = [answer(LLM(text_model, seed=seed), temperature=1).token_ids for seed in (1, 1, 2)]

    assert runs[0] == runs[1] != runs[2]


def test_the_engine_steps_and_aborts(vision_model, llm):
    engine = LLMEngine.from_engine_args(EngineArgs(model=vision_model, dtype="float"))
    engine.add_request("kept", inputs="the fox", params=greedy())
    engine.add_request("dropped", with_images("<image>", picture()), greedy(100))
    with pytest.raises(InvalidRequest, match="in use"):
        engine.add_request("kept", "again", greedy())

    outputs = engine.step()
    engine.abort_request("dropped")
    while engine.has_unfinished_requests():
        outputs += engine.step()

    assert [(o.request_id, len(o.outputs[0].token_ids), o.finished) for o in outputs] == [
        ("kept", n, n == 8) for n in range(1, 9)
    ]
    assert outputs[-1].outputs[0] == answer(llm)
    assert engine._steps.core.scheduler.piece_cache.pinned_rows == 0


def test_the_async_engine_streams_aborts_and_shuts_down(vision_model, llm):
    engine = AsyncLLMEngine.from_engine_args(EngineArgs(model=vision_model, dtype="float32"))
    prompt = with_images("<image>fox", picture())

    async def deltas(request_id):
        params = greedy(output_kind=RequestOutputKind.DELTA)
        return [
            t
            async for o in engine.generate(prompt, params, request_id)
            for t in o.outputs[0].token_ids
        ]

    async def aborted():
        async for output in engine.generate("fox", greedy(1000), "long"):
            await engine.abort("long")
            last = output
        return last.outputs[0].finish_reason

    async def together():
        return await asyncio.gather(deltas("a"), deltas("b"), aborted())

    expected = answer(llm, prompt).token_ids
    assert asyncio.run(together()) == [expected, expected, "abort"]
    assert asyncio.run(deltas("a")) == expected  # in another event loop
    engine.shutdown()
    with pytest.raises(EngineError, match="shut down"):
        asyncio.run(deltas("c"))


def test_llm_needs_none_of_the_servers_libraries(vision_model):
    script = f"""
import sys
sys.modules.update(dict.fromkeys(["fastapi", "uvicorn", "starlette", "pydantic", "pybase64"]))
from mmcore import LLM
print(len(LLM({vision_model!r}).chat({[user(picture(), "hi")]!r})))"""

    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "1\n"


def test_sampling_params_are_copied_when_a_request_is_added(llm):
    params = SamplingParams(max_tokens=2, allowed_token_ids=[60])
    llm.llm_engine.add_request("own", "fox", params)
    params.allowed_token_ids[0] = 61

    outputs = llm.llm_engine.step() + llm.llm_engine.step()

    assert outputs[-1].outputs[0].token_ids == [60, 60]
