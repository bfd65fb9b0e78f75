"""Makes H.264 videos of a camera that pans over a photo, so that no two frames are alike."""

from __future__ import annotations

import io

import av
import numpy as np
from PIL import Image

SIZE, FPS = (1280, 720), 30


def new_clip(photo: Image.Image, seconds: float, key_interval: int = 2 * FPS) -> bytes:
    frames = round(seconds * FPS)
    with av.open(file := io.BytesIO(), "w", "mp4") as container:
        # One thread, so that every server gets the same bytes.
        options = {"preset": "veryfast", "g": str(key_interval), "threads": "1"}
        stream = container.add_stream("libx264", FPS, options)
        stream.codec_context.width, stream.codec_context.height = SIZE
        for index in range(frames):
            left, top = ((a - b) * index // frames for a, b in zip(photo.size, SIZE, strict=True))
            view = photo.crop((left, top, left + SIZE[0], top + SIZE[1]))
            container.mux(stream.encode(av.VideoFrame.from_ndarray(np.asarray(view))))
        container.mux(stream.encode())
    return file.getvalue()


def looped(clip: bytes, seconds: int, container_format: str) -> bytes:
    """Copies its packets, which is far quicker than encoding."""
    file = io.BytesIO()
    with av.open(io.BytesIO(clip), "r") as source, av.open(file, "w", container_format) as target:
        original = source.streams.video[0]
        stream = target.add_stream_from_template(original)
        packets = [packet for packet in source.demux(original) if packet.size]
        for index in range(seconds * FPS):
            loop, place = divmod(index, len(packets))
            old, shift = packets[place], loop * (original.duration or 0)
            new = av.Packet(bytes(old))
            new.pts, new.dts = (old.pts or 0) + shift, (old.dts or 0) + shift
            new.time_base, new.duration = old.time_base, old.duration
            new.stream, new.is_keyframe = stream, old.is_keyframe
            target.mux(new)
    return file.getvalue()
