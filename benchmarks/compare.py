"""Races mmcore against its peers in one run, and prints ratios.

A machine's speed drifts, so the servers take turns at each workload, in alternating order.
"""

from __future__ import annotations

import argparse
import asyncio
import re
import secrets
import shlex
import signal
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from contextlib import AsyncExitStack
from pathlib import Path
from time import monotonic
from typing import NamedTuple, TypeVar

from race import (
    CAPTION_PHOTOS,
    OTHER_MODELS,
    VIDEO_SECONDS,
    WORKLOADS,
    Race,
    Result,
    client_for,
    one_line,
)
from report import FEWEST_ROUNDS, OURS, OURS_FIRST, OURS_INT8, OURS_UNDRAFTED, ROWS, Report
from servers import Server

SERVE = f"{shlex.quote(sys.executable)} -m mmcore serve {{model}} --port {{port}}"
_SCRIPTS = ("limits", "other_family", "families", "scaling")  # each in its own process
_RACED = (*WORKLOADS, "launch", "memory")
_PARTS = (*_RACED, *_SCRIPTS)
_SLOWEST = ("stall", "captions", "document")

T = TypeVar("T")


class Entrant(NamedTuple):
    name: str
    parts: Sequence[str]
    target: str


def in_turn(entrants: list[T], number: int) -> list[T]:
    return entrants[::-1] if number % 2 else entrants


class Comparison:
    """Runs the turns. A failure costs a server its turn, and every result is saved at once."""

    def __init__(self, options: argparse.Namespace) -> None:
        self.report = Report(
            peers=list(dict.fromkeys(entrant.name for entrant in options.peer)),
            quantised=[entrant.name for entrant in options.quantised_peer],
            baselines=[entrant.name for entrant in options.baseline],
        )
        self._options = options
        self._seed = secrets.token_hex()
        self._began = monotonic()

    def record(self, row: str, name: str, number: int, result: Result) -> None:
        self.report.rows.setdefault(row, {}).setdefault(name, []).append(
            {"round": number, **result}
        )
        if self._options.json:
            self.report.save(self._options.json)
        self._log(f"round {number + 1} {row:<12}{name:<21}{one_line(result)}")

    def launches(self, entrants: list[Entrant]) -> None:
        """After one round that only fills the disk cache."""
        servers = [Server(e.name, e.target, self._options.model) for e in entrants]
        for number in range(-1, self._options.rounds):
            for server in in_turn([s for s in servers if not s.is_external], number):
                try:
                    server.start(watch_memory=False)
                    result: Result = {"seconds": server.launch_seconds}
                except RuntimeError as error:
                    result = {"error": str(error)}
                finally:
                    server.stop()
                if number >= 0:
                    self.record("launch", server.name, number, result)

    async def race(self, entrants: list[Entrant], model: str) -> None:
        races: dict[Server, tuple[Race, Sequence[str]]] = {}
        async with AsyncExitStack() as stack:
            for name, parts, target in entrants:
                if not (own := [part for part in parts if part in WORKLOADS]):
                    continue
                server = Server(name, target, model)
                stack.callback(server.stop)
                client = await stack.enter_async_context(client_for("", self._options.timeout))
                race = Race(client, model, self._seed)
                race.caption_photos = self._options.caption_photos
                race.video_seconds = self._options.video_seconds
                if await self._start(server, race, own):
                    races[server] = race, own
            if model == self._options.model:
                self._record_single_launches(list(races))
            await self._rounds(races)
            for server, (race, ran) in races.items():
                is_main_model = not OTHER_MODELS.keys() & set(ran)
                if "memory" in self._options.only and server.peak_bytes and is_main_model:
                    self.record("memory", server.name, 0, {"gibibytes": server.peak_bytes / 2**30})
                server.stop()
                if server.name == OURS and race.last_screen:
                    await self._ask_cold(server, race)

    async def _rounds(self, races: dict[Server, tuple[Race, Sequence[str]]]) -> None:
        restarted: set[Server] = set()
        lost: set[Server] = set()
        for number in range(self._options.rounds):
            for race, _ in races.values():
                race.start_round(number)
            for workload in WORKLOADS:
                for server, (race, own) in in_turn(list(races.items()), number):
                    if (
                        workload not in own
                        or server in lost
                        or self._sits_out(server, workload, number)
                    ):
                        continue
                    if await self._take_turn(server, race, workload):
                        continue
                    server.stop()
                    if server in restarted or not await self._start(server, race, own):
                        lost.add(server)
                    restarted.add(server)
                    race.start_round(number)

    def _sits_out(self, server: Server, workload: str, number: int) -> bool:
        limit = self._options.undrafted_rounds
        is_limited = server.name == OURS_UNDRAFTED and workload in _SLOWEST and limit is not None
        return is_limited and number >= limit

    async def _start(self, server: Server, race: Race, workloads: Sequence[str]) -> bool:
        self._log(f"starting {server.name} with {server.model}")
        try:
            server.start()
            race.client.base_url = server.url
            race.start_round(-1)
            with server.turn():
                if server.name == OURS:
                    self._log((await race.client.get("/version")).text)
                await race.warm_up(workloads)
                server.settle(20)  # it may go on preparing itself after its first answers
        except Exception as error:
            self.record("start", server.name, 0, {"error": f"{type(error).__name__}: {error}"})
            server.stop()
            return False
        return True

    async def _take_turn(self, server: Server, race: Race, workload: str) -> bool:
        """Returns whether the server is still answering."""
        with server.turn():
            try:
                result = await race.measure(workload)
            except Exception as error:
                result = {"error": repr(error)}
            is_alive = "error" not in result or server.answers(timeout=20)
        self.record(workload, server.name, race.round, result)
        if not is_alive:
            self._log(f"{server.name} no longer answers. Its log ends:\n{server.log_tail()}")
        return is_alive

    def _record_single_launches(self, servers: list[Server]) -> None:
        """For the servers that are too slow to launch in every round."""
        timed = self.report.rows.get("launch", {})
        for server in servers:
            if (
                "launch" in self._options.only
                and server.name not in timed
                and server.launch_seconds
            ):
                self.record("launch", server.name, 0, {"seconds": server.launch_seconds})

    async def _ask_cold(self, server: Server, race: Race) -> None:
        """Checks that a server with empty caches gives a changed screenshot the same answer."""
        if not ((warm := race.last_screen) and await self._start(server, race, [])):
            return
        with server.turn():
            cold = await race.ask(warm.messages, warm.output_tokens)
        if cold.text == warm.text:
            print("A changed screenshot gets the same answer from a cold server.")
        else:
            self.record(
                "screenshots", OURS, 0, {"error": f"{warm.text!r} warm, {cold.text!r} cold"}
            )

    def _log(self, line: str) -> None:
        minutes, seconds = divmod(round(monotonic() - self._began), 60)
        print(f"{minutes:2}:{seconds:02} {line}", file=sys.stderr, flush=True)


def parts(text: str) -> list[str]:
    if unknown := set(text.split(",")) - set(_PARTS):
        raise argparse.ArgumentTypeError(f"{min(unknown)!r} is not one of {', '.join(_PARTS)}")
    listed = text.split(",")
    return [*listed, "video_again"] if "video" in listed and "video_again" not in listed else listed


def peer(text: str) -> Entrant:
    if not (match := re.fullmatch(r"([^=:]+)(?::([^=]+))?=(.+)", text, re.DOTALL)):
        raise argparse.ArgumentTypeError("write a peer as NAME=COMMAND or NAME=URL")
    name, listed, target = match.groups()
    # A target without {model} serves one model, so it cannot run the others' workloads.
    usual = [row for row in ROWS if row not in OTHER_MODELS or "{model}" in target]
    return Entrant(name, parts(listed) if listed else usual, target)


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add, default = parser.add_argument, "default: %(default)s"
    add("--model", default="HuggingFaceTB/SmolVLM-256M-Instruct", help=default)
    add("--document-model", default="ibm-granite/granite-docling-258M", help=default)
    add("--video-model", default="HuggingFaceTB/SmolVLM2-256M-Video-Instruct", help=default)
    for flag, summary in {
        "--peer": "a command that serves {model} on {port} in 16 bits, or a running server's URL",
        "--quantised-peer": "the same, to compare with int8 only",
        "--baseline": "the command of an earlier mmcore, to compare launches with",
    }.items():
        add(
            flag,
            action="append",
            default=[],
            type=peer,
            metavar="NAME[:PARTS]=TARGET",
            help=summary,
        )
    add("--only", default=",".join(_PARTS), type=parts, help=default)
    add("--rounds", type=int, default=FEWEST_ROUNDS, help=default)
    summary = f"run {', '.join(_SLOWEST)} with drafting off in the first N rounds only"
    add("--undrafted-rounds", type=int, metavar="N", help=summary)
    add("--caption-photos", type=int, default=CAPTION_PHOTOS, metavar="N", help=default)
    add("--video-seconds", type=int, default=VIDEO_SECONDS, metavar="N", help=default)
    add(
        "--timeout", type=float, default=600, help=f"seconds that a server may be silent; {default}"
    )
    add("--json", type=Path, metavar="FILE", help="save the results here after every turn")
    add("--chart", type=Path, metavar="FILE", help="also draw the ratios, as SVG")
    return parser.parse_args()


def entrants_in(options: argparse.Namespace, wanted: set[str]) -> list[Entrant]:
    """In an order that keeps each of ours next to the servers that it is compared with."""
    with_int8 = [name for name, row in ROWS.items() if row.int8_target]
    may_draft = [name for name in _RACED if not name.startswith("video")]
    listed = [
        (OURS_UNDRAFTED, may_draft, f"{SERVE} --speculative-config none"),
        (OURS, _RACED, SERVE),
        *((name, ["launch"], target) for name, _, target in options.baseline),
        *options.peer,
        *options.quantised_peer,
        (OURS_INT8, with_int8, f"{SERVE} --quantization int8"),
    ]
    return [
        Entrant(name, own, target)
        for name, offered, target in listed
        if (own := [part for part in offered if part in wanted and part in options.only])
    ]


def run_race(options: argparse.Namespace) -> bool:
    """Returns whether every request was answered."""
    comparison = Comparison(options)
    if "launch" in options.only:
        with tempfile.TemporaryDirectory() as folder:
            empty_cache = f'MMCORE_CACHE_DIR="$(mktemp -d -p {shlex.quote(folder)})"'
            first = Entrant(OURS_FIRST, ["launch"], f"{empty_cache} {SERVE}")
            comparison.launches([first, *entrants_in(options, {"launch"})])
    # One model's servers at a time, since all together may not fit in memory.
    for model in ("model", *dict.fromkeys(OTHER_MODELS.values())):
        workloads = {name for name in WORKLOADS if OTHER_MODELS.get(name, "model") == model}
        asyncio.run(comparison.race(entrants_in(options, workloads), getattr(options, model)))
    print(f"\n{comparison.report.tables()}")
    if options.chart:
        options.chart.write_text(comparison.report.chart(), encoding="utf-8")
    return not comparison.report.failures()


def main() -> int:
    options = parse_options()
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)  # or paused servers would be left behind
    fine = run_race(options) if set(options.only) & set(_RACED) else True
    for script in (name for name in _SCRIPTS if name in options.only):
        print(flush=True)
        command = [sys.executable, str(Path(__file__).with_name(f"{script}.py"))]
        fine &= subprocess.run(command, check=False).returncode == 0
    return int(not fine)


if __name__ == "__main__":
    sys.exit(main())
