"""Races mmcore against its peers in one run, and prints ratios.

A machine's speed drifts, so the servers take turns at each workload, in rotating order.
"""

from __future__ import annotations

import argparse
import asyncio
import json
import shlex
import sys
from collections import defaultdict
from contextlib import AsyncExitStack
from pathlib import Path
from statistics import median

import httpx

from race import WORKLOADS, Race, Result, ServerError
from servers import Server

OURS = "mmcore"
# For each row: its label, the result's field, and whether more is better.
ROWS = {
    "photo": ("photo: first token, s", "ttft_s", False),
    "follow_up": ("follow_up: first token, s", "ttft_s", False),
    "same_image": ("same_image: first token, s", "ttft_s", False),
    "captions": ("captions: images/min", "images_per_min", True),
    "text_1": ("text_1: tokens/s", "output_tok_s", True),
    "text_16": ("text_16: tokens/s", "output_tok_s", True),
    "stall": ("stall: longest gap, s", "max_gap_s", False),
    "launch": ("launch to first answer, s", "seconds", False),
    "memory": ("peak memory, GiB", "gibibytes", False),
}

Results = dict[str, dict[str, list[Result]]]  # by row, then by server


async def race_all(servers: list[Server], workloads: list[str], rounds: int) -> Results:
    results: Results = defaultdict(lambda: defaultdict(list))
    async with AsyncExitStack() as stack:
        races = {}
        for server in servers:
            limits = httpx.Limits(max_keepalive_connections=0)
            client = httpx.AsyncClient(
                base_url=server.url, timeout=600, limits=limits, trust_env=False
            )
            races[server.name] = Race(await stack.enter_async_context(client), server.model)
            with server.turn():
                await races[server.name].warm_up(any(not w.startswith("text_") for w in workloads))
        for turn in range(rounds):
            order = servers[turn % len(servers) :] + servers[: turn % len(servers)]
            for workload in workloads:
                for server in order:
                    with server.turn():
                        try:
                            result = await getattr(races[server.name], workload)()
                        except (ServerError, httpx.HTTPError) as error:
                            result = {"error": repr(error)}
                    results[workload][server.name].append(result)
                    print(f"{workload:<11}{server.name:<12}{result}", file=sys.stderr, flush=True)
    for server in servers:
        if server.launch_seconds:
            results["launch"][server.name].append({"seconds": server.launch_seconds})
            results["memory"][server.name].append({"gibibytes": server.peak_bytes / 2**30})
    return results


def table(results: Results, names: list[str]) -> str:
    """Medians over the rounds. A ratio above 1 means that mmcore is ahead."""
    lines = [["", *names, "over the best peer"], ["---"] * (len(names) + 2)]
    for row, by_server in results.items():
        label, field, more_is_better = ROWS[row]
        figures = {}
        for name, runs in by_server.items():
            # A stream that ended before the photo was answered says nothing about gaps.
            if values := [
                run[field] for run in runs if field in run and run.get("overlapped", True)
            ]:
                figures[name] = median(values)
        peers = [figure for name, figure in figures.items() if not name.startswith(OURS)]
        ratio = "-"
        if peers and OURS in figures:
            ours = figures[OURS]
            ratio = f"{ours / max(peers) if more_is_better else min(peers) / ours:.2f}x"
        cells = [f"{figures[name]:.3g}" if name in figures else "-" for name in names]
        lines.append([label, *(f"{float(c):g}" if "e" in c else c for c in cells), ratio])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolVLM-256M-Instruct")
    parser.add_argument(
        "--peer",
        action="append",
        default=[],
        metavar="NAME=TARGET",
        help="a command that serves {model} on {port}, or the URL of a running server; repeatable",
    )
    parser.add_argument("--only", default=",".join(WORKLOADS), help="default: %(default)s")
    parser.add_argument("--rounds", type=int, default=3, help="default: %(default)s")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write every run here")
    options = parser.parse_args()
    if unknown := set(options.only.split(",")) - set(WORKLOADS):
        parser.error(f"unknown workload {min(unknown)!r}; choose from {', '.join(WORKLOADS)}")
    if not all("=" in peer for peer in options.peer):
        parser.error("write a peer as NAME=COMMAND or NAME=URL")
    return options


def main() -> int:
    options = parse_options()
    ours = f"{shlex.quote(sys.executable)} -m mmcore serve {{model}} --port {{port}}"
    targets = [(OURS, ours), *(peer.split("=", 1) for peer in options.peer)]
    servers = [Server(name, target, options.model) for name, target in targets]
    try:
        for server in servers:
            print(f"Starting {server.name}", file=sys.stderr, flush=True)
            server.start()
        with servers[0].turn():
            print(httpx.get(f"{servers[0].url}/version", trust_env=False).text)
        results = asyncio.run(race_all(servers, options.only.split(","), options.rounds))
    finally:
        for server in servers:
            server.stop()
    print(table(results, [server.name for server in servers]))
    if options.json:
        options.json.write_text(json.dumps(results, indent=2) + "\n")
    runs = (run for row in results.values() for own in row.values() for run in own)
    return int(any("error" in run for run in runs))


if __name__ == "__main__":
    sys.exit(main())
