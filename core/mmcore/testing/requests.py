"""Short ways to write a test's request, and to read its answer."""

from __future__ import annotations

import base64
import io
from typing import Any

import numpy as np
from PIL import Image

from mmcore.outputs import CompletionOutput
from mmcore.sampling_params import SamplingParams


def random_image(seed: int = 0, size: tuple[int, int] = (90, 60)) -> Image.Image:
    """Smooth patches of colour, the same for the same seed. Unlike noise, they survive resizing."""
    coarse = np.random.default_rng(seed).integers(0, 256, (7, 9, 3), np.uint8)
    return Image.fromarray(coarse).resize(size, Image.Resampling.BICUBIC)


def random_video(
    seed: int = 0,
    size: tuple[int, int] = (90, 60),
    frames: int = 8,
    rate: float = 2.0,
    **settings: Any,
) -> dict[str, Any]:
    """A message's part with that many frames, `rate` to a second. `settings` are such as `fps`."""
    pixels = np.stack([np.asarray(random_image(seed * frames + n, size)) for n in range(frames)])
    metadata = {"total_num_frames": frames, "fps": rate, "duration": frames / rate}
    return {"type": "video", "video": (pixels, metadata), **settings}


def message(
    role: str, *parts: str | Image.Image | dict[str, Any], detail: str | None = None
) -> dict[str, Any]:
    """A chat message in OpenAI's format. `detail` applies to each of its images."""

    def written(part: str | Image.Image | dict[str, Any]) -> dict[str, Any]:
        if isinstance(part, dict):
            return part
        if isinstance(part, str):
            return {"type": "text", "text": part}
        part.save(png := io.BytesIO(), "PNG")
        url = data_url(png.getvalue())
        return {
            "type": "image_url",
            "image_url": {"url": url} | ({"detail": detail} if detail else {}),
        }

    return {"role": role, "content": [written(part) for part in parts]}


def data_url(file: bytes) -> str:
    # An image's format is told from its bytes, so the type here need not be the file's.
    return "data:image/png;base64," + base64.b64encode(file).decode()


def greedy(tokens: int = 8, **changes: Any) -> SamplingParams:
    """Ask for exactly this many tokens, each the likeliest. `changes` are further fields."""
    fields: dict[str, Any] = {"temperature": 0, "max_tokens": tokens, "ignore_eos": True}
    return SamplingParams(**fields | changes)


def logprobs_of(output: CompletionOutput) -> list[float]:
    """The logprob of each token of an answer."""
    if output.logprobs is None:
        raise ValueError("This answer has no logprobs. Ask for it with logprobs=0 or more.")
    steps = zip(output.token_ids, output.logprobs, strict=True)
    return [step[token].logprob for token, step in steps]
