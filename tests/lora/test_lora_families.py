"""Every linear layer of every family takes an adapter: the decoder's, tower's and projector's."""

import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

from generic_checkpoints import save_checkpoint
from generic_recipes import SERVED
from mmcore import LLM
from mmcore.testing import TransformersReference, logprobs_of, read_golden
from support.adapters import TOKENS, check_cases, expected_cases, merged, write_adapter
from support.chats import greedy, picture, user
from support.checkpoints import write_vision_model
from support.gpu_goldens import PLUGINS, STORED
from support.quantisers import write_quantised

QUICK = ("pixtral", "mllama", "qwen3_5_moe", "gemma4_small", "phi3v")
# transformers has no class for these, does not read their files, or masks their images otherwise.
WITHOUT_REFERENCE = ("phi3v", "pixtral_native", "mllama")
KINDS = (nn.Linear, nn.Conv2d, nn.Conv3d, nn.Embedding)
# Of the embeddings, only the tokens' can be adapted.
TARGETS = r"(?!.*(position|pos_embed|_per_layer$|tile_emb|vision_embed\.wte)).*"
slow = pytest.mark.slow


def families(names):
    return [name if name in QUICK else pytest.param(name, marks=slow) for name in names]


def start(folder, **settings):
    return LLM(str(folder), dtype="float32", max_num_seqs=8, **settings)


def check_family(folder, scratch, kinds=KINDS, **settings):
    reference = TransformersReference(folder)
    both = [
        write_adapter(reference.model, scratch / str(n), n, TARGETS, kinds=kinds) for n in (1, 2)
    ]
    chats = [[user(picture(1, (70, 50)), "what is this?")], [user("the fox and the dog " * 9)]]
    llm = start(folder, enable_lora=True, max_num_batched_tokens=48, **settings)

    check_cases(llm, expected_cases(reference, [both[0], None, both[1]], chats), 2e-3)
    return llm


@pytest.mark.parametrize("family", families(n for n in STORED if n not in WITHOUT_REFERENCE))
def test_against_transformers(family, tmp_path):
    llm = check_family((PLUGINS / STORED[family]).parent, tmp_path)

    assert llm._frontend.worker_info.graphs["decode"] == "captured"


@slow
@pytest.mark.parametrize("family", ["qwen3_5_moe", "gemma4_small", "qwen2_5_vl"])
def test_on_two_ranks(family, tmp_path):
    check_family((PLUGINS / STORED[family]).parent, tmp_path, tensor_parallel_size=2)


@pytest.mark.parametrize(
    "kind", ["llava", *(pytest.param(kind, marks=slow) for kind in ("internvl", "glm_ocr"))]
)
def test_the_generic_plugin(kind, tmp_path):
    folder = save_checkpoint(tmp_path / "model", kind, SERVED[kind])

    check_family(folder, tmp_path, (nn.Linear,), model_impl="transformers")


@pytest.mark.parametrize("kind", ["llava_onevision", pytest.param("aria", marks=slow)])
def test_all_linear_also_names_a_layer_that_torchs_attention_never_calls(kind, tmp_path):
    folder = save_checkpoint(tmp_path / "model", kind, SERVED[kind])
    reference = TransformersReference(folder)
    adapter = write_adapter(reference.model, tmp_path / "adapter", 1)
    layers = reference.model.named_modules()
    [idle] = [name for name, layer in layers if isinstance(layer, nn.MultiheadAttention)]
    del adapter.updates[f"{idle}.out_proj"]
    cases = expected_cases(reference, [adapter, None], [[user(picture(1), "what is this?")]])

    check_cases(start(folder, enable_lora=True, model_impl="transformers"), cases, 2e-3)


class Matrices:
    """Stands in for a model of transformers, with a module for each matrix of a checkpoint."""

    def __init__(self, tensors):
        self._tensors = tensors

    def named_modules(self):
        for name, tensor in self._tensors.items():
            if tensor.dim() == 2 and name.endswith(".weight"):
                module = nn.Linear(1, 1)
                module.weight = nn.Parameter(tensor.float())
                yield name.removesuffix(".weight"), module


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=slow)])
@pytest.mark.parametrize("family", families(WITHOUT_REFERENCE))
def test_against_a_merged_checkpoint(family, ranks, tmp_path):
    golden = PLUGINS / STORED[family]
    copy = shutil.copytree(golden.parent, tmp_path / "merged")
    [file] = copy.glob("*.safetensors")
    tensors = load_file(file)
    targets = r"(?!.*(embed_tokens$|embeddings?$|wte$)).*"
    adapter = write_adapter(Matrices(tensors), tmp_path / "adapter", 1, targets)
    for name, update in adapter.updates.items():
        tensors[f"{name}.weight"] = tensors[f"{name}.weight"].float() + update
    save_file(tensors, file)
    cases = read_golden(golden)[:2]

    answers = start(copy).chat([case["messages"] for case in cases], greedy(TOKENS, logprobs=0))

    adapted = [
        case
        | {"output_token_ids": own.token_ids, "output_logprobs": logprobs_of(own)}
        | {"request": adapter.request}
        for case, own in zip(cases, (answer.outputs[0] for answer in answers), strict=True)
    ]
    plain = [case | {"request": None} for case in cases]
    check_cases(
        start(golden.parent, enable_lora=True, tensor_parallel_size=ranks), adapted + plain, 2e-3
    )


@pytest.mark.parametrize("quantization", ["int8", "int4"])
def test_on_a_base_that_is_quantised_as_it_loads(vision_model, reference, adapters, quantization):
    """The adapter must move the logprobs as it does on the original base."""
    chat = [user(picture(1, (70, 40)), "what is in this picture? " * 4)]
    llm = start(vision_model, enable_lora=True, quantization=quantization, max_logprobs=-1)

    def ours(request):
        [result] = llm.chat(chat, greedy(1, logprobs=384), False, request)
        return torch.tensor([result.outputs[0].logprobs[0][token].logprob for token in range(384)])

    def theirs(adapter):
        with merged(reference.model, adapter):
            return reference.logprobs(reference.inputs(chat))[0]

    rounding = (ours(None) - theirs(None)).std()
    error = (ours(adapters.whole.request) - theirs(adapters.whole)).std()

    assert error < 2 * rounding
    assert error < (theirs(adapters.whole) - theirs(None)).std() / 2


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=slow)])
def test_on_a_base_in_published_formats(tmp_path, ranks):
    (tmp_path / "original").mkdir()
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 4}
    original = write_vision_model(tmp_path / "original", sizes, **sizes)
    packed, floats = write_quantised(original, tmp_path, ["awq", "gptq_desc_act", "w8a8"])
    reference = TransformersReference(floats)
    adapter = write_adapter(reference.model, tmp_path / "adapter", 1)
    cases = expected_cases(reference, [adapter, None], [[user(picture(1, (70, 50)), "what?")]])

    check_cases(start(packed, enable_lora=True, tensor_parallel_size=ranks), cases, 2e-3)
