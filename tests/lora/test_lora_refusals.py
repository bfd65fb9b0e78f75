"""What cannot be applied is refused by name, and costs nobody else anything."""

import json
import re

import pytest
import torch

from mmcore import LLM, EngineArgs, InvalidRequest, LoRARequest, StartupError
from mmcore.checkpoint.adaptable import AdaptableLayers
from mmcore.checkpoint.adapter_files import Adapter
from mmcore.checkpoint.files import Checkpoint
from mmcore.checkpoint.sources import RandomTensors
from mmcore.layers import Linear, Weights
from mmcore_kernels.reference import ReferenceKernels
from support.adapters import save_adapter
from support.chats import greedy

TEXT = "base_model.model.model.text_model"
QUERY = f"{TEXT}.layers.0.self_attn.q_proj"
A, B = f"{QUERY}.lora_A.weight", f"{QUERY}.lora_B.weight"


def pair(module, inputs=72, outputs=72, rank=4):
    return {
        f"{module}.lora_A.weight": torch.ones(rank, inputs),
        f"{module}.lora_B.weight": torch.ones(outputs, rank),
    }


def refused(tensors, why, config=None):
    """The error must name the first of the tensors."""
    return pytest.param(tensors, config or {}, why, id=why)


@pytest.mark.parametrize(
    ("tensors", "config", "why"),
    [
        refused({A: torch.ones(4, 80)}, "this model needs"),
        refused({B: torch.ones(80, 4)}, "this model needs"),
        refused({A: torch.ones(5, 72)}, "gives it rank 4"),
        refused({A: torch.ones(4, 72, dtype=torch.int8)}, "floats"),
        refused({B: torch.full((72, 4), torch.nan)}, "NaN"),
        refused(pair(f"{TEXT}.layers.7.self_attn.q_proj"), "no such layer"),
        refused(pair(f"{TEXT}.layers.0.mlp.experts.1.up_proj"), "an expert"),
        refused(pair(QUERY, rank=32), "--max-lora-rank 32", {"r": 32}),
        refused({f"{TEXT}.layers.1.mlp.up_proj.lora_A.weight": torch.ones(4, 72)}, "no lora_B"),
        refused({f"{QUERY}.lora_magnitude_vector": torch.ones(72)}, "use_dora", {"use_dora": True}),
        refused({f"{QUERY}.lora_B.bias": torch.ones(72)}, "trained in full"),
        refused({f"{TEXT}.norm.weight": torch.zeros(72)}, "trained in full"),
        refused({"base_model.model.lm_head.base_layer.weight": torch.ones(390, 72)}, "New tokens"),
        refused(pair(QUERY), "init_lora_weights", {"init_lora_weights": "pissa_niter_4"}),
        refused(pair(QUERY), "peft_type is IA3", {"peft_type": "IA3"}),
        refused(pair(QUERY), "alora_invocation_tokens", {"alora_invocation_tokens": [1]}),
    ],
)
def test_the_error_names_the_tensor(lora_llm, tmp_path, tensors, config, why):
    save_adapter(tmp_path, pair(QUERY) | tensors, {"r": 4, **config})

    with pytest.raises(InvalidRequest, match=why) as error:
        lora_llm.generate("fox", greedy(1), lora_request=LoRARequest("bad", 1, str(tmp_path)))

    assert next(iter(tensors)) in str(error.value)


@pytest.mark.parametrize(
    ("file", "content", "why"),
    [
        ("adapter_config.json", None, "has no adapter_config.json"),
        ("adapter_config.json", b"{", "not valid JSON"),
        ("adapter_config.json", b'{"r": "four"}', "no usable r"),
        ("adapter_config.json", b'{"r": 4, "rank_pattern": {"(": 2}}', "no usable r"),
        ("adapter_model.safetensors", None, "has neither"),
        ("adapter_model.safetensors", b"", "cannot be read"),
        ("adapter_model.safetensors", b"version https://git-lfs.github.com/", "LFS pointer"),
        ("adapter_model.safetensors", slice(-8), "cut short"),
    ],
)
def test_damaged_files(lora_llm, tmp_path, file, content, why):
    save_adapter(tmp_path, pair(QUERY), {"r": 4})
    whole = (tmp_path / file).read_bytes()
    (tmp_path / file).unlink()
    if content is not None:
        (tmp_path / file).write_bytes(whole[content] if isinstance(content, slice) else content)

    with pytest.raises(InvalidRequest, match=why):
        lora_llm.llm_engine.add_lora(LoRARequest("bad", 1, str(tmp_path)))


def test_weights_in_another_file_are_pointed_out(lora_llm, tmp_path, caplog):
    save_adapter(tmp_path, pair(QUERY), {"r": 4})
    (tmp_path / "vit.safetensors").touch()

    assert lora_llm.llm_engine.add_lora(LoRARequest("a", 1, str(tmp_path)))
    assert "vit.safetensors, which is not applied" in caplog.text


def test_a_pickle_may_hold_only_tensors(lora_llm, tmp_path):
    (tmp_path / "adapter_config.json").write_text("{}")
    torch.save({A: re.compile("x")}, tmp_path / "adapter_model.bin")

    with pytest.raises(InvalidRequest, match="only tensors are read"):
        lora_llm.llm_engine.add_lora(LoRARequest("bad", 1, str(tmp_path)))


def test_a_named_adapter_that_does_not_fit_stops_start_up(text_model, adapters):
    with pytest.raises(StartupError, match=r"lora_(embedding_)?A.* this base model"):
        LLM(text_model, lora_modules=[f"a={adapters.whole.folder}"])


def test_an_engine_without_adapters_says_how_to_enable_them(llm, adapters):
    with pytest.raises(InvalidRequest, match="enable_lora=True"):
        llm.generate("fox", lora_request=adapters.text.request)


@pytest.mark.parametrize(
    ("given", "why"),
    [(["/a/path"], "name=path"), (['{"name": "a"}'], "name=path"), (["a=/a", "a=/b"], "twice")],
)
def test_malformed_lora_modules(given, why):
    with pytest.raises(StartupError, match=why):
        EngineArgs(lora_modules=given)


def test_lora_modules_in_both_of_vllms_forms():
    stated = {"name": "b", "path": "/b,c", "base_model_name": "base"}

    args = EngineArgs(lora_modules=["a=/x=1", json.dumps(stated)])

    assert args.lora_modules == [("a", "/x=1", None), ("b", "/b,c", "base")]


@pytest.mark.parametrize("use", ["matrix", "while loading", "other rows"])
def test_a_layer_that_a_plugin_uses_in_its_own_way_is_not_silently_left_unchanged(tmp_path, use):
    kernels, x = ReferenceKernels(torch.device("cpu")), torch.ones(3, 8)
    layers = AdaptableLayers(kernels, torch.float32, slots=1, rank=4)
    plain = Weights(RandomTensors(), kernels, torch.float32).at("own")
    weights = Weights(RandomTensors(), kernels, torch.float32, _adaptable=layers).at("own")
    layer, usual = (Linear.load(w, 8, 6, activation="silu", gated=True) for w in (weights, plain))
    save_adapter(tmp_path, pair("own", 8, 6), {"r": 4})

    if use != "while loading":
        layers.finish_loading()
    if use == "other rows":
        with layers.by_row(torch.zeros(5, dtype=torch.int32), []):
            result = layer(x)
    else:
        result = kernels.linear(x, layer.matrix, activation="silu") if use == "matrix" else layer(x)

    torch.testing.assert_close(result, usual(x))
    with pytest.raises(StartupError, match=r"own\.lora_A\.weight is for a layer whose"):
        layers.room().fit(Adapter.open(Checkpoint.locate(str(tmp_path))))
