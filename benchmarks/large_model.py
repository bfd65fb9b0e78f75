"""Serves a generated Pixtral-12B, and prints its time to start and its peak memory.

    python benchmarks/large_model.py FOLDER int4 w4a16

int4 and int8 start twice from the bfloat16 checkpoint: with an empty cache, and then with what that
start left. The other names are published formats. Checkpoints are written into FOLDER if they are
not there yet; the one in bfloat16 takes 24 GiB.
"""

from __future__ import annotations

import argparse
import base64
import io
import math
import re
import shlex
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import httpx
import numpy as np
import psutil
from PIL import Image

from generated_pixtral import FORMATS, LAYERS, write
from servers import Server, memfd_bytes

_GIB = 1 << 30
_AS_IT_LOADS = ("int4", "int8")
_ANSWER_TOKENS = 16


@dataclass(frozen=True)
class Run:
    start_seconds: float  # until it has answered a first question
    start_cpu_seconds: float
    peak_bytes: int
    logprobs: list[float]


def photo_question(size: tuple[int, int]) -> list[dict[str, object]]:
    patches = np.random.default_rng(0).integers(256, size=(24, 32, 3), dtype=np.uint8)
    Image.fromarray(patches).resize(size).save(file := io.BytesIO(), "JPEG")
    url = f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}"
    parts = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "What?"}]
    return [{"role": "user", "content": parts}]


def peak_bytes(processes: list[psutil.Process]) -> int:
    """The sum of their high-water marks, with mapped files, as if all had peaked at once."""
    statuses = (Path(f"/proc/{process.pid}/status").read_text() for process in processes)
    marks = re.findall(r"VmHWM:\s+(\d+) kB", "".join(statuses))
    return 1024 * sum(map(int, marks)) + memfd_bytes(processes)


def serve(title: str, model: Path, flags: str, cache: str, options: argparse.Namespace) -> Run:
    command = (
        f"MMCORE_CACHE_DIR={shlex.quote(cache)} exec {shlex.quote(sys.executable)} -m mmcore serve "
        f"{shlex.quote(str(model))} --served-model-name pixtral --port {{port}} {flags}"
    )
    log = f" >>{shlex.quote(options.log)} 2>&1" if options.log else ""
    server = Server(title, command + log, "pixtral")
    try:
        server.start()
        processes = psutil.Process().children(recursive=True)
        cpu_seconds = sum(sum(process.cpu_times()[:4]) for process in processes)
        body = {"messages": photo_question(options.photo), "model": "pixtral", "logprobs": True}
        body |= {"max_tokens": _ANSWER_TOKENS, "ignore_eos": True, "temperature": 0}
        with server.turn():
            began, url = time.perf_counter(), f"{server.url}/v1/chat/completions"
            answer = httpx.post(url, json=body, timeout=None, trust_env=False).raise_for_status()
            answer_seconds = time.perf_counter() - began
        peak = peak_bytes(psutil.Process().children(recursive=True))
    finally:
        server.stop()
    logprobs = [token["logprob"] for token in answer.json()["choices"][0]["logprobs"]["content"]]
    if sum(map(math.isfinite, logprobs)) != _ANSWER_TOKENS or server.launch_seconds is None:
        raise SystemExit(f"{title} gave a bad answer: {answer.text}")
    print(
        f"{title}: started in {server.launch_seconds:.1f} s ({cpu_seconds:.0f} s of CPU), answered "
        f"{answer.json()['usage']['prompt_tokens']} tokens with {_ANSWER_TOKENS} in "
        f"{answer_seconds:.0f} s, peak {peak / _GIB:.2f} GiB",
        flush=True,
    )
    return Run(server.launch_seconds, cpu_seconds, peak, logprobs)


def measure(name: str, options: argparse.Namespace) -> None:
    form = "bf16" if name in _AS_IT_LOADS else name
    model = options.folder / f"pixtral-{options.layers}-layers-{form}"
    if not (model / "config.json").exists():
        write(model, form, options.layers)
    if name not in _AS_IT_LOADS:
        run = serve(name, model, "", "off", options)
        stored = sum(file.stat().st_size for file in model.glob("*.safetensors"))
        print(f"{name}: peak / files of {stored / _GIB:.2f} GiB = {run.peak_bytes / stored:.3f}")
        return
    with tempfile.TemporaryDirectory(dir=options.folder) as cache:
        first, second = (
            serve(f"{name}, {which} start", model, f"--quantization {name}", cache, options)
            for which in ("first", "second")
        )
        kept = sum(file.stat().st_size for file in Path(cache).glob("weights/*/*"))
    print(
        f"{name}: second start / first = {second.start_seconds / first.start_seconds:.3f} "
        f"({second.start_cpu_seconds / first.start_cpu_seconds:.3f} in CPU time), with "
        f"{kept / _GIB:.2f} GiB cached; the answers' logprobs differ by at most "
        f"{max(abs(a - b) for a, b in zip(first.logprobs, second.logprobs, strict=True)):.2g}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="+", choices=[*_AS_IT_LOADS, *FORMATS])
    parser.add_argument("--layers", type=int, default=LAYERS, help="of the decoder")
    parser.add_argument("--photo", type=int, nargs=2, default=(640, 480), metavar=("W", "H"))
    parser.add_argument("--log", help="append the servers' logs to this file")
    options = parser.parse_args()
    for name in options.names:
        measure(name, options)


if __name__ == "__main__":
    main()
