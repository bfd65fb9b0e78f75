"""Tiny Qwen3-VL checkpoints, and transformers' answers on them.

Run it with a folder's name to write data/tiny anew, with the same tokenizer.
"""

import copy
import json
import sys
from itertools import groupby
from pathlib import Path

import torch
import transformers

from mmcore.testing import (
    randomise,
)

TINY = Path(__file__).parent / "data/tiny"
IMAGES = Path(__file__).parent / "images"
TOKENS = {
    "image_token_id": "<|image_pad|>",
    "video_token_id": "<|video_pad|>",
    "vision_start_token_id": "<|vision_start|>",
    "vision_end_token_id": "<|vision_end|>",
}


def write_checkpoint(folder, text=(), vision=(), images=(), dtype=torch.bfloat16, **changes):
    """By default an image is 4 to 96 tokens of 16 x 16 pixels."""
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(TINY)
    rope = {"rope_type": "default", "rope_theta": 50.0, "mrope_section": [3, 3, 2]}
    text = {
        "intermediate_size": 100,
        "num_key_value_heads": 2,
        "max_position_embeddings": 1024,
        "pad_token_id": 0,
        "bos_token_id": 1,
        "eos_token_id": 2,
        "vocab_size": len(tokenizer),
        "hidden_size": 48,
        "num_hidden_layers": 3,
        "num_attention_heads": 4,
        "head_dim": 16,
        "rope_parameters": rope,
        **dict(text),
    }
    vision = {
        "depth": 4,
        "hidden_size": 32,
        "intermediate_size": 56,
        "num_heads": 2,
        "patch_size": 8,
        "out_hidden_size": text["hidden_size"],
        "num_position_embeddings": 36,
        "deepstack_visual_indexes": [0, 2],
        **dict(vision),
    }
    ids = {key: tokenizer.convert_tokens_to_ids(token) for key, token in TOKENS.items()}
    config = transformers.Qwen3VLConfig(text_config=text, vision_config=vision, **ids, **changes)
    randomise(transformers.Qwen3VLForConditionalGeneration(config)).to(dtype).save_pretrained(
        folder
    )
    tokenizer.save_pretrained(folder)
    images = {
        "size": {"shortest_edge": 4 * 16**2, "longest_edge": 96 * 16**2},
        "patch_size": vision["patch_size"],
        "image_mean": [0.5, 0.4, 0.6],
        "image_std": [0.5, 0.3, 0.4],
        **dict(images),
    }
    transformers.Qwen2VLImageProcessorPil(**images).save_pretrained(folder)
    return str(folder)


class _ImagesOnly(transformers.Qwen3VLProcessor):
    """The published processor insists on one for video, which needs torchvision."""

    def check_argument_for_proper_class(self, name, argument):
        pass


class Reference:
    def __init__(self, folder):
        tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
        images = transformers.Qwen2VLImageProcessorPil.from_pretrained(folder)
        self._processor = _ImagesOnly(images, tokenizer, chat_template=tokenizer.chat_template)
        self._model = transformers.Qwen3VLForConditionalGeneration.from_pretrained(
            folder, dtype=torch.float32
        )

    @torch.inference_mode()
    def case(self, name, messages, tokens=12):
        """A golden case. Each token is a whole pass, so nothing rests on a cache of positions."""
        inputs = dict(
            self._processor.apply_chat_template(
                copy.deepcopy(messages),
                add_generation_prompt=True,
                tokenize=True,
                return_dict=True,
                return_tensors="pt",
            )
        )
        del inputs["attention_mask"]
        prompt, ids, rows = inputs["input_ids"][0].tolist(), [], []
        kinds = inputs["mm_token_type_ids"][0].tolist()
        for _ in range(tokens):
            inputs["input_ids"] = torch.tensor([prompt + ids])
            inputs["mm_token_type_ids"] = torch.tensor([kinds + [0] * len(ids)])
            self._model.model.rope_deltas = None
            rows.append(self._model(**inputs, use_cache=False).logits[0, -1].log_softmax(-1))
            ids.append(int(rows[-1].argmax()))
        return {
            "name": name,
            "messages": messages,
            "prompt_token_count": len(prompt),
            "prompt_token_ids": prompt,
            "output_token_ids": ids,
            "output_logprobs": [round(float(row.max()), 6) for row in rows],
            "min_top2_margin": round(min(float(-row.topk(2).values.diff()) for row in rows), 4),
            "reference": f"transformers {transformers.__version__}; PIL resize; float32",
        }


def _image(name):
    return {"type": "image_url", "image_url": {"url": f"{name}.png"}}


def _turn(role, *parts):
    content = [{"type": "text", "text": part} if isinstance(part, str) else part for part in parts]
    return {"role": role, "content": content}


def _write_goldens(folder):
    names = [path.stem for path in sorted(IMAGES.glob("*.png"))]
    wide, tall, tiny = map(_image, ("wide_900x260", "tall_230x810", "tiny_23x17"))
    chats = {
        "text_only": [_turn("user", "what is the lazy dog?")],
        **{name: [_turn("user", _image(name), "what is in this picture?")] for name in names},
        "two_images": [_turn("user", "the fox", wide, tall, "or the dog?")],
        "images_in_two_turns": [
            _turn("user", tall, "what?"),
            _turn("assistant", "a fox"),
            _turn("user", tiny, "this?"),
        ],
    }
    reference, lines = Reference(folder), []
    for name, chat in chats.items():
        with_paths = copy.deepcopy(chat)
        for part in (part for turn in with_paths for part in turn["content"]):
            if "image_url" in part:
                part["image_url"]["url"] = str(IMAGES / part["image_url"]["url"])
        case = {**reference.case(name, with_paths), "messages": chat}
        runs = [(token, len(list(run))) for token, run in groupby(case["prompt_token_ids"])]
        case["prompt_token_ids"] = [run if run[1] > 1 else run[0] for run in runs]
        lines.append(json.dumps(case))
    Path(folder, "golden.json").write_text("[\n" + ",\n".join(lines) + "\n]\n")


if __name__ == "__main__":
    _write_goldens(write_checkpoint(sys.argv[1]))
