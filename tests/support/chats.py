"""Images and messages."""

import base64
import io
from importlib.resources import files

import numpy as np
from PIL import Image

from mmcore.testing import greedy as greedy
from mmcore.testing import logprobs_of as logprobs_of
from mmcore.testing import random_image

picture = random_image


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
