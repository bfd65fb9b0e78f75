"""Serves a generated Pixtral-12B on a GPU: the first token, decode, and throughput with images.

    gpu_serving.py                          # mmcore, then transformers
    gpu_serving.py --model FOLDER --write   # only writes the checkpoint, for another server
    gpu_serving.py --model FOLDER mmcore http://127.0.0.1:8000

Contenders run one after another, since two do not fit on a card. Each gets the same requests, and
no image or prompt comes twice. docs/gpu-check.md describes the figures.
"""

from __future__ import annotations

import argparse
import io
import json
import random
import secrets
import shutil
import sys
import tempfile
import traceback
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path
from statistics import median
from time import perf_counter, process_time

import torch

import generated_pixtral
from gpu_contenders import ENGINES, Contender, Question, engine, generating, server
from gpu_timing import bandwidth, device_for
from mmcore.testing import random_image
from replies import Reply, output_rate
from timing import Figures

_LAYER_BYTES, _OTHER_BYTES = 546e6, 3.56e9
_WEIGHTS_SHARE = 0.6  # of the card's free memory
_WORDS = generated_pixtral.words(700)
_QUESTION_WORDS, _DECODE = 32, "decode, 1 stream, tokens/s"


@dataclass(frozen=True)
class Load:
    photo: tuple[int, int] = (1024, 768)  # for the first token
    picture: tuple[int, int] = (384, 288)  # for each stream
    tokens: int = 128
    streams: Sequence[int] = (1, 32, 256)
    rounds: int = 3


class _Session:
    def __init__(self, contender: Contender, load: Load, seed: str) -> None:
        self._contender, self._load, self._random = contender, load, random.Random(seed)
        self.prompt_tokens: set[int] = set()
        self.busiest = 0.0  # the largest share of a batch's time that this process worked for

    def _question(self, size: tuple[int, int] | None) -> Question:
        text, file = " ".join(self._random.choices(_WORDS, k=_QUESTION_WORDS)), io.BytesIO()
        if size:
            random_image(self._random.getrandbits(32), size).save(file, "JPEG", quality=90)
        return Question(text, file.getvalue() or None)

    def _ask(self, count: int, size: tuple[int, int] | None, tokens: int) -> list[Reply]:
        questions = [self._question(size) for _ in range(count)]
        began, used = perf_counter(), process_time()
        replies = self._contender.answer(questions, tokens)
        if count > 1:
            self.busiest = max(self.busiest, (process_time() - used) / (perf_counter() - began))
        # A server that sends no usage is counted by its chunks, and a token may have no text.
        if (least := min(reply.output_tokens for reply in replies)) < tokens * 0.9 - 1:
            raise RuntimeError(f"An answer has {least} of {tokens} tokens. Is ignore_eos heeded?")
        self.prompt_tokens |= {reply.prompt_tokens for reply in replies}
        return replies

    def measure(self) -> Iterator[tuple[str, list[float]]]:
        load, rounds = self._load, range(self._load.rounds)
        for count, size in (1, load.photo), (min(max(load.streams), 32), load.picture), (1, None):
            self._ask(count, size, 4)  # so that nothing is compiled while it is timed
        photos = (self._ask(1, load.photo, 4)[0] for _ in range(2 * load.rounds - 1))
        yield "first token, {} x {}, ms".format(*load.photo), [1000 * r.ttft for r in photos]
        yield _DECODE, [self._ask(1, None, load.tokens)[0].decode_rate for _ in rounds]
        for count in load.streams:
            batches = [self._ask(count, load.picture, load.tokens) for _ in rounds]
            name = f"{count} stream{'s' * (count > 1)}"
            yield f"throughput, {name}, tokens/s", [output_rate([batch]) for batch in batches]
            if count > 1:
                yield f"longest pause, {name}, ms", [1000 * _pause(batch) for batch in batches]


def _pause(replies: Sequence[Reply]) -> float:
    return max((b.time - a.time for one in replies for a, b in pairwise(one.ticks)), default=0)


def _prepare(model: Path, device: torch.device, layers: int | None) -> None:
    """Writes the checkpoint unless it is there, with as many layers as suit the card."""
    if (model / "config.json").exists():
        return
    if device.type == "cpu":
        generated_pixtral.write(model, "bf16", layers or 2, generated_pixtral.TOY, tekken=False)
        return
    fitting = int((torch.cuda.mem_get_info()[0] * _WEIGHTS_SHARE - _OTHER_BYTES) / _LAYER_BYTES)
    layers = layers or max(1, min(generated_pixtral.LAYERS, fitting))
    model.mkdir(parents=True, exist_ok=True)
    if shutil.disk_usage(model).free < (needed := _OTHER_BYTES + layers * _LAYER_BYTES):
        sys.exit(f"{model} has no room for {needed / 1e9:.0f} GB. Name another folder as --model.")
    generated_pixtral.write(model, "bf16", layers, tekken=False)


def _decoder(model: Path) -> tuple[int, int]:
    """Its layers, and the bytes of 16-bit weights that a decode step reads."""
    text = json.loads((model / "config.json").read_text())["text_config"]
    heads = text["num_attention_heads"] + text["num_key_value_heads"]
    layer = 2 * heads * text["head_dim"] + 3 * text["intermediate_size"]
    layers = text["num_hidden_layers"]
    return layers, 2 * text["hidden_size"] * (layers * layer + text["vocab_size"])


def _open(
    name: str, model: Path, device: torch.device, dtype: torch.dtype, load: Load
) -> AbstractContextManager[Contender]:
    if name in ENGINES:
        return engine(name, model, device, max(load.streams))
    return generating(model, device, dtype) if name == "transformers" else server(name)


def _run(name: str, session: _Session, figures: Figures) -> None:
    for title, values in session.measure():
        figures[title] = values
        spread = f"{min(values):.1f} to {max(values):.1f}"
        print(f"  {title:<36}{median(values):>9.1f}  ({spread})", flush=True)
    lengths = ", ".join(map(str, sorted(session.prompt_tokens - {0}))) or "not stated"
    print(f"  prompt tokens: {lengths}")
    if "://" in name and session.busiest > 0.8:
        print(f"  this client was busy for {session.busiest:.0%} of a batch, and may be the limit")


def _compare(results: dict[str, Figures]) -> None:
    (first, ours), *others = results.items()
    for name, theirs in others:
        print(f"{first} against {name}; above 1, {first} is better")
        for title in (title for title in ours if title in theirs):
            above, below = (theirs, ours) if title.endswith("ms") else (ours, theirs)
            if divisor := median(below[title]):
                print(f"  {title:<36}{median(above[title]) / divisor:>9.2f}")


def _options() -> tuple[argparse.Namespace, torch.device, torch.dtype]:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    known, add = [*ENGINES, "transformers"], parser.add_argument
    usual = ["mmcore", "transformers"]
    add("contenders", nargs="*", default=usual, help=f"{', '.join(known)}, or a server's URL")
    add("--model", type=Path, metavar="FOLDER", help="the checkpoint is written there if need be")
    add("--write", action="store_true", help="time nothing")
    add("--layers", type=int, help="of a new checkpoint; by default 40, or as many as fit")
    add("--streams", type=int, action="append", help="may be repeated; default: 1, 32 and 256")
    add("--rounds", type=int, default=Load.rounds, help="default: %(default)s")
    add("--dry-run", action="store_true", help="a toy model on the CPU")
    options = parser.parse_intermixed_args()
    urls = [name for name in options.contenders if name not in known]
    if wrong := [name for name in urls if not name.startswith(("http://", "https://"))]:
        parser.error(f"{wrong[0]!r} is neither a URL nor one of {', '.join(known)}")
    if options.write and not options.model:
        parser.error("--write needs --model, the folder to write to")
    if urls and not (options.model and (options.model / "config.json").exists()):
        parser.error("a URL needs --model, the folder that --write made and that it serves")
    counts = options.rounds, options.layers, *(options.streams or ())
    if any(count is not None and count < 1 for count in counts):
        parser.error("--rounds, --layers and --streams must be above 0")
    return options, *device_for(parser, options.dry_run)


def main() -> None:
    options, device, dtype = _options()
    load = Load((64, 48), (32, 32), 8, (1, 4)) if options.dry_run else Load()
    load = replace(load, streams=options.streams or load.streams, rounds=options.rounds)
    results: dict[str, Figures] = {}
    faults, seed = [], secrets.token_hex()  # a server may have cached an earlier run's requests
    with tempfile.TemporaryDirectory() as scratch:
        model = options.model or Path(scratch)
        _prepare(model, device, options.layers)
        layers, step_bytes = _decoder(model)
        shape = f"Pixtral-12B, {layers} of {generated_pixtral.LAYERS} layers"
        print(f"{'A toy' if options.dry_run else shape}, with random weights, in {model}")
        if options.write:
            return
        peak = bandwidth(device)
        torch.cuda.empty_cache()
        print(f"Measured memory bandwidth: {peak / 1e9:.0f} GB/s. Medians, with ranges, follow.")
        for name in options.contenders:
            began, results[name] = perf_counter(), {}
            try:
                with _open(name, model, device, dtype, load) as contender:
                    ready = f"ready in {perf_counter() - began:.0f} s"
                    print(f"{name}: {contender.description}; {ready}")
                    _run(name, _Session(contender, load, seed), results[name])
                faults += [f"{name}: {contender.fault}"] if contender.fault else []
            except Exception as error:
                traceback.print_exc()
                faults.append(f"{name}: {error!r}")
            if _DECODE in results[name] and name not in ("int8", "int4"):
                read = median(results[name][_DECODE]) * step_bytes
                print(f"  decode reads {read / 1e9:.0f} GB/s, {read / peak:.0%} of the bandwidth")
    _compare(results)
    if faults:
        sys.exit("\n".join(faults))


if __name__ == "__main__":
    main()
