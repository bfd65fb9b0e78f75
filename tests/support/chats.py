"""Images and messages."""

import base64
import io
from importlib.resources import files

import numpy as np
from PIL import Image

from mmcore import SamplingParams


def picture(seed=0, size=(90, 60)):
    coarse = np.random.default_rng(seed).integers(0, 256, (7, 9, 3), np.uint8)
    return Image.fromarray(coarse).resize(size, Image.Resampling.BICUBIC)


def photo(name):
    """One of scikit-image's public-domain or CC0 photos."""
    with (files("skimage") / "data" / name).open("rb") as file:
        return Image.fromarray(np.asarray(Image.open(file).convert("RGB")))  # without its profile


def encoded(image, format="PNG", **options):
    buffer = io.BytesIO()
    image.save(buffer, format, **options)
    return buffer.getvalue()


def data_url(image):
    data = image if isinstance(image, bytes) else encoded(image)
    return "data:image/png;base64," + base64.b64encode(data).decode()


def image_part(image, **extra):
    url = image if isinstance(image, str) else data_url(image)
    return {"type": "image_url", "image_url": {"url": url, **extra}}


def say(role, *parts):
    def part(item):
        if isinstance(item, str):
            return {"type": "text", "text": item}
        return item if isinstance(item, dict) else image_part(item)

    return {"role": role, "content": [part(item) for item in parts]}


def user(*parts):
    return say("user", *parts)


def greedy(tokens=8, **changes):
    return SamplingParams(**{"temperature": 0, "max_tokens": tokens, "ignore_eos": True, **changes})


def logprobs_of(completion):
    return [s[t].logprob for t, s in zip(completion.token_ids, completion.logprobs, strict=True)]
