"""What a token, a tile and a request cost when the job is ten times its usual size."""

from __future__ import annotations

import argparse
import random
from collections.abc import Callable
from functools import partial
from itertools import cycle, islice
from statistics import median
from typing import Any

from mmcore import LLM, SamplingParams
from mmcore.engine.request import Request
from mmcore.engine.scheduler import Scheduler
from mmcore.layer_state import PagedState
from mmcore.step import CacheGroup, Capacity, ChunkResult, StepResult
from race import PHOTOS, random_crop
from timing import in_turns, ratio, seconds

_CONTEXT, _IMAGES, _QUEUE = 800, 1, 200
_STEPS = 16


def greedy(tokens: int) -> SamplingParams:
    return SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True)


def random_ids(length: int) -> list[int]:
    return random.choices(range(100, 10_000), k=length)


def prefill_token(llm: LLM, length: int) -> float:
    prompt: Any = {"prompt_token_ids": random_ids(length)}
    return seconds(lambda: llm.generate(prompt, greedy(1), use_tqdm=False)) / length


def decode_token(llm: LLM, length: int) -> float:
    """The prompt is the same each round, so only the first computes it."""
    engine = llm.llm_engine
    engine.add_request("one", {"prompt_token_ids": [*range(100, 100 + length)]}, greedy(_STEPS + 1))
    while not engine.step():
        pass
    return median(seconds(engine.step) for _ in range(_STEPS))


def tile(llm: LLM, images: int) -> float:
    """Each image is one tile; its share of decoding the file and of prefill is included."""
    photos = [random_crop(name, (512, 512)) for name in islice(cycle(PHOTOS), images)]
    parts = [{"type": "image_pil", "image_pil": photo, "detail": "low"} for photo in photos]
    chat = [{"role": "user", "content": parts}]
    return seconds(lambda: llm.chat(chat, greedy(1), use_tqdm=False)) / images


def scheduled_request(queue: int) -> float:
    """The scheduler alone, on requests of 100 tokens in and 32 out that all arrive at once."""
    groups = [CacheGroup(0, PagedState(heads=1, head_dim=1), layers=[0], block_rows=32)]
    capacity = Capacity(
        context=8192, blocks=4096, block_size=32, step_tokens=512, sequences=64, groups=groups
    )
    scheduler, params = Scheduler(capacity), greedy(32)
    requests = [
        Request(id=number, prompt=random_ids(100), params=params, max_tokens=32)
        for number in range(queue)
    ]

    def work() -> None:
        for request in requests:
            scheduler.add(request)
        while plan := scheduler.plan():
            results = [ChunkResult([0] if chunk.sampling else []) for chunk in plan.chunks]
            scheduler.commit(plan, StepResult(results))

    return seconds(work) / queue


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolVLM-256M-Instruct")
    parser.add_argument("--rounds", type=int, default=2, help="default: %(default)s")
    options = parser.parse_args()
    llm = LLM(options.model, speculative_config="none")
    rows: list[tuple[str, int, Callable[[int], float]]] = [
        ("a prompt token, by context", _CONTEXT, partial(prefill_token, llm)),
        ("an output token, by context", _CONTEXT, partial(decode_token, llm)),
        ("a tile, by images in the request", _IMAGES, partial(tile, llm)),
        ("scheduling a request, by queue length", _QUEUE, scheduled_request),
    ]
    print("| Time for | usual size | ms | at ten times, ms | ratio |\n" + "| --- " * 5 + "|")
    for label, size, measure in rows:
        sizes = {"usual": partial(measure, size), "large": partial(measure, 10 * size)}
        found = in_turns(sizes, options.rounds)
        times = " | ".join(f"{1000 * median(own):.3g}" for own in found.values())
        print(f"| {label} | {size} | {times} | {ratio(found['large'], found['usual']):.2f}x |")


if __name__ == "__main__":
    main()
