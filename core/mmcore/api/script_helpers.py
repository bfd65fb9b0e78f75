"""Small things that scripts written for vLLM call beside the engine."""

from __future__ import annotations

import base64
import io
import uuid
from contextlib import closing
from typing import Any
from urllib.parse import urlsplit

from PIL import Image

from mmcore.args import EngineArgs
from mmcore.family import Family
from mmcore.inputs.adapters import LoRARequest as LoRARequest
from mmcore.inputs.budget import Reservations
from mmcore.inputs.colour import to_srgb
from mmcore.inputs.images import RawImage
from mmcore.inputs.media import MediaLoader


def users_tokenizer(family: Family) -> Any:
    from transformers import PreTrainedTokenizerFast

    if not family.source.tokenizer.has("tokenizer.json"):
        return family.tokenizer
    return PreTrainedTokenizerFast.from_pretrained(family.source.tokenizer.folder)


def fetch_image(image_url: str) -> Image.Image:
    """For a script's own URLs: it reads any local file, and any host that the URL names."""
    hosts = [urlsplit(image_url).hostname or "", "*"]
    args = EngineArgs(allowed_local_media_path="/", allowed_media_domains=hosts)
    with closing(Reservations()) as reservations:
        [file] = MediaLoader(args).load_images({1: image_url}, reservations).values()
    return RawImage(file, 1, args.max_image_pixels).decode()


def convert_image_mode(image: Image.Image, to_mode: str) -> Image.Image:
    """In RGB, transparent parts become white."""
    return to_srgb(image) if to_mode == "RGB" else image.convert(to_mode)


def encode_image_base64(image: Image.Image, *, image_mode: str = "RGB", format: str = "PNG") -> str:
    file = io.BytesIO()
    convert_image_mode(image, image_mode or image.mode).save(file, format)
    return base64.b64encode(file.getvalue()).decode()


def random_uuid() -> str:
    return uuid.uuid4().hex
