"""Expected values, from transformers."""

import base64
import io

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


def chosen(ids, rows):
    return [float(row[token]) for token, row in zip(ids, rows, strict=True)]
