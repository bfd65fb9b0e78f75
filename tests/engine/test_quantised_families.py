"""Every family runs quantised checkpoints, and answers as transformers does on their weights."""

import re
from collections import defaultdict

import pytest
import torch
from safetensors.torch import load_file, save_file

from generic_checkpoints import save_checkpoint, save_text_model
from generic_recipes import SERVED
from mmcore import LLM, StartupError
from mmcore.layers import Weights
from mmcore.testing import TransformersReference, check_golden, check_plugin
from mmcore_kernels.cpu.kernels import CpuKernels
from mmcore_kernels.interface import Kernels
from mmcore_kernels.quantised import QuantisedData
from support.chats import greedy, logprobs_of, picture, user
from support.gpu_goldens import FAMILIES, PLUGINS, STORED, checkpoint_and_cases
from support.quantisers import FORMATS, is_linear, write_quantised

slow = pytest.mark.slow
# In turn, so that the parts of a fused projection differ. None leaves a layer as floats.
MIXED = ["awq", "fp8_by_block", "gptq_desc_act", None, "nvfp4", "nf4", "w4a16_asym", "w8a8"]
STACKABLE = ["fp8_by_block", "w4a16_asym", "fp8_by_tensor"]
CHATS = {"text": [user("What is near the middle?")], "image": [user(picture(1), "What is it?")]}
EXPERTS = {"num_local_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 40}
on_one_and_two_ranks = pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=slow)])


def quick(names, *chosen):
    return [name if name in chosen else pytest.param(name, marks=slow) for name in names]


def start(folder, **settings):
    usual = {"dtype": "float32", "max_num_seqs": 4}
    return LLM(str(folder), **usual | settings)


def of_transformers(folder, images=True):
    reference = TransformersReference(folder)
    return [reference.case(n, chat, 6) for n, chat in CHATS.items() if images or n == "text"]


def of_the_floats(folder):
    """For families that transformers does not run as published. Goldens check their floats."""
    results = start(folder).chat(list(CHATS.values()), greedy(6, logprobs=0), use_tqdm=False)
    return [
        {
            "messages": chat,
            "prompt_token_ids": result.prompt_token_ids,
            "output_token_ids": result.outputs[0].token_ids,
            "output_logprobs": logprobs_of(result.outputs[0]),
        }
        for chat, result in zip(CHATS.values(), results, strict=True)
    ]


def is_flat(name, tensor):
    return is_linear(name, tensor) and tensor.dim() == 2


def is_stacked(name, tensor):
    return is_linear(name, tensor) and tensor.dim() == 3


@pytest.fixture
def packed_as_codes(monkeypatch):
    """The layers that reach the kernels as codes. It fails if any is made dense on its way."""
    layers = set()

    def note(weight):
        if hasattr(weight, "parts"):
            layers.update(p.shard.layer for p in weight.parts if type(p.read()) is QuantisedData)

    def spy(kind, name, matrices):
        usual = getattr(kind, name)

        def pack(kernels, weight, *args, **options):
            for matrix in matrices(weight):
                note(matrix)
            return usual(kernels, weight, *args, **options)

        monkeypatch.setattr(kind, name, pack)

    spy(Kernels, "pack", lambda weight: [weight])
    spy(CpuKernels, "pack_experts", list)
    monkeypatch.setattr(Weights, "read", refusing_quantised)
    return layers


def refusing_quantised(weights, name, *args, usual=Weights.read):
    assert not weights.is_quantised(name), f"{weights._full(name)} was made dense."
    return usual(weights, name, *args)


@on_one_and_two_ranks
@pytest.mark.parametrize("family", quick(FAMILIES, "smolvlm", "gemma4_small", "qwen3_5_moe"))
def test_every_family_with_formats_mixed(tmp_path, packed_as_codes, family, ranks):
    original, _ = checkpoint_and_cases(family, tmp_path / "original")
    packed, floats = write_quantised(original, tmp_path, MIXED, is_flat)
    own = family in ("phi3v", "mllama", "pixtral_native")
    cases = of_the_floats(floats) if own else of_transformers(floats)

    check_golden(start(packed, tensor_parallel_size=ranks), cases, tolerance=5e-4)

    assert packed_as_codes or ranks > 1


@pytest.mark.parametrize("kind", quick(FORMATS, "awq", "gptq_desc_act", "fp8_by_block", "nf4"))
def test_every_format_with_the_embedding_too(vision_model, tmp_path, kind):
    def chosen(name, tensor):
        return is_linear(name, tensor) or "embed_tokens" in name

    packed, floats = write_quantised(vision_model, tmp_path, kind, chosen)
    llm = start(packed)

    check_golden(llm, of_transformers(floats), tolerance=5e-4)

    assert llm._frontend.worker_info.graphs["decode"] == "captured"


@on_one_and_two_ranks
@pytest.mark.parametrize("family", quick(["gemma3", "gemma4_small"], "gemma4_small"))
def test_a_quantised_embedding_that_is_also_the_output_layer(tmp_path, family, ranks):
    original = (PLUGINS / STORED[family]).parent
    packed, floats = write_quantised(original, tmp_path, "w4a16", lambda n, _: "embed_tokens" in n)

    check_golden(start(packed, tensor_parallel_size=ranks), of_transformers(floats), tolerance=5e-4)


class OneByOne:
    """Saves stacked experts apart, as llm-compressor and GPTQModel do."""

    def __init__(self, transposed):
        self._turn = (lambda x: x.mT) if transposed else (lambda x: x)

    def __call__(self, tensors):
        apart = {}
        for name, tensor in tensors.items():
            level, _, last = name.rpartition(".")
            if not is_stacked(name, tensor):
                apart[name] = tensor
                continue
            names = ["gate_proj", "up_proj"] if last == "gate_up_proj" else [last]
            for index, expert in enumerate(self._turn(tensor)):
                for own, part in zip(names, expert.chunk(len(names)), strict=True):
                    apart[f"{level}.{index}.{own}.weight"] = part.clone()
        return apart

    def undo(self, tensors):
        whole, stacks = {}, defaultdict(lambda: defaultdict(list))
        for name, tensor in sorted(tensors.items()):
            if one := re.fullmatch(r"((?!mtp).+\.experts)\.(\d+)\.(\w+)\.weight", name):
                last = "down_proj" if one[3] == "down_proj" else "gate_up_proj"
                stacks[f"{one[1]}.{last}"][one[2]].append(tensor)
            else:
                whole[name] = tensor
        for name, experts in stacks.items():
            whole[name] = self._turn(torch.stack([torch.cat(own) for own in experts.values()]))
        return whole


@on_one_and_two_ranks
@pytest.mark.parametrize("apart", [False, True], ids=["stacked", "one by one"])
@pytest.mark.parametrize(
    "family", quick(["qwen3_vl_moe", "qwen3_5_moe", "gemma4_experts"], "qwen3_vl_moe")
)
def test_quantised_experts(tmp_path, packed_as_codes, family, apart, ranks):
    original = (PLUGINS / STORED[family]).parent
    change = OneByOne(transposed=family == "qwen3_vl_moe") if apart else dict
    kinds = MIXED if apart else STACKABLE
    packed, floats = write_quantised(
        original, tmp_path, kinds, lambda n, _: ".experts." in n, change
    )

    check_golden(start(packed, tensor_parallel_size=ranks), of_transformers(floats), tolerance=5e-4)

    assert len(packed_as_codes) > 10 or ranks > 1


def test_gemma4s_experts_where_modelopt_saves_them(tmp_path):
    original = (PLUGINS / STORED["gemma4_experts"]).parent
    packed, floats = write_quantised(
        original, tmp_path, "modelopt_nvfp4", lambda n, _: ".experts." in n, OneByOne(False)
    )
    tensors = load_file(file := packed / "model.safetensors")
    save_file({n.replace(".experts.", ".moe.experts."): x for n, x in tensors.items()}, file)

    check_golden(start(packed), of_transformers(floats, images=False), tolerance=5e-4)


@pytest.mark.parametrize(("folder", "kind"), [("_native", "fp8_mistral"), ("", "fp8_by_tensor")])
def test_mistrals_fp8_in_both_layouts(tmp_path, folder, kind):
    def chosen(name, tensor):
        return is_linear(name, tensor) and "layers" in name and "vision" not in name

    data = PLUGINS / "pixtral/tests/data"
    packed, _ = write_quantised(data / f"ministral3{folder}", tmp_path / "ours", kind, chosen)
    _, floats = write_quantised(data / "ministral3", tmp_path / "theirs", kind, chosen)

    check_golden(start(packed), of_transformers(floats, images=False), tolerance=5e-4)


@on_one_and_two_ranks
@pytest.mark.parametrize("kind", quick(SERVED, "llava"))
def test_the_generic_plugin_with_formats_mixed(tmp_path, kind, ranks):
    original = save_checkpoint(tmp_path / "original", kind, SERVED[kind])
    packed, floats = write_quantised(original, tmp_path, MIXED, is_flat)
    llm = start(packed, model_impl="transformers", tensor_parallel_size=ranks, max_model_len=1024)

    check_golden(llm, [TransformersReference(floats).case("", CHATS["image"], 6)], tolerance=5e-4)


@on_one_and_two_ranks
@pytest.mark.parametrize("layout", ["one by one", "stacked"])
@pytest.mark.parametrize("kind", quick(["mixtral", "qwen3_moe"], "mixtral"))
def test_the_generic_plugin_keeps_experts_packed(tmp_path, packed_as_codes, kind, layout, ranks):
    original = save_text_model(tmp_path / "original", kind, **EXPERTS)
    stacked = layout == "stacked"
    if stacked:
        tensors = TransformersReference(original).model.state_dict()
        save_file({n: x.clone() for n, x in tensors.items()}, original / "model.safetensors")
    kinds = STACKABLE if stacked else MIXED
    packed, floats = write_quantised(original, tmp_path, kinds, lambda n, _: ".experts." in n)
    llm = start(packed, model_impl="transformers", tensor_parallel_size=ranks, max_model_len=256)

    check_golden(llm, of_transformers(floats, images=False), tolerance=5e-4)

    assert len(packed_as_codes) > 10 or ranks > 1


@pytest.mark.parametrize("flag", ["int8", "int4"])
def test_a_flag_quantises_only_what_is_still_floats(text_model, tmp_path, flag):
    def errors(folder, chosen):
        packed, floats = write_quantised(text_model, tmp_path / folder, "gptq", chosen)
        [case], llm = of_transformers(floats, images=False), start(packed, quantization=flag)
        assert llm._frontend.worker_info.quantization == f"gptq and {flag}"
        [result] = llm.chat(case["messages"], greedy(1, logprobs=0), use_tqdm=False)
        return abs(logprobs_of(result.outputs[0])[0] - case["output_logprobs"][0])

    assert errors("all", is_linear) < 5e-5
    assert 5e-5 < errors("not the head", lambda n, x: is_linear(n, x) and "head" not in n) < 0.2


def test_what_transformers_makes_dense_is_not_quantised_again(tmp_path, monkeypatch):
    monkeypatch.setattr("mmcore_transformers.loading.find_quantised_experts", lambda *_: {})
    original = save_text_model(tmp_path / "original", "mixtral", **EXPERTS)
    packed, floats = write_quantised(original, tmp_path, "fp8_by_channel")
    llm = start(packed, model_impl="transformers", quantization="int8", max_model_len=256)

    check_golden(llm, of_transformers(floats, images=False), tolerance=5e-4)


def test_a_code_that_is_nan_ends_start_up(text_model, tmp_path):
    packed, _ = write_quantised(text_model, tmp_path, "fp8_by_channel")
    tensors = load_file(packed / "model.safetensors")
    tensors["model.layers.0.mlp.up_proj.weight"].view(torch.uint8)[3, 3] = 0x7F
    save_file(tensors, packed / "model.safetensors")

    with pytest.raises(StartupError, match=r"up_proj\.weight holds NaN"):
        start(packed)


@slow
def test_the_conformance_kit_takes_a_quantised_checkpoint(vision_model, tmp_path):
    packed, _ = write_quantised(vision_model, tmp_path, MIXED)

    verdicts = check_plugin(packed, checks=["weights", "reference"])

    assert set(verdicts.values()) == {"passed"}
