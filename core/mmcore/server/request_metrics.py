"""Counts and times requests, under vLLM's names and in its buckets."""

from __future__ import annotations

import time
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from prometheus_client import CollectorRegistry, Counter, Histogram

from mmcore.engine.request import EngineOutput, Request
from mmcore.processes.stat_logger import StatLogger
from mmcore.server.request_id import arrival

LABELS = ("model_name", "engine")

_REASONS = ("stop", "length", "abort", "error")
_COUNTERS = {
    "prompt_tokens": "Prompt tokens, those of images and those from the cache included.",
    "prompt_tokens_cached": "Prompt tokens that were not computed again.",
    "generation_tokens": "Tokens generated.",
    "prefix_cache_queries": "Tokens looked up in the prefix cache.",
    "prefix_cache_hits": "Tokens found in the prefix cache.",
}
_PER_REQUEST = (
    0.3, 0.5, 0.8, 1, 1.5, 2, 2.5, 5, 10, 15, 20, 30, 40, 50, 60, 120, 240, 480, 960, 1920, 7680,
)  # fmt: skip
_FIRST_TOKEN = (
    0.001, 0.005, 0.01, 0.02, 0.04, 0.06, 0.08, 0.1, 0.25, 0.5, 0.75, 1, 2.5, 5, 7.5, 10, 20, 40,
    80, 160, 640, 2560,
)  # fmt: skip
_PER_TOKEN = (
    0.01, 0.025, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.75, 1, 2.5, 5, 7.5, 10, 20, 40, 80,
)  # fmt: skip


def _histograms(context: int) -> dict[str, tuple[Sequence[float], str]]:
    steps = (digit * 10**power for power in range(len(str(context))) for digit in (1, 2, 5))
    tokens = [step for step in steps if step <= context]
    return {
        "time_to_first_token_seconds": (_FIRST_TOKEN, "From arrival to the first token."),
        "inter_token_latency_seconds": (_PER_TOKEN, "From each token to the next."),
        "request_time_per_output_token_seconds": (_PER_TOKEN, "A request's mean between tokens."),
        "e2e_request_latency_seconds": (_PER_REQUEST, "From arrival to the last token."),
        "request_queue_time_seconds": (_PER_REQUEST, "From joining the queue to the first step."),
        "request_prefill_time_seconds": (_PER_REQUEST, "From the first step to the first token."),
        "request_decode_time_seconds": (_PER_REQUEST, "From the first token to the last."),
        "request_inference_time_seconds": (_PER_REQUEST, "From the first step to the last token."),
        "request_prompt_tokens": (tokens, "A request's prompt tokens."),
        "request_prefill_kv_computed_tokens": (tokens, "Those of them that were not cached."),
        "request_generation_tokens": (tokens, "A request's generated tokens."),
        "request_max_num_generation_tokens": (tokens, "The longest of a prompt's n answers."),
        "request_params_max_tokens": (tokens, "The most tokens that a request may generate."),
        "request_params_n": ((1, 2, 5, 10, 20), "The answers asked for a prompt."),
    }


@dataclass(slots=True)
class _Timeline:
    replica: int
    prompt_tokens: int
    arrived: float
    queued: float
    started: float = 0.0
    first_token: float = 0.0
    last_token: float = 0.0
    generated: int = 0
    cached: int = 0


class RequestMetrics(StatLogger):
    """As in vLLM, each of a prompt's `n` answers is a request."""

    def __init__(
        self, registry: CollectorRegistry, model: str, replicas: int, context: int
    ) -> None:
        counters = {
            name: Counter(f"vllm:{name}", meaning, LABELS, registry=registry)
            for name, meaning in _COUNTERS.items()
        }
        histograms = {
            name: Histogram(f"vllm:{name}", meaning, LABELS, registry=registry, buckets=buckets)
            for name, (buckets, meaning) in _histograms(context).items()
        }
        ended = Counter(
            "vllm:request_success",
            "Requests that have ended.",
            [*LABELS, "finished_reason"],
            registry=registry,
        )
        each = range(replicas)
        self._counters = [{k: c.labels(model, n) for k, c in counters.items()} for n in each]
        self._histograms = [{k: h.labels(model, n) for k, h in histograms.items()} for n in each]
        self._ended = [{why: ended.labels(model, n, why) for why in _REASONS} for n in each]
        self._open: dict[int, _Timeline] = {}

    def queued(self, replica: int, requests: Sequence[Request]) -> None:
        now = time.monotonic()
        for request in requests:
            new = _Timeline(replica, len(request.prompt), arrival.get(now), now)
            self._open.setdefault(request.id, new).replica = replica

    def started(self, request_ids: Collection[int]) -> None:
        now = time.monotonic()
        for timeline in filter(None, map(self._open.get, request_ids)):
            timeline.started = timeline.started or now

    def advanced(self, replica: int, updates: Sequence[EngineOutput]) -> None:
        now, tokens = time.monotonic(), 0
        between_tokens = self._histograms[replica]["inter_token_latency_seconds"]
        for update in updates:
            if update.token_id is None:
                continue
            timeline = self._open[update.request_id]
            if timeline.generated:
                between_tokens.observe(now - timeline.last_token)
            else:
                timeline.first_token, timeline.cached = now, update.cached_tokens or 0
                self._count_prefill(timeline)
            timeline.last_token = now
            timeline.generated += 1
            tokens += 1
        self._counters[replica]["generation_tokens"].inc(tokens)

    def ended(self, requests: Sequence[Request], reasons: Sequence[str]) -> None:
        timelines = [self._open.pop(request.id) for request in requests]
        for request, timeline, reason in zip(requests, timelines, reasons, strict=True):
            self._ended[timeline.replica][reason].inc()
            if reason in ("stop", "length"):
                self._measure_answer(timeline, request.max_tokens)
        self._observe(
            timelines[0],
            request_params_n=len(requests),
            request_max_num_generation_tokens=max(timeline.generated for timeline in timelines),
        )

    def _count_prefill(self, timeline: _Timeline) -> None:
        counters = self._counters[timeline.replica]
        for name in ("prompt_tokens", "prefix_cache_queries"):
            counters[name].inc(timeline.prompt_tokens)
        for name in ("prompt_tokens_cached", "prefix_cache_hits"):
            counters[name].inc(timeline.cached)
        self._observe(timeline, time_to_first_token_seconds=timeline.first_token - timeline.arrived)

    def _measure_answer(self, timeline: _Timeline, max_tokens: int) -> None:
        decoding = timeline.last_token - timeline.first_token
        self._observe(
            timeline,
            e2e_request_latency_seconds=timeline.last_token - timeline.arrived,
            request_queue_time_seconds=timeline.started - timeline.queued,
            request_prefill_time_seconds=timeline.first_token - timeline.started,
            request_decode_time_seconds=decoding,
            request_inference_time_seconds=timeline.last_token - timeline.started,
            request_time_per_output_token_seconds=decoding / max(1, timeline.generated - 1),
            request_prompt_tokens=timeline.prompt_tokens,
            request_prefill_kv_computed_tokens=timeline.prompt_tokens - timeline.cached,
            request_generation_tokens=timeline.generated,
            request_params_max_tokens=max_tokens,
        )

    def _observe(self, timeline: _Timeline, **values: float) -> None:
        for name, value in values.items():
            self._histograms[timeline.replica][name].observe(value)
