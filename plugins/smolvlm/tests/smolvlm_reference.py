"""Checkpoints, photos, and transformers' view of them."""

import copy
import json
from importlib.resources import files
from pathlib import Path

import numpy as np
import torch
import transformers
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor

from mmcore.testing import (
    randomise,
)

SMALL, DEFAULT = "HuggingFaceTB/SmolVLM-256M-Instruct", "HuggingFaceTB/SmolVLM-500M-Instruct"
VIDEO = "HuggingFaceTB/SmolVLM2-256M-Video-Instruct"
TOKENIZER = Path(__file__).parent / "data"


def write_checkpoint(folder, **tower_changes):
    """Up to 3 x 3 tiles. By default, each is 32 pixels wide and 16 tokens."""
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(TOKENIZER)
    text = {
        "model_type": "llama",
        "vocab_size": len(tokenizer),
        "hidden_size": 72,
        "intermediate_size": 100,
        "num_hidden_layers": 2,
        "num_attention_heads": 6,
        "num_key_value_heads": 2,
        "max_position_embeddings": 1024,
        "pad_token_id": 0,
    }
    tower = {
        "hidden_size": 40,
        "intermediate_size": 72,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "image_size": 32,
        "patch_size": 4,
        **tower_changes,
    }
    config = transformers.Idefics3Config(
        text_config=text,
        vision_config=tower,
        image_token_id=tokenizer.convert_tokens_to_ids("<image>"),
        scale_factor=2,
        pad_token_id=0,
    )
    randomise(transformers.Idefics3ForConditionalGeneration(config)).save_pretrained(folder)
    tile = tower["image_size"]
    images = transformers.Idefics3ImageProcessorPil(
        size={"longest_edge": 3 * tile}, max_image_size={"longest_edge": tile}
    )
    tokens = (tile // tower["patch_size"] // 2) ** 2
    processor = transformers.Idefics3Processor(images, tokenizer, tokens, tokenizer.chat_template)
    processor.save_pretrained(folder)
    return str(folder)


def write_video_checkpoint(folder):
    """SmolVLM2 differs only in its classes' names. A video is up to 6 frames."""
    write_checkpoint(folder)
    saved = json.loads((folder / "processor_config.json").read_text())
    sampling = {"fps": 1, "max_frames": 6, "video_size": {"longest_edge": 32}}
    files = {  # as published
        "preprocessor_config.json": saved.pop("image_processor") | {"video_sampling": sampling},
        "processor_config.json": saved,
        "config.json": json.loads((folder / "config.json").read_text()),
    }
    for name, content in files.items():
        text = json.dumps(content).replace("Idefics3", "SmolVLM").replace("idefics3", "smolvlm")
        (folder / name).write_text(text)
    return str(folder)


def reference(name, dtype=torch.float32):
    model = AutoModelForImageTextToText.from_pretrained(name, dtype=dtype)
    return model, AutoProcessor.from_pretrained(name, backend="pil")


def processed(processor, messages, **options):
    """transformers' model inputs for messages in OpenAI's format."""
    return processor.apply_chat_template(
        copy.deepcopy(messages),
        add_generation_prompt=True,
        tokenize=True,
        return_dict=True,
        return_tensors="pt",
        processor_kwargs=options,
    )


def photo(name):
    """One of scikit-image's public-domain or CC0 photos."""
    with (files("skimage") / "data" / name).open("rb") as file:
        return Image.fromarray(np.asarray(Image.open(file).convert("RGB")))  # without its profile


def strip(name):
    """The middle of a photo, which needs 5 tiles where the whole needs 13."""
    image = photo(name)
    return image.crop((0, image.height // 3, image.width, image.height // 3 + image.width // 4 - 2))
