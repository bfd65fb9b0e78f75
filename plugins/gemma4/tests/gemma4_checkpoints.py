"""Tiny Gemma 4 checkpoints. Run it to write those in data/ anew, with transformers' answers."""

import json
from pathlib import Path

import tokenizers
import torch
import transformers
from safetensors.torch import load_file, save_file

from mmcore.testing import TransformersReference, randomise

HERE = Path(__file__).parent
DATA = HERE / "data"
NAMED = {
    "boi_token": "<|image>",
    "image_token": "<|image|>",
    "eoi_token": "<image|>",
    "boa_token": "<|audio>",
    "audio_token": "<|audio|>",
    "eoa_token": "<audio|>",
}
PLACEHOLDERS = ("<|image|>", "<|audio|>", "<|video|>")
MARKS = ("turn", "channel", "tool", "tool_call", "tool_response")
SPECIAL = [
    *("<pad>", "<eos>", "<bos>", "<unk>", "<|think|>", '<|"|>', "<|video|>", *NAMED.values()),
    *(token for name in MARKS for token in (f"<|{name}>", f"<{name}|>")),
]
WORDS = "user model system thought call what is in this picture the lazy dog or a fox and story"
SLIDING, FULL = "sliding_attention", "full_attention"
LARGE = {
    "layer_types": [SLIDING, SLIDING, FULL, SLIDING, FULL],
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 1,
    "use_bidirectional_attention": "vision",
    "hidden_size_per_layer_input": 0,
}
VARIANTS = {
    "small": {
        "text": {
            "layer_types": [SLIDING, FULL, SLIDING, FULL, SLIDING, SLIDING, FULL],
            "num_key_value_heads": 1,
            "num_kv_shared_layers": 3,
            "use_double_wide_mlp": True,
            "hidden_size_per_layer_input": 8,
        },
        "vision": {"use_clipped_linears": True},
        "audio_config": {
            "hidden_size": 8,
            "num_hidden_layers": 1,
            "num_attention_heads": 2,
            "subsampling_conv_channels": [4, 2],
            "output_proj_dims": 8,
        },
    },
    "dense": {"text": LARGE, "vision": {"standardize": True}},
    "experts": {
        "text": {
            **LARGE,
            "num_global_key_value_heads": 2,
            "enable_moe_block": True,
            "num_experts": 6,
            "top_k_experts": 2,
            "moe_intermediate_size": 12,
        },
        "vision": {"standardize": True},
    },
}


def write_tokenizer(folder, large):
    """As the published one, it marks spaces, falls back on bytes, and adds no BOS."""
    pieces = [f"<0x{byte:02X}>" for byte in range(256)] + [*"▁\nabcdefghijklmnopqrstuvwxyz"]
    merges = [(w[:n], w[n]) for w in sorted(WORDS.split()) for n in range(1, len(w))]
    merges = list(dict.fromkeys(merges))
    vocabulary = [*SPECIAL, *pieces, *map("".join, merges)]
    ids = {token: index for index, token in enumerate(vocabulary)}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(ids, merges, byte_fallback=True))
    backend.normalizer = tokenizers.normalizers.Replace(" ", "▁")
    decoders = tokenizers.decoders
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    backend.decoder = decoders.Sequence(steps)
    backend.add_special_tokens(SPECIAL)
    backend.save(str(folder / "tokenizer.json"), pretty=False)
    named = {f"{name}_token": f"<{name}>" for name in ("pad", "eos", "bos", "unk")}
    config = {**named, "extra_special_tokens": NAMED, "tokenizer_class": "GemmaTokenizer"}
    write_json(folder / "tokenizer_config.json", config)
    # The large models' template ends the prompt with an empty thought, unless thinking is on.
    switch = "{%- set large = true -%}\n" * large
    template = (HERE / "gemma4_template.jinja").read_text()
    (folder / "chat_template.jinja").write_text(switch + template)
    return ids


def write_json(file, content):
    file.write_text(json.dumps(content, indent=2) + "\n")


def text_config(vocab_size, **changes):
    config = {
        "vocab_size": vocab_size,
        "vocab_size_per_layer_input": vocab_size,
        "hidden_size": 40,
        "intermediate_size": 44,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 8,
        "global_head_dim": 16,
        "sliding_window": 24,
        "max_position_embeddings": 2048,
        "final_logit_softcapping": 6.0,
        "rope_parameters": {
            SLIDING: {"rope_type": "default", "rope_theta": 50.0},
            FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 900.0},
        },
        **changes,
    }
    return {**config, "num_hidden_layers": len(config["layer_types"])}


def write_checkpoint(folder, variant, text=(), vision=(), unified=False, **changes):
    """As transformers saves it. An image is at most 70 tokens of 12 x 12 pixels."""
    folder.mkdir(parents=True, exist_ok=True)
    ids, own = write_tokenizer(folder, large=variant != "small"), dict(VARIANTS[variant])
    text = text_config(len(ids), **{**own.pop("text"), **dict(text)})
    tower = {
        "hidden_size": 24,
        "intermediate_size": 36,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "num_key_value_heads": 2,
        "head_dim": 12,
        "position_embedding_size": 210,
        **own.pop("vision"),
    }
    if unified:
        tower = {"mm_embed_dim": 24, "output_proj_dims": 24, "mm_posemb_size": 70}
    vision = {**tower, "patch_size": 4, "pooling_kernel_size": 3, **dict(vision)}
    tokens = {f"{name}_id": ids[token] for name, token in NAMED.items() if name != "eoa_token"}
    tokens |= {"video_token_id": ids["<|video|>"], "eoa_token_index": ids["<audio|>"]}
    name = "Gemma4UnifiedForConditionalGeneration" if unified else "Gemma4ForConditionalGeneration"
    kind = getattr(transformers, name)
    stated = {"text_config": text, "vision_config": vision, **tokens, **own, **changes}
    save(kind(kind.config_class(**stated)), folder)
    images = {
        "image_processor_type": "Gemma4ImageProcessor",
        "do_normalize": False,
        "max_soft_tokens": 70,
        **{key: vision[key] for key in ("patch_size", "pooling_kernel_size")},
    }
    processor = {"processor_class": "Gemma4Processor", "image_processor": images}
    processor["video_processor"] = {
        key: images[key] for key in ("patch_size", "pooling_kernel_size")
    }
    write_json(folder / "processor_config.json", processor)
    return folder


def save(model, folder):
    with torch.no_grad():
        # With a tied head and a positive last norm, a random model repeats its input.
        randomise(model).get_decoder().norm.weight[::2] *= -1
        # Drawing a placeholder would end a reference's answer.
        model.get_input_embeddings().weight[[SPECIAL.index(name) for name in PLACEHOLDERS]] *= 0.2
        # Scores are not divided by the root of the head size, so the head norms must be small.
        for name, tensor in model.named_parameters():
            tensor *= 0.5 if name.endswith(("q_norm.weight", "k_norm.weight")) else 1
    model.to(torch.bfloat16).save_pretrained(folder)


def as_published(folder):
    """Gives the full layers' shapes in two keys, and keeps the shared layers' unused tensors."""
    config = json.loads((folder / "config.json").read_text())
    text = config["text_config"]
    *_, full = text.pop("per_layer_config").values()
    kv_heads = text["attention_k_eq_v"] and full.get(
        "num_key_value_heads", text["num_key_value_heads"]
    )
    text |= {"global_head_dim": full["head_dim"], "num_global_key_value_heads": kv_heads or None}
    config["vision_config"]["rope_parameters"]["rope_type"] = "default"
    write_json(folder / "config.json", config)
    tensors = load_file(folder / "model.safetensors")
    kinds = text["layer_types"]
    for name, source in unused_tensors(kinds, text["num_kv_shared_layers"]).items():
        tensors[name] = tensors[source].flip(0)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


def unused_tensors(kinds, shared):
    """The shared layers' key and value tensors, each with an earlier layer's of the same shape."""
    name = "model.language_model.layers.{}.self_attn.{}.weight".format
    return {
        name(index, part): name(kinds.index(kinds[index]), part)
        for index in range(len(kinds) - shared, len(kinds))
        for part in ("k_proj", "v_proj", "k_norm")
    }


if __name__ == "__main__":
    for variant in VARIANTS:
        folder = as_published(write_checkpoint(DATA / variant, variant))
        TransformersReference(folder).write_golden(HERE / "images")
