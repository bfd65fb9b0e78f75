"""Adapters that PEFT itself made, against transformers with PEFT."""

import copy
import gc

import pytest
import torch

from mmcore import LLM, InvalidRequest, LoRARequest
from mmcore.testing import TransformersReference
from smolvlm_reference import DEFAULT, photo, processed, reference
from support.adapters import TOKENS, check_cases
from support.chats import greedy, picture, say, user
from support.gpu_goldens import PLUGINS, STORED

pytestmark = pytest.mark.slow

ONE_TILE = {"do_image_splitting": False}
LESSON = "Arr, a striped ship's cat be starin' at the horizon, matey."
ANSWER = (
    "A cup of espresso stands on a red saucer, with a small spoon beside it. The table is made of "
    "worn wood, and the light comes from a window on the left, so the foam looks almost golden."
)


@pytest.fixture(scope="module")
def peft():
    return pytest.importorskip("peft")


def saved_by_peft(peft, folder, family, **config):
    """A reference whose model has a random adapter, which is saved in `folder`."""
    own = TransformersReference((PLUGINS / STORED[family]).parent)
    torch.manual_seed(0)
    wrapped = peft.get_peft_model(own.model, peft.LoraConfig(r=4, lora_alpha=6, **config)).eval()
    for parameter in wrapped.parameters():
        if parameter.requires_grad:
            parameter.data += torch.randn_like(parameter) * 0.05
    wrapped.save_pretrained(folder)
    return own


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("family", "config"),
    [
        ("qwen2_5_vl", {"target_modules": ["qkv", "proj", "o_proj"], "use_rslora": True}),
        ("gemma4_small", {"target_modules": "all-linear"}),
        ("qwen3_5", {"target_modules": "all-linear", "rank_pattern": {r"\d\.mlp\..*": 7}}),
        ("gemma3", {"target_modules": ["embed_tokens", "lm_head", "q_proj"]}),
        ("gemma3", {"target_modules": ["embed_tokens"], "ensure_weight_tying": True}),
        ("mistral3", {"target_modules": ["lm_head", "v_proj"], "alpha_pattern": {"lm_head": 20}}),
    ],
)
def test_what_peft_saves_is_applied(peft, tmp_path, family, config):
    own = saved_by_peft(peft, tmp_path, family, **config)
    case = own.case("", [user(picture(1, (70, 50)), "what is this?")], TOKENS)

    check_cases(LLM(str(tmp_path), dtype="float32"), [case | {"request": None}], 2e-3)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("config", "tensor"),
    [
        ({"use_dora": True}, "lora_magnitude_vector"),
        ({"modules_to_save": ["linear_1"]}, r"linear_1\.(weight|bias)"),
        ({"lora_bias": True}, "lora_B.bias"),
        ({"init_lora_weights": "pissa"}, "q_proj.lora_A.weight"),
        ({"trainable_token_indices": [3]}, "trainable_tokens_delta"),
    ],
)
def test_what_cannot_be_applied_is_refused(peft, tmp_path, config, tensor):
    saved_by_peft(peft, tmp_path, "pixtral", target_modules=["q_proj"], **config)
    llm = LLM(str((PLUGINS / STORED["pixtral"]).parent), enable_lora=True)

    with pytest.raises(InvalidRequest, match=tensor):
        llm.generate("fox", lora_request=LoRARequest("a", 1, str(tmp_path)))


def train_and_score(peft, folder, chat):
    """Trains an adapter. Returns the chat's tokens, and transformers' logprobs of its last ones."""
    model, processor = reference(DEFAULT)
    torch.manual_seed(0)
    config = peft.LoraConfig(r=8, lora_alpha=16, target_modules="all-linear")
    model = peft.get_peft_model(model, config)
    model.gradient_checkpointing_enable({"use_reentrant": False})  # to save memory
    lesson = [user(photo("chelsea.png"), "What is this?"), say("assistant", LESSON)]
    inputs = processed(processor, lesson, **ONE_TILE)
    labels = inputs["input_ids"].clone()
    labels[:, :-22] = -100
    optimiser = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 5e-4)
    for _ in range(3):
        model.train()(**inputs, labels=labels, use_cache=False).loss.backward()
        optimiser.step()
        optimiser.zero_grad()
    model.eval().save_pretrained(folder)
    inputs = processed(processor, copy.deepcopy(chat), **ONE_TILE)
    ids = inputs["input_ids"][0]

    @torch.inference_mode()
    def scores():
        rows = model(**inputs).logits[0, :-1].log_softmax(-1)
        return rows[range(len(rows)), ids[1:]][-48:]

    with model.disable_adapter():
        base = scores()
    return ids.tolist(), base, scores()


@pytest.mark.filterwarnings("ignore:`gradient_checkpointing_enable` is deprecated")
def test_a_trained_adapter_on_real_weights_is_as_close_as_the_original(peft, tmp_path):
    chat = [user(photo("coffee.png"), "What is this?"), say("assistant", ANSWER)]
    ids, *theirs = train_and_score(peft, tmp_path, chat)
    change = (theirs[1] - theirs[0]).abs().mean()
    print(f"The adapter moves logprobs by {change:.2g}.")
    assert change > 0.1

    for dtype in ("float32", "bfloat16"):
        gc.collect()
        settings = {"dtype": dtype, "max_num_seqs": 2, "max_model_len": 512, "enable_lora": True}
        results = LLM(DEFAULT, mm_processor_kwargs=ONE_TILE, **settings).chat(
            [chat, chat], greedy(1, prompt_logprobs=0), False, [None, LoRARequest("a", 1, tmp_path)]
        )
        errors = []
        for result, expected in zip(results, theirs, strict=True):
            assert result.prompt_token_ids == ids
            pairs = zip(ids[-48:], result.prompt_logprobs[-48:], strict=True)
            ours = torch.tensor([step[token].logprob for token, step in pairs])
            errors.append((ours - expected).abs().mean())
        print(f"{dtype}: mean error {errors[0]:.2g} without it, and {errors[1]:.2g} with it.")
        assert errors[1] < 2 * errors[0]
        assert errors[1] < change / 4
