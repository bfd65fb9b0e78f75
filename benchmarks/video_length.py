"""Decodes as many frames from a ten-minute video as from a one-minute one, and prints the ratios.

Memory is the peak of a new process that does only that, with and without the file's own bytes.
Last comes the peak of a whole server that answers about each.
"""

from __future__ import annotations

import argparse
import base64
import os
from collections import deque
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import httpx
import numpy as np

from clips import FPS, looped, new_clip
from compare import SERVE
from mmcore.inputs.video import VideoLimits, VideoSource, open_video, video_source
from race import PHOTO_SIZE, WHAT_HAPPENS, about_video, random_crop
from report import Lead
from servers import Server, high_water_bytes
from timing import in_turns, seconds

LENGTHS = {"short": 60, "long": 600}  # seconds


def decode(source: VideoSource, count: int) -> None:
    with open_video(source, 1, VideoLimits(10**7, 3600)) as video:
        numbers = np.linspace(0, video.info.frames - 1, count, dtype=int).tolist()
        deque(video.frames(numbers), maxlen=0)


def peak_bytes(path: Path, count: int) -> int:
    decode(video_source(path.read_bytes(), 1), count)
    return high_water_bytes(os.getpid())


def memory(data: bytes, count: int) -> int:
    with TemporaryDirectory() as folder, ProcessPoolExecutor(1, get_context("spawn")) as child:
        (path := Path(folder, "video")).write_bytes(data)
        return child.submit(peak_bytes, path, count).result()


def server_memory(model: str, data: bytes, count: int) -> int:
    url = "data:video/mp4;base64," + base64.b64encode(data).decode()
    video = {"type": "video_url", "video_url": {"url": url}, "num_frames": count}
    body = {"messages": about_video(video, WHAT_HAPPENS), "max_tokens": 1}
    server = Server("mmcore", SERVE, model)
    try:
        server.start(watch_memory=False)
        with server.turn():
            route = f"{server.url}/v1/chat/completions"
            httpx.post(route, json=body, timeout=600, trust_env=False).raise_for_status()
        return server.high_water_bytes()
    finally:
        server.stop()


def row(files: dict[str, bytes], count: int, rounds: int) -> list[str]:
    work = {name: partial(decode, video_source(data, 1), count) for name, data in files.items()}
    short, long = in_turns({n: partial(seconds, own) for n, own in work.items()}, rounds).values()
    peaks = [(memory(data, count), len(data)) for data in files.values()]
    (small, small_file), (large, large_file) = peaks
    return [
        f"{median(short):.2f}",
        f"{median(long):.2f}",
        str(Lead([b / a for a, b in zip(short, long, strict=True)])),
        f"{(large - large_file) / (small - small_file):.2f}x",
        f"{large / small:.2f}x ({large >> 20} MiB, {large_file >> 20} of them the file)",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add, default = parser.add_argument, "default: %(default)s"
    add("--key-intervals", type=int, nargs="+", default=[30, 60, 250], help=f"frames; {default}")
    add("--frames", type=int, nargs="+", default=[8, 32, 64], help=default)
    add("--container", choices=["mp4", "matroska", "mpegts"], default="mp4", help=default)
    add("--rounds", type=int, default=5, help=default)
    add("--model", default="HuggingFaceTB/SmolVLM2-256M-Video-Instruct", help=default)
    options = parser.parse_args()
    photo = random_crop("astronaut.png", PHOTO_SIZE)
    print("| Key interval | Frames | 1 min, s | 10 min, s | Time | Memory | With the file |")
    print("|---" * 7 + "|")
    served = []
    for interval in options.key_intervals:
        clip = new_clip(photo, interval * max(1, 4 * FPS // interval) / FPS, interval)
        files = {name: looped(clip, length, options.container) for name, length in LENGTHS.items()}
        for count in options.frames:
            cells = [str(interval), str(count), *row(files, count, options.rounds)]
            print(f"| {' | '.join(cells)} |", flush=True)
        count = options.frames[0]
        small, large = (server_memory(options.model, data, count) for data in files.values())
        served.append(f"{interval}: {large / small:.2f}x ({large >> 20} MiB)")
    print(f"\nA whole server's memory, by key interval: {', '.join(served)}")


if __name__ == "__main__":
    main()
