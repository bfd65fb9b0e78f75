"""Judges a scenario by the log that watch.py wrote, and sums up its steps."""

from collections.abc import Iterator, Sequence
from statistics import median
from typing import Any

from rehearsal.cards import CARDS
from rehearsal.scenarios import Scenario

Log = Sequence[dict[str, Any]]

# What a start may say as it fits a model to its card.
_HARMLESS = ("The context is cut", "The largest step ran out of memory", "Images are shrunk")
_ATTENTION_PATHS = {90: ("cudnn", "flash", "tma"), 89: ("flash",)}
_KINDS = ("prefill", "with encoder", "mixed", "decode", "with grammar", "with drafts")


def _events(log: Log, event: str) -> list[dict[str, Any]]:
    return [entry for entry in log if entry["event"] == event]


def reported(log: Log) -> list[str]:
    found = [entry["text"] for entry in _events(log, "fault")]
    warnings = (entry["text"] for entry in _events(log, "warning"))
    found += [f"A warning: {text}" for text in warnings if not text.startswith(_HARMLESS)]
    return list(dict.fromkeys(found))


def faults(scenario: Scenario, log: Log) -> list[str]:
    found = reported(log)
    if not (starts := _events(log, "started")):
        return [*found, "The engine did not start."]
    for started in starts:
        found += _fallbacks(scenario, started)
    found += _missing_steps(scenario, _events(log, "step"))
    if (spare := min((entry["spare"] for entry in _events(log, "memory")), default=0)) < 0:
        found.append(f"Memory went {-spare / 2**20:.0f} MiB past the plan.")
    return list(dict.fromkeys(found))


def _fallbacks(scenario: Scenario, started: dict[str, Any]) -> Iterator[str]:
    if started["backend"] != scenario.backend:
        yield f"The back end is {started['backend']}, not {scenario.backend}."
    for path in _ATTENTION_PATHS.get(CARDS[scenario.card].sm, ()):
        if (status := started["attention"].get(path)) != "on":
            yield f"Attention does without {path}: {status}"
    for stage, status in started["stages"].items():
        if (status == "eager") != (stage in scenario.eager):
            yield f"The {stage} stage is {status}, which was not expected."
    if scenario.drafts and scenario.drafts not in started["drafts"]:
        yield f"The source {scenario.drafts} does not draft."


def _missing_steps(scenario: Scenario, steps: Log) -> Iterator[str]:
    wanted = ["mixed", "decode", *["with drafts"] * bool(scenario.drafts)]
    wanted += ["with grammar"] * scenario.grammar
    for kind in wanted:
        if not any(step["kind"] == kind for step in steps):
            yield f"No step was of the kind {kind!r}."
    decodes, mixed = ([s["replays"] for s in steps if s["kind"] == k] for k in ("decode", "mixed"))
    if "decode" not in scenario.eager and not all(decodes):
        yield "A decode step ran eagerly."
    if "mixed" not in scenario.eager and not any(mixed):  # a long one has no graph
        yield "Every mixed step ran eagerly."


def summary(log: Log) -> Iterator[str]:
    """Steps are those of the first rank. Each figure is a median."""
    steps, starts, memory = (_events(log, event) for event in ("step", "started", "memory"))
    if not (steps and starts and memory):
        return
    started = starts[0]
    peak, spare = max(one["peak"] for one in memory), min(one["spare"] for one in memory)
    yield (
        f"back end {started['backend']}, {started['graphs']} graphs, context {started['context']}, "
        f"peak {peak / 2**30:.1f} GiB with {spare / 2**20:.0f} MiB to "
        f"spare, {sum(step['kernel_loads'] for step in steps)} kernels loaded while serving"
    )
    yield f"{'':<13} {'steps':>5} {'replayed':>8} {'launches':>8} {'bytes up':>9} {'host ms':>8}"
    for kind in _KINDS:
        if own := [step for step in steps if step["kind"] == kind]:
            launches, uploaded, seconds = (
                median(step[key] for step in own)
                for key in ("launches", "uploaded_bytes", "seconds")
            )
            replayed = sum(step["replays"] > 0 for step in own)
            figures = f"{launches:>8.0f} {uploaded:>9.0f} {seconds * 1e3:>8.2f}"
            yield f"{kind:<13} {len(own):>5} {replayed:>8} {figures}"
