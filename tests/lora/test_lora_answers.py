"""With an adapter, the answers are those of transformers with the merged weights."""

import asyncio
import json
import os
import shutil
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file

from mmcore import LLM, AsyncLLMEngine, EngineArgs, InvalidRequest, LoRARequest, StartupError
from mmcore.worker.model_runner import ModelRunner
from support.adapters import (
    TOKENS,
    check_cases,
    check_result,
    expected_cases,
    merged,
    save_adapter,
    write_adapter,
)
from support.chats import greedy, picture, user


def start(model, **settings):
    return LLM(str(model), **{"dtype": "float32", "max_num_seqs": 8, **settings})


def core_of(llm):
    return llm.llm_engine._steps.core


@pytest.fixture
def plans(monkeypatch):
    seen, launch = [], ModelRunner.launch

    def recording(self, plan):
        seen.append(plan)
        return launch(self, plan)

    monkeypatch.setattr(ModelRunner, "launch", recording)
    return seen


def test_each_request_alone(lora_llm, cases):
    for case in cases:
        [result] = check_cases(lora_llm, [case])
        assert result.lora_request is case["request"]


def test_the_base_and_two_adapters_share_one_captured_step(lora_llm, cases, plans):
    check_cases(lora_llm, cases)

    decodes = [p for p in plans if all(chunk.phase.value == "decode" for chunk in p.chunks)]
    assert any(len({c.adapter and c.adapter.key for c in plan.chunks}) == 3 for plan in decodes)
    assert lora_llm._frontend.worker_info.graphs["decode"] == "captured"


def test_adapters_add_no_torch_operation_to_the_recorded_step(lora_llm, llm):
    def parts(llm):
        graph = next(iter(core_of(llm)._runner._graphs._graphs.values()))
        return len(graph._parts)

    assert parts(lora_llm) == parts(llm)


@pytest.mark.parametrize(
    "settings",
    [
        {"max_loras": 1},
        {"max_loras": 1, "max_cpu_loras": 2, "enforce_eager": True, "max_num_batched_tokens": 7},
        {"num_gpu_blocks_override": 5, "enable_prefix_caching": False},
        pytest.param({"tensor_parallel_size": 2, "max_loras": 2}),
        pytest.param({"tensor_parallel_size": 2, "max_loras": 1}, marks=pytest.mark.slow),
        pytest.param({"data_parallel_size": 2, "max_loras": 1}, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_under_other_settings(vision_model, cases, settings):
    llm = start(vision_model, enable_lora=True, **settings)

    check_cases(llm, cases)
    check_cases(llm, cases[::-1])


def test_with_steps_in_flight_while_the_only_slot_changes_hands(vision_model, cases):
    llm = start(vision_model, enable_lora=True, max_loras=1)
    core_of(llm)._overlap = True

    check_cases(llm, cases)


def test_the_encoders_graphs_do_not_skip_an_adapter(vision_model, cases, monkeypatch):
    monkeypatch.setenv("MMCORE_CPU_ENCODER_GRAPHS", "1")
    llm = start(vision_model, enable_lora=True)

    check_cases(llm, cases)
    assert llm._frontend.worker_info.graphs["encoder"] == "captured"


def test_prompt_logprobs_come_from_each_requests_own_adapter(lora_llm, reference, adapters):
    chat, used = [user("what is in this picture?")], [adapters.whole, None, adapters.text]

    results = lora_llm.chat(
        [chat] * 3, greedy(1, prompt_logprobs=0), False, [a and a.request for a in used]
    )

    for adapter, result in zip(used, results, strict=True):
        ids = result.prompt_token_ids
        with merged(reference.model, adapter):
            rows = reference.logprobs(reference.inputs(chat), positions=range(len(ids) - 1))
        ours = [step[i].logprob for i, step in zip(ids[1:], result.prompt_logprobs[1:])]  # noqa: B905
        assert ours == pytest.approx(rows[range(len(rows)), ids[1:]].tolist(), abs=5e-4)


def test_prefixes_and_pieces_are_shared_only_where_they_are_equal(lora_llm, adapters, tmp_path):
    chat = [user("the lazy dog " * 12, picture(77, (70, 40)), "what?")]
    pieces = core_of(lora_llm).scheduler.piece_cache
    copy = shutil.copytree(adapters.whole.folder, tmp_path / "copy")

    def reused(request):
        """Whether any of the prefix was, and how many pieces had to be encoded."""
        before = pieces.queries - pieces.hits
        [result] = lora_llm.chat(chat, greedy(1), False, request)
        return result.num_cached_tokens > 0, pieces.queries - pieces.hits - before

    _, count = reused(None)

    assert count > 0
    assert reused(adapters.text.request) == (False, 0)
    assert reused(adapters.whole.request) == (False, count)
    assert reused(LoRARequest("another name", 2, str(copy))) == (True, 0)


def test_a_folder_that_is_saved_again_is_read_again(lora_llm, reference, cases, tmp_path):
    for seed in (3, 4):
        adapter = write_adapter(reference.model, tmp_path, seed)
        check_cases(lora_llm, expected_cases(reference, [adapter], [cases[1]["messages"]]))


def test_an_adapter_that_vanishes_fails_only_its_own_request(lora_llm, reference, cases, tmp_path):
    engine, results = lora_llm.llm_engine, {}
    adapter = write_adapter(reference.model, tmp_path / "gone", 5)
    engine.add_request("gone", "the fox", greedy(2), lora_request=adapter.request)
    prompt = {"prompt_token_ids": cases[2]["prompt_token_ids"]}
    engine.add_request("kept", prompt, greedy(TOKENS, logprobs=0), lora_request=cases[2]["request"])
    shutil.rmtree(adapter.folder)

    while engine.has_unfinished_requests():
        results |= {result.request_id: result for result in engine.step()}

    assert "gone" in results["gone"].error
    check_result(results["kept"], cases[2])


@pytest.mark.parametrize("form", ["transformers 4", "bin", "bfloat16", "with the base's tensors"])
def test_other_forms_of_the_files(lora_llm, reference, adapters, cases, tmp_path, form):
    tensors = load_file(adapters.whole.folder / "adapter_model.safetensors")
    config = json.loads((adapters.whole.folder / "adapter_config.json").read_text())
    if form == "transformers 4":
        tensors = {
            name.replace("model.text_model", "language_model.model").replace(
                "_A.", "_A.default."
            ): t
            for name, t in tensors.items()
        }
    elif form == "bfloat16":
        tensors = {name: tensor.bfloat16() for name, tensor in tensors.items()}
    elif form == "with the base's tensors":
        head = reference.model.lm_head.weight.detach().bfloat16()
        tensors["base_model.model.lm_head.base_layer.weight"] = head
    save_adapter(tmp_path, tensors, config)
    if form == "bin":
        (tmp_path / "adapter_model.safetensors").unlink()
        strided = {name: t.mT.contiguous().mT if "_B" in name else t for name, t in tensors.items()}
        torch.save(strided, tmp_path / "adapter_model.bin")

    own = [case | {"request": LoRARequest("x", 1, tmp_path)} for case in cases[4:]]

    check_cases(lora_llm, own, 0.05 if form == "bfloat16" else 5e-4)


def test_named_adapters_need_no_other_setting(vision_model, reference, cases, tmp_path):
    wide = write_adapter(reference.model, tmp_path, 6, rank=24)
    [case] = expected_cases(reference, [wide], [cases[1]["messages"]])

    llm = start(vision_model, lora_modules=[f"wide={tmp_path}"])

    check_cases(llm, [case | {"request": LoRARequest("wide", 1)}, cases[1]])


def test_an_adapter_given_as_the_model_is_applied_to_its_base(adapters, cases):
    llm = start(adapters.whole.folder)

    check_cases(llm, [case | {"request": None} for case in cases[4:]])
    check_cases(llm, cases[2:4])  # another takes its place


def test_its_base_may_lie_beside_it_and_its_own_template_is_used(vision_model, reference, tmp_path):
    os.symlink(vision_model, tmp_path / "base")
    write_adapter(reference.model, tmp_path / "tuned", 7, base_model_name_or_path="base")
    (tmp_path / "tuned/chat_template.jinja").write_text("fox {{ messages[0].content[0].text }}")

    [result] = start(tmp_path / "tuned").chat([user("dog")], greedy(1))

    assert result.prompt == "fox dog"


@pytest.mark.parametrize("base", [None, "/no/such/folder"])
def test_if_its_base_is_not_found_the_error_says_how_to_give_it(reference, tmp_path, base):
    write_adapter(reference.model, tmp_path, 7, base_model_name_or_path=base)

    with pytest.raises(StartupError, match="Give the base as the model, with --lora-modules"):
        start(tmp_path)


def test_a_list_must_have_an_entry_for_each_prompt(lora_llm, adapters):
    with pytest.raises(InvalidRequest, match="each of the 2 prompts"):
        lora_llm.generate(["a", "b"], lora_request=[adapters.text.request])


@pytest.mark.slow
def test_the_asynchronous_engine(vision_model, cases):
    engine = AsyncLLMEngine(EngineArgs(vision_model, dtype="float32", enable_lora=True))

    async def check(case, name):
        prompt, params = {"prompt_token_ids": case["prompt_token_ids"]}, greedy(TOKENS, logprobs=0)
        outputs = engine.generate(prompt, params, name, lora_request=case["request"])
        check_result([output async for output in outputs][-1], case)

    async def run():
        assert await engine.add_lora(cases[2]["request"])
        with pytest.raises(InvalidRequest, match="no folder"):
            await engine.add_lora(replace(cases[2]["request"], lora_path="/no/such/folder"))
        await asyncio.gather(*(check(case, str(n)) for n, case in enumerate(cases[::2])))

    try:
        asyncio.run(run())
    finally:
        engine.shutdown()
