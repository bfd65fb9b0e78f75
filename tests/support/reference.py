"""Expected values, from transformers."""

import base64
import io

import torch
from PIL import Image


def processed(processor, messages, **options):
    """transformers' model inputs for messages in OpenAI's format."""
    images, converted = [], []
    for message in messages:
        parts = []
        for part in message["content"]:
            if part["type"] == "image_url":
                data = base64.b64decode(part["image_url"]["url"].partition(",")[2])
                images.append(Image.open(io.BytesIO(data)))
            parts.append({"type": "image"} if part["type"] == "image_url" else part)
        converted.append({"role": message["role"], "content": parts})
    text = processor.apply_chat_template(converted, add_generation_prompt=True)
    return processor(text=text, images=images or None, return_tensors="pt", **options)


@torch.inference_mode()
def greedy_run(model, inputs, tokens):
    """The greedy token ids, ignoring end-of-sequence, and each step's logprobs."""
    ids, rows = [], []
    inputs = {key: value for key, value in inputs.items() if key != "attention_mask"}
    output = model(**inputs, use_cache=True)
    for _ in range(tokens):
        rows.append(output.logits[0, -1].float().log_softmax(-1))
        ids.append(int(rows[-1].argmax()))
        output = model(input_ids=torch.tensor([ids[-1:]]), past_key_values=output.past_key_values)
    return ids, torch.stack(rows)


def chosen(ids, rows):
    return [float(row[token]) for token, row in zip(ids, rows, strict=True)]
