"""Decodes as many frames from a ten-minute video as from a one-minute one, and prints the ratios.

Memory is the peak of a new process that loads the file from its URL and does only that.
Last comes the peak of a whole server that answers about each, from a file URL and a data URL.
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
from mmcore import EngineArgs
from mmcore.inputs.budget import Reservations
from mmcore.inputs.media import MediaLoader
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


def load(path: Path) -> VideoSource:
    args = EngineArgs(allowed_local_media_path=str(path.parent))
    return video_source(MediaLoader(args).load_video(path.as_uri(), "Video 1", Reservations()), 1)


def peak_bytes(path: Path, count: int) -> int:
    decode(load(path), count)
    return high_water_bytes(os.getpid())


def memory(path: Path, count: int) -> int:
    with ProcessPoolExecutor(1, get_context("spawn")) as child:
        return child.submit(peak_bytes, path, count).result()


def data_url(path: Path) -> str:
    return "data:video/mp4;base64," + base64.b64encode(path.read_bytes()).decode()


def server_memory(model: str, path: Path, url: str, count: int) -> int:
    video = {"type": "video_url", "video_url": {"url": url}, "num_frames": count}
    body = {"messages": about_video(video, WHAT_HAPPENS), "max_tokens": 1}
    server = Server("mmcore", f"{SERVE} --allowed-local-media-path {path.parent}", model)
    try:
        server.start(watch_memory=False)
        with server.turn():
            route = f"{server.url}/v1/chat/completions"
            httpx.post(route, json=body, timeout=600, trust_env=False).raise_for_status()
        return server.high_water_bytes()
    finally:
        server.stop()


def row(files: dict[str, Path], count: int, rounds: int) -> list[str]:
    work = {name: partial(decode, load(path), count) for name, path in files.items()}
    short, long = in_turns({n: partial(seconds, own) for n, own in work.items()}, rounds).values()
    small, large = (memory(path, count) for path in files.values())
    return [
        f"{median(short):.2f}",
        f"{median(long):.2f}",
        str(Lead([b / a for a, b in zip(short, long, strict=True)])),
        f"{large / small:.2f}x ({large >> 20} MiB)",
        str(files["long"].stat().st_size >> 20),
    ]


def compare(options: argparse.Namespace, folder: Path) -> None:
    photo = random_crop("astronaut.png", PHOTO_SIZE)
    print("| Key interval | Frames | 1 min, s | 10 min, s | Time | Memory | The long file, MiB |")
    print("|---" * 7 + "|")
    files, served = {name: folder / name for name in LENGTHS}, []
    for interval in options.key_intervals:
        clip = new_clip(photo, interval * max(1, 4 * FPS // interval) / FPS, interval)
        for name, length in LENGTHS.items():
            files[name].write_bytes(looped(clip, length, options.container))
        for count in options.frames:
            cells = [str(interval), str(count), *row(files, count, options.rounds)]
            print(f"| {' | '.join(cells)} |", flush=True)
        for kind, url in (("file", Path.as_uri), ("data", data_url)):
            small, large = (
                server_memory(options.model, path, url(path), options.frames[0])
                for path in files.values()
            )
            served.append(f"{interval}, {kind} URL: {large / small:.2f}x ({large >> 20} MiB)")
    print("\nA whole server's memory, by key interval:", *served, sep="\n  ")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add, default = parser.add_argument, "default: %(default)s"
    add("--key-intervals", type=int, nargs="+", default=[30, 60, 250], help=f"frames; {default}")
    add("--frames", type=int, nargs="+", default=[8, 32, 64], help=default)
    add("--container", choices=["mp4", "matroska", "mpegts"], default="mp4", help=default)
    add("--rounds", type=int, default=5, help=default)
    add("--model", default="HuggingFaceTB/SmolVLM2-256M-Video-Instruct", help=default)
    with TemporaryDirectory() as folder:
        compare(parser.parse_args(), Path(folder))


if __name__ == "__main__":
    main()
