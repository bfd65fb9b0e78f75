"""Writes a tiny checkpoint with random weights, and a golden file of its answers.

The answers come from `Reference`, which shares no code with the plugin.
"""

from __future__ import annotations

import argparse
import json
import math
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from PIL import Image
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from mmcore_heron.config import MARKER, MODEL_TYPE

SPECIALS = ["<s>", "</s>", MARKER]
TILE, WIDTH = 32, 64
SHAPE = {"hidden_size": WIDTH, "intermediate_size": 96, "num_hidden_layers": 2}
TEXT = {**SHAPE, "vocab_size": len(SPECIALS) + 256, "num_attention_heads": 4}
TEXT |= {"num_key_value_heads": 2, "max_position_embeddings": 4096, "eos_token_id": 1}
VISION = {**SHAPE, "num_attention_heads": 2, "image_size": TILE, "patch_size": 8}
VISION |= {"hidden_act": "gelu_pytorch_tanh", "layer_norm_eps": 1e-6, "vision_use_head": False}
IMAGES = {"max_tiles_per_edge": 3, "image_mean": [0.5, 0.45, 0.4], "image_std": [0.3, 0.25, 0.2]}
CHAT_TEMPLATE = (
    "<s>{% for message in messages %}{{ message.role }}: {% for part in message.content %}"
    "{{ '" + MARKER + "' if part.type == 'image' else part.text }}{% endfor %}</s>{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)


class Reference(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        tower = transformers.SiglipVisionModel(transformers.SiglipVisionConfig(**VISION))
        self.tower = getattr(tower, "vision_model", tower)
        self.projector = torch.nn.ModuleDict(
            {"fc1": torch.nn.Linear(WIDTH, WIDTH), "fc2": torch.nn.Linear(WIDTH, WIDTH)}
        )
        self.language_model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**TEXT))

    def features(self, image: Image.Image) -> torch.Tensor:
        most = IMAGES["max_tiles_per_edge"]
        columns, rows = (min(math.ceil(edge / TILE), most) for edge in image.size)
        image = image.resize((columns * TILE, rows * TILE), Image.Resampling.BICUBIC)
        pixels = (np.asarray(image) / 255 - IMAGES["image_mean"]) / IMAGES["image_std"]
        grid = torch.tensor(pixels).float().view(rows, TILE, columns, TILE, 3)
        patches = self.tower(grid.permute(0, 2, 4, 1, 3).flatten(0, 1)).last_hidden_state
        features = self.projector.fc2(torch.nn.functional.gelu(self.projector.fc1(patches)))
        return features.flatten(0, 1)

    def answer(self, prompt: list[int], image: Image.Image | None) -> dict[str, Any]:
        """Eight greedy tokens, as a golden file records them."""
        embed = self.language_model.get_input_embeddings()
        rows, tokens, logprobs = embed(torch.tensor(prompt)), [], []
        if image:
            features, at = self.features(image), prompt.index(SPECIALS.index(MARKER))
            rows = torch.cat([rows[:at], features, rows[at + 1 :]])
            prompt = prompt[:at] + [prompt[at]] * len(features) + prompt[at + 1 :]
        for _ in range(8):
            logits = self.language_model(inputs_embeds=rows[None]).logits[0, -1]
            logprob, token = logits.log_softmax(-1).max(-1)
            rows = torch.cat([rows, embed(token[None])])
            tokens.append(int(token))
            logprobs.append(float(logprob))
        return {"prompt_token_ids": prompt, "output_token_ids": tokens, "output_logprobs": logprobs}


def byte_tokenizer() -> transformers.PreTrainedTokenizerFast:
    names = [*SPECIALS, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = Tokenizer(models.BPE({name: index for index, name in enumerate(names)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(SPECIALS)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, bos_token="<s>", eos_token="</s>", chat_template=CHAT_TEMPLATE
    )


@torch.no_grad()
def write(folder: Path) -> Path:
    model, tokenizer = Reference().eval(), byte_tokenizer()
    noise = torch.Generator().manual_seed(0)
    for name, parameter in model.named_parameters():  # biases of 0 and norms of 1 hide mistakes
        values = torch.randn(parameter.shape, generator=noise)
        if parameter.dim() > 1:
            parameter.copy_(values / parameter[0].numel() ** 0.5)
        else:
            parameter.copy_(values / 5 + name.endswith("weight"))
    folder.mkdir(parents=True, exist_ok=True)
    save_file(model.state_dict(), folder / "model.safetensors")
    tokenizer.save_pretrained(folder)

    golden = []
    for name, size in {"text": None, "small": (20, 30), "wide": (200, 50)}.items():
        parts: list[dict[str, Any]] = [{"type": "text", "text": "What is this?"}]
        image = None
        if size:
            colours = np.random.default_rng(0).integers(256, size=(6, 8, 3), dtype=np.uint8)
            image = Image.fromarray(colours).resize(size)
            image.save(folder / f"{name}.png")
            parts.insert(0, {"type": "image_url", "image_url": {"url": f"{name}.png"}})
        text = f"<s>user: {MARKER if image else ''}What is this?</s>assistant:"
        answer = model.answer(tokenizer.encode(text), image)
        golden.append({"name": name, "messages": [{"role": "user", "content": parts}], **answer})

    config = {"model_type": MODEL_TYPE, "text_config": TEXT, "vision_config": VISION}
    config["image_token_id"] = SPECIALS.index(MARKER)
    files = {"config.json": config, "preprocessor_config.json": IMAGES, "golden.json": golden}
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content, indent=1))
    return folder


def main() -> None:
    parser = argparse.ArgumentParser(description="Write a tiny checkpoint with random weights.")
    parser.add_argument("folder", type=Path, metavar="FOLDER")
    folder = parser.parse_args().folder
    config, golden = folder / "config.json", folder / "golden.json"
    ours = config.is_file() and golden.is_file() and MODEL_TYPE in config.read_text()
    if folder.is_file() or (not ours and any(folder.glob("*"))):
        parser.error(f"{folder} holds other files. Name a new or empty folder.")
    print(f"Wrote {write(folder)}")


if __name__ == "__main__":
    main()
