"""Holds an engine under a steady load, and measures what each of its steps costs the host.

As a program it serves benchmarks/gpu_host_time.py, a line of JSON at a time. It uses only what
older checkouts have too.
"""

import gc
import json
import random
import sys
import time
from dataclasses import asdict, dataclass, field
from typing import Any

from mmcore import EngineArgs, LLMEngine, SamplingParams
from rehearsal.counts import Counts

_WARM_UP_STEPS = 8


@dataclass(frozen=True)
class Load:
    streams: int
    prompt: int  # each stream's tokens
    sampling: dict[str, float] = field(default_factory=dict)
    prefill: int = 0  # the tokens of a request that arrives at each step, and ends in it


@dataclass(frozen=True)
class StepCost:
    """Means over some steps."""

    milliseconds: float  # of processor time, which other programs disturb less than the clock's
    launches: float
    uploaded_bytes: float
    tokens: float


class SteadyLoad:
    """Times the engine's own step: plan, launch, read and commit. The frontend has no part."""

    def __init__(self, engine: LLMEngine, load: Load) -> None:
        self._engine, self._load = engine, load
        self._core: Any = engine._steps.core  # type: ignore[union-attr]
        self._random = random.Random(repr(load))
        self._ids: list[str] = []
        self._planned: list[int] = []
        self._plan = self._core.scheduler.plan
        self._core.scheduler.plan = self._plan_and_note
        for _ in range(load.streams):
            self._add(load.prompt, max_tokens=100_000)
        for _ in range(load.streams * load.prompt):
            self._core.step()
            if self._planned == [1] * load.streams:
                break
        else:
            raise RuntimeError(f"{load.streams} streams never ran together.")
        self.measure(_WARM_UP_STEPS)

    def measure(self, steps: int) -> StepCost:
        seconds, tokens, before = 0.0, 0, Counts.now()
        for _ in range(steps):
            if self._load.prefill:
                self._add(self._load.prefill, max_tokens=1)
            began = time.process_time()
            self._core.step()
            seconds += time.process_time() - began
            tokens += sum(self._planned)
        used = Counts.now() - before
        totals = seconds * 1e3, used.launches, used.uploaded_bytes, tokens
        return StepCost(*(total / steps for total in totals))

    def end(self) -> None:
        self._engine.abort_request(self._ids)
        while self._core.busy:
            self._core.step()
        self._core.scheduler.plan = self._plan

    def _add(self, length: int, max_tokens: int) -> None:
        prompt = {"prompt_token_ids": self._random.choices(range(1000, 1500), k=length)}
        settings: dict[str, Any] = self._load.sampling
        params = SamplingParams(max_tokens=max_tokens, ignore_eos=True, **settings)
        self._ids.append(str(len(self._ids)))
        self._engine.add_request(self._ids[-1], prompt, params)

    def _plan_and_note(self, *arguments: Any, **keywords: Any) -> Any:
        plan = self._plan(*arguments, **keywords)
        self._planned = [len(chunk.token_ids) for chunk in plan.chunks] if plan else []
        return plan


def main() -> None:
    args = EngineArgs(model=sys.argv[1], load_format="dummy")
    if hasattr(args, "_speculation"):
        # Every token is 0 here, so drafts from a stream's own past would always be accepted.
        args = EngineArgs(model=args.model, load_format="dummy", speculative_config="grammar")
    engine, running = LLMEngine(args), None
    gc.freeze()  # as the server's engine does
    for line in sys.stdin:
        order = json.loads(line)
        if "load" in order:
            if running:
                running.end()
            running = SteadyLoad(engine, Load(**order["load"]))
        assert running
        print(json.dumps(asdict(running.measure(order["steps"]))), flush=True)


if __name__ == "__main__":
    main()
