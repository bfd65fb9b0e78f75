"""The host's time for a step of Pixtral-12B on a stand-in H100, in turns with another checkout.

Needs the Python of `make gpu-rehearsal`. See docs/gpu-rehearsal.md.
"""

from __future__ import annotations

import argparse
import json
import subprocess
import sys
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

from timing import in_turns

ROOT = Path(__file__).resolve().parents[1]
UNDER = [sys.executable, str(ROOT / "tests/rehearsal/under.py")]
TOP_P = {"top_p": 0.9}
PENALTY = TOP_P | {"repetition_penalty": 1.1}
LOADS: dict[str, dict[str, Any]] = {
    "1 stream": {"streams": 1, "prompt": 1000, "sampling": TOP_P},
    # With longer prompts, this many streams would outgrow the KV cache.
    "256 greedy": {"streams": 256, "prompt": 900, "sampling": {"temperature": 0}},
    "256 top-p": {"streams": 256, "prompt": 900, "sampling": TOP_P},
    "256 penalty": {"streams": 256, "prompt": 900, "sampling": PENALTY},
    "mixed 8+64": {"streams": 8, "prompt": 1000, "sampling": TOP_P, "prefill": 64},
    "mixed 250+200": {"streams": 250, "prompt": 500, "sampling": TOP_P, "prefill": 200},
    "32 short prompts": {"streams": 32, "prompt": 100, "sampling": PENALTY},
    "32 long prompts": {"streams": 32, "prompt": 6500, "sampling": PENALTY},
}


class Engine:
    """One checkout's engine, in a process of its own."""

    def __init__(self, checkout: Path, model: str) -> None:
        command = [*UNDER, "--checkout", str(checkout), "-m", "rehearsal.steady_load", model]
        pipe = subprocess.PIPE
        self._process = subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True)
        self.costs: list[dict[str, float]] = []

    def ask(self, **order: object) -> float:
        assert self._process.stdin and self._process.stdout
        print(json.dumps(order), file=self._process.stdin, flush=True)
        if not (answer := self._process.stdout.readline()):
            sys.exit("An engine failed; its error is above.")
        self.costs.append(json.loads(answer))
        return self.costs[-1]["milliseconds"]

    def close(self) -> None:
        self._process.communicate()


def spread(figures: list[float]) -> str:
    return f"{median(figures):.2f} ({min(figures):.2f}-{max(figures):.2f})"


def compare(name: str, engines: dict[str, Engine], rounds: int, steps: int) -> None:
    for engine in engines.values():
        engine.ask(load=LOADS[name], steps=1)
    times = in_turns({who: partial(one.ask, steps=steps) for who, one in engines.items()}, rounds)
    for who, engine in engines.items():
        launches, uploaded, tokens = (
            sum(cost[key] for cost in engine.costs[-rounds:]) / rounds
            for key in ("launches", "uploaded_bytes", "tokens")
        )
        if abs(tokens - (wanted := LOADS[name]["streams"] + LOADS[name].get("prefill", 0))) > 0.5:
            sys.exit(f"A step of {name!r} had {tokens:.0f} tokens in {who} checkout, not {wanted}.")
        share = ""
        if who == "this" and "other" in times:
            shares = [a / b for a, b in zip(times["this"], times["other"], strict=True)]
            share = spread(shares)
        print(
            f"{name:<17} {who:<6} {spread(times[who]):>20} {launches:>9.0f} {uploaded:>10.0f} "
            f"{tokens:>7.0f}  {share}",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--against", type=Path, help="another checkout of mmcore")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--steps", type=int, default=10, help="in each turn")
    parser.add_argument("loads", nargs="*", help="only those whose names contain one of these")
    args = parser.parse_args()
    names = [name for name in LOADS if any(word in name for word in args.loads or [""])]
    if not names:
        parser.error(f"The loads are: {', '.join(LOADS)}.")
    write = [*UNDER, "-m", "rehearsal.published", "pixtral-12b"]
    model = subprocess.check_output(write, text=True).strip()
    checkouts = {"this": ROOT} | ({"other": args.against} if args.against else {})
    engines = {who: Engine(checkout, model) for who, checkout in checkouts.items()}
    try:
        print(f"{'':<24} {'ms a step (range)':>20}  launches   bytes up  tokens  this / other")
        for name in names:
            compare(name, engines, args.rounds, args.steps)
    finally:
        for engine in engines.values():
            engine.close()


if __name__ == "__main__":
    main()
