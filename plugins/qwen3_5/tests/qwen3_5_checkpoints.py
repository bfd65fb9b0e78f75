"""Tiny Qwen3.5 checkpoints in the published layout, with every parameter random.

Run it to write the folders of data/ anew, with the same tokenizer and chat template.
"""

import re
from pathlib import Path

import torch
import transformers
from safetensors.torch import save_file

from mmcore.testing import TransformersReference, randomise

TINY, TINY_MOE = (Path(__file__).parent / "data" / name for name in ("tiny", "tiny_moe"))
IMAGES = Path(__file__).parent / "images"

_TEXT = {
    "vocab_size": 384,  # past the tokenizer's last, as published
    "hidden_size": 48,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": 1024,
    "layer_types": ["linear_attention", "full_attention", "linear_attention", "linear_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 50.0,
        "partial_rotary_factor": 0.5,
        "mrope_interleaved": True,
        "mrope_section": [3, 3, 2],
    },
}
_EXPERTS = {
    "num_experts": 6,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 16,
    "shared_expert_intermediate_size": 32,
}
_VISION = {
    "depth": 2,
    "hidden_size": 32,
    "intermediate_size": 56,
    "num_heads": 2,
    "patch_size": 8,
    "num_position_embeddings": 36,
}


def random_model(tokenizer, *, experts=False, tower=True, tied=False, text=(), vision=()):
    name = "Qwen3_5Moe" if experts else "Qwen3_5"
    token = tokenizer.convert_tokens_to_ids
    text = {
        **_TEXT,
        **(_EXPERTS if experts else {"intermediate_size": 96}),
        "eos_token_id": token("<|endoftext|>"),
        "tie_word_embeddings": tied,
        **dict(text),
    }
    if tower:
        config = getattr(transformers, f"{name}Config")(
            text_config=text,
            vision_config={**_VISION, "out_hidden_size": text["hidden_size"], **dict(vision)},
            image_token_id=token("<|image_pad|>"),
            video_token_id=token("<|video_pad|>"),
            vision_start_token_id=token("<|vision_start|>"),
            vision_end_token_id=token("<|vision_end|>"),
            tie_word_embeddings=tied,
        )
    else:
        config = getattr(transformers, f"{name}TextConfig")(**text)
    task = "ForConditionalGeneration" if tower else "ForCausalLM"
    config.architectures = [name + task]
    model = randomise(getattr(transformers, name + task)(config))
    for key, tensor in model.state_dict().items():
        if key.endswith("A_log"):  # some heads must remember for a hundred tokens
            tensor += torch.linspace(-5, 0, len(tensor))
        elif key.endswith("norm.weight") and "visual" not in key and "linear_attn" not in key:
            tensor -= 1  # these multiply by 1 + w
    return model


def _multi_token_head(model, tokenizer):
    """Makes the model's next token depend mostly on the last, so that a head can often guess it."""
    text = model.config.get_text_config()
    layer = {"num_hidden_layers": 1, "layer_types": ["full_attention"]}
    own = type(text)(**text.to_dict() | layer)
    donor = random_model(
        tokenizer, experts="moe" in text.model_type, tower=False, text=own.to_dict()
    )
    tensors = {f"mtp.layers.{n}": t for n, t in donor.model.layers.named_parameters()}
    width, noise = text.hidden_size, torch.Generator().manual_seed(1)
    for name in ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden"):
        tensors[f"mtp.{name}.weight"] = 0.1 * torch.randn(width, generator=noise)
    join = torch.eye(width, 2 * width) + 0.02 * torch.randn(width, 2 * width, generator=noise)
    tensors["mtp.fc.weight"] = join * 1.5 * width**-0.5  # to the size of an embedding
    for name, tensor in (*model.named_parameters(), *tensors.items()):
        if re.search(r"(o|out|down)_proj", name):
            tensor.data *= 0.015
    return tensors


def write_checkpoint(folder, *, images=(), published=True, head=False, **shape):
    """An image is 4 to 48 tokens of 16 x 16 pixels. If not `published`, as transformers saves."""
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(TINY)
    model = random_model(tokenizer, **shape)
    tokenizer.save_pretrained(folder)
    if vision := getattr(model.config, "vision_config", None):
        images = {
            "size": {"shortest_edge": 4 * 16**2, "longest_edge": 48 * 16**2},
            "patch_size": vision.patch_size,
            "image_mean": [0.5, 0.4, 0.6],
            "image_std": [0.5, 0.3, 0.4],
            **dict(images),
        }
        transformers.Qwen2VLImageProcessorPil(**images).save_pretrained(folder)
    if not published:
        model.save_pretrained(folder)
        return folder
    mtp = _multi_token_head(model, tokenizer) if head else {}
    tensors = {
        key: tensor if key.endswith(("A_log", "linear_attn.norm.weight")) else tensor.bfloat16()
        for key, tensor in model.named_parameters()
    }
    width = model.config.get_text_config().hidden_size
    tensors["mtp.fc.weight"] = torch.linspace(-1, 1, 2 * width**2).view(width, -1).bfloat16()
    tensors |= {key: tensor.bfloat16() for key, tensor in mtp.items()}
    save_file(tensors, Path(folder, "model.safetensors"), {"format": "pt"})
    model.config.dtype = "bfloat16"
    model.config.save_pretrained(folder)
    return folder


if __name__ == "__main__":
    TransformersReference(write_checkpoint(TINY, tied=True)).write_golden(IMAGES)
    TransformersReference(write_checkpoint(TINY_MOE, experts=True)).write_golden(IMAGES)
