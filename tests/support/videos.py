"""Small lossless videos, and messages that hold them."""

import base64
from pathlib import Path

import numpy as np

from support.chats import encoded, picture

# It takes two frames a second, in pairs. A token covers 16 x 16 pixels of a pair.
QWEN = Path(__file__).parents[2] / "plugins/qwen3_vl/tests/data/tiny"
CONTEXT = 1024


def frames(count, seed=0, size=(64, 64)):
    return [picture(1000 * seed + index, size) for index in range(count)]


def array_of(images):
    return np.stack([np.asarray(image) for image in images])


def animation(images, fps=2):
    first, *rest = images
    options = {"save_all": True, "append_images": rest, "duration": 1000 // fps}
    return encoded(first, "WEBP", lossless=True, method=0, **options)


def video_url(data, kind="video/mp4"):
    return f"data:{kind};base64,{base64.b64encode(data).decode()}"


def video_part(video, **extra):
    url = video if isinstance(video, str) else video_url(video)
    return {"type": "video_url", "video_url": {"url": url, **extra}}
