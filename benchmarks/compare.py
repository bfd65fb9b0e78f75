"""Races mmcore against its peers in one run, and prints ratios.

A machine's speed drifts, so the servers take turns at each workload, in alternating order.
"""

from __future__ import annotations

import argparse
import asyncio
import json
import re
import shlex
import subprocess
import sys
from collections import defaultdict
from contextlib import AsyncExitStack
from pathlib import Path

import httpx

from race import WORKLOADS, Race, Result, ServerError
from replies import Reply
from report import OURS, OURS_INT8, ROWS, Report, Results
from servers import Server

SERVE = f"{shlex.quote(sys.executable)} -m mmcore serve {{model}} --port {{port}}"
_SCRIPTS = ("limits", "other_family", "families", "scaling")  # each in its own process
_PARTS = (*WORKLOADS, *_SCRIPTS)

Entrants = dict[Server, list[str]]  # with the workloads that each runs


def client_for(server: Server) -> httpx.AsyncClient:
    limits = httpx.Limits(max_keepalive_connections=0)
    return httpx.AsyncClient(base_url=server.url, timeout=600, limits=limits, trust_env=False)


async def race_all(entrants: Entrants, rounds: int) -> Results:
    results: Results = defaultdict(lambda: defaultdict(list))
    servers = list(entrants)
    async with AsyncExitStack() as stack:
        races = {}
        for server, own in entrants.items():
            races[server] = Race(await stack.enter_async_context(client_for(server)), server.model)
            with server.turn():
                await races[server].warm_up(any(not name.startswith("text_") for name in own))
        for turn in range(rounds):
            for workload in WORKLOADS:
                for server in servers[::-1] if turn % 2 else servers:
                    if workload in entrants[server]:
                        result = await take_turn(server, races[server], workload)
                        results[workload][server.name].append(result)
    for server in servers:
        if server.launch_seconds:
            results["launch"][server.name].append({"seconds": server.launch_seconds})
            results["memory"][server.name].append({"gibibytes": server.peak_bytes / 2**30})
    if screen := races[servers[0]].last_screen:
        results["screenshots"][OURS].append(await ask_cold(servers[0].model, screen))
    return results


async def take_turn(server: Server, race: Race, workload: str) -> Result:
    with server.turn():
        try:
            result: Result = await getattr(race, workload)()
        except (ServerError, httpx.HTTPError) as error:
            result = {"error": repr(error)}
    print(f"{workload:<12}{server.name:<16}{result}", file=sys.stderr, flush=True)
    return result


async def ask_cold(model: str, warm: Reply) -> Result:
    """Whether a server with empty caches gives the same answer."""
    server = Server("a fresh mmcore", SERVE, model)
    try:
        server.start()
        async with client_for(server) as client:
            with server.turn():
                cold = await Race(client, model).ask(warm.messages, warm.output_tokens)
    finally:
        server.stop()
    same = cold.text == warm.text
    print(
        f"A changed screenshot gets {'the same' if same else 'ANOTHER'} answer from a cold server."
    )
    return {} if same else {"error": f"{warm.text!r} warm, but {cold.text!r} cold"}


def parts(text: str) -> list[str]:
    if unknown := set(text.split(",")) - set(_PARTS):
        raise argparse.ArgumentTypeError(f"{min(unknown)!r} is not one of {', '.join(_PARTS)}")
    return text.split(",")


def peer(text: str) -> tuple[str, list[str], str]:
    """Its name, workloads and target."""
    if not (match := re.fullmatch(r"([^=:]+)(?::([^=]+))?=(.+)", text, re.DOTALL)):
        raise argparse.ArgumentTypeError("write a peer as NAME=COMMAND or NAME=URL")
    return match[1], parts(match[2]) if match[2] else [w for w in WORKLOADS if w in ROWS], match[3]


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolVLM-256M-Instruct")
    for flag, summary in {
        "--peer": "a command that serves {model} on {port} in 16 bits, or a running server's URL",
        "--quantised-peer": "the same, to compare with int8 only",
    }.items():
        shape = "NAME[:WORKLOADS]=TARGET"
        parser.add_argument(
            flag, action="append", default=[], type=peer, metavar=shape, help=summary
        )
    parser.add_argument("--only", default=",".join(_PARTS), type=parts, help="default: %(default)s")
    parser.add_argument("--rounds", type=int, default=3, help="default: %(default)s")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write every run here")
    parser.add_argument("--chart", type=Path, metavar="FILE", help="also draw the ratios, as SVG")
    return parser.parse_args()


def run_race(options: argparse.Namespace) -> bool:
    """Returns whether every request was answered."""
    with_int8 = [name for name, row in ROWS.items() if row.int8_target]
    listed = [
        (OURS, WORKLOADS, SERVE),
        (OURS_INT8, with_int8, f"{SERVE} --quantization int8"),
        *options.peer,
        *options.quantised_peer,
    ]
    entrants = {
        Server(name, target, options.model): own
        for name, workloads, target in listed
        if (own := [workload for workload in workloads if workload in options.only])
    }
    try:
        for server in entrants:
            print(f"Starting {server.name}", file=sys.stderr, flush=True)
            server.start()
        with (ours := next(iter(entrants))).turn():
            print(httpx.get(f"{ours.url}/version", trust_env=False).text)
        results = asyncio.run(race_all(entrants, options.rounds))
    finally:
        for server in entrants:
            server.stop()
    names = ([name for name, _, _ in peers] for peers in (options.peer, options.quantised_peer))
    report = Report(results, *names)
    print(f"\n{report.tables()}")
    if options.json:
        options.json.write_text(json.dumps(results, indent=2) + "\n")
    if options.chart:
        options.chart.write_text(report.chart(), encoding="utf-8")
    return not any(
        "error" in run for row in results.values() for own in row.values() for run in own
    )


def main() -> int:
    options = parse_options()
    fine = run_race(options) if set(options.only) & set(WORKLOADS) else True
    for script in (name for name in _SCRIPTS if name in options.only):
        print(flush=True)
        command = [sys.executable, str(Path(__file__).with_name(f"{script}.py"))]
        fine &= subprocess.run(command, check=False).returncode == 0
    return int(not fine)


if __name__ == "__main__":
    sys.exit(main())
