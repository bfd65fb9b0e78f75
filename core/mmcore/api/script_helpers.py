"""Small things that scripts written for vLLM call beside the engine."""

from __future__ import annotations

import base64
import io
import uuid
from collections.abc import Iterable, Mapping
from contextlib import closing
from typing import Any
from urllib.parse import urlsplit

import numpy as np
from PIL import Image

from mmcore.args import EngineArgs
from mmcore.family import Family
from mmcore.inputs.adapters import LoRARequest as LoRARequest
from mmcore.inputs.budget import Reservations
from mmcore.inputs.colour import to_srgb
from mmcore.inputs.images import RawImage
from mmcore.inputs.media import MediaLoader
from mmcore.inputs.sources import JPEG_FRAMES, jpeg_frame_urls, named_frames
from mmcore.inputs.video import VideoLimits, open_video, video_source

_VLLM_FRAMES = 32


def users_tokenizer(family: Family) -> Any:
    from transformers import PreTrainedTokenizerFast

    if not family.source.tokenizer.has("tokenizer.json"):
        return family.tokenizer
    return PreTrainedTokenizerFast.from_pretrained(family.source.tokenizer.folder)


def fetch_image(image_url: str) -> Image.Image:
    """For a script's own URLs: it reads any local file, and any host that the URL names."""
    args = _open_to(image_url)
    with closing(Reservations()) as reservations:
        [file] = MediaLoader(args).load_images({1: image_url}, reservations).values()
    return RawImage(file, 1, args.max_image_pixels).decode()


def fetch_video(
    video_url: str, video_io_kwargs: Mapping[str, Any] | None = None
) -> tuple[np.ndarray[Any, Any], dict[str, Any]]:
    """Evenly spaced frames and their metadata, which together are one video of `multi_modal_data`.

    It takes `num_frames` (32; -1 for all), or fewer if `fps` asks for fewer. It reads the URLs that
    `fetch_image` does.
    """
    rates = {"num_frames": _VLLM_FRAMES, **(video_io_kwargs or {})}
    args = _open_to(video_url)
    frame_urls = named_frames("Video 1", jpeg_frame_urls(video_url))
    is_sequence = bool(frame_urls)
    with closing(Reservations()) as reservations:
        media = MediaLoader(args)
        content = (
            (media.load_frames(frame_urls, reservations), {"fps": rates.pop("fps", 1)})
            if is_sequence
            else media.load_video(video_url, "Video 1", reservations)
        )
    limits = VideoLimits(args.max_image_pixels, args.max_video_seconds)
    with open_video(video_source(content, 1), 1, limits) as video:
        info = video.info
        wanted = (rates["num_frames"], rates.get("fps", -1) * info.duration)
        count = max(1, int(min([info.frames, *(most for most in wanted if most > 0)])))
        numbers = np.linspace(0, info.frames - 1, count, dtype=int).tolist()
        frames = np.stack([np.asarray(frame) for frame in video.frames(numbers)])
    return frames, {
        "total_num_frames": info.frames,
        "fps": info.fps,
        "duration": info.duration,
        "video_backend": "jpeg_sequence" if is_sequence else "pyav",
        "frames_indices": numbers,
        "do_sample_frames": count == info.frames and not is_sequence,
    }


def encode_video_base64(frames: Iterable[Any], *, format: str = "JPEG") -> str:
    """Each frame, an array of (height, width, 3), as a JPEG. Commas go between them."""
    if format.upper() != "JPEG":
        raise ValueError(f"A video's frames can be encoded only as JPEG, not as {format}.")
    return ",".join(encode_image_base64(Image.fromarray(one), format="JPEG") for one in frames)


def encode_video_url(frames: Iterable[Any], *, format: str = "JPEG") -> str:
    return JPEG_FRAMES + encode_video_base64(frames, format=format)


def convert_image_mode(image: Image.Image, to_mode: str) -> Image.Image:
    """In RGB, transparent parts become white."""
    return to_srgb(image) if to_mode == "RGB" else image.convert(to_mode)


def encode_image_base64(image: Image.Image, *, image_mode: str = "RGB", format: str = "PNG") -> str:
    file = io.BytesIO()
    convert_image_mode(image, image_mode or image.mode).save(file, format)
    return base64.b64encode(file.getvalue()).decode()


def random_uuid() -> str:
    return uuid.uuid4().hex


def _open_to(url: str) -> EngineArgs:
    hosts = [urlsplit(url).hostname or "", "*"]
    return EngineArgs(allowed_local_media_path="/", allowed_media_domains=hosts)
