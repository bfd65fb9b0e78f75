"""Races quantised weights and adapters on a model of real width, in turns, and prints ratios."""

from __future__ import annotations

import argparse
import asyncio
import shlex
import sys
from collections import defaultdict
from collections.abc import Sequence
from itertools import cycle
from pathlib import Path
from statistics import median
from time import perf_counter

from compare import SERVE
from race import STORY, Race, client_for, nonce, say, story
from replies import Reply
from servers import Server
from timing import Figures
from wide_checkpoints import ADAPTERS, write_missing

WORKLOADS = ("one stream", "16 streams", "a prompt of 550 tokens")
TOKENS = 128
ADAPTER_NAMES = [f"adapter{index}" for index in range(ADAPTERS)]
ADAPTED = "int4, four adapters"
# Each of ours has its checkpoint, its flags, and what it is compared with.
OURS = {
    "int4": ("wide", "--quantization int4", "4-bit peers"),
    "int8": ("wide", "--quantization int8", "8-bit peers"),
    "AWQ": ("awq", "", "int4"),
    "AWQ, with int4": ("awq", "--quantization int4", "int4"),
    "GPTQ": ("gptq", "", "int4"),
    "GPTQ, with int4": ("gptq", "--quantization int4", "int4"),
    "FP8": ("fp8", "", "int8"),
    ADAPTED: ("wide", f"--quantization int4 --enable-lora --max-loras {ADAPTERS}", "int4"),
}


async def rates(server: Server, alone_only: bool) -> list[float]:
    """Tokens a second in each workload."""
    async with client_for(server.url) as client:
        models = ADAPTER_NAMES if server.name == ADAPTED else [server.model]
        races = cycle([Race(client, model) for model in models])
        await next(races).ask(story(), 8)  # the system may have put a paused server's pages away
        alone = await next(races).ask(story(), TOKENS, Reply(watch_repeats=False))
        if alone_only:
            return [alone.decode_rate]
        began = perf_counter()
        replies = await asyncio.gather(*(next(races).ask(story(), TOKENS) for _ in range(16)))
        together = sum(reply.output_tokens for reply in replies) / (perf_counter() - began)
        long = await next(races).ask([say("user", f"{nonce()}. {' '.join([STORY] * 7)}")], 2)
    return [alone.decode_rate, together, long.prompt_tokens / long.ttft]


def race_all(servers: Sequence[Server], rounds: int, alone_only: bool) -> dict[str, Figures]:
    workloads = WORKLOADS[:1] if alone_only else WORKLOADS
    figures: dict[str, Figures] = {workload: defaultdict(list) for workload in workloads}
    for turn in range(rounds):
        for server in servers[::-1] if turn % 2 else servers:
            with server.turn():
                own = asyncio.run(rates(server, alone_only))
            print(server.name, *(f"{rate:.1f}" for rate in own), file=sys.stderr, flush=True)
            for workload, rate in zip(workloads, own, strict=True):
                figures[workload][server.name].append(rate)
    return figures


def cell(figures: Figures, name: str, rivals: Sequence[str]) -> str:
    rate = f"{median(figures[name]):.1f}"
    if not rivals:
        return rate
    best = map(max, zip(*(figures[rival] for rival in rivals), strict=True))
    ratios = [own / other for own, other in zip(figures[name], best, strict=True)]
    return f"{rate}; {median(ratios):.2f}x ({min(ratios):.2f}-{max(ratios):.2f})"


def table(figures: dict[str, Figures], peers: dict[str, list[str]]) -> str:
    lines = [
        f"| tok/s | Compared with | {' | '.join(figures)} |",
        "|---" * (2 + len(figures)) + "|",
    ]
    for name in (names := list(figures[WORKLOADS[0]])):
        wanted = OURS[name][2] if name in OURS else ""
        rivals = [rival for rival in peers.get(wanted, [wanted]) if rival in names]
        cells = (cell(own, name, rivals) for own in figures.values())
        lines.append(f"| {name} | {' or '.join(rivals)} | {' | '.join(cells)} |")
    return "\n".join(lines)


def our_server(name: str, root: Path) -> Server:
    checkpoint, flags, _ = OURS[name]
    if name == ADAPTED:
        flags += " --lora-modules " + shlex.join(f"{own}={root / own}" for own in ADAPTER_NAMES)
    # Random weights loop at once, so drafts would be accepted far more often than in real use.
    return Server(name, f"{SERVE} --speculative-config none {flags}", str(root / checkpoint))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where the checkpoints are, or will be written")
    for bits in (4, 8):
        summary = f"a command that serves FOLDER/wide in {bits} bits on {{port}}"
        parser.add_argument(
            f"--peer{bits}", action="append", default=[], metavar="NAME=COMMAND", help=summary
        )
    parser.add_argument("--only", nargs="+", choices=OURS, default=[*OURS], metavar="NAME")
    parser.add_argument("--rounds", type=int, default=3, help="default: %(default)s")
    parser.add_argument("--one-stream", action="store_true", help="only that, which varies most")
    options = parser.parse_args()
    write_missing(options.folder)
    servers, peers = [our_server(name, options.folder) for name in options.only], defaultdict(list)
    for kind, listed in (("4-bit peers", options.peer4), ("8-bit peers", options.peer8)):
        for name, command in (one.split("=", 1) for one in listed):
            servers.append(Server(name, command, str(options.folder / "wide")))
            peers[kind].append(name)
    try:
        for server in servers:
            server.start(watch_memory=False)  # with so many, watching would take their time
        print(table(race_all(servers, options.rounds, options.one_stream), peers))
    finally:
        for server in servers:
            server.stop()


if __name__ == "__main__":
    main()
